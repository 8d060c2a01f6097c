"""Splitting parameters into what a stage trains and what it must not touch."""

from collections.abc import Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax.interface.method import Tree

Leaves = dict[str, Any]  # By path, such as "backbone/stem/kernel".

BRANCHES = ("backbone", "batch_stats", "method", "head")


def split(params: Tree, paths: Sequence[str]) -> tuple[Leaves, Leaves]:
    """The leaves at or below `paths`, and the others."""
    leaves = flatten_dict(params, sep="/")
    prefixes = tuple(f"{path}/" for path in paths)
    chosen = {path: leaf for path, leaf in leaves.items() if f"{path}/".startswith(prefixes)}
    return chosen, {path: leaf for path, leaf in leaves.items() if path not in chosen}


def merge(*parts: Leaves) -> Tree:
    """Undo `split`. Later parts win."""
    leaves = {path: leaf for part in parts for path, leaf in part.items()}
    return complete(unflatten_dict(leaves, sep="/"))


def complete(params: Tree) -> Tree:
    """Put back the empty branches, which flattening and checkpoints drop."""
    return {branch: params.get(branch, {}) for branch in BRANCHES}


def backbone_variables(params: Tree) -> Tree:
    """The backbone's part, named as Flax wants it."""
    return {"params": params["backbone"], "batch_stats": params["batch_stats"]}
