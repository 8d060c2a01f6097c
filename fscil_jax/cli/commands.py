"""The commands that train, and that study runs. Results go to stdout, and all else to stderr."""

import math
from pathlib import Path
from typing import Any

from fscil_jax import machine, paths
from fscil_jax.cli import printing, survey
from fscil_jax.cli.learners import check_new_file
from fscil_jax.config import read_config
from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.config.settings import Settings
from fscil_jax.console import say
from fscil_jax.data.plan import make_plan
from fscil_jax.data.sources import opening
from fscil_jax.errors import UserError
from fscil_jax.experiment import loop, preflight
from fscil_jax.experiment.identity import default_folder
from fscil_jax.registry import REGISTRY
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.text import printable
from fscil_jax.training import devices, signals

stoppable = signals.immediate


def load_plugins(files: list[str]) -> None:
    for file in files:
        REGISTRY.load(file)


def run(
    config: str,
    overrides: dict[str, str],
    workdir: str | None,
    multihost: bool,
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
) -> None:
    fields = read_config(config, overrides)
    settings = Settings.of(fields)
    refuse_idle_flags(settings)
    batch_size = math.gcd(*settings.batch_sizes().values()) or 128
    named = (coordinator, hosts, host_id) != (None, None, None)
    if named and (coordinator is None or hosts is None or host_id not in range(hosts)):
        raise UserError(
            "--coordinator, --hosts and --host-id go together, with the id below the number of "
            "hosts."
        )
    devices.use_cpu_cores(max(1, batch_size // (hosts or 1)))
    if multihost or named:
        devices.join_hosts(coordinator, hosts, host_id)
    with stoppable():  # Joining replaces the handler of SIGTERM.
        results = loop.run(fields, workdir)
    if devices.is_primary():
        print(printing.format_results(results))


def check(config: str, overrides: dict[str, str], workdir: str | None) -> None:
    refuse_idle_flags(settings := Settings.of(read_config(config, overrides)))
    devices.use_cpu_cores(math.gcd(*settings.batch_sizes().values()) or 128)
    for subject, found in preflight.findings(
        settings, RunFolder(workdir) if workdir else default_folder(settings)
    ):
        print(f"{subject:15}{printable(found)}", flush=True)


def data(
    path: str | None, config: str, overrides: dict[str, str], opening: bool, sheet: str | None
) -> None:
    if sheet:
        check_new_file(sheet, "--sheet", ".png")
    settings = Settings.of(read_config(config, overrides | ({"data.path": path} if path else {})))
    plan = make_plan(settings.data, settings.protocol, settings.shot_seed)
    print((found := survey.survey(plan, opening=opening)).text)
    survey.draw_sheet(plan, file := Path(sheet or machine.cache_folder() / "contact-sheet.png"))
    print(f"\nContact sheet: {file}")
    if found.faults:
        raise UserError("A run would stop at the unreadable images. Replace or remove them.")


def report(
    folders: list[str],
    out: str | None,
    data: str | None,
    export: str | None,
    studies: bool,
    session: int | None,
) -> None:
    from fscil_jax import analysis

    if data and not paths.locate(data).exists():
        raise UserError(f"There is no {data}.")
    devices.use_cpu_cores(8)
    runs = [analysis.Run(folder, session=session, data=data) for folder in folders]
    print(analysis.report(*runs, out=out, export=export, studies=studies))


def sweep(config: str, overrides: dict[str, str], **options: Any) -> None:
    from fscil_jax import analysis
    from fscil_jax.analysis.sweeps import grids

    grid = grids.parse_axes(options["axes"])
    cells = grids.make_cells(config, grid, overrides, seeds=1, draws=1)
    sizes = (size for cell in cells for size in cell.settings.batch_sizes().values())
    devices.use_cpu_cores(math.gcd(*sizes) or 128)
    if summary := analysis.sweep(config, fields=overrides, **options):
        print(summary)


def compare(folders: list[str]) -> None:
    from fscil_jax.analysis.paper.comparing import comparison

    print(comparison(folders))


def table(
    folders: list[str], layout: str, published: list[str] | None, baseline: str | None
) -> None:
    from fscil_jax import analysis

    found = analysis.table(
        *folders, published=published or published is not None, baseline=baseline
    )
    print(str(found) + "\n" if layout == "text" else getattr(found, f"to_{layout}")(), end="")


def prepare(source: str, out: str, overrides: dict[str, str]) -> None:
    from fscil_jax.data.sources import records  # TFDS is slow to import.

    by_name = source in REGISTRY.parts("data source") and not Path(source).exists()
    data = Settings.of(
        read_config("folder", overrides | {"data.name" if by_name else "data.path": source})
    ).data
    paths.check_writable(out)
    records.write(opening.open_dataset(data), paths.locate(out))
    say(f"Prepared. Use it with --config.data.path={out}")


def conform(name: str, overrides: dict[str, str]) -> None:
    from fscil_jax import testing

    findings = testing.examine(name, overrides)
    print("\n".join(map(str, findings)))
    if failed := [finding for finding in findings if finding.passed is False]:
        raise UserError(f"{name} fails {len(failed)} of {len(findings)} checks.")
