"""Fitting a calibration, and telling whether a stored one holds for a learner."""

from collections.abc import Collection
from itertools import chain

import jax
import numpy as np

from fscil_jax.backbones.weights.files import names_a_file
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import TextHead, Tree
from fscil_jax.learner import naming, scoring
from fscil_jax.learner.model import Model
from fscil_jax.scores.estimators import calibration
from fscil_jax.storage.schemas import Calibration, Manifest

_MOST_CHANGE = 0.25


def fit(model: Model, params: Tree, unseen: Examples, classes: Collection[str]) -> Calibration:
    batches = scoring.scores(model, params, unseen)
    named = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    scores = named[model.head.headline]
    own = np.arange(scores.shape[1]) == unseen.labels[:, None]
    return Calibration(
        temperature=calibration.temperature(scores, unseen.labels),
        threshold=calibration.threshold(scores, model.head.as_unknown(params["head"], named, own)),
        images=len(unseen),
        classes=tuple(classes),
    )


def holds(fitted_for: Collection[str], model: Model, params: Tree, manifest: Manifest) -> bool:
    """Whether a calibration for these classes serves the learner as it is now.

    Training makes a network surer of its own classes than of later ones, so the right temperature
    then depends on the mixture. Earlier releases named no classes, and fitted to trained images.
    A class that has only a name scores lower than the others, so it must have been among them.
    """
    if not set(by_name_alone(model, manifest)) <= set(fitted_for):
        return False
    if has_trained_on_nothing(params, manifest):
        return True
    names = {name for session in manifest.sessions for name in session.class_names}
    allowed = 0 if model.method.lifelong else _MOST_CHANGE * len(names)
    return len(names.symmetric_difference(fitted_for)) <= allowed


def by_name_alone(model: Model, manifest: Manifest) -> list[str]:
    """The classes that lack the images which the head would use."""
    head, unused = model.head, naming.why_unused(model.settings, model.architecture)
    if unused or not (isinstance(head, TextHead) and head.uses_images):
        return []
    sizes = (zip(session.class_names, session.sizes, strict=True) for session in manifest.sessions)
    return [name for name, size in chain(*sizes) if not size]


def has_trained_on_nothing(params: Tree, manifest: Manifest) -> bool:
    """Whether its features and tables owe nothing to gradient steps on the run's images."""
    configs = manifest.config, manifest.base_config or manifest.config
    frozen = all(config["backbone"]["frozen"] for config in configs)
    return frozen and not came_trained(manifest) and not jax.tree.leaves(params["method"])


def came_trained(manifest: Manifest) -> bool:
    """Whether the weights that the run began with may have been trained on its base images."""
    weights = manifest.config["backbone"]["weights"]
    part_of_imagenet = manifest.config["data"]["name"] == "mini_imagenet"
    return bool(weights) and (names_a_file(weights) or part_of_imagenet)
