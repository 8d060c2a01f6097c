"""A grid of runs, summed up."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fscil_jax.analysis.exporting import export
from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.paper.building import tabulated
from fscil_jax.analysis.paper.grouping import Group
from fscil_jax.analysis.paper.measures import in_session
from fscil_jax.analysis.run import Run
from fscil_jax.analysis.tables import Table
from fscil_jax.core import console
from fscil_jax.experiment.sweeps import grids
from fscil_jax.experiment.sweeps.jobs import Job
from fscil_jax.experiment.sweeps.running import run_sweep
from fscil_jax.scores.metrics import Repeat

_MEASURES = {
    "first": in_session(0, "accuracy"),
    "last": in_session(-1, "accuracy"),
    "novel only": in_session(-1, "novel_only_accuracy"),
    "harmonic mean": in_session(-1, "harmonic_mean"),
}


def sweep(
    config: str,
    axes: Sequence[str] = (),
    workdir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Table | None:
    """Run what is left of a grid, and save its table and plot in the sweep's folder.

    Args:
        config: What `--config` takes.
        axes: Each is `FIELD=A,B,...`, or a ready sweep's name. A recipe key serves as a field.
        workdir: The sweep's folder. By default it is named after the config and the axes.

    Keyword Args:
        seeds (int): How many times to train each cell.
        draws (int): How many draws of the shots each of those gets.
        fields (dict): Those that all cells share, such as `{"train.epochs": 5}`.
        shard (tuple): `(i, n)` runs the i-th of n parts, counting from 0.
        jobs (int): How many runs go side by side, each on a GPU or a share of the cores.
        slurm (dict): Options for sbatch, such as `{"time": 240}`, to run the cells on Slurm.

    Returns:
        A row for each cell, or None while other shards have runs left. The columns are the axes,
        `runs`, and then `first`, `last`, `novel only` and `harmonic mean`, each followed by half
        of its 95 % interval under a name such as `last ±`.
    """
    if not (finished := run_sweep(config, axes, workdir, **options)):
        return None
    root, jobs = finished
    cells: dict[tuple[str, ...], dict[Repeat, Run]] = defaultdict(dict)
    for job in jobs:
        cells[job.cell.steps][job.cell.seed, job.cell.name] = Run(job.folder.path)
    groups = [Group(" ".join(steps), runs) for steps, runs in cells.items()]
    found = tabulated(groups, _MEASURES, known={name for job in jobs for name in job.cell.swept})
    figures = [name + part for name in found.columns for part in ("", " ±")]
    table = Table(
        title="Accuracy in the first and last sessions (%)",
        note=" ".join([*found.footnotes, *_advice(jobs)]),
        columns=[*grids.parse_axes(axes), "runs", *figures],
        rows=[
            [*steps, row.runs, *row.numbers] for steps, row in zip(cells, found.rows, strict=True)
        ],
        chart="intervals",
    )
    export(table, plot(table), root.path / "sweep")
    console.say(f"The table and its plot are in {root}: sweep.csv, .tex, .pdf and .png.\n")
    return table


def _advice(jobs: Sequence[Job]) -> list[str]:
    """What only the sweep's command can tell."""
    advice = list(dict.fromkeys(caveat for job in jobs for caveat in job.cell.caveats))
    given = jobs[0].cell.settings.init_from
    if given and (others := sum(not job.from_given for job in jobs)):
        advice.append(f"{others} of these runs could not take the base session of {given}.")
    if not all(job.settings.protocol.validation for job in jobs):
        advice.append(
            "These are test figures: to choose a setting, add --config.protocol.validation."
        )
    return advice
