"""Which of a sweep's runs take their base session from which."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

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

    @cached_property
    def damaged(self) -> bool:
        """As it was found. Running it again mends the last sessions, and names an earlier one."""
        return self.folder.has_damage()

    @property
    def pending(self) -> bool:
        return not self.folder.finished_results() or self.damaged

    @property
    def stranded(self) -> bool:
        """Once its donor has had its turn, whether that left it no base session."""
        donor = self.donor and self.donor.folder
        return bool(donor and not donor.saved_sessions() and not donor.finished_results())


class _Given:
    """The base session of the sweep's `init_from`. `base` identifies its images."""

    def __init__(self, unswept: Settings, base: str) -> None:
        self.folder, self._seed, self._base = RunFolder(str(unswept.init_from)), unswept.seed, base
        self._trained = initialisation.donor_settings(self.folder)

    def shared_with(self, cell: Cell) -> sharing.Sharing:
        return sharing.compare(cell.settings.following(self._trained), self._trained)

    def offer(self, cell: Cell, base: str, folder: RunFolder) -> tuple[Settings, Any]:
        """The cell's settings, and what it is spared if no axis asks for another training."""
        shared = self.shared_with(cell)
        if base != self._base or shared.refusal or set(shared.unlike) & set(cell.swept):
            return cell.settings, None
        if cell.seed == self._seed:
            settings = initialisation.with_training_of(self.folder, self._trained, cell.settings)
            return settings, sharing.compare(settings, self._trained).saving
        if folder.holds_work:
            return cell.settings, None
        raise UserError(
            f"{self.folder} is one base session, and each further seed would train another. For "
            "more draws of the shots on it, use --draws. To train, leave out init_from."
        )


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

    given = _Given(unswept, base_images(unswept)[0]) if unswept.init_from else None
    jobs, donors = [], defaultdict[str, list[Job]](list)
    for job in earlier:
        if job.gives:
            donors[job.base].append(job)
    for cell in cells:
        folder = RunFolder(root.path / cell.name)
        base, size = base_images(cell.settings)
        settings, offered = given.offer(cell, base, folder) if given else (cell.settings, None)
        source, donor, family, candidates = None, None, cell.name, donors[base]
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
    if given and not taken and not all(job.folder.holds_work for job in jobs):
        reason = given.shared_with(cells[0]).refusal
        raise UserError(
            f"No run of this sweep can take the base session of {given.folder}: "
            f"{reason or 'each has other base images, or an axis that changes its training.'}"
        )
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
