"""Passing images through the backbone, and not doing so twice."""

import io
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from fscil_jax.backbones import Features
from fscil_jax.core import digests
from fscil_jax.core.console import progress
from fscil_jax.core.errors import UserError
from fscil_jax.data.cache import RowCache, Rows
from fscil_jax.data.contents import feature_keys
from fscil_jax.data.dataset import Examples
from fscil_jax.data.feature_cache import FeatureCache
from fscil_jax.data.pipeline import Loader, RawImages
from fscil_jax.data.views import View
from fscil_jax.interface import FeatureStream, Network, Tree
from fscil_jax.interface.network import Embed, averaged
from fscil_jax.training import devices, memory, partition, pixels

_READ_AT_ONCE = 64  # Images.


@dataclass(frozen=True)
class Reading:
    """What takes the place of an image's patches. Its pooled feature always stays.

    Attributes:
        name: a word, then all else that `function` depends on. Without one, only the pooled feature
            goes to disk.
    """

    name: str | None
    function: Callable[[Features], Float[Any, "B m D"]]

    def __call__(self, features: Features) -> Features:
        return Features._make(
            np.asarray(part, np.float32) for part in (self.function(features), features.pooled)
        )


POOLED = Reading("pooled", lambda features: features.pooled[:, None][:, :0])
PATCHES = Reading("patches", lambda features: features.patches)
PATCHES_ONCE = replace(PATCHES, name=None)


@dataclass(frozen=True)
class CachedFeatures:
    """Each image is one row: what the reading leaves of its patches, then its pooled feature."""

    rows: Rows
    count: int
    patch_shape: tuple[int, ...]
    reading: Reading

    def __getitem__(self, positions: Int[np.ndarray, " B"]) -> Features:
        parts: Any = np.split(self.rows[positions], [math.prod(self.patch_shape)], axis=1)
        return Features(parts[0].reshape(len(positions), *self.patch_shape), parts[1])

    def batches(self, size: int) -> Iterator[Features]:
        for start in range(0, self.count, size):
            yield self[np.arange(start, min(start + size, self.count))]


class _Shelf:
    """The rows on disk of some images, by position. `table` gives the table for a name."""

    def __init__(
        self,
        disk: FeatureCache,
        table: Callable[[str], str],
        reading: Reading,
        examples: Examples,
        loader: Loader,
    ) -> None:
        self._disk, self._reading, self._examples, self._loader = disk, reading, examples, loader
        self._pooled, self._own = table("pooled"), table(reading.name or "pooled")
        self._keys = feature_keys(examples, loader)

    def get(self, positions: range) -> dict[int, Features]:
        keys = {at: self._keys[at] for at in positions}
        pooled: Any = self._disk.get(self._pooled, [*keys.values()]) if self._reading.name else {}
        if self._reading is POOLED:
            own = {key: row[None][:0] for key, row in pooled.items()}
        else:
            own = self._disk.get(self._own, [*pooled])
        return {at: Features(own[key], pooled[key]) for at, key in keys.items() if key in own}

    def put(self, positions: Int[np.ndarray, " B"], batch: Features) -> None:
        keys = [self._keys[at] for at in positions]
        if keys != feature_keys(self._examples[positions], self._loader, afresh=True):
            return  # A file has been replaced since it was identified.
        for table, rows in ({self._own: batch.patches} | {self._pooled: batch.pooled}).items():
            # Rows that cannot all stay would only push one another out.
            if rows[0].nbytes * len(self._keys) <= self._disk.table_limit:
                known = self._disk.get(table, keys)  # Earlier runs' results rest on these.
                pairs = zip(keys, np.asarray(rows), strict=True)
                self._disk.put(table, {key: row for key, row in pairs if key not in known})


@dataclass
class _Weights:
    """A run that finds all its features on disk never places them on the devices."""

    leaves: partition.Leaves

    @cached_property
    def placed(self) -> Tree:
        return devices.place(partition.merge(self.leaves))

    @cached_property
    def digest(self) -> str:
        return digests.of_arrays(self.leaves)


@dataclass(kw_only=True, eq=False)
class Extractor:
    """Compiles `embed` once, and keeps features while the `paths` that it reads stay the same.

    Attributes:
        disk: where features are shared with other runs, if they are.
        key: stands for all that decides a feature, beside the image and the weights.
    """

    embed: Embed
    paths: tuple[str, ...]
    network: Network
    loader: Loader
    cache: RowCache
    disk: FeatureCache | None = None
    key: str = ""
    compiled: Any = None
    per_device: int | None = None

    def __post_init__(self) -> None:
        # On a CPU larger batches are no faster, and one photo would pay for a whole batch.
        on_a_cpu = max(1, min(32, 320**2 // self.loader.view.size**2))
        per_device = self.per_device or (128 if devices.accelerated() else on_a_cpu)
        extract = partial(_extract, self.embed, self.network, self.loader.view)
        self.compiled = self.compiled or devices.data_parallel(extract, per_device)
        self.batch_size = per_device * devices.local_count()
        self._weights = _Weights({})
        self._kept: dict[Examples, CachedFeatures] = {}
        self._derived: dict[Any, Extractor] = {}

    def averaging(self, mirrors: bool, blends: bool) -> "Extractor":
        """One that averages with the mirror image, or over the backbone's last stage."""
        if not (mirrors or blends):
            return self
        embed, key = (
            averaged(self.embed, mirrors, blends),
            digests.of_json(self.key, mirrors, blends),
        )
        other = replace(self, embed=embed, key=key, compiled=None)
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
        """Whole features from the backbone itself. Nothing is looked up or kept."""
        placed = self._adopt(params).placed
        with progress("Extracting features", len(examples), unit="image") as bar:
            for raw in self.loader.single_pass(examples, self.batch_size, augment_seed):
                features = self.compiled(placed, raw)
                bar.update(len(raw.pixels))
                yield features

    def read(self, params: Tree, examples: Examples, reading: Reading) -> Iterator[Features]:
        """From the disk, as far as they are there. The others are extracted, and put there."""
        self._adopt(params)
        if not self.disk:
            yield from map(reading, self._whole(params, examples, np.arange(len(examples))))
            return
        shelves = partial(_Shelf, self.disk, self._table, reading, loader=self.loader)
        for sample, kept in [*self._kept.items()]:
            if kept.reading is PATCHES_ONCE and reading.name:  # `fitted` has just passed these.
                own = shelves(sample)
                for at, batch in enumerate(self._kept.pop(sample).batches(self.batch_size)):
                    own.put(at * self.batch_size + np.arange(len(batch.pooled)), reading(batch))
        shelf = shelves(examples)

        def extracted(positions: Int[np.ndarray, " k"]) -> Generator[Features]:
            for batch in map(reading, self._whole(params, examples, positions)):
                done, positions = np.split(positions, [len(batch.pooled)])
                shelf.put(done, batch)
                yield from map(Features._make, zip(*batch, strict=True))

        everyone = range(len(examples))
        blocks = [everyone[at : at + _READ_AT_ONCE] for at in everyone[::_READ_AT_ONCE]]
        stored = {at for block in blocks for at in shelf.get(block)}
        with closing(extracted(np.setdiff1d(everyone, list(stored)))) as fresh:
            for block in blocks:
                rows = shelf.get(block) | {at: next(fresh) for at in block if at not in stored}
                if evicted := [at for at in block if at not in rows]:
                    rows.update(zip(evicted, extracted(np.array(evicted)), strict=True))
                yield Features._make(map(np.stack, zip(*(rows[at] for at in block), strict=True)))

    def fitted(
        self, params: Tree, examples: Examples, fit: Callable[[Iterator[Features]], Tree], name: str
    ) -> Tree:
        """`fit` of their whole features, kept on disk under a `name` for all else that it reads."""
        if not self.disk:
            return fit(self.read(params, examples, PATCHES_ONCE))

        def compute() -> Tree:
            if not self.cache.has_room(
                len(examples) * memory.size_of(self.network.summary.features)
            ):
                return fit(self.read(params, examples, PATCHES_ONCE))
            return fit(self.cached(params, examples, PATCHES_ONCE).batches(_READ_AT_ONCE))

        return self.remembered(examples, compute, f"basis {name} {self._adopt(params).digest}")

    def remembered(self, examples: Examples, compute: Callable[[], Tree], name: str) -> Tree:
        """Arrays that depend only on these images in this order, the `key` and the `name`."""
        if not self.disk:
            return compute()
        images = feature_keys(examples, self.loader)
        table, key = f"sets-{self.key}", digests.of_json(name, b"".join(images).hex()).encode()
        if key not in (found := self.disk.get(table, [key])):
            np.savez(file := io.BytesIO(), **compute())  # One row is there whole or not at all.
            found = {key: np.frombuffer(file.getvalue(), np.uint8)}
            if images == feature_keys(examples, self.loader, afresh=True):
                self.disk.put(table, found)
        return dict(np.load(io.BytesIO(found[key].tobytes())))

    def cached(
        self, params: Tree, examples: Examples, reading: Reading = PATCHES
    ) -> CachedFeatures:
        """Kept by this process too, and in any order. `POOLED` may get whole patches."""
        self._adopt(params)
        kept = self._kept.get(examples)
        serving = (reading.name, PATCHES.name) if reading is POOLED else (reading.name,)
        if kept and kept.reading.name in serving:
            return kept
        shape: tuple[int, ...] = ()

        def as_rows(features: Features) -> np.ndarray:
            nonlocal shape
            shape = features.patches.shape[1:]
            return np.hstack([features.patches.reshape(len(features.pooled), -1), features.pooled])

        rows = self.cache.store(map(as_rows, self.read(params, examples, reading)), len(examples))
        self._kept[examples] = CachedFeatures(rows, len(examples), shape, reading)
        return self._kept[examples]

    def holds(self, examples: Examples) -> bool:
        return examples in self._kept and self._kept[examples].reading is PATCHES

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Forget, on leaving, the features that were first extracted inside."""
        before = set(self._kept)
        try:
            yield
        finally:
            self._kept = {key: features for key, features in self._kept.items() if key in before}

    def _whole(
        self, params: Tree, examples: Examples, positions: Int[np.ndarray, " k"]
    ) -> Iterator[Features]:
        self._adopt(params)
        if not self.holds(examples):
            return self.stream(params, examples[positions])
        kept, size = self._kept[examples], self.batch_size
        return (kept[positions[at : at + size]] for at in range(0, len(positions), size))

    def _table(self, name: str) -> str:
        return f"{name.split()[0]}-{digests.of_json(self.key, self._weights.digest, name)}"

    def _adopt(self, params: Tree) -> _Weights:
        leaves, old = partition.split(params, self.paths)[0], self._weights.leaves
        same = (
            leaf is old[path] or np.array_equal(leaf, old[path]) for path, leaf in leaves.items()
        )
        if not (leaves.keys() == old.keys() and all(same)):
            self._weights, self._kept = _Weights(leaves), {}
        self._weights.leaves = leaves
        return self._weights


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
