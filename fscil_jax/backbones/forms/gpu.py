"""Forms for a GPU, where a step is bound by cuDNN's narrow kernels, by memory and by launches."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fscil_jax.backbones.forms import plain, winners
from fscil_jax.backbones.forms.plain import LAYOUT, Channels, Forms, Kernel, Maps

_FULL_WIDTH = 64  # Output channels. cuDNN's kernels for 16 and 32 are slow.


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    (_, height, width, _), (size, _, inputs, outputs) = x.shape, kernel.shape
    if x.dtype == jnp.bfloat16:  # Both rewritings add products, which only tensor cores can spare.
        if (size, stride) == (3, 1) and outputs in (16, 32) and width * outputs % _FULL_WIDTH == 0:
            return packed(x, kernel)
        if (size, stride, inputs) == (7, 2, 3) and height % 2 == width % 2 == 0:
            return stem(x, kernel)
    return plain.convolve(x, kernel, stride)


def packed(x: Maps, kernel: Kernel) -> Maps:
    """Compute a narrow 3x3 layer as a wide one, whose pixels are runs of neighbouring pixels."""
    run = _FULL_WIDTH // kernel.shape[-1]
    # Three runs lie under the wide kernel. Each pixel of the middle one reads three pixels.
    for_each_pixel = [
        jnp.pad(kernel, [(0, 0), (run - 1 + pixel, 2 * run - 2 - pixel), (0, 0), (0, 0)])
        for pixel in range(run)
    ]
    wide = jnp.concatenate(for_each_pixel, axis=-1).reshape(3, 3, -1, _FULL_WIDTH)
    runs = x.reshape(*x.shape[:2], -1, wide.shape[2])
    return plain.convolve(runs, wide, 1).reshape(*x.shape[:3], -1)


def stem(x: Maps, kernel: Kernel) -> Maps:
    """Compute a 7x7 layer at stride 2 as a 4x4 one, whose pixels are 2x2 blocks of pixels."""

    def in_blocks(maps: Maps) -> Maps:
        count, height, width, _ = maps.shape
        blocks = maps.reshape(count, height // 2, 2, width // 2, 6).swapaxes(2, 3)
        blocks = blocks.reshape(count, height // 2, width // 2, 12)
        return jnp.pad(blocks, [(0, 0), (0, 0), (0, 0), (0, 4)])  # Tensor cores take eights.

    # An empty row and column make the kernel 8x8.
    filters = jnp.pad(jnp.moveaxis(kernel, -1, 0), [(0, 0), (0, 1), (0, 1), (0, 0)])
    blocks = in_blocks(jnp.pad(x, [(0, 0), (3, 3), (3, 3), (0, 0)]))
    kernel = jnp.moveaxis(in_blocks(filters), 0, -1)
    return lax.conv_general_dilated(blocks, kernel, (1, 1), "VALID", dimension_numbers=LAYOUT)


def _sums(x: Maps, factor: Maps) -> tuple[Channels, Channels]:
    """Sum `x` and `x * factor` by channel in one reduction, as each takes two launches."""
    zero = jnp.zeros((), x.dtype)
    return lax.reduce(
        (x, x * factor), (zero, zero), lambda s, t: (s[0] + t[0], s[1] + t[1]), (0, 1, 2)
    )


@jax.custom_vjp
def moments(y: Maps) -> Float[Array, "2 channels"]:
    return jnp.stack(_sums(y, y)) / math.prod(y.shape[:3])


@jax.custom_vjp
def affine(y: Maps, gain: Channels, shift: Channels) -> Maps:
    return plain.affine(y, gain, shift)


def _moments_backward(y: Maps, cotangent: Float[Array, "2 channels"]) -> tuple[Maps]:
    to_mean, to_square = cotangent / math.prod(y.shape[:3])
    return (y * (2 * to_square) + to_mean,)


def _affine_backward(
    kept: tuple[Maps, Channels], cotangent: Maps
) -> tuple[Maps, Channels, Channels]:
    y, gain = kept
    to_shift, to_gain = _sums(cotangent, y)
    return cotangent * gain, to_gain, to_shift


moments.defvjp(lambda y: (moments(y), y), _moments_backward)
affine.defvjp(lambda y, gain, shift: (affine(y, gain, shift), (y, gain)), _affine_backward)

FORMS = Forms(convolve, moments, affine, partial(winners.pooled_sum, affine=affine))
