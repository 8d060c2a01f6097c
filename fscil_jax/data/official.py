"""Giving a copy of a benchmark the classes and the train/test split that papers use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fscil_jax.console import warn
from fscil_jax.data import class_order
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.shot_lists import MismatchError, file_key
from fscil_jax.data.sources import downloads, spreadsheets
from fscil_jax.data.sources.opening import Data
from fscil_jax.errors import UserError


def arrange(dataset: Dataset, data: Data, *, insist: bool, need_lists: bool) -> Dataset:
    """Unless told to `insist`, a copy that cannot be arranged is left as it is, with a warning.

    Without `need_lists`, the same goes for lists that cannot be had.
    """
    if data.official_split is False:
        return dataset
    if data.name == "cifar100":
        return _cifar_order(dataset)
    if data.name != "mini_imagenet" or dataset.test is not None:
        return dataset
    try:
        files = [_split_file(split, data) for split in ("train", "test")]
        train, test = (_listed(dataset.train, file) for file in files)
        return replace(dataset, train=train, test=test)
    except UserError as reason:
        other_copy = isinstance(reason, MismatchError)
        if other_copy and insist:
            raise UserError(
                f"{reason} Get a copy with the official names, or split this one at random with "
                "data.official_split=False and protocol.shots=seeded."
            ) from None
        if not other_copy and (need_lists or data.official_split is True):
            raise
        warn(f"THE TRAIN/TEST SPLIT IS SEEDED, NOT THE OFFICIAL ONE. {reason}")
        return dataset


def _cifar_order(dataset: Dataset) -> Dataset:
    """Folders may be numbered, or lie inside those of their superclasses."""
    names = tuple(name.rpartition("/")[2] for name in dataset.class_names)
    if names == dataset.class_names or len(set(names)) < len(names):
        return class_order.arrange(dataset, "numeric") if class_order.numbered(names) else dataset
    return class_order.arrange(replace(dataset, class_names=names), "numeric")


def _split_file(split: str, data: Data) -> Path:
    name = f"mini_imagenet/{split}.csv"
    if file := downloads.official_list(name, data.shot_lists):
        return file
    raise downloads.missing_list(name, data.shot_lists)


def _listed(pool: Examples, file: Path) -> Examples:
    """The images that `file` names, under those names."""
    position = {file_key(image): at for at, image in enumerate(pool.ids)}
    entries = list(spreadsheets.entries(file, Path()))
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
