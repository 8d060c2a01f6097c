"""What a method and a head return, checked where the cause is still plain."""

import inspect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from fscil_jax.backbones.convnets import ResNet
from fscil_jax.backbones.summary import Summary
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.interface import DescriptorHead, Head, Method, Stage, Tree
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
        if isinstance(params[branch], dict) and params[branch].keys() >= set(BRANCHES):
            raise UserError(
                f"{owner}.{hook} must return the {branch} branch, and not all of params."
            )
        for path, leaf in jax.tree.leaves_with_path(params[branch]):
            if not isinstance(leaf, jax.Array) and np.asarray(leaf).dtype.kind in "OSU":
                raise UserError(
                    f"{owner}.{hook} may keep only arrays of numbers, but "
                    f"{branch}{jax.tree_util.keystr(path)} is {type(leaf).__name__}."
                )
    return jax.device_get(params)


def stages(method: Method, given: Any) -> tuple[Stage, ...]:
    found = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(stage, Stage) for stage in found):
        raise UserError(
            f"{type(method).__name__}.stages must return a tuple of Stage, as in (stage,) or ()."
        )
    return found


def check_fields_apply(stage: Stage, settings: Settings, summary: Summary) -> None:
    """Refuse a field of the config that this stage would ignore."""
    if settings.view.transforms and stage.augment:
        field, reason = "view.transforms", "the method has its own"
    elif settings.train.views not in (1, stage.view_count):
        field, reason = "train.views", "the method has its own"
    elif settings.train.stochastic_depth and not summary.drops_residuals:
        field, reason = "train.stochastic_depth", "the backbone has no residual branch to drop"
    elif settings.train.zero_residuals and not isinstance(summary.backbone, ResNet):
        field, reason = "train.zero_residuals", "the backbone is no ResNet of basic blocks"
    else:
        return
    raise UserError(f"{field} would have no effect, as {reason}. Leave it out.")


def check_static(head: Head) -> None:
    """What these give is kept whatever the head's fields are, so they must not see any."""
    for name in ("describe", "fit_basis") if isinstance(head, DescriptorHead) else ():
        if inspect.ismethod(getattr(head, name)):
            raise UserError(
                f"{type(head).__name__}.{name} must be a staticmethod, since other runs share what "
                "it gives. Put the fields that it needs in the basis."
            )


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
