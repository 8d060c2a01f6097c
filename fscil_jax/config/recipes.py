"""Defaults, and what the recipe keys `method`, `head`, `backbone` and `recipe` choose."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ml_collections import ConfigDict

from fscil_jax.backbones import Pretrained
from fscil_jax.backbones.transformers import ViT
from fscil_jax.config.settings import default_fields
from fscil_jax.core.errors import UserError, look_up, unknown
from fscil_jax.core.registry import REGISTRY
from fscil_jax.interface.method import Method, RecipeChoice

_OPEN = {"view": dict.fromkeys(("fit", "interpolation", "normalisation"), "auto")}


def defaults() -> ConfigDict:
    """Every field at its default. Types are checked when the run starts, not on assignment."""
    return ConfigDict(default_fields(), type_safe=False)


def stepped(epochs: int, *drops: int) -> dict[str, Any]:
    """The `train` fields for a rate that falls tenfold after each of these epochs."""
    return {
        "epochs": epochs,
        "schedule": "milestones",
        "milestones": tuple(epoch / epochs for epoch in drops),
    }


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keys after the colon in `--config=cifar.py:backbone=resnet12,recipe=paper`."""

    backbone: str
    method: str = "comp"
    head: str | None = None
    recipe: str = "release"

    @classmethod
    def parse(
        cls, keys: str, *, backbone: str, method: str = "comp", fsc_backbone: str | None = None
    ) -> "Recipe":
        """Read `key=value,...` over these defaults. Some methods have their own backbone."""
        known, chosen = [field.name for field in fields(cls)], cls(backbone="", method=method)
        for pair in filter(None, keys.split(",")):
            key, _, value = (part.strip() for part in pair.partition("="))
            if key not in known:
                raise UserError(
                    f"{unknown('recipe key', key, known)} Set fields with --config.FIELD=VALUE."
                )
            chosen = replace(chosen, **{key: value})
        kind = REGISTRY.parts("method").get(chosen.method, Method)
        usual = fsc_backbone if fsc_backbone and kind.lifelong else backbone
        usual = "vit_base" if kind.backbone_type is ViT else usual
        chosen = replace(chosen, backbone=chosen.backbone or usual)
        REGISTRY.get("backbone", chosen.backbone)
        look_up("recipe", chosen.recipe, {"release": None, "paper": None})
        return chosen

    def config(
        self, *layers: dict[str, Any], row: dict[str, Any] | None = None, paper_weight: float = 2.0
    ) -> ConfigDict:
        """The defaults, then `layers`, then the backbone's settings, then the paper's if asked for.

        Args:
            layers: nested dicts of fields.
            row: this benchmark's own settings for the backbone, replacing the general preset.
            paper_weight: of the composition and reuse losses under `recipe=paper`.
        """
        config = defaults()
        keys = {"method": self.method, "head": self.head, "backbone": {"name": self.backbone}}
        kind = REGISTRY.get("backbone", self.backbone) if row is None else None
        for layer in (_OPEN, *layers, _brought_by(kind) if row is None else row, keys):
            config.update(layer)
        frozen = kind if kind and issubclass(kind, Pretrained) else None
        choice = RecipeChoice(frozen, self.recipe == "paper", paper_weight)
        for name, method in REGISTRY.parts("method").items():
            config[name].update(method.fields_for(choice, config))
        ensure_training(config, self.method)
        return config


def ensure_training(config: ConfigDict, method: str) -> None:
    """A frozen backbone comes with no epochs, which would leave most methods untrained."""
    if (
        getattr(REGISTRY.parts("method").get(method), "needs_training", False)
        and not config.train.epochs
    ):
        config.train.update(epochs=20, learning_rate=0.01)


def _brought_by(backbone: Any) -> dict[str, Any]:
    view = {"size": backbone.image_size} if backbone.image_size else {}
    if not issubclass(backbone, Pretrained):
        return {"view": view}
    return {
        "backbone": {"weights": backbone.weights, "frozen": True, "rate_factor": 0.1},
        "view": view | {"augment": "none", "normalisation": "auto"},
        "train": {"epochs": 0},
    }
