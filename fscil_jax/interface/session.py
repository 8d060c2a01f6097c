"""What a method or a head may know of a session."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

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


class Texts(NamedTuple):
    """The words for a session's new classes, embedded by the backbone's text tower.

    Each row has unit length, and is as wide as `Features.pooled`. Where backbones are joined, it
    is zero in the other members' columns. The config's `names` says what the words are.

    Attributes:
        named: Which classes have a readable name. The others' rows of `names` are zero.
        names: The mean direction of the templates, with each class's name filled in.
        described: The mean direction of each class's descriptions. Without any, that of its name.
        descriptions: For each class, a row for each of its descriptions.
    """

    named: Bool[np.ndarray, " C"]
    names: Float[np.ndarray, "C d"]
    described: Float[np.ndarray, "C d"]
    descriptions: tuple[Float[np.ndarray, "k d"], ...]


@dataclass(frozen=True, kw_only=True)
class Session:
    """What a method or a head may know of a session. No test image can be reached from it.

    Attributes:
        class_counts: How many classes each session has brought, this one last.
        class_names: The names of all classes so far, in the order of the labels.
        examples: The session's training images, sorted by label.
        earlier: Each earlier session's training images, if the method `needs_old_data`.
        features: `features(params, examples=None, augment=False)` gives a stream of `(Features,
            labels)`, by default of the session's examples. `augment` applies `view.augment`.
        texts: `texts()` gives the new classes' `Texts`, or None where there is no text tower. A
            head that calls it should be a `TextHead`.
        squared_gradients: `squared_gradients(params, stage, max_batches)` gives their mean over the
            stage's first batches.
        summed: `summed(function, params, examples, batch_size)` gives the sum over unaugmented
            batches of `function(params, net, images, labels)`, which is jitted and gives a dict of
            arrays.
        fit_basis: For a `DescriptorHead`, `fit_basis(params, examples, **settings)` gives the
            result of its own `fit_basis` on the features of these examples.
        descriptors: For a `DescriptorHead`, `descriptors(params, basis, examples=None)` gives a
            stream of `(descriptors, labels)`.
        backbone: The Flax module.
        layers: The keys of the `backbone` branch that may train. A frozen backbone has none.
        last_layers: `last_layers(blocks)` gives those of them in the last so many blocks.
        loader: It turns examples into pixels to keep, and back.
        feature_shape: The number of patches, and the width of the pooled feature.
        training: The config's `train`.
        key: The session's random key.
    """

    class_counts: tuple[int, ...]
    examples: Examples
    earlier: tuple[Examples, ...]
    features: Extract
    texts: Callable[[], Texts | None] = lambda: None
    squared_gradients: Callable[[Tree, Stage, int], Tree]
    summed: Callable[[OfBatch, Tree, Examples, int], Tree] = _OUTSIDE_A_RUN
    fit_basis: Callable[..., Tree] = _OUTSIDE_A_RUN
    descriptors: Callable[..., Iterator[tuple[np.ndarray, Int[np.ndarray, " B"]]]] = _OUTSIDE_A_RUN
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
        """The base session's is 0."""
        return len(self.class_counts) - 1

    @property
    def old_classes(self) -> int:
        """This counts the classes of all earlier sessions."""
        return sum(self.class_counts[:-1])

    @property
    def new_classes(self) -> int:
        """This counts the classes that the session brings."""
        return self.class_counts[-1]

    @property
    def counts(self) -> Int[np.ndarray, " C"]:
        """This counts each new class's images. Only a `TextHead` meets a count of 0."""
        return np.bincount(self.examples.labels - self.old_classes, minlength=self.new_classes)

    def numpy_rng(self) -> np.random.Generator:
        """Give a new NumPy generator, seeded by `key`."""
        return np.random.default_rng(np.asarray(jax.random.key_data(self.key)))

    def pooled(self, params: Tree, examples: Examples | None = None) -> Float[np.ndarray, "k d"]:
        """Give the pooled features as one array `[B, d]`, by default of the session's examples."""
        batches: list[Any] = [batch.pooled for batch, _ in self.features(params, examples)]
        return np.concatenate(batches or [np.empty((0, self.feature_shape[1]), np.float32)])
