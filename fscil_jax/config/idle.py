"""Fields that nothing in a run would read. A flag that sets one is refused."""

import inspect
from collections.abc import Iterable
from typing import Any

from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Affects, affects
from fscil_jax.core.registry import REGISTRY
from fscil_jax.interface import Head, Method

_HOOKS = {"begin", "stages", "finish", "start_session", "end_session"}
_READ_WITHOUT_EPOCHS = "train.epochs", "train.precision", "train.rematerialise"


def refuse_idle_flags(*runs: Settings) -> None:
    """Of a sweep's runs, it is enough that one reads a flag."""
    for field in dict.fromkeys(field for run in runs for field in run.flags):
        reasons = [without_effect(run, [field]) for run in runs if field in run.flags]
        if all(reasons):
            raise UserError(f"{reasons[0][0]} Leave it out.")


def without_effect(settings: Settings, fields: Iterable[str]) -> list[str]:
    """A sentence for each of these fields that nothing in this run reads."""
    reasons = {field: _why_idle(settings, field) for field in fields}
    return [f"{field} has no effect {reason}." for field, reason in reasons.items() if reason]


def _why_idle(settings: Settings, name: str) -> str | None:
    section, train, view = name.partition(".")[0], settings.train, settings.view
    if section in REGISTRY.sections().keys() - settings.sections.keys():
        if section in REGISTRY.parts("augmentation"):
            return f"unless view.transforms names {section}"
        if section in REGISTRY.parts("data source"):
            return f"under data.name={settings.data.name}"
        return f"under method={settings.method}"
    if _is_for_unused_training(settings, name):
        return f"under method={settings.method}"
    if _is_for_unused_head(settings, name):
        return f"under head={settings.head}"
    if section == "train" and not train.epochs and name not in _READ_WITHOUT_EPOCHS:
        return "under train.epochs=0"
    if name.startswith("train.milestone") and train.schedule == "cosine":
        return "under train.schedule=cosine"
    if name == "train.nesterov" and train.algorithm != "sgd":
        return f"under train.algorithm={train.algorithm}"
    if name == "view.resize" and view.fit == "stretch":
        return "under view.fit=stretch"
    if name == "view.crop_from" and not view.crops:
        return f"under view.augment={view.augment}"
    if settings.backbone.frozen:
        if name == "backbone.rate_factor":
            return "on a frozen backbone"
        augments = {"view.transforms": view.transforms, "view.augment": view.augment != "none"}
        if augments.get(name) and not settings.chosen_method.has_own_embed:
            return "on the cached features of a frozen backbone"
    return None


def _is_for_unused_training(settings: Settings, name: str) -> bool:
    """A head that is also a method shares its section with a training that may not be used."""
    (section, _, field), kind = name.partition("."), type(settings.chosen_head)
    if section != settings.head or section == settings.method or not issubclass(kind, Method):
        return False
    return field not in _as_head(kind).model_fields and affects(kind, field) is Affects.BASE


def _is_for_unused_head(settings: Settings, name: str) -> bool:
    """Likewise a method whose own head is replaced."""
    (section, _, field), kind = name.partition("."), type(settings.chosen_method)
    if section != settings.method or section == settings.head or not issubclass(kind, Head):
        return False
    head = _as_head(kind)
    only_head = field in inspect.get_annotations(head) and not _HOOKS & vars(head).keys()
    return only_head and affects(kind, field) in (Affects.HEAD, Affects.SESSIONS)


def _as_head(kind: type) -> Any:
    """The class among its parents that makes it a head."""
    return next(each for each in kind.__mro__ if {"enrol", "scores"} & vars(each).keys())
