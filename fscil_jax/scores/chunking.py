"""Bounding the memory of row-wise computations, gradients included."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

RowFunction = Callable[[Array], Array]

MAX_ELEMENTS = 2**26  # Of the largest intermediate array: 256 MB in float32.


def in_chunks(
    function: RowFunction, rows: Float[Array, "R ..."], *, elements_per_row: int
) -> Float[Array, "R ..."]:
    """`function(rows)`, a chunk at a time if its intermediates would exceed `MAX_ELEMENTS`."""
    chunks = -(-len(rows) // max(1, MAX_ELEMENTS // elements_per_row))
    if chunks <= 1:
        return function(rows)
    # Recomputing in the backward pass keeps one chunk's intermediates alive, not all of them.
    results = jax.lax.map(jax.checkpoint(function), split_rows(rows, chunks))
    return join_rows(results, len(rows))


def split_rows(rows: Float[Array, "R ..."], parts: int) -> Float[Array, "parts r ..."]:
    """Equal parts, the last padded with zeros."""
    padding = [(0, -len(rows) % parts)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(parts, -1, *rows.shape[1:])


def join_rows(parts: Float[Array, "parts r ..."], count: int) -> Float[Array, "count ..."]:
    """Undo `split_rows`."""
    return parts.reshape(-1, *parts.shape[2:])[:count]
