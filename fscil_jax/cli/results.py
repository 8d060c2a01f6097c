"""The commands that read finished runs."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import click

from fscil_jax.cli.command import Command, layout_options, session_option
from fscil_jax.core.errors import UserError

_LISTS = "--published", "--ablation"
_NAMED = re.compile(r"((?:[^=(]|\([^)]*\))+)=(.+)")  # A row's name has any = inside its brackets.

runs_argument = click.argument("folders", metavar="RUN_OR_SWEEP...", nargs=-1, required=True)
data_option = click.option("--data", metavar="PATH", help="Where the data is now, if it has moved.")


class _CommandWithLists(Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """Click has no flag with any number of values, so such a flag is repeated for each."""
        while flag := next((word for word in arguments if word in _LISTS), None):
            at = arguments.index(flag)
            names = list(takewhile(_is_a_name, arguments[at + 1 :]))
            flags = [f"{flag}={name}" for name in names or [""]]
            arguments = [*arguments[:at], *flags, *arguments[at + 1 + len(names) :]]
        return super().parse_args(context, arguments)


def _is_a_name(word: str) -> bool:
    """As opposed to a flag or a path."""
    return not word.startswith("-") and "/" not in word


def _all_or_these(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Any:
    return given == ("",) or [name for listed in given for name in listed.split(",") if name]


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    names = {}
    for pair in given:
        if not (found := _NAMED.fullmatch(pair)):
            raise click.BadParameter(f"{pair!r} is not OLD=NEW, such as comp=Comp-FSCIL.")
        names[found[1].strip()] = found[2].strip()
    return names


def _row_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that a table and its curves share."""
    options = [
        click.option(
            "--metric",
            default="accuracy",
            metavar="NAME",
            help="accuracy (the default), base, novel, novel_only, harmonic or forgetting.",
        ),
        click.option(
            "--spread",
            type=click.Choice(["interval", "std", "none"]),
            default="interval",
            help="Student's 95 % interval (the default), the standard deviation, or nothing.",
        ),
        click.option(
            "--name",
            "names",
            multiple=True,
            metavar="OLD=NEW",
            callback=_pairs,
            help="What to call a row, a method, a head or a field. It may be repeated, and named "
            "rows come last, in that order.",
        ),
        click.option(
            "--published",
            multiple=True,
            metavar="[METHOD]...",
            callback=_all_or_these,
            help="Add the papers' rows: these, or all.",
        ),
        click.option(
            "--published-from",
            metavar="CSV",
            help="Add published rows from a file, with a header such as method,0,1,2.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(cls=_CommandWithLists)
@runs_argument
@layout_options(
    latex="Print a booktabs table.",
    markdown="Print a Markdown table.",
    csv="Print numbers in full.",
)
@_row_options
@click.option("--baseline", metavar="ROW", help="Add paired differences from this row.")
@click.option(
    "--ablation",
    multiple=True,
    metavar="[FIELD]...",
    callback=_all_or_these,
    help="Give a column of ticks to these fields, or to those that set a method's rows apart.",
)
@click.option("--cost", is_flag=True, help="Give sizes and times in place of accuracies.")
def table(folders: tuple[str, ...], layout: str, **options: Any) -> None:
    """Print a paper's table, with a row for each method and a column for each session."""
    from fscil_jax import analysis

    found = analysis.table(*folders, **options)
    print(f"{found}\n" if layout == "text" else getattr(found, f"to_{layout}")(), end="")


@click.command(cls=_CommandWithLists)
@runs_argument
@click.option("--out", required=True, metavar="FILE", help="A .pdf, .svg or .png file.")
@_row_options
@click.option(
    "--kind",
    type=click.Choice(["curves", "confusion", "tsne"]),
    default="curves",
    help="The curves (the default), or one run's confusion matrix or t-SNE of its features.",
)
@data_option
def plot(folders: tuple[str, ...], out: str, kind: str, data: str | None, **options: Any) -> None:
    """Draw each row of the table as a mean curve with a band, at the width of a paper's column."""
    from fscil_jax import analysis
    from fscil_jax.analysis import exporting
    from fscil_jax.analysis.run import one_run

    file = exporting.figure_file(out)
    if kind == "curves":
        finding = analysis.table(*folders, **options).curves()
    elif len(folders) > 1 or any(map(_was_given, options)):
        raise UserError(f"--kind={kind} draws one run, and takes none of the flags for rows.")
    else:
        study = analysis.confusion if kind == "confusion" else analysis.space_view
        finding = study(one_run(folders[0], data=data))
    exporting.save(analysis.plot(finding), file)
    print(file)


def _was_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is click.core.ParameterSource.COMMANDLINE


@click.command(cls=Command)
@runs_argument
def compare(folders: tuple[str, ...]) -> None:
    """List finished runs side by side, and say how their images or their training differ."""
    from fscil_jax.analysis.run import runs_in
    from fscil_jax.analysis.studies.accuracy import overview

    print(overview(*runs_in(folders, finished=True)))


@click.command(cls=Command)
@runs_argument
@click.option("--out", metavar="FILE", help="By default report.html in the first folder.")
@data_option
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
def report(folders: tuple[str, ...], data: str | None, **options: Any) -> None:
    """Write one self-contained HTML page about some runs."""
    from fscil_jax import analysis
    from fscil_jax.core import paths
    from fscil_jax.training import devices

    if data and not paths.locate(data).exists():
        raise UserError(f"There is no {data}.")
    devices.use_cpu_cores(8)
    print(analysis.report(*folders, data=data, **options))


COMMANDS = table, plot, compare, report
