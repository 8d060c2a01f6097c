"""Filling a network's parameters from named tensors, and naming those that do not fit."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.backbones.summary import Summary
from fscil_jax.backbones.weights.files import Tensors
from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree

Path = tuple[str, ...]
Shape = tuple[int, ...]

_MOST_NAMED = 8


class Slot(NamedTuple):
    """The tensor that one parameter comes from, and how."""

    name: str
    shape: Shape
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


def shapes(architecture: Architecture, image_size: int) -> dict[Path, Shape]:
    """Of every leaf in the `backbone` and `batch_stats` branches."""
    return shapes_of(Summary(backbones.build(architecture), image_size).variables)


def shapes_of(variables: Tree) -> dict[Path, Shape]:
    branches = {"backbone": variables["params"], "batch_stats": variables.get("batch_stats", {})}
    return {path: leaf.shape for path, leaf in flatten_dict(branches).items()}


def fill(
    slots: Mapping[Path, Slot], tensors: Tensors, source: str, *, strays: Iterable[str] = ()
) -> Tree:
    """The parameters. `strays` are tensors that, if unused, show it to be another network."""
    expected = {slot.name: slot.shape for slot in slots.values()}
    faults = {
        "It has no": [name for name in expected if name not in tensors],
        "These have the wrong shape:": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
        "These are left over:": [name for name in strays if name not in expected],
    }
    if found := [f"{fault} {listed(names)}." for fault, names in faults.items() if names]:
        raise UserError(f"{source} does not fit a network that fscil-jax has. {' '.join(found)}")
    return unflatten_dict(
        {
            path: np.ascontiguousarray(slot.convert(tensors[slot.name]), np.float32)
            for path, slot in slots.items()
        }
    )


def listed(names: list[str]) -> str:
    shown, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{shown} and {more} more" if more > 0 else shown
