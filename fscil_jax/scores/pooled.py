"""Scores between one vector an image and one a class."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from fscil_jax.scores.precision import product_precision
from fscil_jax.scores.transforms import normalise


def cosine(x: Float[ArrayLike, "B d"], w: Float[ArrayLike, "C d"]) -> Float[Array, "B C"]:
    """Give the cosines `[B, C]` between rows `[B, d]` and a table `[C, d]`."""
    return jnp.matmul(normalise(x), normalise(w).T, precision=product_precision())


def squared_distance(x: Float[Array, "B d"], w: Float[Array, "C d"]) -> Float[Array, "B C"]:
    lengths = jnp.square(x).sum(axis=1)[:, None] + jnp.square(w).sum(axis=1)[None, :]
    return lengths - 2 * jnp.matmul(x, w.T, precision="highest")
