"""Data that a small network learns in seconds, and that an untrained one finds hard.

A class is a pair of textures, one above the other in either order. The colours are random, and
outweigh the textures in untrained features. Novel classes are new pairs of the same textures.
"""

import numpy as np
from jaxtyping import UInt8

from fscil_jax.core.seeds import generator
from fscil_jax.data.dataset import Decoded, Examples
from fscil_jax.data.protocol import Task

SESSIONS = (
    ((0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (0, 5), (0, 3), (1, 4)),
    ((0, 2), (3, 5)),
    ((2, 5), (0, 4)),
)
_BASE_IMAGES, _SHOTS, _TEST_IMAGES = 24, 5, 16


def tasks(size: int) -> list[Task]:
    made, first = [], 0
    for index, pairs in enumerate(SESSIONS):
        parts = []
        for split, count in (("train", _SHOTS if index else _BASE_IMAGES), ("test", _TEST_IMAGES)):
            rng = generator(0, "textures", split, index)
            pixels = np.stack([draw(pair, size, rng) for pair in pairs for _ in range(count)])
            labels = first + np.repeat(np.arange(len(pairs)), count)
            ids = [f"{split}_{index}_{row}" for row in range(len(labels))]
            parts.append(Examples.of(Decoded(pixels, size), labels, ids))
        made.append(Task(tuple(f"{a} and {b}" for a, b in pairs), *parts))
        first += len(pairs)
    return made


def draw(
    pair: tuple[int, int], size: int, rng: np.random.Generator
) -> UInt8[np.ndarray, "size size 3"]:
    y, x = np.indices((size, size)) + rng.integers(4, size=(2, 1, 1))
    textures = np.array([y, x, x + y, y // 2, x // 2, x // 2 + y // 2]) % 2 - 0.5
    above, below = textures[rng.permutation(pair)]
    pattern = np.concatenate([above[: size // 2], below[size // 2 :]])
    image = rng.uniform(50, 205, 3) + 60 * pattern[..., None] + rng.normal(0, 4, (size, size, 3))
    return image.clip(0, 255).astype(np.uint8)
