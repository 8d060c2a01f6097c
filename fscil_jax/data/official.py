"""Giving a copy of a benchmark the classes and the train/test split that papers use."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fscil_jax.core.errors import UserError
from fscil_jax.data import class_order
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.shot_lists import MismatchError, file_key
from fscil_jax.data.sources import downloads, spreadsheets
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.data.sources.opening import Data

_OR_RANDOM = "or split this one at random with data.official_split=False and protocol.shots=seeded."


def arrange(dataset: Dataset, data: Data) -> Dataset:
    """A benchmark's copy that cannot be given its official split is refused."""
    if data.official_split is False or data.name not in (*BENCHMARKS, "imagenet_subset"):
        return dataset
    if data.name == "cifar100":
        dataset = _cifar_order(dataset)
    if dataset.test is not None:
        return dataset
    try:
        if data.name != "mini_imagenet":
            raise MismatchError(f"This copy of {data.name} has no test images.")
        train, test = (_listed(dataset.train, split, data) for split in ("train", "test"))
        return replace(dataset, train=train, test=test)
    except UserError as reason:
        data.refuse(f"{reason} Get the official files, {_OR_RANDOM}")
        return dataset  # A stored run may have drawn its own split. Its hash will tell.


def copy_of(dataset: Dataset, data: Data) -> str | None:
    """Which copy of miniImageNet this is. Published runs crop from the full-size files."""
    if data.name != "mini_imagenet":
        return None
    some = dataset.train.in_order()[:: -(-len(dataset.train) // 16)]
    sides = []
    for row in some.rows:
        with suppress(UserError):  # Whoever trains on it names it.
            sides.append(min(some.source.open(row).size))
    if not sides:
        return None
    return f"{sides[0]} px" if len(set(sides)) == 1 else "full size"


def _cifar_order(dataset: Dataset) -> Dataset:
    """Folders may be numbered, or lie inside those of their superclasses."""
    names = tuple(name.rpartition("/")[2] for name in dataset.class_names)
    if names == dataset.class_names or len(set(names)) < len(names):
        return class_order.arrange(dataset, "numeric") if class_order.numbered(names) else dataset
    return class_order.arrange(replace(dataset, class_names=names), "numeric")


def _listed(pool: Examples, split: str, data: Data) -> Examples:
    """The images in miniImageNet's list of that split, under the list's names."""
    name = f"mini_imagenet/{split}.csv"
    if not (file := downloads.official_list(name, data.shot_lists)):
        raise downloads.missing_list(name, data.shot_lists)
    position = {file_key(image): at for at, image in enumerate(pool.ids)}
    entries = spreadsheets.listed(file, Path())
    if absent := [entry.id for entry in entries if file_key(entry.id) not in position]:
        cause = "has other file names" if len(absent) == len(entries) else "is incomplete"
        raise MismatchError(
            f"This copy of miniImageNet {cause}: it lacks {len(absent):,} of the {len(entries):,} "
            f"files in the FSCIL split's {file.name}, such as {absent[0]}. Its own are named like "
            f"{pool.ids[0]}."
        )
    if len(entries) == len({entry.class_name for entry in entries}) * 600:
        raise UserError(
            f"{file} has all 600 images of its classes, so it is the 64/16/20-class split and not "
            "FSCIL's. Name the folder of the official session lists with data.shot_lists."
        )
    chosen = pool[np.array([position[file_key(entry.id)] for entry in entries], int)]
    return replace(chosen, ids=np.array([entry.id for entry in entries], object))
