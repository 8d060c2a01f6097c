"""3x3 convolutions by Winograd's F(2x2, 3x3) (Lavin and Gray 2016), for wide layers on a CPU.

A 4x4 tile `d` gives the 2x2 outputs `A ((G k G^T) * (B d B^T)) A^T`: 16 products for 36. Every
coefficient is 0, ±1 or ±1/2, so the rounding error is that of the direct sum.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fscil_jax.backbones.forms.plain import Kernel, Maps

Spread = Float[Array, "16 inputs outputs"]

_B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2


def spread(kernel: Kernel) -> Spread:
    return jnp.tensordot(np.kron(_G, _G), kernel.reshape(9, *kernel.shape[2:]), 1)


def gathered(gradient: Spread) -> Kernel:
    """The transpose of `spread`."""
    return jnp.tensordot(np.kron(_G, _G).T, gradient, 1).reshape(3, 3, *gradient.shape[1:])


def convolve(x: Maps, kernel: Spread) -> Maps:
    images, height, width, _ = x.shape
    down, across = -(-height // 2), -(-width // 2)
    products = (_tiles(x, _B, margin=1) @ kernel).reshape(4, 4, images, down, across, -1)
    rows = lax.optimization_barrier(_mixed(_A, list(products), axis=3))
    outputs = _mixed(_A, list(rows), axis=4)
    return outputs.reshape(images, 2 * down, 2 * across, -1)[:, :height, :width]


def spread_gradient(x: Maps, cotangent: Maps) -> Spread:
    return _tiles(x, _B, margin=1).mT @ _tiles(cotangent, _A.T, margin=0)


def _tiles(x: Maps, transform: np.ndarray, margin: int) -> Float[Array, "16 tiles channels"]:
    """`transform @ tile @ transform.T`, for each 2x2 block with this margin around it."""
    sides = [(margin, margin + side % 2) for side in x.shape[1:3]]
    x = jnp.pad(x, [(0, 0), *sides, (0, 0)])
    size = transform.shape[1]
    for _ in range(2):  # Across, and then down: the new first axis moves that one to place 2.
        x = lax.optimization_barrier(x)  # Or XLA would compute it again for each use.
        end = x.shape[2] - size + 1
        x = _mixed(transform, [lax.slice_in_dim(x, i, i + end, 2, axis=2) for i in range(size)], 0)
    return x.reshape(16, -1, x.shape[-1])


def _mixed(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """`matrix @ parts` along a new axis, as one elementwise pass."""
    shape = [-1 if place == axis else 1 for place in range(parts[0].ndim + 1)]
    terms = [
        c.reshape(shape) * jnp.expand_dims(p, axis) for c, p in zip(matrix.T, parts, strict=True)
    ]
    return sum(terms[1:], terms[0])
