"""Fields that nothing in a run would read. A flag that sets one is refused.

A class that is both a method and a head has one section for both. It may name the fields that
serve one role alone, in `training_only` and `head_only`.
"""

from collections.abc import Iterable

from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY
from fscil_jax.interface import TextHead
from fscil_jax.methods.cec import Cec
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.methods.comp.training import CompTraining
from fscil_jax.methods.lifelong.embedding import Embedding
from fscil_jax.methods.session_tuning import SessionTuning

_OWN_RATES = Cec, Embedding, SessionTuning  # Only their first stage slows the backbone.
_READ_WITHOUT_EPOCHS = "train.epochs", "train.precision", "train.rematerialise"
_OF_COMPS_LOSS = {"sharpness", "power_in_reuse", "learn_scale", "start"}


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
    section, _, field = name.partition(".")
    method, train, view = settings.chosen_method, settings.train, settings.view
    if section in REGISTRY.sections().keys() - settings.sections.keys():
        if section in REGISTRY.parts("augmentation"):
            return f"unless view.transforms names {section}"
        if section in REGISTRY.parts("data source"):
            return f"under data.name={settings.data.name}"
        return f"unless the method or the head is {section}"
    if section == "names" and not isinstance(settings.chosen_head, TextHead):
        return f"under head={settings.head}, which does not use names"
    if section == "novel_data" and not settings.novel_data.given:
        return "without novel_data.path or novel_data.name"
    if section == "novel_data" and settings.protocol.sessions == 0:
        return "under protocol.sessions=0"
    if (
        name == "data.train_per_class"
        and settings.protocol.base_classes == 0
        and settings.protocol.shot != "all"
    ):
        return "without a base session"
    training_only = getattr(settings.chosen_head, "training_only", ())
    if section == settings.head != settings.method and field in training_only:
        return f"under method={settings.method}"
    if section == settings.method != settings.head and field in getattr(method, "head_only", ()):
        return f"under head={settings.head}"
    if section == settings.method and not train.epochs and field in _of_the_base_loss(settings):
        return "under train.epochs=0"
    if name == "recipe" and not isinstance(settings.chosen_head, Comp):
        if not isinstance(method, CompTraining):
            return f"under method={settings.method}, as it chooses among the settings of comp"
        if not train.epochs:
            return f"under train.epochs=0 and head={settings.head}"
    if name == "backbone.rate_factor" and not train.epochs and isinstance(method, _OWN_RATES):
        return f"under train.epochs=0, as {settings.method} then trains at rates of its own"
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
    if name == "backbone.lora_layers" and not settings.backbone.lora_rank:
        return "without backbone.lora_rank"
    if name.startswith("backbone.lora_") and not settings.trains:
        return "under train.epochs=0"
    if name == "backbone.revision" and not settings.backbone.weights:
        return "without backbone.weights"
    if settings.backbone.frozen:
        if name == "backbone.rate_factor":
            return "on a frozen backbone"
        augments = {"view.transforms": view.transforms, "view.augment": view.augment != "none"}
        if augments.get(name) and not method.has_own_embed:
            return "on the cached features of a frozen backbone"
    return None


def _of_the_base_loss(settings: Settings) -> set[str]:
    """The method's fields that only the steps of the base session read."""
    method, head = settings.chosen_method, settings.chosen_head
    if not isinstance(method, Comp):
        return set(getattr(method, "training_only", ())) - {"half_turn"}  # It acts on `embed` too.
    if settings.head != settings.method:
        return set() if head.takes_from(method) else set(CompTraining.model_fields)
    if method.headline == "pooled":  # Both weights are 0, which chooses that score.
        return _OF_COMPS_LOSS
    weights = {"reuse_weight"} if method.session_steps else {"reuse_weight", "composition_weight"}
    return _OF_COMPS_LOSS | weights
