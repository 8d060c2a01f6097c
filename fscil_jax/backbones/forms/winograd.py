"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray 2016), for a CPU.

A tile `d` gives a block of outputs as `A ((G k G^T) * (B d B^T)) A^T`. Blocks of 2x2 take 16
products for 36, and round as the direct sum does. Blocks of 4x4 take 36 for 144, but their error
is ten times as large, so only gradients use them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fscil_jax.backbones.forms.plain import Kernel, Maps

Spread = Float[Array, "places inputs outputs"]


class Transforms(NamedTuple):
    """The matrices `A`, `B` and `G` for one size of block."""

    outputs: Float[np.ndarray, "block tile"]
    inputs: Float[np.ndarray, "tile tile"]
    kernel: Float[np.ndarray, "tile 3"]


BLOCKS_OF_2 = Transforms(
    np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32),
    np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32),
    np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2,
)
BLOCKS_OF_4 = Transforms(
    np.array(
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
        np.float32,
    ),
    np.array(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.float32,
    ),
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32)
    / 24,
)


def spread(kernel: Kernel) -> Spread:
    """Transform a kernel for `convolve` and `to_inputs`."""
    g = BLOCKS_OF_2.kernel
    return jnp.tensordot(np.kron(g, g), kernel.reshape(9, *kernel.shape[2:]), 1)


def convolve(x: Maps, kernel: Spread) -> Maps:
    a, b, _ = BLOCKS_OF_2
    return _filtered(x, kernel, a, b)


def to_inputs(cotangent: Maps, kernel: Spread) -> Maps:
    """Convolve with the mirrored kernel, which spreads to the same rows with the ends swapped."""
    (a, b, _), swapped = BLOCKS_OF_2, [3, 1, 2, 0]
    return _filtered(cotangent, kernel.mT, a[:, swapped], b[swapped])


def to_spread(x: Maps, cotangent: Maps, transforms: Transforms) -> Spread:
    """Give the gradient of the transformed kernel."""
    a, b, _ = transforms
    return _tiles(x, b, margin=1).mT @ _tiles(cotangent, a.T, margin=0)


def to_kernel(gradient: Spread, transforms: Transforms) -> Kernel:
    g = transforms.kernel
    return jnp.tensordot(np.kron(g, g).T, gradient, 1).reshape(3, 3, *gradient.shape[1:])


def _filtered(x: Maps, kernel: Spread, a: np.ndarray, b: np.ndarray) -> Maps:
    images, height, width, _ = x.shape
    down, across = -(-height // 2), -(-width // 2)
    products = (_tiles(x, b, margin=1) @ kernel).reshape(4, 4, images, down, across, -1)
    rows = lax.optimization_barrier(_mixed(a, list(products), axis=3))
    outputs = _mixed(a, list(rows), axis=4)
    return outputs.reshape(images, 2 * down, 2 * across, -1)[:, :height, :width]


def _tiles(x: Maps, transform: np.ndarray, margin: int) -> Float[Array, "places tiles channels"]:
    """`transform @ tile @ transform.T`, for each block with this margin around it."""
    size = transform.shape[1]
    block = size - 2 * margin
    sides = [(margin, margin + -side % block) for side in x.shape[1:3]]
    x = jnp.pad(x, [(0, 0), *sides, (0, 0)])
    for _ in range(2):  # Across, and then down: the new first axis moves that one to place 2.
        x = lax.optimization_barrier(x)  # Or XLA would compute it again for each use.
        end = x.shape[2] - size + 1
        parts = [lax.slice_in_dim(x, i, i + end, block, axis=2) for i in range(size)]
        x = _mixed(transform, parts, axis=0)
    return x.reshape(len(transform) ** 2, -1, x.shape[-1])


def _mixed(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """`matrix @ parts` along a new axis, as one elementwise pass."""
    shape = [-1 if place == axis else 1 for place in range(parts[0].ndim + 1)]
    terms = [
        c.reshape(shape) * jnp.expand_dims(p, axis) for c, p in zip(matrix.T, parts, strict=True)
    ]
    return sum(terms[1:], terms[0])
