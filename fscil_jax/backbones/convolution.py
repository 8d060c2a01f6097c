"""A convolution with faster CPU versions, equal up to rounding. Accelerators are left alone.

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

from fscil_jax.backbones import winograd
from fscil_jax.backbones.portability import is_portable
from fscil_jax.backbones.winograd import Maps

Kernel = Float[Array, "size size inputs outputs"]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FULL_LANES = 32
_PIXELS_IN_CACHE = 1024
# From these sizes on, Winograd's fewer products outweigh its transforms.
_WIDE, _WIDE_FOR_GRADIENT, _MANY_PIXELS = 64, 256, 256


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Pad by half the kernel on every side, as PyTorch does, and convolve."""
    return (_plain if is_portable() or len(kernel) > 3 else _small_kernel)(x, kernel, stride)


def _plain(x: Maps, kernel: Kernel, stride: int) -> Maps:
    padding = [(len(kernel) // 2,) * 2] * 2  # "SAME" would shift a strided map by a pixel.
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


def _on_cpu(x: Maps, kernel: Kernel, stride: int) -> Maps:
    if (len(kernel), stride) == (3, 1):
        if _suits_winograd(x, kernel, _WIDE):
            groups = x.reshape(-1, _group_size(x, 2 * _PIXELS_IN_CACHE), *x.shape[1:])
            y = lax.map(partial(winograd.convolve, kernel=winograd.spread(kernel)), groups)
            return y.reshape(*x.shape[:3], -1).astype(x.dtype)
        if kernel.shape[-1] < _FULL_LANES and x.shape[2] % 2 == 0:
            return _two_pixels_at_once(x, kernel)
    return _plain(x, kernel, stride)


def _suits_winograd(x: Maps, kernel: Kernel, channels: int) -> bool:
    return min(kernel.shape[2:]) >= channels and math.prod(x.shape[:3]) >= _MANY_PIXELS


def _two_pixels_at_once(x: Maps, kernel: Kernel) -> Maps:
    """Compute neighbouring pixels as extra channels of a 3x4 kernel at stride 2."""
    shifted = [jnp.pad(kernel, ((0, 0), shift, (0, 0), (0, 0))) for shift in ((0, 1), (1, 0))]
    pairs = lax.conv_general_dilated(
        x, jnp.concatenate(shifted, axis=-1), (1, 2), ((1, 1), (1, 1)), dimension_numbers=_LAYOUT
    )
    return pairs.reshape(*x.shape[:3], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _small_kernel(x: Maps, kernel: Kernel, stride: int) -> Maps:
    return lax.platform_dependent(
        x,
        kernel,
        cpu=partial(_on_cpu, stride=stride),
        default=partial(_plain, stride=stride),
    )


def _forward(x: Maps, kernel: Kernel, stride: int) -> tuple[Maps, tuple[Maps, Kernel]]:
    return _small_kernel(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: tuple[Maps, Kernel], cotangent: Maps) -> tuple[Maps, Kernel]:
    def by_transposing(x: Maps, kernel: Kernel, cotangent: Maps) -> tuple[Maps, Kernel]:
        return jax.vjp(partial(_plain, stride=stride), x, kernel)[1](cotangent)

    def on_cpu(x: Maps, kernel: Kernel, cotangent: Maps) -> tuple[Maps, Kernel]:
        if (len(kernel), stride) != (3, 1):
            to_x, _ = by_transposing(x, kernel, cotangent)
            product = partial(_windows_by_pixels, size=len(kernel), stride=stride)
            to_kernel = _sum_in_cache(product, x, cotangent).reshape(kernel.shape)
        else:
            to_x = _on_cpu(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), stride)
            if _suits_winograd(x, kernel, _WIDE_FOR_GRADIENT):
                to_kernel = winograd.gathered(_sum_in_cache(winograd.spread_gradient, x, cotangent))
            else:
                to_kernel = _sum_in_cache(_rows_by_columns, x, cotangent)
        return to_x, to_kernel.astype(x.dtype)

    return lax.platform_dependent(*inputs, cotangent, cpu=on_cpu, default=by_transposing)


_small_kernel.defvjp(_forward, _backward)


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
