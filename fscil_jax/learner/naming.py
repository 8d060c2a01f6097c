"""Whether a model can use its classes' names, and their embeddings if it can."""

from collections.abc import Collection, Sequence

import numpy as np

from fscil_jax.backbones import Architecture, text
from fscil_jax.backbones.weights.files import local_hash
from fscil_jax.config.settings import Settings
from fscil_jax.core.console import say, warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.names import Naming
from fscil_jax.data.protocol import Task
from fscil_jax.interface import BaseOnly, Method, TextHead, Texts
from fscil_jax.learner.model import Model
from fscil_jax.scores.transforms import normalise

_GIVING_NAMES = (
    "Give readable names in a CSV or JSON file, with lines such as n02099601,golden retriever: "
    "--config.names.readable=FILE for a run, or --readable FILE for fscil add."
)


def texts(model: Model, classes: Sequence[str]) -> Texts | None:
    settings, architecture = model.settings, model.architecture
    if _why_no_tower(settings, architecture):
        return None
    sentences = [settings.names.sentences(name) for name in classes]
    named = np.array([bool(some) for some in sentences])
    groups = sentences + [settings.names.described(name) for name in classes]
    columns, every = text.text_columns(architecture), [line for some in groups for line in some]
    rows = np.zeros((len(every), model.feature_shape[1]), np.float32)
    if every:
        weights, revision = str(settings.backbone.weights), settings.backbone.revision
        rows[:, columns] = text.embed(architecture, weights, revision, every)
    by_group = np.split(rows, np.cumsum([len(some) for some in groups])[:-1])
    means = np.asarray(normalise(np.stack([some.sum(axis=0) for some in by_group])))
    names, described = np.split(means, 2)
    described = np.where(described.any(axis=1, keepdims=True), described, names)
    return Texts(named, names, described, tuple(by_group[len(classes) :]))


def why_unused(settings: Settings, architecture: Architecture) -> str | None:
    """Why no name reaches the scores, if none does."""
    if not isinstance(settings.chosen_head, TextHead):
        return f"the head {settings.head!r} does not use names. The heads zero_shot and bimc do"
    if not settings.chosen_head.uses_names:
        return f"the fields of the head {settings.head!r} turn names off"
    return _why_no_tower(settings, architecture)


def check_run(settings: Settings, architecture: Architecture, tasks: Sequence[Task]) -> None:
    classes = [name for task in tasks for name in task.class_names]
    pictured = {label for task in tasks for label in task.train.class_sizes()}
    if settings.train.epochs and not len(tasks[0].train):
        raise UserError("The base session has no images to train on. Set train.epochs=0.")
    if unused := why_unused(settings, architecture):
        if settings.names != Naming() and isinstance(settings.chosen_head, TextHead):
            warn(f"The config's names have no effect, as {unused}.")
    elif not settings.protocol.validation:  # That leaves classes out.
        check_entries(settings.names, classes)
    unpictured = [name for label, name in enumerate(classes) if label not in pictured]
    check(settings, architecture, classes, unpictured)


def check(
    settings: Settings,
    architecture: Architecture,
    classes: Sequence[str],
    without_images: Collection[str],
) -> None:
    """Refuse classes that the head could not enrol. It reads no image, and embeds no text."""
    head, names, unused = settings.chosen_head, settings.names, why_unused(settings, architecture)
    needed = isinstance(head, TextHead) and head.needs_names
    if unused and needed:
        raise UserError(f"The head {settings.head!r} needs class names, but {unused}.")
    for name in without_images:
        if reason := unused or _why_method_needs_images(settings):
            raise UserError(
                f"The class {name!r} has no images, and cannot be learnt from its name: {reason}."
            )
        if not names.in_words(name):
            raise UserError(
                f"The class {name!r} has no images, and its name is a number or an id. "
                + _GIVING_NAMES
            )
    if unused or not (unnamed := [name for name in classes if not names.in_words(name)]):
        return
    found = (
        f"{len(unnamed):,} of these {len(classes):,} classes go by a number or an id, such as "
        f"{unnamed[0]!r}"
    )
    if needed:
        raise UserError(f"The head {settings.head!r} needs names, and {found}. {_GIVING_NAMES}")
    say(f"{found}, so only their images teach them. {_GIVING_NAMES}")


def check_entries(names: Naming, classes: Sequence[str], stated: Naming | None = None) -> None:
    """The `stated` entries may cover more classes or fewer. Both at once suggests a misspelling."""
    entries = [names.entries(name) for name in classes]
    for field, kind in {"readable": "readable names", "descriptions": "descriptions"}.items():
        listed = {name for name, _ in getattr(stated or names, field)}
        spare = sorted(listed - {entry[field] for entry in entries})
        missing = [name for name, entry in zip(classes, entries, strict=True) if not entry[field]]
        if not (spare and missing):
            continue
        mismatch = f"There are {kind} for {spare[0]!r}, which is no class here, and none for"
        if len(spare) == len(listed):
            raise UserError(f"{mismatch} any class, such as {missing[0]!r}. Spell them alike.")
        warn(f"{mismatch} {len(missing):,} of the classes, such as {missing[0]!r}.")


def check_weights(settings: Settings, architecture: Architecture, expected: str | None) -> None:
    """A checkpoint has no text tower, which is read again from the weights that the run had."""
    weights = settings.backbone.weights
    if not why_unused(settings, architecture) and expected not in (None, local_hash(weights)):
        raise UserError(
            f"Names are read with the text tower in {weights}, which has gone or has changed "
            "since the base session. Restore those weights."
        )


def _why_no_tower(settings: Settings, architecture: Architecture) -> str | None:
    if not text.has_tower(architecture):
        return (
            f"the backbone {settings.backbone.weights or settings.backbone.name} has no text "
            "tower. The backbones siglip_base and clip_base have one"
        )
    method = settings.chosen_method
    # A method that is its own head knows what its `embed` does to the features.
    if method.has_own_embed and (settings.method != settings.head or method.maps_side_by_side > 1):
        return f"the method {settings.method!r} takes the features out of the text tower's space"
    return None


def _why_method_needs_images(settings: Settings) -> str | None:
    kind = type(settings.chosen_method)
    if kind.stages in (Method.stages, BaseOnly.stages) and kind.keep_rows is Method.keep_rows:
        return None
    return f"the method {settings.method!r} learns from the images of every class"
