"""Which of a sweep's runs take their base session from which."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from fscil_jax.config.checks import check_trains
from fscil_jax.config.settings import Settings
from fscil_jax.core import console, paths
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.data.identity import content_fingerprint
from fscil_jax.experiment import initialisation, sharing
from fscil_jax.experiment.identity import EditedError, stored_run
from fscil_jax.experiment.sweeps.grids import Cell
from fscil_jax.learner import provenance
from fscil_jax.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    """A cell, and where its base session comes from.

    Attributes:
        family: jobs of one family take from one another, and so belong to one shard.
        from_given: whether its base session is that of the sweep's `init_from`.
        base: identifies its base images, of which there are `base_size`.
        donor: the job whose base session it has yet to take.
        gives: whether it will have more of a base session to give than its donor has.
    """

    cell: Cell
    folder: RunFolder
    settings: Settings
    family: str
    from_given: bool
    base: str
    base_size: int
    donor: "Job | None"
    gives: bool

    @property
    def stranded(self) -> bool:
        """Once its donor has had its turn, whether that left it no base session."""
        donor = self.donor and self.donor.folder
        return bool(donor and not donor.saved_sessions() and not donor.finished_results())


def plan_jobs(
    cells: Sequence[Cell],
    unswept: Settings,
    root: RunFolder,
    reused: LastUsed,
    earlier: Sequence[Job] = (),
) -> list[Job]:
    """Also meets every cell's mistakes before any training. `earlier` jobs may be donors too."""

    def base_images(settings: Settings) -> tuple[str, int]:
        with console.muted():  # Each run will give its own warnings.
            plan = settings.plan(reused)
        settings.chosen_head.check_room(plan.classes)
        return content_fingerprint(plan.tasks[:1]), len(plan.tasks[0].train)

    given = RunFolder(unswept.init_from) if unswept.init_from else None
    trained, given_base = (
        (initialisation.donor_settings(given), base_images(unswept)[0]) if given else (None, None)
    )
    jobs, donors = [], defaultdict[str, list[Job]](list)
    for job in earlier:
        if job.gives:
            donors[job.base].append(job)
    for cell in cells:
        folder, settings = RunFolder(root.path / cell.name), cell.settings
        base, size = base_images(settings)
        candidates = donors[base]
        source, donor, family, offered = None, None, cell.name, None
        if given and trained and base == given_base and _can_take(cell, trained):
            if cell.seed == unswept.seed:
                settings = initialisation.with_training_of(given, trained, settings)
                offered = sharing.compare(settings, trained).saving
            elif not folder.holds_work:
                raise UserError(
                    f"{given} is one base session, and each further seed would train another. For "
                    "more draws of the shots on it, use --draws. To train, leave out init_from."
                )
        savings = [sharing.compare(settings, job.settings).exact_saving or () for job in candidates]
        best = max(savings, default=())
        if offered and offered >= best:
            source = unswept.init_from
        elif best:
            donor = candidates[savings.index(best)]
            source, family = str(donor.folder), donor.family
        if folder.holds_work:
            source, donor = _former_source(folder, source, unswept.init_from), None
        elif not source:
            check_trains(settings)
        settings = settings.model_copy(update={"init_from": source})
        gives = best[:2] != (True, True)
        jobs.append(Job(cell, folder, settings, family, bool(offered), base, size, donor, gives))
        if gives:
            candidates.append(jobs[-1])
    taken = any(job.from_given for job in (*earlier, *jobs))
    if given and trained and not taken and not all(job.folder.holds_work for job in jobs):
        shared = sharing.compare(cells[0].settings.following(trained), trained)
        reason = (
            shared.refusal or "each has other base images, or an axis that changes its training."
        )
        raise UserError(f"No run of this sweep can take the base session of {given}: {reason}")
    _check_stored(jobs, reused)
    return jobs


def _former_source(cell: RunFolder, source: str | None, given: str | None) -> str | None:
    """The sweep may have been moved or widened, so a donor among its own cells still stands.

    One from outside must be the `given` one, or the cell is then refused as another run.
    """
    former = cell.read_manifest().config["init_from"]
    if not former:
        return source if source == given else None
    is_cell = RunFolder(cell.path.parent / PurePath(former).name).holds_run
    return former if is_cell or paths.same(former, given) else source


def _can_take(cell: Cell, trained: Settings) -> bool:
    """Not if one of its axes asks for another training."""
    shared = sharing.compare(cell.settings.following(trained), trained)
    return not shared.refusal and not set(shared.unlike) & set(cell.swept)


def _check_stored(jobs: Sequence[Job], reused: LastUsed) -> None:
    edited = []
    for job in jobs:
        try:
            with console.muted():
                stored_run(job.settings, job.folder, reused)
        except EditedError:
            edited.append(job.folder)
    if edited:
        parts = provenance.edited_parts(edited[0].read_manifest())
        raise UserError(
            f"{provenance.describe_edits(parts, edited[0])} Choose another --workdir, or remove "
            "the runs of the earlier code and repeat the sweep:\n"
            + shlex.join(["rm", "-r", *map(str, edited)])
        )
