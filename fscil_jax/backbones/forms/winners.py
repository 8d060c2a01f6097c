"""Max-pooling that finds each window's winner first, for CPUs and GPUs alike.

Batch norm's scaling and its gradient then run on the winners alone, a quarter of the pixels. The
pooling's own gradient becomes an elementwise pass, where XLA's is a scatter.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int8

from fscil_jax.backbones.forms import plain
from fscil_jax.backbones.forms.plain import Channels, Maps, Scaled

Places = Int8[Array, "B h w channels"]  # Within each window, in reading order.


def pooled_sum(
    terms: Sequence[Scaled],
    size: int,
    dtype: DTypeLike,
    affine: Callable[[Maps, Channels, Channels], Maps] = plain.affine,
) -> Maps:
    places = _best_places(lax.stop_gradient(terms), size)
    winners = (
        affine(_taken(maps, places, size, maps.shape, dtype), gain, shift)
        for maps, gain, shift in terms
    )
    return reduce(jnp.add, winners).astype(dtype)


def _windows(x: Maps, size: int, outside: float) -> list[Maps]:
    """For each place in a window, that pixel of every window."""
    x = jnp.pad(x, [(0, 0), *[(size - 2, size - 2)] * 2, (0, 0)], constant_values=outside)
    images, height, width, depth = x.shape
    return [
        lax.slice(
            x,
            (0, row, column, 0),
            (images, height - size + row + 1, width - size + column + 1, depth),
            (1, 2, 2, 1),
        )
        for row, column in np.ndindex(size, size)
    ]


def _best_places(terms: Sequence[Scaled], size: int) -> Places:
    """The first of equals wins, as in the definition. A channel's shift cannot change the order."""
    best, *others = _windows(reduce(jnp.add, (t.maps * t.gain for t in terms)), size, -np.inf)
    places = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, start=1):
        places, best = jnp.where(other > best, place, places), jnp.maximum(best, other)
    return places


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _taken(x: Maps, places: Places, size: int, shape: tuple[int, ...], dtype: DTypeLike) -> Maps:
    taken, *others = _windows(x.astype(dtype), size, 0)
    for place, other in enumerate(others, start=1):
        taken = jnp.where(places == place, other, taken)
    # Stored, and in the convolution's type. Otherwise the gradient would read all of `x` again.
    return lax.optimization_barrier(taken).astype(x.dtype)


def _returned(
    size: int, shape: tuple[int, ...], dtype: DTypeLike, places: Places, cotangent: Maps
) -> tuple[Maps, None]:
    """Each 2x2 block of pixels collects from the windows that overlap it: one, or else four."""
    images, height, width, depth = cotangent.shape
    overlap, parts = size - 2, []
    margin = [(0, 0), (0, overlap), (0, overlap), (0, 0)]
    places, cotangent = jnp.pad(places, margin), jnp.pad(cotangent, margin)
    for down, across in product(range(overlap + 1), repeat=2):
        window = np.s_[:, down : down + height, None, across : across + width, None]
        row = lax.broadcasted_iota(jnp.int8, (1, 1, 2, 1, 2, 1), 2) + overlap - 2 * down
        column = lax.broadcasted_iota(jnp.int8, (1, 1, 2, 1, 2, 1), 4) + overlap - 2 * across
        place = jnp.where((row < 0) | (column < 0), -1, row * size + column)
        parts.append(jnp.where(places[window] == place, cotangent[window], 0))
    blocks = reduce(jnp.add, parts).reshape(images, 2 * height, 2 * width, depth)
    # An odd side has a pixel that no 2x2 window covers, or one fewer than the 3x3 windows do.
    edges = [(0, want - have, 0) for want, have in zip(shape, blocks.shape, strict=True)]
    return lax.pad(blocks, jnp.zeros((), blocks.dtype), edges), None


_taken.defvjp(lambda x, places, *fixed: (_taken(x, places, *fixed), places), _returned)
