"""What a method or a head may know of a session."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from fscil_jax.backbones import Backbone, Features, Images
from fscil_jax.core.trees import Tree
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import Loader
from fscil_jax.interface.network import Network
from fscil_jax.interface.optimisers import Training
from fscil_jax.interface.stage import Stage

FeatureStream = Iterator[tuple[Features, Int[np.ndarray, " B"]]]
OfBatch = Callable[[Tree, Network, Images, Any], Tree]  # The last argument is the labels.

_OUTSIDE_A_RUN: Any = None


class Extract(Protocol):
    def __call__(
        self, params: Tree, examples: Examples | None = None, *, augment: bool = False
    ) -> FeatureStream: ...


@dataclass(frozen=True, kw_only=True)
class Session:
    """No test image can be reached from here.

    Attributes:
        class_counts: how many classes each session has brought, this one last.
        class_names: of every class so far, in the order of the labels.
        examples: the session's training images, sorted by label.
        earlier: each earlier session's, and only for a method that `needs_old_data`.
        features: those of the session's examples, or of others, under given parameters.
        squared_gradients: their mean over at most so many of a stage's batches, in its epoch.
        summed: `(function, params, examples, batch_size)` to the function's sum over batches.
        layers: the keys of the `backbone` branch that may train: none if it is frozen.
        last_layers: those of them that belong to the backbone's last so many blocks.
        loader: turns examples into pixels to keep, and back.
    """

    class_counts: tuple[int, ...]
    examples: Examples
    earlier: tuple[Examples, ...]
    features: Extract
    squared_gradients: Callable[[Tree, Stage, int], Tree]
    summed: Callable[[OfBatch, Tree, Examples, int], Tree] = _OUTSIDE_A_RUN
    backbone: Backbone
    layers: tuple[str, ...]
    loader: Loader
    feature_shape: tuple[int, int]
    training: Training
    key: PRNGKeyArray
    class_names: tuple[str, ...] = ()
    last_layers: Callable[[int], tuple[str, ...]] = lambda blocks: ()

    @property
    def index(self) -> int:
        return len(self.class_counts) - 1

    @property
    def old_classes(self) -> int:
        return sum(self.class_counts[:-1])

    @property
    def new_classes(self) -> int:
        return self.class_counts[-1]

    def numpy_rng(self) -> np.random.Generator:
        """A new one, seeded by `key`."""
        return np.random.default_rng(np.asarray(jax.random.key_data(self.key)))

    def pooled(self, params: Tree, examples: Examples | None = None) -> Float[np.ndarray, "k d"]:
        return np.concatenate([batch.pooled for batch, _ in self.features(params, examples)])
