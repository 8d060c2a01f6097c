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
_PIXELS_IN_CACHE = 2048
# From these sizes on, Winograd's fewer products outweigh its transforms.
_WIDE, _WIDE_FOR_GRADIENT, _MANY_PIXELS = 64, 32, 256
_LARGE_KERNEL = 256  # Channels. From here on, transforming it for blocks of 4 costs what they save.


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    if _suits_winograd(x, kernel, stride, _WIDE):
        return _map_in_cache(partial(winograd.convolve, kernel=winograd.spread(kernel)), x)
    if (len(kernel), stride) == (3, 1) and kernel.shape[-1] < _FULL_LANES and x.shape[2] % 2 == 0:
        return _two_pixels_at_once(x, kernel)
    return plain.convolve(x, kernel, stride)


def _to_inputs(x: Maps, kernel: Kernel, stride: int, cotangent: Maps) -> Maps:
    if _suits_winograd(x, kernel, stride, _WIDE):
        return _map_in_cache(partial(winograd.to_inputs, kernel=winograd.spread(kernel)), cotangent)
    if stride == 1:
        return convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), stride)
    return jax.vjp(lambda x: plain.convolve(x, kernel, stride), x)[1](cotangent)[0]


def _to_kernel(x: Maps, kernel: Kernel, stride: int, cotangent: Maps) -> Kernel:
    if _suits_winograd(x, kernel, stride, _WIDE_FOR_GRADIENT):
        large = min(kernel.shape[2:]) >= _LARGE_KERNEL
        transforms = winograd.BLOCKS_OF_2 if large else winograd.BLOCKS_OF_4
        spread = _sum_in_cache(partial(winograd.to_spread, transforms=transforms), x, cotangent)
        return winograd.to_kernel(spread, transforms)
    if (len(kernel), stride) == (3, 1):
        return _sum_in_cache(_rows_by_columns, x, cotangent)
    product = partial(_windows_by_pixels, size=len(kernel), stride=stride)
    return _sum_in_cache(product, x, cotangent).reshape(kernel.shape)


def _backward(stride: int, inputs: tuple[Maps, Kernel], cotangent: Maps) -> tuple[Maps, Kernel]:
    to_kernel = _to_kernel(*inputs, stride, cotangent).astype(cotangent.dtype)
    return _to_inputs(*inputs, stride, cotangent), to_kernel


convolve.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _backward)


def _suits_winograd(x: Maps, kernel: Kernel, stride: int, channels: int) -> bool:
    large = min(kernel.shape[2:]) >= channels and math.prod(x.shape[:3]) >= _MANY_PIXELS
    return large and (len(kernel), stride) == (3, 1)


def _two_pixels_at_once(x: Maps, kernel: Kernel) -> Maps:
    """Compute neighbouring pixels as extra channels of a 3x4 kernel at stride 2."""
    shifted = [jnp.pad(kernel, ((0, 0), shift, (0, 0), (0, 0))) for shift in ((0, 1), (1, 0))]
    pairs = lax.conv_general_dilated(
        x, jnp.concatenate(shifted, axis=-1), (1, 2), ((1, 1), (1, 1)), dimension_numbers=LAYOUT
    )
    return pairs.reshape(*x.shape[:3], -1)


def _map_in_cache(function: Callable[[Maps], Maps], x: Maps) -> Maps:
    """Apply `function` to groups of images so small that its intermediates stay in the cache."""
    groups = x.reshape(-1, _group_size(x), *x.shape[1:])
    return lax.map(function, groups).reshape(*x.shape[:3], -1).astype(x.dtype)


def _sum_in_cache(product: Callable[[Maps, Maps], Array], x: Maps, cotangent: Maps) -> Array:
    """Sum `product` over groups of images so small that its shifted copies stay in the cache."""
    group = _group_size(cotangent)

    def of_group(index: Array | int) -> Array:
        return product(*(lax.dynamic_slice_in_dim(a, index * group, group) for a in (x, cotangent)))

    zero = jnp.zeros(jax.eval_shape(of_group, 0).shape, jnp.float32)
    return lax.fori_loop(0, len(x) // group, lambda i, total: total + of_group(i), zero)


def _group_size(x: Maps) -> int:
    """The most images that divide the batch and fit in the cache, or else one."""
    fitting = max(1, _PIXELS_IN_CACHE // (x.shape[1] * x.shape[2]))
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
    windows = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    for axis in (2, 1):  # Columns first, so that the rows are copied in long runs.
        taps = [lax.slice_in_dim(windows, i, i + x.shape[axis], stride, axis) for i in range(size)]
        windows = jnp.concatenate(taps, axis=-1)
    return _over_pixels(windows, cotangent)


def _over_pixels(a: Maps, b: Maps) -> Float[Array, "a_channels b_channels"]:
    flat = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    return jnp.einsum("pi,po->io", *flat, preferred_element_type=jnp.float32)


FORMS = Forms(convolve=convolve, pooled_sum=winners.pooled_sum)
