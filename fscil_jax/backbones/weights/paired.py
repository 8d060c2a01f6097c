"""The configs and tensors of CLIP and SigLIP, which pair an image tower with a text tower."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fscil_jax.backbones import Architecture
from fscil_jax.backbones.transformers import ACTIVATIONS
from fscil_jax.backbones.weights.files import Tensors
from fscil_jax.backbones.weights.positions import require_multiple
from fscil_jax.core.errors import look_up

Config = Mapping[str, Any]

FAMILIES = "clip", "siglip"
IMAGE_TENSORS = "vision_model.", "visual_projection."
TEXT_TENSORS = "text_model.", "text_projection."

# A config.json leaves out what equals the defaults of `transformers`.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("siglip", "vision"): _SIGLIP | {"patch_size": 16},
    ("siglip", "text"): _SIGLIP | {"vocab_size": 32000, "max_position_embeddings": 64},
    ("clip", "vision"): _CLIP | {"patch_size": 32},
    ("clip", "text"): _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 77},
}

# Applied in order, before the renames that all models share.
_RENAMES: list[tuple[str, Any]] = [
    (r"^text_model\.embeddings\.position_embedding\.weight", "places.embedding"),
    (r"^(text_model\.head|visual_projection|text_projection)", "projection"),
    (r"^(vision|text)_model\.(embeddings\.)?", ""),
    (r"^token_embedding\.weight", "words.embedding"),
    (r"^position_embedding\.weight", "positions"),
    (r"^class_embedding", "class_token"),
    (r"^patch_embedding", "embed"),
    (r"^pre_layrnorm", "embed_norm"),
    (r"^(post_layernorm|final_layer_norm)", "norm"),
    (r"^encoder\.layers\.(\d+)", lambda m: f"block{int(m[1]) + 1}"),
    (r"^head\.layernorm", "pool.norm2"),
    (r"^head", "pool"),
    (r"self_attn\.|attention\.", ""),
    (r"layer_norm", "norm"),
    (r"q_proj", "query"),
    (r"k_proj", "key"),
    (r"v_proj", "value"),
    (r"out_proj", "output"),
]


def image_architecture(config: Config, image_size: int) -> Architecture:
    family, tower = config["model_type"], _tower(config, "vision")
    if image_size != tower.get("image_size"):  # One SigLIP has patches of 14 in images of 384.
        require_multiple(image_size, tower["patch_size"])
    architecture = {"family": family, **_blocks(tower), "patch": tower["patch_size"]}
    if family == "clip":
        architecture["projection"] = config.get("projection_dim", 512)
    return architecture


def text_fields(config: Config) -> dict[str, Any]:
    """All but the width of the shared space, which the image tower knows."""
    tower = _tower(config, "text")
    return _blocks(tower) | {
        "vocabulary": tower["vocab_size"],
        "length": tower["max_position_embeddings"],
        "causal": config["model_type"] == "clip",
    }


def renamed(tensors: Tensors) -> Tensors:
    """One tower's tensors under our layers' names."""
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name in ("positions", "class_token"):
            ours[name] = tensor.reshape(1, -1, tensor.shape[-1])
        elif "in_proj_" in name:
            layers = (name.replace("in_proj_", f"{layer}.") for layer in ("query", "key", "value"))
            ours.update(zip(layers, np.array_split(tensor, 3), strict=True))
        else:
            ours[name] = tensor
    return ours


def _tower(config: Config, side: str) -> dict[str, Any]:
    given = config.get(f"{side}_config_dict")  # In early files, where it overrides the other.
    if given is None:
        given = config.get(f"{side}_config") or {}
    return _DEFAULTS[config["model_type"], side] | given


def _blocks(tower: Config) -> dict[str, Any]:
    look_up("activation", tower["hidden_act"], ACTIVATIONS)
    return {
        "width": tower["hidden_size"],
        "depth": tower.get("num_hidden_layers", 12),
        "heads": tower["num_attention_heads"],
        "hidden": tower["intermediate_size"],
        "epsilon": tower["layer_norm_eps"],
        "activation": tower["hidden_act"],
    }
