"""`fused.py`, with CIFAR's AutoAugment and Cutout in C++ too. It first checks them against Pillow.

The chances are the library's, but a batch draws them from one generator.
"""

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fused
import numpy as np
from PIL import Image

from fscil_jax.core.seeds import generator
from fscil_jax.data import pipeline
from fscil_jax.data.augment import policies, simple

KINDS = {"colour": 3, "contrast": 4, "sharpness": 5, "autocontrast": 6, "equalise": 7}
ROWS = [row for pair in policies._PAIRS["cifar"] for row in pair]
CHANCES = np.reshape([float(row[1]) for row in ROWS], (-1, 2))
CHOICES = [(name, sign * int(size) / 9) for name, _, size in ROWS for sign in (1, -1)]
CHOICES.append(("identity", 0))


def _described(name: str, strength: float) -> tuple[int, float, np.ndarray]:
    """Pillow itself shows where each pixel goes, or what each level becomes."""
    places = np.arange(1024)
    probe = np.uint8([places % 256, places // 256, 0 * places]).T.reshape(32, 32, 3)
    after = np.int32(policies.OPERATIONS[name](Image.fromarray(probe), strength)).reshape(-1, 3).T
    if name.startswith(("shear", "shift", "rotate")):
        return 1, 0, np.where(after[2], -1, after[0] + 256 * after[1])
    return KINDS.get(name, 2 * (name != "identity")), 1 + 0.9 * strength, after[0]


def augmented(pixels: np.ndarray, chosen: np.ndarray, centres: np.ndarray) -> np.ndarray:
    pixels = pixels.copy()
    pointers = [ctypes.c_void_p(a.ctypes.data) for a in (pixels, chosen, centres, *DESCRIBED)]
    LIBRARY.augment(pointers[0], ctypes.c_long(len(pixels)), *pointers[1:])
    return pixels


def drawn(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    pairs = rng.integers(len(CHANCES), size=count)
    chosen = 4 * pairs[:, None] + [0, 2] + rng.integers(2, size=(count, 2))
    applied = rng.random((count, 2)) < CHANCES[pairs]
    return np.where(applied, chosen, len(CHOICES) - 1), rng.integers(32, size=(count, 2))


def check(pixels: np.ndarray) -> None:
    chosen, _ = drawn(len(pixels), np.random.default_rng(0))
    centres = np.array([np.random.default_rng(n).integers((32, 32)) for n in range(len(pixels))])
    for n, ours in enumerate(augmented(pixels, chosen, centres)):
        image = Image.fromarray(pixels[n])
        for name, strength in (CHOICES[i] for i in chosen[n]):
            image = policies.OPERATIONS[name](image, strength)
        np.testing.assert_array_equal(ours, simple.Cutout()(image, np.random.default_rng(n)))


def _batches(
    loader: pipeline.Loader, examples: Any, order: Any, steps: range, share: slice, how: Any = ()
) -> Iterator[Any]:
    assert [chain.transforms for chain in how] == [(policies.AutoAugment(), simple.Cutout())], how
    check(loader._pixels(examples[::6]))
    plain = _library_batches(loader, examples, order, steps, share)
    for step, (raw, labels) in zip(steps, plain, strict=True):
        draws = drawn(len(labels), generator(order.seed, "transform", step))
        yield raw._replace(pixels=augmented(raw.pixels, *draws)), labels


if __name__ == "__main__":
    source = Path(__file__).resolve().with_suffix(".cc")
    flags = *fused.FLAGS.split(), "-O3", "-ffp-contract=off"
    subprocess.run(["g++", *flags, source, "-o", source.with_name("libaugment.so")], check=True)
    LIBRARY = ctypes.CDLL(source.with_name("libaugment.so"))
    kinds, factors, tables = zip(*(_described(*choice) for choice in CHOICES), strict=True)
    DESCRIBED = np.int32(kinds), np.float32(factors), np.int32(tables)
    _library_batches, pipeline.Loader.training_batches = pipeline.Loader.training_batches, _batches
    fused.install()
    sys.exit(fused.main())
