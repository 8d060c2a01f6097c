"""Defaults, and what the recipe keys `method`, `head`, `backbone` and `recipe` choose."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ml_collections import ConfigDict

from fscil_jax.config.settings import default_fields
from fscil_jax.errors import UserError, look_up, unknown
from fscil_jax.methods.comp.training import CompTraining

_EMBEDDINGS = ("fsc", "sdc")
_BASELINES = ("finetune", "joint", "icarl", "eeil", "lucir", "topic")

# For an ImageNet ResNet-18, from SDC's release.
PRETRAINED_EMBEDDINGS = {
    name: {
        "margin": 0.0,
        "mining": "hard",
        "base_epochs": 50,
        "base_rate": 1e-5,
        "session_epochs": 50,
        "session_rate": 1e-5,
    }
    for name in _EMBEDDINGS
}

# With this many images, the whole backbone can learn.
MANY_SHOTS: dict[str, Any] = {
    name: {"session_layers": "all", "session_epochs": 50} for name in _BASELINES
} | {"protocol": {"shot": "all"}, "fsc": {"incremental_pca": True}}


_OPEN = {"view": dict.fromkeys(("fit", "interpolation", "normalisation"), "auto")}


def _pretrained(weights: str, *, power: float) -> dict[str, Any]:
    return {
        "backbone": {"weights": weights, "frozen": True, "rate_factor": 0.1},
        "view": {"size": 224, "augment": "none", "normalisation": "auto"},
        "train": {"epochs": 0},
        # On the validation protocol, gradient steps and other numbers of primitives gained nothing.
        "comp": {
            "primitives": 16,
            "start": "data",
            "session_steps": 0,
            "power": power,
            "scale": 16.0,
            "pooled_head": "cosine",
            "pooled_scale": 16.0,
            "pooled_power": 1.0,
        },
    }


BACKBONES: dict[str, dict[str, Any]] = {
    "convnet5": {"view": {"size": 32}},
    "resnet12": {},
    "resnet18": {},
    "resnet20": {"view": {"size": 32}},
    "resnet18_imagenet": _pretrained("microsoft/resnet-18", power=0.5),
    "swin_tiny": _pretrained("microsoft/swin-tiny-patch4-window7-224", power=1.0),
    "dinov2_small": _pretrained("facebook/dinov2-small", power=1.0),
    "vit_base": _pretrained("google/vit-base-patch16-224", power=1.0),
}

# Where the paper's text differs from the release.
_PAPER = {
    "primitives": 16,
    "pooled_head": "cosine",
    "pooled_scale": 16.0,
    "pooled_power": 1.0,
    "centre_pooled": False,
    "scale": 16.0,
    "learn_scale": False,
    "sharpness": 64.0,
    "power_in_reuse": True,
    "session_trains_weights": False,
    "session_sharpness": 64.0,
}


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
        """Read `key=value,...` over these defaults. FSC and its baselines may have their own."""
        known, chosen = [field.name for field in fields(cls)], cls(backbone="", method=method)
        for pair in filter(None, keys.split(",")):
            key, _, value = (part.strip() for part in pair.partition("="))
            if key not in known:
                raise UserError(
                    f"{unknown('recipe key', key, known)} Set fields with --config.FIELD=VALUE."
                )
            chosen = replace(chosen, **{key: value})
        usual = (
            fsc_backbone if fsc_backbone and chosen.method in _EMBEDDINGS + _BASELINES else backbone
        )
        chosen = replace(chosen, backbone=chosen.backbone or usual)
        look_up("backbone", chosen.backbone, BACKBONES)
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
        for layer in (_OPEN, *layers, BACKBONES[self.backbone] if row is None else row, keys):
            config.update(layer)
        if self.method in (*_BASELINES, "clom", "nc_fscil") and not config.train.epochs:
            config.train.update(epochs=20, learning_rate=0.01)  # Their own layers need training.
        if self.recipe == "paper":
            weights = ("composition_weight", "reuse_weight", "session_reuse_weight")
            config.comp.update(_PAPER | dict.fromkeys(weights, paper_weight))
        _follow_comp(config.comp_plus, config.comp)
        return config


def _follow_comp(plus: ConfigDict, comp: ConfigDict) -> None:
    """`comp_plus` takes the benchmark's settings for `comp`, with reuse's weight on composition."""
    plus.update({name: comp[name] for name in CompTraining.model_fields})
    plus.update(composition_weight=comp.composition_weight + comp.reuse_weight, reuse_weight=0.0)
