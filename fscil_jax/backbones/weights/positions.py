"""Fitting a transformer to an image size."""

import math
from functools import reduce

import numpy as np
from jaxtyping import Float

from fscil_jax.backbones.weights.files import Tensors
from fscil_jax.backbones.weights.matching import Shape, Slot
from fscil_jax.core.errors import UserError


def require_multiple(image_size: int, step: int) -> None:
    if image_size % step:
        raise UserError(
            f"This backbone needs a view.size that is a multiple of {step}, not {image_size}."
        )


def positions_slot(name: str, tensors: Tensors, shape: Shape, class_tokens: int = 1) -> Slot:
    """A table for a square of any size will do."""
    found = np.shape(tensors.get(name, 0))
    patches = found[1] - class_tokens if len(found) == 3 else 0
    square = patches > 0 and math.isqrt(patches) ** 2 == patches
    expected = (1, found[1], shape[2]) if square else shape
    return Slot(name, expected, lambda table: _resized(table, shape[1], class_tokens))


def _resized(
    positions: Float[np.ndarray, "1 m d"], tokens: int, class_tokens: int
) -> Float[np.ndarray, "1 tokens d"]:
    """A ViT's position table for another image size, interpolated as PyTorch's bicubic does."""
    leading, grid = np.split(positions, [class_tokens], axis=1)
    old, new = math.isqrt(grid.shape[1]), math.isqrt(tokens - class_tokens)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t, a = abs(centres[:, None] - taps), -0.75  # `jax.image.resize` has a = -0.5.
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    grid, taps = grid.reshape(old, old, -1), taps.clip(0, old - 1)
    for _ in range(2):  # Down, then across. BLAS would round differently on each processor.
        terms = (weights[:, tap, None, None] * grid[taps[:, tap]] for tap in range(4))
        grid = reduce(np.add, terms).swapaxes(0, 1)
    return np.concatenate([leading, grid.reshape(1, new**2, -1)], axis=1, dtype=np.float32)
