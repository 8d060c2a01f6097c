"""Which classes there are, and the order in which they arrive."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fscil_jax.core.errors import UserError, unknown
from fscil_jax.core.seeds import generator
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.sources.entries import canonical

ClassOrder = str | tuple[str | int, ...]


def arrange(dataset: Dataset, order: ClassOrder) -> Dataset:
    """By `"name"`, `"numeric"`, a seed such as `"seed1993"`, or a list of the first classes."""
    names = dataset.class_names
    if order == "name":
        return permuted(dataset, sorted(range(len(names)), key=names.__getitem__))
    if order == "numeric":
        return permuted(dataset, sorted(range(len(names)), key=lambda c: _as_numbers(names[c])))
    if isinstance(order, str) and (seed := re.fullmatch(r"seed(\d{1,9})", order)):
        # The legacy generator, as in iCaRL and the code that follows it.
        return permuted(dataset, np.random.RandomState(int(seed[1])).permutation(len(names)))
    first = _labels(_split(order) if isinstance(order, str) else list(map(str, order)), names)
    return permuted(dataset, list(dict.fromkeys([*first, *range(len(names))])))


def is_list(order: ClassOrder | None) -> bool:
    return isinstance(order, tuple) or "," in (order or "")


def edit(dataset: Dataset, leave_out: Sequence[str], rename: Sequence[str]) -> Dataset:
    """Both go by the names in the data. `rename` has entries such as `old=new`."""
    new_name: dict[str, str | None] = {}
    for entry in rename:
        old, _, new = (canonical(part.strip()) for part in entry.partition("="))
        if not (old and new) or new_name.setdefault(old, new) != new:
            raise UserError(f"data.rename cannot have {entry!r}. Write old=new, once a class.")
    new_name |= dict.fromkeys(map(canonical, leave_out))
    for name in new_name:
        if name not in dataset.class_names:
            reason = unknown("class", name, dataset.class_names)
            raise UserError(f"In data.leave_out or data.rename: {reason}")
    names = [new_name.get(name, name) for name in dataset.class_names]
    label_of = {name: label for label, name in enumerate(dict.fromkeys(filter(None, names)))}
    return _relabelled(dataset, tuple(label_of), [label_of.get(name or "", -1) for name in names])


def shuffle(dataset: Dataset, seed: int) -> Dataset:
    return permuted(dataset, generator(seed, "classes").permutation(len(dataset.class_names)))


def permuted(dataset: Dataset, order: Sequence[int] | np.ndarray) -> Dataset:
    return _relabelled(dataset, tuple(dataset.class_names[c] for c in order), np.argsort(order))


def _relabelled(dataset: Dataset, names: tuple[str, ...], labels: ArrayLike) -> Dataset:
    """`labels` has each class's new one, or -1 to leave it out."""

    def part(examples: Examples) -> Examples:
        own = np.asarray(labels, np.int32)[examples.labels]
        return replace(examples, labels=own)[own >= 0]

    return Dataset(names, part(dataset.train), None if dataset.test is None else part(dataset.test))


def numbered(names: Sequence[str]) -> bool:
    """Whether they are numbers that were sorted as text: 0, 1, 10, 11 and so on."""
    as_text = all(map(str.isdecimal, names)) and list(names) == sorted(names)
    return as_text and list(names) != sorted(names, key=int)


def _as_numbers(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _split(text: str) -> list[str]:
    if "," not in text:
        raise UserError(
            f"protocol.class_order cannot be {text!r}. Write name, numeric, seed1993, or a list "
            "with commas."
        )
    return [entry for part in text.strip("[]() ").split(",") if (entry := part.strip(" '\""))]


def _labels(entries: list[str], names: Sequence[str]) -> list[int]:
    """Entries are names or, where no class is named by a number, places in the data's order."""
    label_of = {name: label for label, name in enumerate(names)}
    if not any(map(str.isdecimal, names)):
        label_of |= {str(label): label for label in range(len(names))}
    labels: dict[int, None] = {}
    for entry in entries:
        if entry not in label_of:
            raise UserError(f"In protocol.class_order: {unknown('class', entry, names)}")
        if label_of[entry] in labels:
            raise UserError(f"protocol.class_order lists the class {entry!r} twice.")
        labels[label_of[entry]] = None
    return list(labels)
