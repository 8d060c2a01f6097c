"""What a data source is."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from etils import epath

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.registry import REGISTRY, wrong_signature
from fscil_jax.data.dataset import Dataset, Examples, ImageStore, Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.sources.entries import canonical
from fscil_jax.data.sources.layout import Layout


class Sample(NamedTuple):
    """One labelled image.

    Attributes:
        image: A path, a PIL image or a uint8 array. Paths are opened when needed, so use them for
            large data.
        label: A name or a whole number. Classes are in their sorted order.
        split: `"train"` or `"test"`. If no sample is for testing, `data.test_fraction` of each
            class is held out.
        id: Its name in the run folder, by default its number.
    """

    image: ImageLike
    label: str | int
    split: Literal["train", "test"] | None = None
    id: str | None = None


def _breach(part: type["DataSource"]) -> str | None:
    if part.samples is DataSource.samples and part.open is DataSource.open:
        return f"{part.__name__} does not define samples"
    return wrong_signature(part, DataSource, "samples")


@REGISTRY.base_class("data source", _breach)
class DataSource(Options):
    """A data source reads a data set. It must define `samples`.

    Attributes:
        needs_path: If false, `path` is None unless the user sets `data.path`.
    """

    needs_path: ClassVar[bool] = True  # If not, it gets None unless `data.path` is set.

    def samples(self, path: Path | None) -> Iterable[Sample]:
        """Yield each `Sample`, in the same order each time.

        `path` is `data.path`, by default `$FSCIL_DATA/NAME`.
        """
        raise NotImplementedError

    def open(self, location: epath.Path | None, seed: int, layout: Layout) -> Dataset:
        path = location if location is None or paths.is_remote(location) else Path(location)
        name = f"The data source {type(self).__name__}"
        return assemble(list(self.samples(path)), name, name.replace("The", "the", 1))


def assemble(
    samples: list[Sample],
    source: str,
    layout: str,
    names: Sequence[str] | None = None,
    store: ImageStore | None = None,
) -> Dataset:
    """Classes are in the order of their numbers, or else of their labels. `names` are by number.

    The images are the samples' own, unless a `store` has them in the same order.
    """
    if fault := _fault(samples):
        raise UserError(f"{source} {fault}.")
    labels = [canonical(str(sample.label)) for sample in samples]
    numbered = not any(isinstance(sample.label, str) for sample in samples)
    classes = sorted(set(labels), key=int if numbered else str)
    number = {name: index for index, name in enumerate(classes)}
    if names and numbered:
        if int(classes[0]) < 0 or int(classes[-1]) >= len(names):
            raise UserError(
                f"{source} has {len(names)} class names, for labels from {classes[0]} to "
                f"{classes[-1]}."
            )
        counts = Counter(names)  # ImageNet has two classes named crane.
        classes = [
            canonical(f"{name} ({c})" if counts[name := names[int(c)]] > 1 else str(name))
            for c in classes
        ]
    images = [os.fspath(s.image) if isinstance(s.image, os.PathLike) else s.image for s in samples]
    numbers = [number[label] for label in labels]
    examples = Examples.of(store or Listed(images), numbers, _ids(samples))
    tested = np.array([sample.split == "test" for sample in samples])
    return Dataset(
        tuple(classes), examples[~tested], examples[tested] if tested.any() else None, layout
    )


def _fault(samples: list[Sample]) -> str | None:
    if not samples:
        return "gave no samples"
    if wrong := [sample for sample in samples if not isinstance(sample, Sample)]:
        return f"must give Sample(image, label), not {type(wrong[0]).__name__}"
    if wrong := [s for s in samples if not isinstance(s.label, str | int | np.integer)]:
        return f"must give text or whole numbers as labels, not {type(wrong[0].label).__name__}"
    splits = {sample.split for sample in samples}
    if splits not in ({None}, {"train"}, {"train", "test"}):
        return f"must give 'train' and 'test' as splits, or none, not {sorted(map(str, splits))}"
    ((name, count),) = Counter(_ids(samples)).most_common(1)
    return f"gave {count} samples the id {name!r}" if count > 1 else None


def _ids(samples: list[Sample]) -> list[str]:
    return [f"{row:08d}" if s.id is None else canonical(str(s.id)) for row, s in enumerate(samples)]
