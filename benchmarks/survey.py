"""The processor time to plan a folder, find its copies and identify it, as the files grow."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import print_header, print_row
from fscil_jax.data.identity import content_fingerprint
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data

_IMAGES = {"train": 500, "test": 100}  # Of each class.


def seconds(classes: int) -> float:
    """On distinct PNG files of 32 px, all of which the run uses."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root:
        for split, count in _IMAGES.items():
            for label in range(classes):
                (folder := Path(root, split, f"class {label}")).mkdir(parents=True)
                for number, pixels in enumerate(rng.integers(64, size=(count, 32, 32, 3))):
                    Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        os.sync()  # Only a small folder would otherwise be read from the page cache.
        for file in Path(root).rglob("*.png"):
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.process_time()
        content_fingerprint(make_plan(Data(path=root), Protocol(sessions=0), 0).tasks)
        return time.process_time() - began


if __name__ == "__main__":
    print_header("Files", "Seconds")
    for classes in map(int, sys.argv[1:] or (100, 1000)):
        print_row([f"{classes * sum(_IMAGES.values()):,}", seconds(classes)])
