"""Fitting a transformer to an image size."""

import math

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


def positions_slot(name: str, tensors: Tensors, shape: Shape) -> Slot:
    """A table for a square of any size will do."""
    found = np.shape(tensors.get(name, 0))
    square = len(found) == 3 and found[1] > 1 and math.isqrt(found[1] - 1) ** 2 == found[1] - 1
    expected = (1, found[1], shape[2]) if square else shape
    return Slot(name, expected, lambda table: _resized(table, shape[1]))


def _resized(
    positions: Float[np.ndarray, "1 1+m d"], tokens: int
) -> Float[np.ndarray, "1 tokens d"]:
    """A ViT's position table for another image size, interpolated as PyTorch's bicubic does."""
    old, new = math.isqrt(positions.shape[1] - 1), math.isqrt(tokens - 1)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t, a = abs(centres[:, None] - taps), -0.75  # `jax.image.resize` has a = -0.5.
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])
    grid = np.einsum(
        "ri,cj,ijd->rcd", matrix, matrix, positions[0, 1:].reshape(old, old, -1), optimize=True
    )
    return np.concatenate([positions[:, :1], grid.reshape(1, new**2, -1)], axis=1, dtype=np.float32)
