"""Layers of fields that several configs use. `fscil_jax.config` reads this file."""

from typing import Any

# What a pretrained backbone brings, beside its weights and its image size.
FROZEN_BACKBONE = {
    "backbone": {"frozen": True, "rate_factor": 0.1},
    "view": {"augment": "none", "normalisation": "auto"},
    "train": {"epochs": 0},
}

# For a method that would stay untrained without epochs.
LEAST_TRAINING = {"epochs": 20, "learning_rate": 0.01}
_ADAM = {"algorithm": "adam", "weight_decay": 0.0}
OWN_OPTIMISERS = {"casp": _ADAM}

# What `backbone.lora_rank` brings. With a `rate_factor` of 0.1, the factors learn at 0.0005.
LORA_TRAINING = _ADAM | {"epochs": 20, "learning_rate": 0.005, "schedule": "cosine"}

# `comp` on a frozen backbone. On the validation protocol, gradient steps and other numbers of
# primitives gained nothing.
COMP_ON_FROZEN = {
    "primitives": 16,
    "start": "data",
    "session_steps": 0,
    "scale": 16.0,
    "pooled_head": "cosine",
    "pooled_scale": 16.0,
    "pooled_power": 1.0,
}

# `recipe=paper`: where the text of Comp-FSCIL's paper differs from its release.
COMP_AS_IN_THE_PAPER = {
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

# The weights and the preprocessing that each method's authors use with `vit_base`.
_VIT_VIEW = {"normalisation": "unit", "fit": "crop", "resize": 256, "interpolation": "bicubic"}
_VIT_21K = "timm/vit_base_patch16_224.augreg_in21k"
VIT_BASE = {
    "aper": {"backbone": {"weights": _VIT_21K}, "view": _VIT_VIEW},
    "asp": {"backbone": {"weights": f"{_VIT_21K}_ft_in1k"}, "view": _VIT_VIEW},
    "casp": {
        "backbone": {"weights": f"{_VIT_21K}_ft_in1k"},
        "view": _VIT_VIEW | {"normalisation": "imagenet", "interpolation": "bilinear"},
    },
    "sec_prompt": {"backbone": {"weights": f"{_VIT_21K}_ft_in1k"}, "view": _VIT_VIEW},
}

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
    for name in ("fsc", "sdc")
}

# With this many images, the whole backbone can learn.
MANY_SHOTS: dict[str, Any] = {
    name: {"session_layers": "all", "session_epochs": 50}
    for name in ("finetune", "joint", "icarl", "eeil", "lucir", "topic")
} | {"protocol": {"shot": "all"}, "fsc": {"incremental_pca": True}}
