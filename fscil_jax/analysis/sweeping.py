"""Running a grid so that no base session is trained twice, and summing it up."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from scipy import stats

from fscil_jax.analysis.exporting import export
from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.paper.comparing import data_notes, training_notes
from fscil_jax.analysis.tables import Table
from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.experiment.running import run_in
from fscil_jax.experiment.sweeps import grids
from fscil_jax.experiment.sweeps.jobs import Job, plan_jobs
from fscil_jax.storage.run_folder import RunFolder

_MEASURES = {  # The session, and the figure in it.
    "first": (0, "accuracy"),
    "last": (-1, "accuracy"),
    "novel only": (-1, "novel_only_accuracy"),
    "harmonic mean": (-1, "harmonic_mean"),
}


def sweep(
    config: str,
    axes: Sequence[str] = (),
    workdir: str | os.PathLike[str] | None = None,
    *,
    seeds: int = 1,
    draws: int | None = None,
    fields: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Table | None:
    """Run what is left of a grid. Return its table, or None while other shards have runs left.

    Args:
        config: what `--config` takes.
        axes: each `FIELD=A,B,...`, or a ready sweep's name. A recipe key serves as a field.
        seeds: how many times to train each cell.
        draws: how many draws of the shots each of those gets.
        fields: those that all cells share, such as `{"train.epochs": 5}`.
        shard: `(i, n)` runs the i-th of n parts, counting from 0.
    """
    if shard[0] not in range(shard[1]):
        raise UserError(f"There is no shard {shard[0]} of {shard[1]}. They count from 0.")
    draws = (grids.READY_DRAWS if "draws" in axes else 1) if draws is None else draws
    grid, common = grids.parse_axes(axes), dict(fields or {})
    cells = grids.make_cells(config, grid, common, seeds, draws)
    unswept, reused = grids.read_settings(config, common), LastUsed()
    names = [unswept.name or "run", "sweep", *grid, *["draws"] * (draws > 1)]
    names += ["validation"] * unswept.protocol.validation
    root = RunFolder(workdir or f"runs/{'-'.join(names)}")
    if root.holds_run:
        raise UserError(f"{root} holds a run. A sweep needs a folder of its own.")

    jobs = plan_jobs(cells, unswept, root, reused)
    families = list(dict.fromkeys(job.family for job in jobs))
    mine = set(families[shard[0] :: shard[1]])
    waiting = [job for job in jobs if job.family in mine and not job.folder.finished_results()]
    trained = sum(not job.settings.init_from for job in waiting)
    console.say(
        f"{len(jobs)} runs in {root}, which divide among at most {len(families)} shards. "
        f"To do here: {len(waiting)} runs, of which {trained} train a base session."
    )
    for number, job in enumerate(waiting, start=1):
        console.say(f"\nRun {number} of {len(waiting)}: {job.cell.name}")
        run_in(job.folder, job.settings, reused)
    if left := sum(not job.folder.finished_results() for job in jobs):
        console.say(f"Other shards have {left} runs left. Afterwards, repeat this without --shard.")
        return None
    table = _summary(jobs, list(grid), seeds, draws)
    export(table, plot(table), root.path / "sweep")
    console.say(f"The table and its plot are in {root}: sweep.csv, .tex, .pdf and .png.\n")
    return table


def mean_and_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The half-width is that of Student's 95 % interval, which one value does not have."""
    if len(values) < 2:
        return values[0], None
    return fmean(values), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def _caveats(jobs: Sequence[Job]) -> list[str]:
    """How the rows differ, other than as their labels say."""
    caveats = list(dict.fromkeys(caveat for job in jobs for caveat in job.cell.caveats))
    given = jobs[0].cell.settings.init_from
    if given and (others := sum(not job.from_given for job in jobs)):
        caveats.append(f"{others} of these runs could not take the base session of {given}.")
    rows = {" ".join(job.cell.steps): job.folder.read_manifest() for job in jobs}
    if {"official", "seeded"} <= {manifest.shots for manifest in rows.values()}:
        caveats.append("Some have the official shots, and the others seeded ones.")
    swept = [name for job in jobs for name in job.cell.swept]
    return caveats + training_notes(rows, known=swept) + data_notes(list(rows.values()))


def _summary(jobs: Sequence[Job], axes: list[str], seeds: int, draws: int) -> Table:
    # Draws on one base session are not independent, so with several seeds they are averaged first.
    samples: dict[Any, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        sample = job.cell.seed if seeds > 1 else job.cell.name
        samples[job.cell.steps][sample].append(job.folder.read_results())
    rows = []
    for steps, groups in samples.items():
        rows.append([*steps, seeds * draws])
        for session, key in _MEASURES.values():
            values = [[r["sessions"][session][key] for r in runs] for runs in groups.values()]
            defined = None not in values[0]
            rows[-1] += mean_and_interval(list(map(fmean, values))) if defined else (None, None)
    over = f"{seeds} seeds" if seeds > 1 else f"{draws} draws of the shots, on one base session"
    note = f"± is a 95 % interval over {over}." if seeds * draws > 1 else "One run a row."
    if not all(job.settings.protocol.validation for job in jobs):
        note += " These are test figures: to choose a setting, add --config.protocol.validation."
    return Table(
        title="Accuracy in the first and last sessions (%)",
        note=" ".join([note, *_caveats(jobs)]),
        columns=[*axes, "runs", *(name + part for name in _MEASURES for part in ("", " ±"))],
        rows=rows,
        chart="intervals",
    )
