"""Primitive reuse: rebuilding a class's primitives from those of other classes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fscil_jax.scores.chunking import RowFunction, in_chunks
from fscil_jax.scores.precision import product_precision
from fscil_jax.scores.transforms import centre

# Applies a row-wise function to all rows, dividing the work as it likes.
MapRows = Callable[[RowFunction, Array], Array]


def on_one_device(function: RowFunction, rows: Array) -> Array:
    return function(rows)


def reuse_among(
    primitives: Float[Array, "C N d"], sharpness: float, share: MapRows = on_one_device
) -> Float[Array, "C N d"]:
    """Replace each centred primitive by a soft nearest neighbour among other classes' ones.

    The weights `softmax(-sharpness * squared distance)` carry no gradient; the values do.
    """
    classes, per_class, d = primitives.shape
    values = centre(primitives)
    keys = jax.lax.stop_gradient(values)

    def rebuild(owners: Array) -> Array:
        logits = _attention_logits(keys[owners], keys.reshape(-1, d), sharpness)
        own = jnp.arange(classes).repeat(per_class)[:, None] == owners.repeat(per_class)
        rebuilt = _attend(jnp.where(own, -jnp.inf, logits), values.reshape(-1, d))
        return rebuilt.reshape(-1, per_class, d)

    def rebuild_in_chunks(owners: Array) -> Array:
        return in_chunks(rebuild, owners, elements_per_row=classes * per_class**2)

    return share(rebuild_in_chunks, jnp.arange(classes))


def reuse_from(
    primitives: Float[Array, "C N d"], sources: Float[Array, "S M d"], sharpness: float
) -> Float[Array, "C N d"]:
    """Replace each primitive by a soft nearest neighbour among `sources`, differentiably."""
    flat = sources.reshape(-1, sources.shape[-1])

    def rebuild(queries: Array) -> Array:
        return _attend(_attention_logits(queries, flat, sharpness), flat).reshape(queries.shape)

    return in_chunks(rebuild, primitives, elements_per_row=primitives.shape[1] * len(flat))


def _attention_logits(
    queries: Float[Array, "C N d"], keys: Float[Array, "K d"], sharpness: float
) -> Float[Array, "K C*N"]:
    # Keys come first, so that the backward pass need not transpose the weights.
    flat = queries.reshape(-1, queries.shape[-1])
    products = jnp.einsum("kd,qd->kq", 2 * sharpness * keys, flat, precision=product_precision())
    # The query's own length is the same for every key, so the softmax does not see it.
    return products - sharpness * jnp.square(keys).sum(axis=-1, keepdims=True)


def _attend(logits: Float[Array, "K Q"], values: Float[Array, "K d"]) -> Float[Array, "Q d"]:
    gaps = logits - jax.lax.stop_gradient(logits.max(axis=0, keepdims=True))
    # Weights under e^-40 change nothing, and their products are denormals, which CPUs crawl on.
    weights = jnp.where(gaps < -40, 0, jnp.exp(gaps))
    total = jnp.matmul(values.T, weights, precision=product_precision())
    return (total / weights.sum(axis=0, keepdims=True)).T
