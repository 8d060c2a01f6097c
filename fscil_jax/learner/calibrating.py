"""Calibrating a model's scores, on images that its head has not enrolled."""

import numpy as np

from fscil_jax.console import warn
from fscil_jax.data.dataset import Examples
from fscil_jax.estimators import calibration
from fscil_jax.interface import Session, Tree
from fscil_jax.learner.model import Model
from fscil_jax.seeds import generator
from fscil_jax.storage.run_folder import Calibration


def on_held_out(model: Model, params: Tree, examples: Examples) -> Calibration:
    batches = model.scores(params, lambda extractor, weights: extractor.stream(weights, examples))
    scores = np.concatenate([batch[model.head.headline] for batch in batches])
    return Calibration(
        temperature=calibration.temperature(scores, examples.labels),
        threshold=calibration.threshold(scores, examples.labels),
        images=len(examples),
    )


def within_base_session(model: Model, params: Tree, session: Session) -> Calibration | None:
    """Enrol a second head on some training images, and score as many others with it."""
    rng, groups = generator(0, "calibration"), session.examples.positions_by_class().values()
    each = max(2, model.settings.data.calibration_images // len(groups))
    drawn = [rng.permutation(group)[:each] for group in groups]
    enrolled, held = (np.sort(np.concatenate([some[half::2] for some in drawn])) for half in (0, 1))
    if not (model.settings.data.calibration_images and len(held) and len(groups) > 1):
        return None
    try:
        with model.extractor.temporary():
            part = model.session([session.class_names], session.examples[enrolled])
            params = model.enrol(params | {"head": {}}, part)
        return on_held_out(model, params, session.examples[held])
    except Exception as error:  # A head may need more images. That must not cost a trained session.
        warn(f"The run is left uncalibrated, as its head failed on {len(enrolled)} images: {error}")
        return None
