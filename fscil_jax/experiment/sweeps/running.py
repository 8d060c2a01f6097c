"""Running what is left of a grid, so that no base session is trained twice."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.experiment.running import run_in
from fscil_jax.experiment.sweeps import grids
from fscil_jax.experiment.sweeps.jobs import Job, plan_jobs
from fscil_jax.storage.run_folder import RunFolder


def run_sweep(
    config: str,
    axes: Sequence[str] = (),
    workdir: str | os.PathLike[str] | None = None,
    *,
    seeds: int = 1,
    draws: int | None = None,
    fields: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
) -> tuple[RunFolder, list[Job]] | None:
    """The sweep's folder and its finished jobs, or None while other shards have runs left."""
    if shard[0] not in range(shard[1]):
        raise UserError(f"There is no shard {shard[0]} of {shard[1]}. They count from 0.")
    if draws is None:
        draws = grids.READY_DRAWS if "draws" in axes else 1
    grid, common = grids.parse_axes(axes), dict(fields or {})
    cells = grids.make_cells(config, grid, common, seeds, draws)
    unswept, reused = grids.read_settings(config, common), LastUsed()
    names = [unswept.name or "run", "sweep", *grid]
    if draws > 1:
        names.append("draws")
    if unswept.protocol.validation:
        names.append("validation")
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
    return root, jobs
