"""The checks of backbones, augmentations and data sources that need no training."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from fscil_jax.config.settings import Settings
from fscil_jax.data.augment import Chain
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources.opening import open_dataset
from fscil_jax.experiment import initialisation
from fscil_jax.interface import Network
from fscil_jax.learner.model import Model
from fscil_jax.testing import textures
from fscil_jax.testing.finding import Finding

_TRIES = 64


def backbone(settings: Settings) -> Iterator[Finding]:
    initial = initialisation.untrained(settings)
    model = Model(initial.settings, initial.architecture)
    net, size = Network(model.backbone, model.summary), settings.view.size
    middle = net.layers[(len(net.layers) - 1) // 2]

    @jax.jit
    def passes(params: Any, images: jax.Array) -> list[jax.Array]:
        halves = net(params, net(params, images, until=middle), after=middle)
        return [
            features.pooled for features in (net(params, images), halves, net(params, images[:1]))
        ]

    images = np.random.default_rng(0).standard_normal((2, size, size, 3), np.float32)
    with jax.default_matmul_precision("highest"):
        whole, halves, alone = jax.device_get(
            passes(initial.params or model.random_params(), images)
        )
    close = {"rtol": 0, "atol": 1e-3 * np.abs(whole).max()}
    yield Finding(
        "a pass in two parts equals a whole one",
        np.allclose(halves, whole, **close),
        f"split after {middle}",
    )
    yield Finding(
        "an image's features do not depend on its batch", np.allclose(alone[0], whole[0], **close)
    )


def augmentation(settings: Settings) -> Iterator[Finding]:
    pixels = textures.draw((0, 4), settings.view.size, np.random.default_rng(0))
    chain, image = Chain(settings.chosen_transforms), Image.fromarray(pixels.copy())
    first, second = (
        np.stack([np.asarray(chain(image, np.random.default_rng(seed))) for seed in range(_TRIES)])
        for _ in range(2)
    )
    changed = int((first != pixels).any(axis=(1, 2, 3)).sum())
    yield Finding("it changes images", changed > 0, f"{changed} of {_TRIES}")
    yield Finding("all of its chance comes from rng", np.array_equal(first, second))
    yield Finding("it leaves its input alone", np.array_equal(np.asarray(image), pixels))


def data_source(settings: Settings) -> Iterator[Finding]:
    first, second = (open_dataset(settings.data) for _ in range(2))
    classes, images = len(first.class_names), len(first.train) + len(first.test or ())
    yield Finding("it has two classes or more", classes > 1, f"{classes}, in {images:,} images")
    yield Finding("it gives the same images each time", _sampled(first) == _sampled(second))


def _sampled(dataset: Dataset) -> list[Any]:
    """All names and labels, and the pixels of a few images."""
    found: list[Any] = [dataset.class_names]
    for part in filter(None, (dataset.train, dataset.test)):
        rows = part.rows[:: -(-len(part) // _TRIES)]
        found += [
            part.ids.tolist(),
            part.labels.tolist(),
            [part.source.open(row).tobytes() for row in rows],
        ]
    return found
