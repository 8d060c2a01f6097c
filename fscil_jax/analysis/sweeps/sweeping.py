"""Running a grid so that no base session is trained twice, and summing it up."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from scipy import stats

from fscil_jax import console
from fscil_jax.analysis.exporting import export
from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.sweeps import grids
from fscil_jax.analysis.tables import Table
from fscil_jax.caching import LastUsed
from fscil_jax.config.settings import Settings
from fscil_jax.data.plan import Plan, make_plan
from fscil_jax.data.protocol import fingerprint
from fscil_jax.errors import UserError
from fscil_jax.experiment import origins
from fscil_jax.experiment.loop import check_folder, run_in
from fscil_jax.storage.run_folder import RunFolder

_MEASURES = {  # The session, and the figure in it.
    "first": (0, "accuracy"),
    "last": (-1, "accuracy"),
    "novel only": (-1, "novel_only_accuracy"),
    "harmonic mean": (-1, "harmonic_mean"),
}


@dataclass(frozen=True)
class _Job:
    """Jobs of one `family` borrow from one another, and so belong to one shard."""

    cell: grids.Cell
    folder: RunFolder
    settings: Settings
    family: str
    lent: bool  # Its base session is that of the sweep's `init_from`.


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

    jobs = _plan(cells, unswept, root, reused)
    families = list(dict.fromkeys(job.family for job in jobs))
    mine = set(families[shard[0] :: shard[1]])
    waiting = [job for job in jobs if job.family in mine and not _results(job)]
    trained = sum(not job.settings.init_from for job in waiting)
    console.say(
        f"{len(jobs)} runs in {root}, which divide among at most {len(families)} shards. "
        f"To do here: {len(waiting)} runs, of which {trained} train a base session."
    )
    for number, job in enumerate(waiting, start=1):
        console.say(f"\nRun {number} of {len(waiting)}: {job.cell.name}")
        run_in(job.folder, job.settings, reused)
    if left := sum(not _results(job) for job in jobs):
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


def _plan(
    cells: Sequence[grids.Cell], unswept: Settings, root: RunFolder, reused: LastUsed
) -> list[_Job]:
    """Also meets every cell's mistakes before any training."""

    def planned(settings: Settings) -> Plan:
        with console.muted():  # Each run will give its own warnings.
            return make_plan(settings.data, settings.protocol, settings.shot_seed, reused)

    lender = None
    if unswept.init_from:
        lender = Settings.of(RunFolder(unswept.init_from).read_manifest().config)
    given = lender and fingerprint(planned(unswept).tasks[:1])
    jobs, donors = [], defaultdict[str, list[_Job]](list)
    for cell in cells:
        folder, settings = RunFolder(root.path / cell.name), cell.settings
        plan = planned(settings)
        settings.chosen_head.check_room(plan.classes)
        candidates = donors[base := fingerprint(plan.tasks[:1])]
        donor, spared, twin = _best_donor(settings, candidates)
        source, family = None, cell.name
        lent = 0
        if lender and base == given:
            lent = origins.stages_spared(settings, _as_lent(lender, unswept))
        if lender and lent >= max(spared, 1) and (not twin or origins.same_head(settings, lender)):
            source = unswept.init_from
        elif donor:
            source, family = str(donor.folder), donor.family
        if folder.holds_run:  # The sweep may have been moved or widened since.
            before = folder.read_manifest().config["init_from"]
            source = before if not before or 0 in folder.saved_sessions() else source
        job = _Job(
            cell, folder, settings.model_copy(update={"init_from": source}), family, bool(lent)
        )
        check_folder(folder, job.settings, plan)
        jobs.append(job)
        if not twin:
            candidates.append(job)
    return jobs


def _best_donor(settings: Settings, candidates: Sequence[_Job]) -> tuple[_Job | None, int, bool]:
    """The first job that spares the most stages, how many, and whether it is a twin.

    A twin has the same head too, and so also spares enrolling the base classes.
    """
    best: tuple[_Job | None, int, bool] = None, 0, False
    for job in candidates:
        stages = origins.stages_spared(settings, job.settings)
        twin = stages == origins.WHOLE_BASE and origins.same_head(settings, job.settings)
        if (stages, twin) > best[1:]:
            best = job, stages, twin
    return best


def _as_lent(theirs: Settings, unswept: Settings) -> Settings:
    """The run of `init_from` is taken to be trained as the config says, but for its method."""
    method = {"method": theirs.method, "chosen_method": theirs.chosen_method}
    return unswept if theirs.method == unswept.method else unswept.model_copy(update=method)


def _caveats(jobs: Sequence[_Job]) -> list[str]:
    """How the rows differ, other than as their labels say."""
    caveats = list(dict.fromkeys(caveat for job in jobs for caveat in job.cell.caveats))
    given = jobs[0].cell.settings.init_from
    if given and (others := sum(not job.lent for job in jobs)):
        caveats.append(f"{others} of these runs could not take the base session of {given}.")
    if {"official", "seeded"} <= {r["summary"]["shots"] for job in jobs if (r := _results(job))}:
        caveats.append("Some have the official shots, and the others seeded ones.")
    return caveats


def _results(job: _Job) -> dict[str, Any] | None:
    """Those of a finished run."""
    results = job.folder.read_results()
    finished = results and len(results["sessions"]) == len(job.folder.read_manifest().sessions)
    return results if finished else None


def _summary(jobs: Sequence[_Job], axes: list[str], seeds: int, draws: int) -> Table:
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
