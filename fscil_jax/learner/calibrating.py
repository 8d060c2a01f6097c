"""Fitting a calibration, and telling whether a stored one holds for a learner."""

from collections.abc import Collection

import jax
import numpy as np

from fscil_jax.backbones.weights.files import names_a_file
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Tree
from fscil_jax.learner import scoring
from fscil_jax.learner.model import Model
from fscil_jax.scores.estimators import calibration
from fscil_jax.storage.run_folder import Calibration, Manifest

_MOST_CHANGE = 0.25


def fit(model: Model, params: Tree, unseen: Examples, classes: Collection[str]) -> Calibration:
    batches = scoring.scores(model, params, unseen)
    scores = np.concatenate([batch[model.head.headline] for batch in batches])
    return Calibration(
        temperature=calibration.temperature(scores, unseen.labels),
        threshold=calibration.threshold(scores, unseen.labels),
        images=len(unseen),
        classes=tuple(classes),
    )


def holds(fitted_for: Collection[str], model: Model, params: Tree, manifest: Manifest) -> bool:
    """Whether a calibration for these classes serves the learner as it is now.

    Training makes a network surer of its own classes than of later ones, so the right temperature
    then depends on the mixture. Earlier releases named no classes, and fitted to trained images.
    """
    if has_trained_on_nothing(params, manifest):
        return True
    names = {name for session in manifest.sessions for name in session.class_names}
    allowed = 0 if model.method.lifelong else _MOST_CHANGE * len(names)
    return len(names.symmetric_difference(fitted_for)) <= allowed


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
