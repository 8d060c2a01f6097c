"""What a method and a head are. docs/extending.md has a worked example.

Parameters are one tree of dicts with up to four branches: `backbone` and its `batch_stats`,
`method` (whatever the method keeps, a second network or a memory of images included) and `head`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fscil_jax.backbones import Backbone, Features
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import Loader
from fscil_jax.interface.optimisers import Training
from fscil_jax.options import Options
from fscil_jax.scores.reuse import Share, unshared

Tree = dict[str, Any]
Scalars = dict[str, Float[Array, ""]]
FeatureStream = Iterator[tuple[Features, Int[np.ndarray, " B"]]]

_OUTSIDE_A_STEP: Any = None


class Batch(NamedTuple):
    """One device's part of a training step. `images` is None if the backbone does not train.

    Attributes:
        positions: of these images among the stage's examples.
        gather: from this device's rows to every device's, for a loss that relates images.
        features_under: the same images' features with some of the backbone's layers replaced.
    """

    features: Features
    labels: Int[Array, " B"]
    images: Float[Array, "B H W 3"] | None = None
    key: PRNGKeyArray | None = None
    share: Share = unshared
    positions: Int[Array, " B"] = _OUTSIDE_A_STEP
    gather: Callable[[Array], Array] = lambda rows: rows
    features_under: Callable[[Tree], Features] = _OUTSIDE_A_STEP


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stretch of gradient descent.

    Attributes:
        loss: `(params, batch)` to the loss and any terms worth plotting.
        trainable: paths such as `"backbone"` or `"method/scale"`. The rest is not differentiated.
        update_statistics: whether batch norm uses and remembers each batch's statistics.
        images_per_class: if set, a batch has so many images of each of some classes.
        views: otherwise, how many times each image is in its batch, augmented independently.
        slows_backbone: whether `backbone.rate_factor` applies.
    """

    loss: Callable[[Tree, Batch], tuple[Float[Array, ""], Scalars]]
    trainable: tuple[str, ...]
    examples: Examples
    training: Training
    update_statistics: bool = True
    images_per_class: int | None = None
    views: int = 1
    slows_backbone: bool = True


class Extract(Protocol):
    def __call__(
        self, params: Tree, examples: Examples | None = None, *, augment: bool = False
    ) -> FeatureStream: ...


@dataclass(frozen=True, kw_only=True)
class Session:
    """What a method may know of a session. No test image can be reached from here.

    Attributes:
        class_counts: how many classes each session has brought, this one last.
        examples: the session's training images, sorted by label.
        earlier: each earlier session's, and only for a method that `needs_old_data`.
        features: those of the session's examples, or of others, under given parameters.
        squared_gradients: their mean over at most so many of a stage's batches, in its epoch.
        layers: the backbone's layers that may train: none if it is frozen.
        loader: turns examples into pixels to keep, and back.
    """

    class_counts: tuple[int, ...]
    examples: Examples
    earlier: tuple[Examples, ...]
    features: Extract
    squared_gradients: Callable[[Tree, Stage, int], Tree]
    backbone: Backbone
    layers: tuple[str, ...]
    loader: Loader
    feature_shape: tuple[int, int]
    training: Training
    key: PRNGKeyArray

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


class Method(Options):
    """Trains the backbone. Each session runs `begin`, the `stages`, then `finish`."""

    default_head: ClassVar[str]
    needs_old_data: ClassVar[bool] = False
    stored_tables: ClassVar[tuple[str, ...]] = ()  # Those that it can take from a weights file.
    head_fields: ClassVar[frozenset[str]] = frozenset()  # Of its section, and not of its training.

    def stages_done_by(self, other: "Method") -> int:
        """How many of its base session's stages a run of `other` spares it, under `init_from`.

        `begin` then finds that run's `method` branch, and the remaining stages follow.
        """
        return 0

    def begin(self, params: Tree, session: Session) -> Tree:
        """The `method` branch to start the session from."""
        return params["method"]

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        return ()

    def finish(self, params: Tree, session: Session) -> Tree:
        """The `method` branch to keep."""
        return params["method"]


class Head(Options):
    """Enrols classes and scores images, on a backbone that it does not change."""

    stands_alone: ClassVar[bool] = True  # If not, it works only with the method of its own name.
    explained: ClassVar[str | None] = None  # The score that `contributions` takes apart.
    has_primitives: ClassVar[bool] = False  # Its branch has `primitives [C, N, d]`.

    @property
    def mirrors(self) -> bool:
        """Whether it wants features averaged with the mirror image's, where training flips."""
        return False

    def check_room(self, classes: int) -> None:
        """Refuse, with a `UserError`, more classes than it can hold."""

    @property
    @abstractmethod
    def headline(self) -> str:
        """Which of the scores is the prediction."""

    @abstractmethod
    def enrol(self, params: Tree, session: Session) -> Tree:
        """The `head` branch with the session's classes added."""

    def other_backbones(self, params: Tree) -> dict[str, Tree]:
        """More weights for the backbone. `scores` gets each one's features under its name."""
        return {}

    @abstractmethod
    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        """Named scores of every class so far. Higher is better."""

    def contributions(self, head: Tree, features: Features) -> Float[Array, "B C n N"]:
        """Each patch and primitive's part in the `explained` score."""
        raise NotImplementedError


def cross_entropy(logits: Float[Array, "B C"], labels: Int[Array, " B"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
