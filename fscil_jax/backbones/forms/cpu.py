"""Forms for a CPU.

XLA's CPU kernels leave half their vector lanes idle below 32 output channels, take no shortcut on
wide layers, and compute a kernel's gradient at a half to a third of the convolution's own speed.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fscil_jax.backbones.forms import plain, winners, winograd
from fscil_jax.backbones.forms.plain import LAYOUT, Forms, Kernel, Maps

_FULL_LANES = 32
_PIXELS_IN_CACHE = 1024
# From these sizes on, Winograd's fewer products outweigh its transforms.
_WIDE, _WIDE_FOR_GRADIENT, _MANY_PIXELS = 64, 256, 256


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    if (len(kernel), stride) == (3, 1):
        if _suits_winograd(x, kernel, _WIDE):
            groups = x.reshape(-1, _group_size(x, 2 * _PIXELS_IN_CACHE), *x.shape[1:])
            y = lax.map(partial(winograd.convolve, kernel=winograd.spread(kernel)), groups)
            return y.reshape(*x.shape[:3], -1).astype(x.dtype)
        if kernel.shape[-1] < _FULL_LANES and x.shape[2] % 2 == 0:
            return _two_pixels_at_once(x, kernel)
    return plain.convolve(x, kernel, stride)


def _suits_winograd(x: Maps, kernel: Kernel, channels: int) -> bool:
    return min(kernel.shape[2:]) >= channels and math.prod(x.shape[:3]) >= _MANY_PIXELS


def _two_pixels_at_once(x: Maps, kernel: Kernel) -> Maps:
    """Compute neighbouring pixels as extra channels of a 3x4 kernel at stride 2."""
    shifted = [jnp.pad(kernel, ((0, 0), shift, (0, 0), (0, 0))) for shift in ((0, 1), (1, 0))]
    pairs = lax.conv_general_dilated(
        x, jnp.concatenate(shifted, axis=-1), (1, 2), ((1, 1), (1, 1)), dimension_numbers=LAYOUT
    )
    return pairs.reshape(*x.shape[:3], -1)


def _backward(stride: int, inputs: tuple[Maps, Kernel], cotangent: Maps) -> tuple[Maps, Kernel]:
    x, kernel = inputs
    if (len(kernel), stride) != (3, 1):
        (to_x,) = jax.vjp(lambda x: plain.convolve(x, kernel, stride), x)[1](cotangent)
        product = partial(_windows_by_pixels, size=len(kernel), stride=stride)
        to_kernel = _sum_in_cache(product, x, cotangent).reshape(kernel.shape)
    else:
        to_x = convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), stride)
        if _suits_winograd(x, kernel, _WIDE_FOR_GRADIENT):
            to_kernel = winograd.gathered(_sum_in_cache(winograd.spread_gradient, x, cotangent))
        else:
            to_kernel = _sum_in_cache(_rows_by_columns, x, cotangent)
    return to_x, to_kernel.astype(x.dtype)


convolve.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _backward)


def _sum_in_cache(product: Callable[[Maps, Maps], Array], x: Maps, cotangent: Maps) -> Array:
    """Sum `product` over groups of images so small that its shifted copies stay in the cache."""
    group = _group_size(cotangent, _PIXELS_IN_CACHE)

    def of_group(index: Array | int) -> Array:
        return product(*(lax.dynamic_slice_in_dim(a, index * group, group) for a in (x, cotangent)))

    zero = jnp.zeros(jax.eval_shape(of_group, 0).shape, jnp.float32)
    return lax.fori_loop(0, len(x) // group, lambda i, total: total + of_group(i), zero)


def _group_size(x: Maps, pixels: int) -> int:
    """The most images that divide the batch and have at most so many pixels, or else one."""
    fitting = max(1, pixels // (x.shape[1] * x.shape[2]))
    return max(size for size in range(1, fitting + 1) if len(x) % size == 0)


def _rows_by_columns(x: Maps, cotangent: Maps) -> Kernel:
    """A 3x3 kernel's gradient as one product: x shifted by row, the cotangent by column."""
    _, height, width, inputs = x.shape
    tall = jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)))
    wide = jnp.pad(cotangent, ((0, 0), (0, 0), (1, 1), (0, 0)))
    rows = jnp.concatenate([tall[:, i : i + height] for i in (0, 1, 2)], axis=-1)
    columns = jnp.concatenate([wide[:, :, j : j + width] for j in (2, 1, 0)], axis=-1)
    return _over_pixels(rows, columns).reshape(3, inputs, 3, -1).swapaxes(1, 2)


def _windows_by_pixels(x: Maps, cotangent: Maps, size: int, stride: int) -> Array:
    """Any kernel's gradient as one product: each window of x with its output's cotangent."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    taps = [
        lax.slice(
            padded,
            (0, i, j, 0),
            (len(x), i + height, j + width, x.shape[-1]),
            (1, stride, stride, 1),
        )
        for i in range(size)
        for j in range(size)
    ]
    return _over_pixels(jnp.concatenate(taps, axis=-1), cotangent)


def _over_pixels(a: Maps, b: Maps) -> Float[Array, "a_channels b_channels"]:
    flat = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    return jnp.einsum("pi,po->io", *flat, preferred_element_type=jnp.float32)


FORMS = Forms(convolve=convolve, pooled_sum=winners.pooled_sum)
