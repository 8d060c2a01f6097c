"""grain pipelines. A batch is a pure function of its number, so a step count resumes a run."""

import gc
import io
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import grain
import jax
import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from fscil_jax.core import machine
from fscil_jax.core.console import progress, warn
from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator
from fscil_jax.data.augment import Transform
from fscil_jax.data.cache import RowCache, Spool
from fscil_jax.data.dataset import Decoded, Examples, Joined, Spooled
from fscil_jax.data.order import Order
from fscil_jax.data.views import View

T = TypeVar("T")
Batch = TypeVar("Batch", bound=Sized)

_MAX_DECODED_SIZE = 64  # Pixels. Up to here, decoding costs more than the training step.
_WORTH_WORKERS = 5000  # Images. Workers take seconds to start.
_COPIED_BYTES = 2**30  # Of decoded images, over all workers: each needs its own copy.


class RawImages(NamedTuple):
    pixels: UInt8[np.ndarray, "B H W 3"]
    jitter: Int[np.ndarray, "B 3"]


@dataclass(frozen=True)
class Loader:
    """Reads examples through a view. `workers=None` uses the cores that are spare."""

    view: View
    workers: int | None = 0

    @property
    def unaugmented(self) -> "Loader":
        return replace(self, view=self.view.model_copy(update={"augment": "none"}))

    def training_batches(
        self,
        examples: Examples,
        order: Order,
        steps: range,
        share: slice,
        transforms: tuple[Transform, ...] = (),
    ) -> Iterator[tuple[RawImages, Int[np.ndarray, " b"]]]:
        """This host's `share` of each step's augmented batch, and its labels.

        Rows take the `transforms` in turn, so that each of an image's views can have its own.
        """
        if self.view.crops and self.view.crop_from and len(steps) * order.rows > len(examples):
            return self._from_a_copy(examples, order, steps, share, transforms)

        def transformed(pixels: np.ndarray, step: int, row: int) -> np.ndarray:
            rng = generator(order.seed, "transform", step, row)
            return np.asarray(transforms[row % len(transforms)](Image.fromarray(pixels), rng))

        def read(step: int) -> tuple[RawImages, np.ndarray]:
            batch = examples[order[step]]
            pixels, jitter = self._augmented(batch, order.seed, step, share)
            if transforms:
                rows = zip(pixels, range(len(batch))[share], strict=True)
                pixels = np.stack([transformed(image, step, row) for image, row in rows])
            return RawImages(pixels, jitter), batch.labels[share]

        return self._prefetched(read, steps, examples, len(steps) * order.rows, bool(transforms))

    def single_pass(
        self, examples: Examples, batch_size: int, augment_seed: int | None = None
    ) -> Iterator[RawImages]:
        """Every example once, in order: as in testing, unless given a seed to augment with."""

        def read(start: int) -> RawImages:
            batch = examples[start : start + batch_size]
            if augment_seed is None:
                return RawImages(self._pixels(batch), np.zeros((len(batch), 3), np.int32))
            # Seeded by position, since the batch size varies with the devices.
            singles = (
                self._augmented(batch[i : i + 1], augment_seed, start + i)
                for i in range(len(batch))
            )
            return RawImages(*map(np.concatenate, zip(*singles, strict=True)))

        starts = range(0, len(examples), batch_size)
        return self._prefetched(read, starts, examples, len(examples))

    def preload(self, examples: Examples, cache: RowCache) -> Examples:
        """Meet any bad file now, not hours in; and keep small images decoded."""
        if self.is_decoded(examples):
            return examples
        if self.view.size <= _MAX_DECODED_SIZE and not self.view.crops:
            batches = (batch.pixels for batch in self.single_pass(examples, 256))
            pixels = cache.store(_counted(batches, "Reading images", len(examples)), len(examples))
            source = Decoded(pixels, self.view.size, viewed=True)
            return replace(examples, source=source, rows=np.arange(len(examples)))
        if not isinstance(examples.source, Decoded) and (faults := unreadable(examples)):
            raise UserError(faults[min(faults)])
        return examples

    def keep(self, examples: Examples) -> UInt8[np.ndarray, "k side side 3"]:
        """Pixels to store, no more of them than this view needs. `revive` undoes it."""
        if not self.view.crops or self.view.fit == "stretch":
            return self._pixels(examples)
        views = (self.view.with_margin(self._open(examples, row)) for row in examples.rows)
        return np.stack([np.asarray(view) for view in views])

    def revive(self, pixels: UInt8[np.ndarray, "k side side 3"], labels: np.ndarray) -> Examples:
        source = Decoded(pixels, pixels.shape[1], viewed=True)
        return Examples.of(source, labels, ["(kept)"] * len(labels))

    def _from_a_copy(
        self, examples: Examples, *how: Any
    ) -> Iterator[tuple[RawImages, Int[np.ndarray, " b"]]]:
        """Training batches from images that were shrunk once, into a format without compression."""

        def small(row: int) -> bytes:
            self.view.to_crop_from(self._open(examples, row)).save(file := io.BytesIO(), "PPM")
            return file.getvalue()

        with closing(Spool(each_row(small, examples, "Decoding images"))) as spool:
            source, rows = Spooled(spool, list(examples.ids)), np.arange(len(examples))
            loader = replace(self, view=self.view.model_copy(update={"crop_from": None}))
            yield from loader.training_batches(replace(examples, source=source, rows=rows), *how)

    def _open(self, examples: Examples, row: int) -> Image.Image:
        return self.view.at_depth(examples.source.open(row, least_side=self.view.least_side))

    def is_decoded(self, examples: Examples) -> bool:
        """Whether their pixels are taken as they are stored, and not through the view."""
        source = examples.source
        if isinstance(source, Joined):
            return all(map(self.is_decoded, source.parts))
        if not isinstance(source, Decoded) or source.size != self.view.size:
            return False
        return not self.view.crops and (source.viewed or self.view.fit == "stretch")

    def _pixels(self, batch: Examples) -> UInt8[np.ndarray, "B H W 3"]:
        if isinstance(batch.source, Decoded) and self.is_decoded(batch):
            return batch.source.pixels[batch.rows]
        if isinstance(batch.source, Joined):  # Its parts may or may not be decoded.
            pixels = np.empty((len(batch), self.view.size, self.view.size, 3), np.uint8)
            for inside, part in batch.source.divide(batch.rows):
                pixels[inside] = self._pixels(part)
            return pixels
        views = (self.view.for_testing(self._open(batch, row)) for row in batch.rows)
        return np.stack([np.asarray(view) for view in views])

    def _augmented(
        self, batch: Examples, seed: int, step: int, share: slice = slice(None)
    ) -> RawImages:
        jitter = self.view.draw_jitter(len(batch), generator(seed, "jitter", step))[share]
        if not self.view.crops:
            return RawImages(self._pixels(batch[share]), jitter)
        # An image's views lie side by side, and share one decoding.
        whole = lru_cache(1)(lambda row: self.view.for_cropping(self._open(batch, row)))
        crops = (
            self.view.random_crop(whole(batch.rows[i]), generator(seed, "crop", step, i))
            for i in range(len(batch))[share]
        )
        return RawImages(np.stack([np.asarray(crop) for crop in crops]), jitter)

    def _prefetched(
        self,
        read: Callable[[int], T],
        numbers: range,
        examples: Examples,
        image_count: int,
        transforms: bool = False,
    ) -> Iterator[T]:
        cores, decoded = machine.cores(), self.is_decoded(examples)
        workers = max(0, min(cores - 2, 32)) if self.workers is None else self.workers
        cheap = decoded and not transforms
        if cheap or (self.workers is None and image_count < _WORTH_WORKERS):
            workers = 0
        elif decoded:
            workers = min(workers, _COPIED_BYTES // (3 * self.view.size**2 * len(examples)))
        workers = min(workers, len(numbers))
        batch_bytes = 3 * self.view.size**2 * -(-image_count // max(1, len(numbers)))
        if workers and workers > (room := machine.most_workers(batch_bytes)):
            warn(
                f"Using {room} input workers and not {workers}, for lack of shared memory or of "
                "open files. "
                "Raise Docker's --shm-size, or ulimit -n."
            )
            workers = room
        # Pillow releases the interpreter lock, so threads serve where workers are not worth it.
        return prefetched(
            read, numbers, threads=1 if cheap or workers else min(cores, 8), workers=workers
        )


def prefetched(
    read: Callable[[int], T], numbers: range, *, threads: int = 1, workers: int = 0
) -> Iterator[T]:
    """`read(number)` for each number in order, computed a little ahead."""
    if not numbers:
        return
    dataset = grain.MapDataset.range(numbers.start, numbers.stop, numbers.step).map(read)
    stream = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    if workers:
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
        stream = stream.mp_prefetch(options, worker_init_fn=_follow_parent)
    iterator = iter(stream)
    try:
        # Out of the workers' shared memory, which a device could hold until Python has ended.
        yield from map(partial(jax.tree.map, np.array), iterator) if workers else iterator
    finally:
        iterator.close()
        if workers:  # grain's iterators hold more of it, and refer to one another.
            del iterator
            gc.collect()


def _follow_parent(worker: int, workers: int) -> None:
    """A worker ends with its parent, and not on a signal to the job: the run must save first."""

    def exit_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_after_parent, daemon=True).start()


def each_row(
    function: Callable[[int], T], examples: Examples, description: str, *, threaded: bool = True
) -> Iterator[T]:
    """`function` of each example's row in its store, with a progress bar."""

    def some(start: int) -> list[T]:
        return [function(row) for row in examples.rows[start : start + 32].tolist()]

    starts, threads = range(0, len(examples), 32), min(machine.cores(), 16)
    groups = prefetched(some, starts, threads=threads) if threaded else map(some, starts)
    return chain.from_iterable(_counted(groups, description, len(examples)))


def unreadable(examples: Examples) -> dict[int, str]:
    """By position, why an image does not decode. Every one is opened."""

    def fault(row: int) -> str | None:
        try:
            examples.source.open(row, least_side=1)
        except UserError as error:
            return str(error)
        return None

    return {at: why for at, why in enumerate(each_row(fault, examples, "Checking images")) if why}


def _counted(batches: Iterator[Batch], description: str, total: int) -> Iterator[Batch]:
    with progress(description, total, unit="image") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
