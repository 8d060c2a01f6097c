"""The two kinds of max-pooling, each in a form that trains well and one that ONNX can hold."""

from functools import partial, reduce

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from fscil_jax.backbones.forms.plain import Maps
from fscil_jax.backbones.portability import is_portable


def overlapping_max(x: Maps) -> Maps:
    """3x3 windows at stride 2, padded by one."""
    if not is_portable():
        return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    # Mapping over images would give a window more axes than ONNX Runtime's pooling takes.
    for axis in (1, 2):
        part, size = partial(lax.slice_in_dim, axis=axis), x.shape[axis]
        # Repeating the edges changes no maximum, and the converter cannot pad.
        wider = jnp.concatenate([part(x, 0, 1), x, part(x, size - 1, size)], axis)
        x = reduce(jnp.maximum, (part(wider, start, start + size, 2) for start in range(3)))
    return x


def halve(x: Maps) -> Maps:
    """2x2 windows, by reshaping, whose gradient is far cheaper than `max_pool`'s on a CPU.

    It selects, because the gradient of `max` looks for inputs equal to the output. Where XLA
    recomputes them with other rounding, it finds none and gives NaN.
    """
    images, height, width, depth = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(images, height // 2, 2, width // 2, 2, depth)
    if is_portable():  # The converter has no `unstack`.
        return x.max(axis=(2, 4))
    for axis in (4, 2):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(second > first, second, first)
    return x
