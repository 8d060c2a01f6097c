"""Passing images through the backbone, and not doing so twice."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from fscil_jax.backbones import Backbone, Features
from fscil_jax.console import progress
from fscil_jax.data.cache import RowCache, Rows
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import Loader, RawImages
from fscil_jax.interface.method import Tree
from fscil_jax.training import devices, pixels
from fscil_jax.training.partition import backbone_variables


class CachedFeatures:
    """Stored features. Each image is one row: its patches, then its pooled feature."""

    def __init__(self, rows: Rows, count: int) -> None:
        self._rows, self._count = rows, count

    def __getitem__(self, positions: Int[np.ndarray, " B"]) -> Features:
        rows: Any = self._rows[positions]  # NumPy's arrays serve as JAX's.
        return Features(rows[:, :-1], rows[:, -1])

    def batches(self, size: int) -> Iterator[Features]:
        for start in range(0, self._count, size):
            yield self[np.arange(start, min(start + size, self._count))]


class Extractor:
    """Compiles the backbone once, and keeps features while its parameters stay the same."""

    def __init__(
        self, backbone: Backbone, loader: Loader, cache: RowCache, *, mirror: bool = False
    ) -> None:
        def embed(variables: Tree, pictures: RawImages) -> Features:
            see: Any = partial(backbone.apply, variables, train=False)
            images = pixels.prepare(pictures, loader.view)
            return see(images).with_mirrored(see(images[:, :, ::-1])) if mirror else see(images)

        # On a CPU larger batches are no faster, and one photo would pay for a whole batch.
        per_device = (
            128 if devices.accelerated() else max(1, min(32, 320**2 // loader.view.size**2))
        )
        self._embed = devices.data_parallel(embed, per_device)
        self._batch_size = per_device * devices.local_count()
        self._loader, self._cache = loader, cache
        self._source: list[np.ndarray] = []
        self._placed: Tree = {}
        self._tables: dict[Examples, CachedFeatures] = {}

    def sibling(self) -> "Extractor":
        """One for other weights: it shares the compiled backbone, and keeps its own features."""
        other = copy.copy(self)
        other._source, other._tables = [], {}
        return other

    def stream(
        self, params: Tree, examples: Examples, augment_seed: int | None = None
    ) -> Iterator[Features]:
        placed = self._adopt(params)
        with progress("Extracting features", len(examples), unit="image") as bar:
            for pictures in self._loader.single_pass(examples, self._batch_size, augment_seed):
                yield self._embed(placed, pictures)
                bar.update(len(pictures.pixels))

    def cached(self, params: Tree, examples: Examples) -> CachedFeatures:
        self._adopt(params)
        if examples not in self._tables:
            rows = (
                np.concatenate([f.patches, f.pooled[:, None]], axis=1)
                for f in self.stream(params, examples)
            )
            self._tables[examples] = CachedFeatures(
                self._cache.store(rows, len(examples)), len(examples)
            )
        return self._tables[examples]

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Forget, on leaving, the features that were first extracted inside."""
        before = set(self._tables)
        try:
            yield
        finally:
            self._tables = {key: table for key, table in self._tables.items() if key in before}

    def _adopt(self, params: Tree) -> Tree:
        variables = backbone_variables(params)
        leaves = jax.tree.leaves(variables)
        pairs = zip(leaves, self._source, strict=False)
        if not (self._source and all(a is b or np.array_equal(a, b) for a, b in pairs)):
            self._placed, self._tables = devices.place(variables), {}
        self._source = leaves
        return self._placed
