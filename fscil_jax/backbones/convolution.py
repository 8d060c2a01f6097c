"""A convolution whose CPU version avoids XLA's two slow cases. The numbers are the same.

XLA's CPU kernels leave half their vector lanes idle below 32 output channels, and compute a
kernel's gradient at a half to a third of the convolution's own speed. Accelerators are left alone.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Maps = Float[Array, "B H W channels"]
Kernel = Float[Array, "size size inputs outputs"]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FULL_LANES = 32
_PIXELS_IN_CACHE = 1024


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Pad by half the kernel on every side, as PyTorch does, and convolve."""
    return (_small_kernel if len(kernel) <= 3 else _plain)(x, kernel, stride)


def _plain(x: Maps, kernel: Kernel, stride: int) -> Maps:
    padding = [(len(kernel) // 2,) * 2] * 2  # "SAME" would shift a strided map by a pixel.
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


def _two_pixels_at_once(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Compute neighbouring pixels as extra channels of a 3x4 kernel at stride 2."""
    if (len(kernel), stride) != (3, 1) or kernel.shape[-1] >= _FULL_LANES or x.shape[2] % 2:
        return _plain(x, kernel, stride)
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
        cpu=partial(_two_pixels_at_once, stride=stride),
        default=partial(_plain, stride=stride),
    )


def _forward(x: Maps, kernel: Kernel, stride: int) -> tuple[Maps, tuple[Maps, Kernel]]:
    return _small_kernel(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: tuple[Maps, Kernel], cotangent: Maps) -> tuple[Maps, Kernel]:
    def by_transposing(x: Maps, kernel: Kernel, cotangent: Maps) -> tuple[Maps, Kernel]:
        return jax.vjp(partial(_plain, stride=stride), x, kernel)[1](cotangent)

    def on_cpu(x: Maps, kernel: Kernel, cotangent: Maps) -> tuple[Maps, Kernel]:
        if (len(kernel), stride) == (3, 1):
            to_x = _two_pixels_at_once(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), stride)
            product = _rows_by_columns
        else:
            to_x, _ = by_transposing(x, kernel, cotangent)
            product = partial(_windows_by_pixels, size=len(kernel), stride=stride)
        return to_x, _sum_in_cache(product, x, cotangent).reshape(kernel.shape).astype(x.dtype)

    return lax.platform_dependent(*inputs, cotangent, cpu=on_cpu, default=by_transposing)


_small_kernel.defvjp(_forward, _backward)


def _sum_in_cache(product: Callable[[Maps, Maps], Array], x: Maps, cotangent: Maps) -> Array:
    """Sum `product` over groups of images so small that its shifted copies stay in the cache."""
    fitting = max(1, _PIXELS_IN_CACHE // (cotangent.shape[1] * cotangent.shape[2]))
    group = max(size for size in range(1, fitting + 1) if len(x) % size == 0)

    def of_group(index: Array | int) -> Array:
        return product(*(lax.dynamic_slice_in_dim(a, index * group, group) for a in (x, cotangent)))

    zero = jnp.zeros(jax.eval_shape(of_group, 0).shape, jnp.float32)
    return lax.fori_loop(0, len(x) // group, lambda i, total: total + of_group(i), zero)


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
