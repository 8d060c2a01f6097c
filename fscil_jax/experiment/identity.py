"""Whether a folder holds this very run: the same config, the same code and the same images."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

from fscil_jax.backbones.weights.files import local_hash
from fscil_jax.config.settings import Settings
from fscil_jax.core import paths
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.data.identity import content_fingerprint, fingerprint, same_pictures
from fscil_jax.data.plan import Plan
from fscil_jax.data.protocol import Task
from fscil_jax.data.sources.layout import Layout
from fscil_jax.experiment import sharing
from fscil_jax.learner import provenance
from fscil_jax.storage.run_folder import ZOO_PREFIX, RunFolder
from fscil_jax.storage.schemas import Manifest

Changes = dict[str, tuple[Any, Any]]  # By field, the stored value and the requested one.

# These say how to read the data, so it is enough that they give the same images.
_READING = {f"data.{name}" for name in (*Layout.model_fields, "official_split")}


class EditedError(UserError):
    """A run's plug-in is no longer the code that the run began with."""


@dataclass(frozen=True)
class Stored:
    """A run that has begun, and that a command may continue."""

    settings: Settings
    plan: Plan
    manifest: Manifest


def folder_for(settings: Settings, workdir: str | os.PathLike[str] | None = None) -> RunFolder:
    """`head=comp_plus` and `method=comp_plus` give one name. The later run gets a longer one."""
    if workdir:
        return RunFolder(workdir)
    usual = RunFolder(f"runs/{settings.name or 'run'}")
    longer = RunFolder(f"{usual.path}-method-{settings.method}-head-{settings.head}")
    if longer.holds_run:
        return longer
    config = usual.read_manifest().config if usual.holds_run else None
    if config and config["head"] == settings.head and config["method"] != settings.method:
        return longer
    return usual


def stored_run(request: Settings, folder: RunFolder, reused: LastUsed) -> Stored | None:
    """The folder's run, if it is the one requested; None if it is free. Any other is refused."""
    if not folder.holds_run:
        folder.check_vacant()
        return None
    manifest = folder.read_manifest()  # Outside the try: another program's never gives way.
    try:
        return _as_requested(request, folder, manifest, reused)
    except UserError:
        if folder.holds_work:
            raise
        return None  # It has saved nothing, so it gives way to a corrected command.


def _as_requested(
    request: Settings, folder: RunFolder, manifest: Manifest, reused: LastUsed
) -> Stored:
    settings, reading = stored_settings(request, folder, manifest)
    if manifest.config["data"]["as_released"] and not settings.data.as_released:
        reading["data.as_released"] = True, False
    try:
        plan = settings.plan(reused)
    except UserError as error:
        if not reading:
            raise
        raise UserError(f"{error}\n{_another_run(folder, manifest, reading)}") from error
    if has_images_of(manifest, plan.tasks):
        return Stored(settings, plan, manifest)
    if reading:
        raise _another_run(folder, manifest, reading)
    if fingerprint(plan.tasks) == manifest.names_hash:
        reason = "its images had the same names as those in the data now, but other contents"
    else:
        reason = "its classes, images or shots differ from those in the data now"
    raise UserError(
        f"{folder} holds a different run: {reason}. Restore the data, or choose another --workdir."
    )


def stored_settings(
    request: Settings, folder: RunFolder, manifest: Manifest
) -> tuple[Settings, Changes]:
    """The folder's config with the request's incidental fields, and any others for reading data."""
    if manifest.extended:
        raise UserError(f"{folder} holds a saved learner. Choose another --workdir.")
    provenance.check(manifest, folder, needs_data=True)
    stored = Settings.of(manifest.config)
    asked = _completed(request, stored, manifest)
    changed = stored.differences(asked)
    if changed.keys() - (_READING - set(request.flags)):
        raise _another_run(folder, manifest, changed)
    if edited := provenance.edited_parts(manifest):
        raise EditedError(
            f"{provenance.describe_edits(edited, folder)} Restore it, or start again in another "
            f"--workdir. {provenance.IF_HARMLESS}"
        )
    weights = None if stored.init_from else local_hash(stored.backbone.weights)
    if weights and manifest.weights_hash not in (None, weights):
        raise UserError(
            f"{folder} began from other weights than those in {stored.backbone.weights} now. "
            "Restore them, or choose another --workdir."
        )
    if _donor_was_replaced(manifest):
        raise UserError(
            f"{folder} took its base session from {stored.init_from}, which now holds another. "
            "Choose another --workdir."
        )
    return asked, changed


def _donor_was_replaced(manifest: Manifest) -> bool:
    """One that has gone is no matter. A shipped one is never replaced."""
    path, taken = manifest.config["init_from"], manifest.base_config
    if not (path and taken) or path.startswith(ZOO_PREFIX) or not RunFolder(path).holds_run:
        return False
    donor = RunFolder(path).read_manifest()
    trained = donor.base_config or donor.config
    sections = "seed", "method", "train", "view", "backbone", taken["method"]
    return any(trained.get(name) != taken.get(name) for name in sections)


def has_images_of(manifest: Manifest, tasks: list[Task], *, base_only: bool = False) -> bool:
    """Whether these sessions have the run's images, in the same classes and roles."""
    recorded = manifest.base_hash if base_only else manifest.split_hash
    tasks = tasks[:1] if base_only else tasks
    if manifest.by_content:
        return content_fingerprint(tasks) == recorded
    return fingerprint(tasks) == recorded and same_pictures(tasks[0].train, manifest.sample_colours)


def _completed(request: Settings, stored: Settings, manifest: Manifest) -> Settings:
    """With the values that the run found for what both commands leave to be found."""
    asked, found, left_open = request.fields, stored.fields, set(manifest.left_open)
    if request.skips_training(sum(manifest.sessions[0].counts)) == bool(stored.train.epochs):
        left_open.discard("train.epochs")
    followed = [name for name in left_open if name in request.open_fields or asked[name] == "auto"]
    if request.data.as_released:  # It holds only for a run that began under it.
        followed.append("data.as_released")
    if stored.view.bits and not request.view.bits:
        followed.append("view.bits")
    if paths.same(request.init_from, stored.init_from):
        taken = sharing.compare(request.following(stored), stored).taken
        followed += ["init_from", *(name for name in taken if name not in request.flags)]
        followed += request.open_fields
    return request.with_fields({name: found[name] for name in followed})


def _another_run(folder: RunFolder, manifest: Manifest, changed: Changes) -> UserError:
    reason = "; ".join(
        f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()
    )
    command = shlex.join(["fscil", "run", f"--config={folder}/run.json", f"--workdir={folder}"])
    if manifest.plugins:
        command += " --plugin=FILE"
    return UserError(
        f"{folder} holds a different run: {reason}. Choose another --workdir, or continue that "
        f"run with:\n{command}"
    )
