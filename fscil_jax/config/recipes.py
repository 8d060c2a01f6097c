"""Defaults, and what the recipe keys `method`, `head`, `backbone` and `recipe` choose."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ml_collections import ConfigDict

from fscil_jax.backbones import Pretrained, named
from fscil_jax.backbones.transformers import ViT
from fscil_jax.config.layers import SHARED, Layer
from fscil_jax.config.settings import default_fields
from fscil_jax.core.errors import UserError, look_up, unknown
from fscil_jax.core.registry import REGISTRY
from fscil_jax.interface import Method, TextHead
from fscil_jax.methods.comp.plus import CompPlus
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.methods.comp.training import CompTraining

_OPEN = {"view": dict.fromkeys(("fit", "interpolation", "normalisation"), "auto")}


def defaults() -> ConfigDict:
    """Return a config with every field at its default, and a section for each registered part.

    Types are checked when the run starts, and not on assignment.
    """
    return ConfigDict(default_fields(), type_safe=False)


def stepped(epochs: int, *drops: int, **more: Any) -> Layer:
    """Return the `train` fields for a learning rate that falls tenfold after certain epochs.

    Args:
        epochs: The length of the base session.
        *drops: The epochs after which the rate falls. They are kept as shares of `epochs`, so a
            shorter run has the same shape.
        **more: Other fields of `train`, such as `batch_size=256`.
    """
    milestones = tuple(epoch / epochs for epoch in drops)
    return {"epochs": epochs, "schedule": "milestones", "milestones": milestones} | more


def cosine(epochs: int, **more: Any) -> Layer:
    """Return the `train` fields for a learning rate that falls to zero along half a cosine wave.

    Args:
        epochs: The length of the base session.
        **more: Other fields of `train`, such as `warmup_steps=100`.
    """
    return {"epochs": epochs, "schedule": "cosine", "milestones": ()} | more


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keys after the colon in `--config=cifar.py:backbone=resnet12,recipe=paper`.

    A config file parses its keys, and then builds its config from layers of fields:

        def get_config(keys=""):
            recipe = Recipe.parse(keys, backbone="resnet20")
            return recipe.config({"data": {"name": "cifar100"}, "train": stepped(100, 60, 70)})

    Attributes:
        backbone: The name of the backbone, which brings its image size and any weights.
        method: The name of what trains it.
        head: The name of what enrols classes and scores images. None is the method's own.
        recipe: `"release"` or `"paper"`, where Comp-FSCIL's code and its text differ.
    """

    backbone: str
    method: str = "comp"
    head: str | None = None
    recipe: str = "release"

    @classmethod
    def parse(
        cls, keys: str, *, backbone: str, method: str = "comp", fsc_backbone: str | None = None
    ) -> "Recipe":
        """Read the keys that a config file is given.

        Args:
            keys: Pairs such as `"method=cec,backbone=resnet20"`. It may be empty.
            backbone: The default backbone. A method that adapts a ViT has `vit_base` instead.
            method: The default method. Under a `TextHead` that is no method, it is `prototype`.
            fsc_backbone: The default backbone of the methods that keep training it, if they have
                their own.

        Raises:
            UserError: A key, the backbone or the recipe is unknown.
        """
        known, chosen = [field.name for field in fields(cls)], cls(backbone="", method="")
        for pair in filter(None, keys.split(",")):
            key, _, value = (part.strip() for part in pair.partition("="))
            if key not in known:
                raise UserError(
                    f"{unknown('recipe key', key, known)} Set fields with --config.FIELD=VALUE."
                )
            chosen = replace(chosen, **{key: value})
        head = REGISTRY.parts("head").get(chosen.head or "", object)
        if issubclass(head, TextHead) and not issubclass(head, Method):
            method = "prototype"  # Any other would make tables that such a head never reads.
        chosen = replace(chosen, method=chosen.method or method)
        kind = REGISTRY.parts("method").get(chosen.method, Method)
        usual = fsc_backbone if fsc_backbone and kind.lifelong else backbone
        usual = "vit_base" if kind.backbone_type is ViT else usual
        chosen = replace(chosen, backbone=chosen.backbone or usual)
        named(chosen.backbone)
        look_up("recipe", chosen.recipe, {"release": None, "paper": None})
        return chosen

    def config(
        self, *layers: Layer, row: Layer | None = None, paper_weight: float = 2.0
    ) -> ConfigDict:
        """Build a config from the defaults, then `layers`, then the backbone's settings.

        `comp` then gets its settings for a frozen backbone and for `recipe=paper`, where those
        apply. `comp_plus` trains with `comp`'s settings, and adds reuse's weight to composition's.

        Args:
            *layers: Nested dicts of fields. A later one overrides an earlier one.
            row: This benchmark's settings for the backbone, in place of those that it brings.
            paper_weight: The weight of the composition and reuse losses under `recipe=paper`.
        """
        config, backbone = defaults(), named(self.backbone)
        keys = {"method": self.method, "head": self.head, "backbone": {"name": self.backbone}}
        for layer in (_OPEN, *layers, *(_brought_by(backbone) if row is None else [row]), keys):
            config.update(layer)

        if row is None and issubclass(backbone, Pretrained):
            power = 0.5 if backbone.rectified else 1.0
            _update_sections(config, Comp, SHARED["COMP_ON_FROZEN"] | {"power": power})
        if self.recipe == "paper":
            weights = "composition_weight", "reuse_weight", "session_reuse_weight"
            paper = SHARED["COMP_AS_IN_THE_PAPER"] | dict.fromkeys(weights, paper_weight)
            _update_sections(config, Comp, paper)
            config.flags = ("recipe",)  # It is refused like a flag, where nothing reads it.
        training = {name: config.comp[name] for name in CompTraining.model_fields}
        training["composition_weight"] += training["reuse_weight"]
        _update_sections(config, CompPlus, training | {"reuse_weight": 0.0})

        ensure_training(config, self.method)
        return config


def ensure_training(config: ConfigDict, method: str) -> None:
    """A frozen backbone comes with no epochs, which would leave most methods untrained."""
    if REGISTRY.parts("method").get(method, Method).needs_training and not config.train.epochs:
        config.train.update(SHARED["LEAST_TRAINING"] | SHARED["OWN_OPTIMISERS"].get(method, {}))


def unfreeze_for_lora(config: ConfigDict) -> None:
    """A method that adapts a ViT keeps its schedule, which was made for a frozen backbone."""
    kind = REGISTRY.parts("method").get(config.method, Method)
    if config.backbone.frozen and kind.backbone_type is not ViT:
        config.train.update(SHARED["LORA_TRAINING"])
    config.backbone.frozen = False


def _brought_by(backbone: Any) -> list[Layer]:
    layers: list[Layer] = [{"view": {"size": backbone.image_size}}] if backbone.image_size else []
    if issubclass(backbone, Pretrained):
        layers += [SHARED["FROZEN_BACKBONE"], {"backbone": {"weights": backbone.weights}}]
    return layers


def _update_sections(config: ConfigDict, kind: type[Method], values: Layer) -> None:
    """Set fields of a built-in method, and of any plug-in that extends it."""
    for name, method in REGISTRY.parts("method").items():
        if issubclass(method, kind):
            config[name].update(values)
