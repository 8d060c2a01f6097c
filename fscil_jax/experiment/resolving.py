"""From what a command asks for to a config that is final."""

from dataclasses import dataclass, replace

import jax

from fscil_jax.config.checks import check_lora, check_trains
from fscil_jax.config.settings import Settings
from fscil_jax.core.caching import LastUsed
from fscil_jax.data.identity import content_fingerprint, fingerprint
from fscil_jax.data.plan import Plan
from fscil_jax.experiment import initialisation
from fscil_jax.experiment.identity import Stored, stored_run
from fscil_jax.experiment.initialisation import Initialisation, Work
from fscil_jax.learner import provenance
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Manifest, SessionRecord
from fscil_jax.training import devices
from fscil_jax.training.partition import complete


@dataclass(frozen=True)
class Resolved:
    """A run with nothing left at "auto".

    Attributes:
        stored: its run.json, if it has begun.
        saved: the newest session whose checkpoint is intact, or -1.
        left_open: the fields that the request left to be found.
    """

    plan: Plan
    initial: Initialisation
    stored: Manifest | None = None
    saved: int = -1
    left_open: tuple[str, ...] = ()

    @property
    def settings(self) -> Settings:
        return self.initial.settings

    def new_manifest(self, reused: LastUsed) -> Manifest:
        config, tasks = self.settings.to_json(), self.plan.tasks
        return Manifest(
            config=config,
            left_open=self.left_open,
            code=provenance.library_code(),
            devices=devices.describe(),
            architecture=self.initial.architecture,
            weights_commit=self.initial.weights_commit,
            weights_hash=self.initial.weights_hash,
            plugins=provenance.code_hashes(config, self.initial.architecture),
            shots=self.plan.shots,
            split_hash=content_fingerprint(tasks),
            base_hash=content_fingerprint(tasks[:1]),
            names_hash=fingerprint(tasks),
            base_names_hash=fingerprint(tasks[:1]),
            base_pixel_hash=initialisation.base_pixel_hash(self.settings, self.plan, reused),
            image_copy=None if self.plan.copy == "full size" else self.plan.copy,
            base_config=self.initial.base_config,
            sessions=tuple(
                SessionRecord(
                    class_names=task.class_names,
                    shots=tuple(task.train.ids) if index or not self.plan.has_base else (),
                    counts=tuple(map(len, task.train.positions_by_class().values()))
                    or (0,) * len(task.class_names),
                )
                for index, task in enumerate(tasks)
            ),
        )


def resolve(request: Settings, folder: RunFolder, reused: LastUsed) -> Resolved:
    """The folder's run if it has one, and otherwise a new one. Nothing is written."""
    if stored := stored_run(request, folder, reused):
        return _continued(stored, folder, reused)
    if request.data.as_released and "data.as_released" not in request.flags:  # An old run.json.
        request = request.with_fields({"data.as_released": False})
    plan = request.plan(reused)
    if plan.bits and not (request.view.bits or request.init_from):  # A donor has its own.
        request = request.with_fields({"view.bits": plan.bits})
    initial = _initialisation(request, plan, reused)
    check_lora(initial.settings, initial.architecture)
    if initial.work is Work.TRAIN:
        check_trains(initial.settings, initial.architecture)
    return Resolved(plan, initial, left_open=tuple(request.open_fields))


def _initialisation(request: Settings, plan: Plan, reused: LastUsed) -> Initialisation:
    if request.init_from:
        return initialisation.from_donor(request, plan, reused)
    base = plan.tasks[0]
    settings = request.suited_to(len(base.train), jax.device_count())
    return initialisation.untrained(settings, len(base.class_names))


def _continued(stored: Stored, folder: RunFolder, reused: LastUsed) -> Resolved:
    settings, plan, manifest = stored.settings, stored.plan, stored.manifest
    if newest := folder.newest_session():
        folder.check_sessions_before(newest[0])
        initial = Initialisation(settings, manifest.architecture, complete(newest[1]), Work.NOTHING)
        return Resolved(plan, initial, manifest, saved=newest[0])
    if settings.trains:
        folder.check_none_is_intact()
    revision = manifest.weights_commit or settings.backbone.revision
    pinned = settings.with_fields({"backbone.revision": revision}).model_copy(update={"flags": ()})
    initial = _initialisation(pinned, plan, reused)
    initial = replace(initial, settings=settings, architecture=manifest.architecture)
    return Resolved(plan, initial, manifest)
