"""Passing images through the backbone, and not doing so twice."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int

from fscil_jax.backbones import Features
from fscil_jax.core.console import progress
from fscil_jax.core.errors import UserError
from fscil_jax.data.cache import RowCache, Rows
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import Loader, RawImages
from fscil_jax.data.views import View
from fscil_jax.interface import FeatureStream, Network, Tree
from fscil_jax.interface.network import Embed, averaged
from fscil_jax.training import devices, partition, pixels


@dataclass(frozen=True)
class CachedFeatures:
    """Each image is one row: its patches, if they were kept, then its pooled feature."""

    rows: Rows
    count: int
    patch_shape: tuple[int, ...]

    def __getitem__(self, positions: Int[np.ndarray, " B"]) -> Features:
        parts: Any = np.split(self.rows[positions], [math.prod(self.patch_shape)], axis=1)
        return Features(parts[0].reshape(len(positions), *self.patch_shape), parts[1])

    def batches(self, size: int) -> Iterator[Features]:
        for start in range(0, self.count, size):
            yield self[np.arange(start, min(start + size, self.count))]


@dataclass(kw_only=True, eq=False)
class Extractor:
    """Compiles `embed` once, and keeps features while the `paths` that it reads stay the same."""

    embed: Embed
    paths: tuple[str, ...]
    network: Network
    loader: Loader
    cache: RowCache
    compiled: Any = None
    per_device: int | None = None

    def __post_init__(self) -> None:
        # On a CPU larger batches are no faster, and one photo would pay for a whole batch.
        on_a_cpu = max(1, min(32, 320**2 // self.loader.view.size**2))
        per_device = self.per_device or (128 if devices.accelerated() else on_a_cpu)
        extract = partial(_extract, self.embed, self.network, self.loader.view)
        self.compiled = self.compiled or devices.data_parallel(extract, per_device)
        self._batch_size = per_device * devices.local_count()
        self._source: partition.Leaves = {}
        self._placed: Tree = {}
        self._kept: dict[Examples, CachedFeatures] = {}
        self._derived: dict[Any, Extractor] = {}

    def averaging(self, mirrors: bool, blends: bool) -> "Extractor":
        """One that averages with the mirror image, or over the backbone's last stage."""
        if not (mirrors or blends):
            return self
        other = replace(self, embed=averaged(self.embed, mirrors, blends), compiled=None)
        return self._derived.setdefault((mirrors, blends), other)

    def suited_to(self, examples: Examples) -> "Extractor":
        """For a lone image on a CPU, one with a program that does not pad it to a whole batch."""
        if len(examples) != 1 or devices.accelerated():
            return self
        return self._derived.setdefault(1, replace(self, compiled=None, per_device=1))

    def sibling(self, name: str = "") -> "Extractor":
        """One for the weights of this name. It shares the program, and keeps its own features."""
        return self._derived.setdefault(name, replace(self))

    def stream(
        self, params: Tree, examples: Examples, augment_seed: int | None = None
    ) -> Iterator[Features]:
        placed = self._adopt(params)
        with progress("Extracting features", len(examples), unit="image") as bar:
            for raw in self.loader.single_pass(examples, self._batch_size, augment_seed):
                yield self.compiled(placed, raw)
                bar.update(len(raw.pixels))

    def cached(self, params: Tree, examples: Examples, *, patches: bool = True) -> CachedFeatures:
        """Without `patches`, each image may have none."""
        self._adopt(params)
        if examples not in self._kept or (patches and not self._kept[examples].patch_shape[0]):
            self._kept[examples] = self._stored(
                self.stream(params, examples), len(examples), patches
            )
        return self._kept[examples]

    def holds(self, examples: Examples) -> bool:
        return examples in self._kept and bool(self._kept[examples].patch_shape[0])

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Forget, on leaving, the features that were first extracted inside."""
        before = set(self._kept)
        try:
            yield
        finally:
            self._kept = {key: features for key, features in self._kept.items() if key in before}

    def _stored(self, batches: Iterator[Features], count: int, patches: bool) -> CachedFeatures:
        shape: tuple[int, ...] = ()

        def as_rows(features: Features) -> np.ndarray:
            nonlocal shape
            kept = features.patches[:, : None if patches else 0]
            shape = kept.shape[1:]
            return np.hstack([kept.reshape(len(kept), -1), features.pooled])

        rows = self.cache.store(map(as_rows, batches), count)
        return CachedFeatures(rows, count, shape)

    def _adopt(self, params: Tree) -> Tree:
        leaves, old = partition.split(params, self.paths)[0], self._source
        same = (
            leaf is old[path] or np.array_equal(leaf, old[path]) for path, leaf in leaves.items()
        )
        if not (self._placed and leaves.keys() == old.keys() and all(same)):
            self._placed, self._kept = devices.place(partition.merge(leaves)), {}
        self._source = leaves
        return self._placed


def _extract(
    embed: Embed, network: Network, preprocessing: View, params: Tree, raw: RawImages
) -> Features:
    features = embed(params, replace(network), pixels.prepare(raw, preprocessing))
    if not isinstance(features, Features):
        raise UserError(f"Method.embed must return Features, not {type(features).__name__}.")
    return features


def with_labels(batches: Iterator[Features], examples: Examples) -> FeatureStream:
    start = 0
    for batch in batches:
        yield batch, examples.labels[start : start + len(batch.pooled)]
        start += len(batch.pooled)
