"""The commands that read finished runs."""

from itertools import takewhile

import click

from fscil_jax.cli.command import Command, layout_options, session_option
from fscil_jax.core.errors import UserError


class _TableCommand(Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """Click has no flag with any number of values, so `--published` is repeated for each."""
        if "--published" in arguments:
            at = arguments.index("--published")
            names = list(takewhile(lambda word: not word.startswith("-"), arguments[at + 1 :]))
            flags = [f"--published={name}" for name in names or [""]]
            arguments = [*arguments[:at], *flags, *arguments[at + 1 + len(names) :]]
        return super().parse_args(context, arguments)


@click.command(cls=_TableCommand)
@click.argument("folders", metavar="RUN_OR_SWEEP...", nargs=-1, required=True)
@layout_options(
    latex="Print a booktabs table.",
    markdown="Print a Markdown table.",
    csv="Print numbers in full.",
)
@click.option(
    "--published", multiple=True, metavar="[METHOD]...", help="Add the papers' rows: these, or all."
)
@click.option("--baseline", metavar="ROW", help="Add paired differences from this row.")
def table(
    folders: tuple[str, ...], layout: str, published: tuple[str, ...], baseline: str | None
) -> None:
    """Print a paper's table, with a row for each method and a column for each session."""
    from fscil_jax import analysis

    found = analysis.table(*folders, published=published == ("",) or published, baseline=baseline)
    print(f"{found}\n" if layout == "text" else getattr(found, f"to_{layout}")(), end="")


@click.command(cls=Command)
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
def compare(folders: tuple[str, ...]) -> None:
    """List finished runs side by side, and say how their images or their training differ."""
    from fscil_jax.analysis.run import finished_runs, named_apart
    from fscil_jax.analysis.studies.accuracy import overview

    print(overview(*named_apart(finished_runs(folders))))


@click.command(cls=Command)
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="By default report.html in the first run.")
@click.option("--data", metavar="PATH", help="Where the data is now, if it has moved.")
@click.option(
    "--export",
    metavar="DIR",
    help="Also write figures as PDF and PNG, and tables as CSV and LaTeX.",
)
@click.option(
    "--studies",
    is_flag=True,
    help="Add the slow studies: top patches, replaced primitives and other set scores.",
)
@session_option
def report(
    folders: tuple[str, ...],
    out: str | None,
    data: str | None,
    export: str | None,
    studies: bool,
    session: int | None,
) -> None:
    """Write one self-contained HTML page about some runs."""
    from fscil_jax import analysis
    from fscil_jax.core import paths
    from fscil_jax.training import devices

    if data and not paths.locate(data).exists():
        raise UserError(f"There is no {data}.")
    devices.use_cpu_cores(8)
    runs = [analysis.Run(folder, session=session, data=data) for folder in folders]
    print(analysis.report(*runs, out=out, export=export, studies=studies))


COMMANDS = table, compare, report
