"""The commands that read data sets."""

from pathlib import Path

import click

from fscil_jax.cli.command import CommandWithFields
from fscil_jax.core.errors import UserError


@click.command(cls=CommandWithFields)
@click.argument("path", required=False)
@click.option("--config", default="folder", metavar="NAME", help="By default folder.")
@click.option("--open", "opening", is_flag=True, help="Decode every image that a run would use.")
@click.option(
    "--sheet", metavar="FILE", help="A new PNG file for the contact sheet. By default in the cache."
)
def data(
    path: str | None, config: str, overrides: dict[str, str], opening: bool, sheet: str | None
) -> None:
    """Show how the data set at PATH will be read, before any training."""
    from fscil_jax.cli import outputs, survey
    from fscil_jax.config import read_config
    from fscil_jax.config.settings import Settings
    from fscil_jax.core import machine

    if sheet:
        outputs.check_new_file(sheet, "--sheet", ".png")
    settings = Settings.of(read_config(config, overrides | ({"data.path": path} if path else {})))
    plan = settings.plan()
    print((found := survey.survey(plan, opening=opening)).text)
    survey.draw_sheet(plan, file := Path(sheet or machine.cache_folder() / "contact-sheet.png"))
    print(f"\nContact sheet: {file}")
    if found.faults:
        raise UserError("A run would stop at the unreadable images. Replace or remove them.")


@click.command(cls=CommandWithFields)
@click.argument("source")
@click.option("--out", required=True, metavar="DIR", help="A new folder, local or gs://.")
def prepare(source: str, out: str, overrides: dict[str, str]) -> None:
    """Copy a data set into TFDS ArrayRecord files, to use as data.path.

    SOURCE is what data.path takes, or the name of a data source, such as cifar100.
    """
    from fscil_jax.config import read_config
    from fscil_jax.config.settings import Settings
    from fscil_jax.core import paths
    from fscil_jax.core.console import say
    from fscil_jax.core.registry import REGISTRY
    from fscil_jax.data.sources import opening, records

    by_name = source in REGISTRY.parts("data source") and not Path(source).exists()
    config = read_config("folder", overrides | {"data.name" if by_name else "data.path": source})
    paths.check_writable(out)
    records.write(opening.open_dataset(Settings.of(config).data), paths.locate(out))
    say(f"Prepared. Use it with --config.data.path={out}")


COMMANDS = data, prepare
