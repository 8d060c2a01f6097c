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
    """A batch is one device's part of a training step.

    Attributes:
        features: The images' `Features`. They are None on entering `Stage.forward`.
        labels: The classes `[B]`, numbered across all sessions in the order that they arrive.
        images: The images `[B, H, W, 3]`, augmented and normalised. They are None where features
            come from a cache, which they never do in a stage with `forward` or `augment`.
        key: A random key that is new at each step, and the same on every device.
        share: `share(function, rows)` gives `function(rows)` for rows that all devices hold, with
            each device computing a part.
        positions: Each image's place among the stage's examples.
        gather: `gather(rows)` joins every device's rows. Use it wherever images meet one another.
        features_under: `features_under(layers)` gives the features in inference mode, with these
            entries of the `backbone` branch replaced. Gradients reach those entries alone.
        rows: Each image's place in the whole batch.
        extras: The dict that `Stage.forward` handed on to the loss and to `Stage.carry`.
        net: The `Network`, for a loss that makes passes of its own.
        label_smoothing: The stage's, which `cross_entropy` applies.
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
        """Give a copy with these fields changed."""
        return self._replace(**fields)

    @property
    def row_keys(self) -> PRNGKeyArray:
        """Each image has a random key of its own, whichever device has the image."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.rows)

    def cross_entropy(
        self, logits: Float[Array, "B C"], labels: Labels | None = None
    ) -> Float[Array, ""]:
        """Give the mean cross-entropy, with the stage's label smoothing.

        `labels` are classes `[B]` or probabilities `[B, C]`, and by default the batch's own.
        """
        return cross_entropy(
            logits, self.labels if labels is None else labels, self.label_smoothing
        )


def cross_entropy(
    logits: Float[Array, "B C"], labels: Labels, smoothing: float = 0.0
) -> Float[Array, ""]:
    """Give the mean cross-entropy outside a stage.

    `labels` are classes `[B]` or probabilities `[B, C]`.
    """
    if jnp.ndim(labels) == 1:
        if not smoothing:
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        labels = jax.nn.one_hot(labels, logits.shape[1])
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing)).mean()
