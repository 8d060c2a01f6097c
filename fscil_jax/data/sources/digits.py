"""The demo's data: three handwritten digits on a canvas, a class being the set of three.

The digits are Alpaydin and Kaynak's (UCI, CC BY 4.0), as shipped with scikit-learn.
"""

from itertools import combinations

import numpy as np
from jaxtyping import Int, UInt8

from fscil_jax.core.seeds import generator
from fscil_jax.data.dataset import Dataset, Decoded, Examples

CANVAS, DIGIT = 32, 8
_CLASSES, _TRAIN_PER_CLASS, _TEST_PER_CLASS = 100, 160, 30


def make(seed: int) -> Dataset:
    """Training and test images are written with different handwriting samples."""
    sets = digit_sets(seed)
    names = tuple("".join(map(str, digits)) for digits in sets)
    splits = []
    for split, per_class in (("train", _TRAIN_PER_CLASS), ("test", _TEST_PER_CLASS)):
        labels = np.repeat(np.arange(len(sets)), per_class)
        pixels, _ = draw(sets[labels], split, seed)
        ids = [f"{split}_{seed}_{row:05d}" for row in range(len(labels))]
        splits.append(Examples.of(Decoded(pixels, CANVAS), labels, ids))
    return Dataset(names, splits[0], splits[1], "generated digits")


def digit_sets(seed: int) -> Int[np.ndarray, "classes 3"]:
    return generator(seed, "digit sets").permutation(list(combinations(range(10), 3)))[:_CLASSES]


def draw(
    digits: Int[np.ndarray, "B 3"], split: str, seed: int
) -> tuple[UInt8[np.ndarray, "B 32 32 3"], Int[np.ndarray, "B 3 2"]]:
    """The images, and the top-left corner of each digit."""
    rng = generator(seed, "digit images", split)
    samples = handwriting(split)
    corners = _corners_without_overlap(len(digits), rng)
    canvases = np.zeros((len(digits), CANVAS, CANVAS), np.uint8)
    for canvas, its_digits, its_corners in zip(canvases, digits, corners, strict=True):
        for digit, (top, left) in zip(its_digits, its_corners, strict=True):
            sample = samples[digit][rng.integers(len(samples[digit]))]
            canvas[top : top + DIGIT, left : left + DIGIT] = sample
    return np.repeat(canvases[..., None], 3, axis=-1), corners


def handwriting(split: str) -> list[UInt8[np.ndarray, "samples 8 8"]]:
    """Each digit's samples: every fourth one for testing, the others for training."""
    from sklearn.datasets import load_digits  # Slow to import, and only the demo needs it.

    data = load_digits()
    ink = np.rint(data.images * 255 / 16).astype(np.uint8)
    in_split = (np.arange(len(ink)) % 4 == 0) == (split == "test")
    return [ink[in_split & (data.target == digit)] for digit in range(10)]


def _corners_without_overlap(count: int, rng: np.random.Generator) -> Int[np.ndarray, "B 3 2"]:
    corners = np.zeros((count, 3, 2), int)
    while (clash := abs(corners - np.roll(corners, 1, axis=1)).max(2).min(1) < DIGIT).any():
        corners[clash] = rng.integers(CANVAS - DIGIT + 1, size=(clash.sum(), 3, 2))
    return corners
