"""How long `fscil data` takes, from the command to its last line, as the files grow tenfold."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.measuring import print_header, print_row

_IMAGES = {"train": 500, "test": 100}  # Of each class.


def seconds(classes: int) -> float:
    """On links to one image a class, which are quick to make."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "photos")
        for split, count in _IMAGES.items():
            for label in range(classes):
                (folder := root / split / f"class {label}").mkdir(parents=True)
                Image.effect_noise((32, 32), 50).save(first := folder / "0.png")
                for number in range(1, count):
                    (folder / f"{number}.png").hardlink_to(first)
        command = [sys.executable, "-m", "fscil_jax", "data", str(root), f"--sheet={scratch}/a.png"]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began


if __name__ == "__main__":
    print_header("Files", "Seconds")
    for classes in (100, 1000):
        print_row([f"{classes * sum(_IMAGES.values()):,}", seconds(classes)])
