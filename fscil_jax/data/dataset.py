"""Labelled images, whatever they are stored in."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from PIL import Image

from fscil_jax.data import images
from fscil_jax.data.cache import Rows, Spool


class ImageStore:
    """Images by row. A subclass defines either method, and the other follows."""

    ids: Sequence[str]  # To name a damaged one, where `open` follows from `encoded`.

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        """Upright RGB. To save time it may be shrunk, but to no less than `least_side`."""
        return images.decode(io.BytesIO(self.encoded(row)), self.ids[row], least_side=least_side)

    def encoded(self, row: int) -> bytes:
        """An image file's contents that decode to the same pixels."""
        return images.as_png(self.open(row))


@dataclass(frozen=True)
class Listed(ImageStore):
    """Paths, PIL images or arrays, each decoded when asked for."""

    items: Sequence[images.ImageLike]

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        return images.load(self.items[row], least_side=least_side)

    def encoded(self, row: int) -> bytes:
        item = self.items[row]
        return images.read_bytes(item) if isinstance(item, str) else super().encoded(row)


@dataclass(frozen=True)
class Decoded(ImageStore):
    """RGB pixels of one size, so that a whole batch is one look-up."""

    pixels: np.ndarray | Rows
    size: int
    viewed: bool = False  # Already resized and cropped as for testing.

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        return Image.fromarray(self.pixels[np.array([row])][0])


@dataclass(frozen=True)
class Spooled(ImageStore):
    """Image files' contents, for a source that cannot give one row cheaply."""

    files: Spool
    ids: Sequence[str]

    def encoded(self, row: int) -> bytes:
        return self.files[row]


@dataclass(frozen=True)
class Joined(ImageStore):
    """Several sets of examples, whose rows are numbered on from one to the next."""

    parts: tuple["Examples", ...]

    def divide(self, rows: Int[np.ndarray, " k"]) -> Iterator[tuple[np.ndarray, "Examples"]]:
        """For each part that has some of `rows`: which of them, and those examples."""
        first = 0
        for part in self.parts:
            if (inside := (rows >= first) & (rows < first + len(part))).any():
                yield inside, part[rows[inside] - first]
            first += len(part)

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        ((_, found),) = self.divide(np.array([row]))
        return found.source.open(found.rows[0], least_side=least_side)


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images. They have a length, and can be indexed by a slice or an array of positions.

    Attributes:
        labels: Each image's class, numbered across all sessions.
        ids: Each image's name, which is the same wherever the data is kept.
    """

    source: ImageStore
    rows: Int[np.ndarray, " k"]
    labels: Int[np.ndarray, " k"]
    ids: np.ndarray

    @classmethod
    def of(
        cls, source: ImageStore, labels: Sequence[int] | np.ndarray, ids: Sequence[str]
    ) -> "Examples":
        return cls(source, np.arange(len(ids)), np.asarray(labels, np.int32), np.array(ids, object))

    @classmethod
    def joined(cls, *parts: "Examples") -> "Examples":
        """Give these sets of examples as one."""
        labels = np.concatenate([part.labels for part in parts])
        return cls.of(Joined(parts), labels, [name for part in parts for name in part.ids])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Examples":
        return replace(self, rows=self.rows[which], labels=self.labels[which], ids=self.ids[which])

    def in_order(self) -> "Examples":
        """By class, then by id, so that nothing depends on the order of storage."""
        return self[np.lexsort((self.ids, self.labels))]

    def positions_by_class(self) -> dict[int, Int[np.ndarray, " k"]]:
        """Give a dict from each label to the positions of its examples."""
        order = np.argsort(self.labels, kind="stable")
        labels, starts = np.unique(self.labels[order], return_index=True)
        return dict(zip(labels.tolist(), np.split(order, starts)[1:], strict=True))

    def class_sizes(self) -> Counter[int]:
        return Counter(self.labels.tolist())

    def class_means(self, values: Float[ArrayLike, "k d"]) -> Float[np.ndarray, "classes d"]:
        """Average `values`, which have one row an example, by class in the order of the labels."""
        rows = np.asarray(values)
        return np.stack([rows[group].mean(axis=0) for group in self.positions_by_class().values()])


@dataclass(frozen=True)
class Dataset:
    """Labels index `class_names`. `test` is None for data that came without a split."""

    class_names: tuple[str, ...]
    train: Examples
    test: Examples | None
    layout: str = ""  # How it was read, in words.
