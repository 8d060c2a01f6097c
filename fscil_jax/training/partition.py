"""Splitting parameters into what a stage trains and what it must not touch."""

from collections.abc import Iterable, Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax.core.errors import unknown
from fscil_jax.core.trees import Tree

Leaves = dict[str, Any]  # By path, such as "backbone/stem/kernel".

BRANCHES = ("backbone", "batch_stats", "method", "head")


def flat(params: Tree) -> Leaves:
    return flatten_dict(params, sep="/")


def split(params: Tree, paths: Sequence[str]) -> tuple[Leaves, Leaves]:
    """The leaves at or below `paths`, and the others."""
    leaves = flat(params)
    chosen = {path: leaf for path, leaf in leaves.items() if below(path, paths)}
    return chosen, {path: leaf for path, leaf in leaves.items() if path not in chosen}


def merge(*parts: Leaves) -> Tree:
    """Undo `split`. Later parts win."""
    leaves = {path: leaf for part in parts for path, leaf in part.items()}
    return complete(unflatten_dict(leaves, sep="/"))


def complete(params: Tree) -> Tree:
    """Put back the empty branches, which flattening and checkpoints drop."""
    return {branch: params.get(branch, {}) for branch in BRANCHES}


def below(path: str, paths: Iterable[str]) -> bool:
    """Whether it is one of `paths`, or lies under one."""
    return f"{path}/".startswith(tuple(f"{other}/" for other in paths))


def check_paths(kind: str, paths: Iterable[str], params: Tree) -> None:
    leaves = flatten_dict(params)
    known = {
        *BRANCHES,
        *("/".join(leaf[: depth + 1]) for leaf in leaves for depth in range(len(leaf))),
    }
    for path in (path for path in paths if path not in known):
        parent = path.rpartition("/")[0]
        siblings = [other for other in known if other.rpartition("/")[0] == parent]
        siblings = [other for other in known if other.endswith(f"/{path}")] or siblings
        raise unknown(kind, path, siblings or [other for other in known if other.count("/") < 2])
