"""What a method and a head return, checked where the cause is still plain."""

from typing import Any

import jax
import numpy as np

from fscil_jax.errors import UserError
from fscil_jax.interface import Head, Method, Stage, Tree
from fscil_jax.training.partition import BRANCHES


def parameters(part: Method | Head, hook: str, params: Any) -> Tree:
    """On the host, once they are known to be what a checkpoint can hold."""
    owner = type(part).__name__
    if not isinstance(params, dict) or params.keys() != set(BRANCHES):
        raise UserError(
            f"{owner}.start_session and end_session must return all of {', '.join(BRANCHES)}."
        )
    for branch in ("method", "head"):
        if params[branch] is None:
            raise UserError(f"{owner}.{hook} must return the {branch} branch, and returned None.")
        for path, leaf in jax.tree.leaves_with_path(params[branch]):
            if not isinstance(leaf, jax.Array) and np.asarray(leaf).dtype.kind in "OSU":
                raise UserError(
                    f"{owner}.{hook} may keep only arrays of numbers, but "
                    f"{branch}{jax.tree_util.keystr(path)} is {type(leaf).__name__}."
                )
    return jax.device_get(params)


def stages(method: Method, given: Any) -> tuple[Stage, ...]:
    if not isinstance(given, tuple | list) or not all(isinstance(stage, Stage) for stage in given):
        raise UserError(
            f"{type(method).__name__}.stages must return a tuple of Stage, as in (stage,) or ()."
        )
    return tuple(given)


def scores(head: Head, given: Any, images: int) -> Tree:
    owner = type(head).__name__
    if not isinstance(given, dict) or head.headline not in given:
        raise UserError(
            f"{owner}.scores must return a dict that has its headline, {head.headline!r}."
        )
    for name, values in given.items():
        if values.ndim != 2 or len(values) != images:
            raise UserError(
                f"{owner}.scores must give [images, classes], but {name!r} is {list(values.shape)}."
            )
    return given
