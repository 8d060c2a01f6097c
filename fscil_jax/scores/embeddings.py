"""The maths of metric learning: distances, the triplet loss and the drift of a class's centre."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fscil_jax.scores.pooled import squared_distance

Mining = Literal["hard", "all"]


def distance(x: Float[Array, "B d"], w: Float[Array, "C d"]) -> Float[Array, "B C"]:
    # The floor is above rounding noise, so that equal rows get no gradient instead of a wild one.
    squared = squared_distance(x, w)
    return jnp.sqrt(jnp.where(squared < 1e-6, 1e-6, squared))


def triplet_loss(
    embeddings: Float[Array, "B e"], labels: Int[Array, " B"], margin: float, mining: Mining
) -> Float[Array, ""]:
    """The mean of `max(0, d(anchor, positive) - d(anchor, negative) + margin)`.

    It is over all triplets, or over each anchor's hardest. Without any triplet it is 0.
    """
    distances, same = distance(embeddings, embeddings), labels[:, None] == labels[None]
    positive, negative = same & ~jnp.eye(len(labels), dtype=bool), ~same
    if mining == "hard":
        # By index: the gradient of `max` is NaN if XLA recomputes its input with other rounding.
        anchors = jnp.arange(len(labels))
        farthest = jnp.where(positive, distances, 0).argmax(axis=1)
        nearest = jnp.where(negative, distances, jnp.inf).argmin(axis=1)
        gaps = distances[anchors, farthest] - distances[anchors, nearest]
        valid = positive.any(axis=1) & negative.any(axis=1)
    else:
        gaps = distances[:, :, None] - distances[:, None, :]
        valid = positive[:, :, None] & negative[:, None, :]
    return (valid * jax.nn.relu(gaps + margin)).sum() / jnp.maximum(valid.sum(), 1)


def drift(
    centres: Float[Array, "C e"],
    before: Float[Array, "k e"],
    after: Float[Array, "k e"],
    sigma: float,
) -> Float[Array, "C e"]:
    """How each centre has moved, judged by how the images that were near it have."""
    weights = jax.nn.softmax(-squared_distance(centres, before) / (2 * sigma**2), axis=1)
    return jnp.matmul(weights, after - before, precision="highest")
