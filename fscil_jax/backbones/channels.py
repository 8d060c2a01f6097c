"""Batch norm's sums over a map, taken in pairs: a GPU spends two launches on each separate one."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Maps = Float[Array, "B H W channels"]
Channels = Float[Array, " channels"]


@jax.custom_vjp
def moments(y: Maps) -> Float[Array, "2 channels"]:
    """Each channel's mean and mean square."""
    return jnp.stack(sums(y, y)) / math.prod(y.shape[:3])


@jax.custom_vjp
def affine(y: Maps, gain: Channels, shift: Channels) -> Maps:
    return y * gain + shift


def _moments_backward(y: Maps, cotangent: Float[Array, "2 channels"]) -> tuple[Maps]:
    to_mean, to_square = cotangent / math.prod(y.shape[:3])
    return (y * (2 * to_square) + to_mean,)


def _affine_backward(
    kept: tuple[Maps, Channels], cotangent: Maps
) -> tuple[Maps, Channels, Channels]:
    y, gain = kept
    to_shift, to_gain = sums(cotangent, y)
    return cotangent * gain, to_gain, to_shift


moments.defvjp(lambda y: (moments(y), y), _moments_backward)
affine.defvjp(lambda y, gain, shift: (affine(y, gain, shift), (y, gain)), _affine_backward)


def sums(x: Maps, factor: Maps) -> tuple[Channels, Channels]:
    """Each channel's sum of `x`, and of `x * factor`."""

    def separately(a: Maps, b: Maps) -> tuple[Channels, Channels]:
        return a.sum(axis=(0, 1, 2)), b.sum(axis=(0, 1, 2))

    def as_one(a: Maps, b: Maps) -> tuple[Channels, Channels]:
        zero = jnp.zeros((), a.dtype)
        return lax.reduce((a, b), (zero, zero), lambda s, t: (s[0] + t[0], s[1] + t[1]), (0, 1, 2))

    return lax.platform_dependent(x, x * factor, cuda=as_one, default=separately)
