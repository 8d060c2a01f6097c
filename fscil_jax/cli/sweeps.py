"""The commands that make many runs."""

import shlex
from typing import Any

import click

from fscil_jax.cli import tuning
from fscil_jax.cli.command import (
    POSITIVE,
    Command,
    CommandWithFields,
    config_option,
    workdir_option,
)
from fscil_jax.core.errors import UserError
from fscil_jax.core.text import printable_lines

_SHOWN_TRIALS = 5

seeds_option = click.option(
    "--seeds", type=POSITIVE, default=1, metavar="N", help="Trainings of each setting."
)
draws_option = click.option(
    "--draws", type=POSITIVE, metavar="N", help="Draws of the shots for each training."
)
jobs_option = click.option(
    "--jobs",
    type=POSITIVE,
    default=1,
    metavar="N",
    help="Runs side by side, each on a GPU or a share of the cores.",
)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"{text!r} is not like 0/4, with parts counted from 0")
    return int(index), int(count)


def _sbatch_options(text: str) -> dict[str, Any]:
    parts = (option.removeprefix("--").partition("=") for option in shlex.split(text))
    return {name: value if equals else True for name, equals, value in parts}


@click.command(cls=CommandWithFields)
@config_option
@workdir_option
@click.argument("axes", metavar="[AXIS]...", nargs=-1)
@seeds_option
@draws_option
@jobs_option
@click.option(
    "--slurm",
    type=_sbatch_options,
    metavar="OPTIONS",
    help="Submit the runs to Slurm with these sbatch options, as in 'time=4:00:00 gres=gpu:1'.",
)
@click.option("--shard", type=_shard, default="0/1", metavar="I/N", help="Run part I of N, from 0.")
def sweep(config: str, overrides: dict[str, str], **options: Any) -> None:
    """Run a grid of configs, or resume doing so, and print means with intervals.

    An AXIS is FIELD=A,B,... or a ready sweep: ablation, primitives, power, loss_weights, shots or
    draws.
    """
    from fscil_jax import analysis
    from fscil_jax.experiment.sweeps import engines, grids
    from fscil_jax.training import devices

    cells = grids.make_cells(config, grids.parse_axes(options["axes"]), overrides, seeds=1, draws=1)
    devices.use_cpu_cores(engines.batch_divisor(cells))
    if summary := analysis.sweep(config, fields=overrides, setup=tuning.tune, **options):
        print(summary)


@click.command(cls=CommandWithFields)
@config_option
@workdir_option
@click.argument("ranges", metavar="RANGE...", nargs=-1, required=True)
@click.option("--trials", type=POSITIVE, default=20, metavar="N", help="How many. By default 20.")
@click.option(
    "--metric",
    type=click.Choice(["last", "average", "harmonic"]),
    default="last",
    help="What to maximise. By default the last session's accuracy.",
)
@seeds_option
@draws_option
@jobs_option
def search(config: str, overrides: dict[str, str], **options: Any) -> None:
    """Search for the best values of some fields on the validation protocol, or resume doing so.

    A RANGE is FIELD=LOW..HIGH, FIELD=LOW..HIGH:log or FIELD=A,B,...
    """
    from fscil_jax.experiment.sweeps import engines, running, searching
    from fscil_jax.training import devices

    _, corners = searching.read_space(config, options["ranges"], overrides)
    devices.use_cpu_cores(engines.batch_divisor(corners))
    found = searching.search(config, fields=overrides, setup=tuning.tune, **options)
    plugins = [
        shlex.quote(f"--plugin={file}") for file in click.get_current_context().meta["plugins"]
    ]
    lines = [
        f"The best of {len(found.trials)} settings on the validation protocol (%), with 95 % "
        "intervals:",
        *map(str, found.trials[:_SHOWN_TRIALS]),
    ]
    if found.failures:
        lines += ["", "These failed:", running.listed(found.failures)]
    lines += [
        "",
        f"Winner: {found.winner}",
        "Being the best of several flatters that figure. Test it once, and report that:",
        " ".join([found.command, *plugins]),
    ]
    print(printable_lines("\n".join(lines)))


def _place(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not path:
        raise ValueError(f"{text!r} is not NAME=PATH, such as cifar100=~/cifar-100-python")
    return name, path


@click.command(cls=Command)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--list", "only_list", is_flag=True, help="Describe the rows, and run none.")
@click.option(
    "--data",
    type=_place,
    multiple=True,
    metavar="NAME=PATH",
    help="Where a data set or file is, under its name in the list. It may be repeated. By default "
    "a benchmark is under $FSCIL_DATA.",
)
@click.option("--workdir", metavar="DIR", help="Holds a folder a row. By default runs/reproduce.")
def reproduce(
    names: tuple[str, ...], only_list: bool, data: tuple[tuple[str, str], ...], workdir: str | None
) -> None:
    """Run reference rows of our results, or resume doing so, and check each one's accuracy.

    A NAME may be a pattern, such as 'cifar-resnet20-*', and by default all rows run. A row that
    needs another's base session runs that one first. The exit status is 1 if any row fails or is
    outside its tolerance.
    """
    from fscil_jax.analysis import references, reproducing
    from fscil_jax.experiment.sweeps.running import listed

    rows = references.chosen(names)
    if only_list:
        print(reproducing.listing(rows))
        return
    table, failures = reproducing.reproduce(rows, workdir or references.WORKDIR, dict(data))
    print(table)
    if failures:
        count = f"{len(failures)} of {len(rows)}"
        raise UserError(f"Rows that were not reproduced: {count}.\n{listed(failures)}")


COMMANDS = sweep, search, reproduce
