"""The operations of a convolutional backbone, as defined. Every other form must equal these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Maps = Float[Array, "B H W channels"]
Kernel = Float[Array, "size size inputs outputs"]
Channels = Float[Array, " channels"]

LAYOUT = ("NHWC", "HWIO", "NHWC")


class Scaled(NamedTuple):
    """The float32 maps `maps * gain + shift`, not yet computed."""

    maps: Maps
    gain: Channels
    shift: Channels


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Pad by half the kernel on every side, as PyTorch does, and convolve."""
    padding = [(len(kernel) // 2,) * 2] * 2  # "SAME" would shift a strided map by a pixel.
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT)


def moments(y: Maps) -> Float[Array, "2 channels"]:
    """Give each channel's mean and mean square."""
    return jnp.stack([y.mean(axis=(0, 1, 2)), jnp.square(y).mean(axis=(0, 1, 2))])


def affine(y: Maps, gain: Channels, shift: Channels) -> Maps:
    return y * gain + shift


def pooled_sum(terms: Sequence[Scaled], size: int, dtype: DTypeLike) -> Maps:
    """Add the terms, and max-pool at stride 2: in 2x2 windows, or in 3x3 ones padded by a pixel."""
    total = sum((affine(*term) for term in terms[1:]), affine(*terms[0])).astype(dtype)
    return nn.max_pool(total, (size, size), (2, 2), [(size - 2, size - 2)] * 2)


class Forms(NamedTuple):
    """One way to compute each operation. The defaults are the definitions."""

    convolve: Callable[[Maps, Kernel, int], Maps] = convolve
    moments: Callable[[Maps], Float[Array, "2 channels"]] = moments
    affine: Callable[[Maps, Channels, Channels], Maps] = affine
    pooled_sum: Callable[[Sequence[Scaled], int, DTypeLike], Maps] = pooled_sum
