"""Images of unequal sizes, decoded once into a temporary file that input workers share."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from PIL import Image

from fscil_jax.core.paths import temporary_space
from fscil_jax.data import images


@dataclass(frozen=True)
class Shrunk:
    """`places` has each image's first byte in the file, its width and its height."""

    path: str
    places: Int[np.ndarray, "k 3"]

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        start, width, height = self.places[row].tolist()
        with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123
            pixels = os.pread(file.fileno(), 3 * width * height, start)
        return Image.frombytes("RGB", (width, height), pixels)

    def encoded(self, row: int) -> bytes:
        return images.as_png(self.open(row))


@contextmanager
def stored(pictures: Iterable[Image.Image]) -> Iterator[Shrunk]:
    with tempfile.NamedTemporaryFile(prefix="fscil-crops-") as file:
        places = []
        with temporary_space():
            for picture in pictures:
                places.append((file.tell(), *picture.size))
                file.write(picture.tobytes())
            file.flush()
        yield Shrunk(file.name, np.array(places))
