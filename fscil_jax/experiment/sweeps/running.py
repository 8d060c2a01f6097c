"""Running what is left of a grid, so that no base session is trained twice."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.experiment import preflight, sharing
from fscil_jax.experiment.sweeps import engines, grids
from fscil_jax.experiment.sweeps.engines import Engine, Failures, Setup
from fscil_jax.experiment.sweeps.jobs import Job, plan_jobs
from fscil_jax.experiment.sweeps.slurm import on_slurm
from fscil_jax.experiment.sweeps.workers import Failure
from fscil_jax.storage.run_folder import RunFolder

WORTH_TIMING = 20_000  # Images for each kind of base session. Timing costs about as much.


def run_sweep(
    config: str,
    axes: Sequence[str] = (),
    workdir: str | os.PathLike[str] | None = None,
    *,
    seeds: int = 1,
    draws: int | None = None,
    fields: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
    jobs: int = 1,
    slurm: Mapping[str, Any] | None = None,
    setup: Setup = None,
) -> tuple[RunFolder, list[Job]] | None:
    """The sweep's folder and its finished jobs, or None while other shards have runs left.

    Each process that it starts calls `setup` first. If cells fail, the rest are run, and then a
    `UserError` names them.
    """
    if slurm is not None and jobs != 1:
        raise UserError("--jobs divides this machine, so it does not go with --slurm.")
    if shard[0] not in range(shard[1]):
        raise UserError(f"There is no shard {shard[0]} of {shard[1]}. They count from 0.")
    if draws is None:
        draws = grids.READY_DRAWS if "draws" in axes else 1
    grid, common = grids.parse_axes(axes), dict(fields or {})
    cells = grids.make_cells(config, grid, common, seeds, draws)
    refuse_idle_flags(*(cell.settings for cell in cells[:: seeds * draws]))
    unswept, reused = grids.read_settings(config, common), LastUsed()
    names = [unswept.name or "run", "sweep", *grid]
    if draws > 1:
        names.append("draws")
    if unswept.protocol.validation:
        names.append("validation")
    root = root_folder(workdir, names)

    plan = partial(plan_jobs, unswept=unswept, root=root, reused=reused)
    planned = plan(cells)
    families = list(dict.fromkeys(job.family for job in planned))
    mine = set(families[shard[0] :: shard[1]])
    own = [job for job in planned if job.family in mine]
    waiting = [job for job in own if job.pending]
    training = [j for j in waiting if not (j.settings.init_from or j.folder.saved_sessions())]
    console.say(
        f"{len(planned)} runs in {root}, which divide among at most {len(families)} shards. "
        f"To do here: {len(waiting)} runs, of which {len(training)} train a base session."
    )
    opened: AbstractContextManager[Engine]
    if slurm is None:
        opened = engines.on_this_machine(jobs, cells, reused, setup)
    else:
        opened = on_slurm(slurm, root, engines.inheritance(cells, setup))
    with opened as engine:
        if training:
            console.say(_estimate(training, engine))
        _, failures = finish(own, engine, plan)
    if failures:
        raise UserError(
            f"{len(failures)} of {len(own)} runs failed, and the others are finished. Repeat the "
            f"command to try them again.\n{listed(failures)}"
        )
    if left := sum(not job.folder.finished_results() for job in planned):
        console.say(f"Other shards have {left} runs left. Afterwards, repeat this without --shard.")
        return None
    return root, planned


def root_folder(workdir: str | os.PathLike[str] | None, names: Sequence[str]) -> RunFolder:
    root = RunFolder(workdir or f"runs/{'-'.join(names)}")
    if root.holds_run:
        raise UserError(f"{root} holds a run. A sweep needs a folder of its own.")
    return root


def finish(
    jobs: Sequence[Job], engine: Engine, plan: Callable[..., list[Job]], earlier: Sequence[Job] = ()
) -> tuple[list[Job], Failures]:
    """Run what is left of them, and give those that finish. The stranded find another donor."""
    finished, failures = list[Job](), Failures()
    while jobs:
        failed = engine.run([job for job in jobs if job.pending])
        stranded = []
        for job in jobs:
            if job.cell.name in failed:
                continue
            if job.folder.finished_results():
                finished.append(job)
            elif not (job.donor and job.stranded):
                failed[job.cell.name] = "It left no results."
            elif _would_fail_alike(job, job.donor):
                failed[job.cell.name] = f"It needs the base session of {job.donor.cell.name}."
            else:
                stranded.append(job.cell)
        failures |= failed
        jobs = plan(stranded, earlier=[*earlier, *finished])
    return finished, failures


def listed(failures: Failures) -> str:
    return "\n".join(f"{name}: {reason}" for name, reason in failures.items())


def _would_fail_alike(job: Job, donor: Job) -> bool:
    """Whether the donor failed within a base session that is this job's own too."""
    return donor.folder.holds_run and sharing.compare(job.settings, donor.settings).head


def _estimate(jobs: Sequence[Job], engine: Engine) -> str:
    """Times one base session of each kind, and scales that by the images that each one sees."""
    kinds = defaultdict[Any, list[tuple[Job, int]]](list)
    for job in jobs:
        settings = job.settings.suited_to(job.base_size, devices=1)
        kind = settings.method, settings.backbone, settings.view.size, settings.train.batch_size
        kinds[kind].append((job, job.base_size * max(1, settings.train.epochs)))
    images = sum(count for alike in kinds.values() for _, count in alike)
    work = f"Those pass {images:,} images through the backbone"
    if images < WORTH_TIMING * len(kinds):
        return f"{work}, too few to be worth timing."
    console.say("Timing a few steps of each kind of base session.")
    each = []
    for alike in kinds.values():
        job, timed = alike[0]
        seconds = engine.call(partial(preflight.base_session_seconds, job.settings, job.folder))
        if isinstance(seconds, Failure):
            return f"{work}, in a time that is not known. {seconds.reason}"
        each += [seconds * count / timed for _, count in alike]
    total = preflight.duration(max(*each, sum(each) / engine.width))
    return f"{work}, in about {total}. Compiling, later sessions and testing come on top."
