"""What a loss is given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fscil_jax.backbones import Features
from fscil_jax.core.trees import Tree
from fscil_jax.interface.network import Network
from fscil_jax.scores.reuse import MapRows, on_one_device

Labels = Int[Array, " B"] | Float[Array, "B C"]

_OUTSIDE_A_STEP: Any = None


class Batch(NamedTuple):
    """One device's part of a training step.

    Attributes:
        features: None while `Stage.forward` has yet to make them.
        images: normalised and augmented. None if the features come from a cache.
        key: new at each step, and the same on every device.
        share: `share(function, rows)` divides work on rows that all devices hold among them.
        positions: of these images among the stage's examples.
        gather: from this device's rows to every device's, for a loss that relates images.
        features_under: the same images' features with some of the backbone's layers replaced.
            Gradients reach those layers alone.
        net: the one that `Stage.forward` gets, for a loss that makes passes of its own.
        rows: of these images in the whole batch.
        extras: whatever `Stage.forward` hands on to the loss and to `Stage.carry`.
    """

    features: Features
    labels: Int[Array, " B"]
    images: Float[Array, "B H W 3"] | None = None
    key: PRNGKeyArray = _OUTSIDE_A_STEP
    share: MapRows = on_one_device
    positions: Int[Array, " B"] = _OUTSIDE_A_STEP
    gather: Callable[[Array], Array] = lambda rows: rows
    features_under: Callable[[Tree], Features] = _OUTSIDE_A_STEP
    rows: Int[Array, " B"] = _OUTSIDE_A_STEP
    extras: Mapping[str, Any] = {}
    net: Network = _OUTSIDE_A_STEP
    label_smoothing: float = 0.0

    def replace(self, **fields: Any) -> "Batch":
        return self._replace(**fields)

    @property
    def row_keys(self) -> PRNGKeyArray:
        """One an image, whichever device has it."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.rows)

    def cross_entropy(
        self, logits: Float[Array, "B C"], labels: Labels | None = None
    ) -> Float[Array, ""]:
        """Against its own labels, unless given others, and with the stage's label smoothing."""
        return cross_entropy(
            logits, self.labels if labels is None else labels, self.label_smoothing
        )


def cross_entropy(
    logits: Float[Array, "B C"], labels: Labels, smoothing: float = 0.0
) -> Float[Array, ""]:
    """The mean over images. `labels` are classes, or each image's probabilities of them."""
    if jnp.ndim(labels) == 1:
        if not smoothing:
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        labels = jax.nn.one_hot(labels, logits.shape[1])
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing)).mean()
