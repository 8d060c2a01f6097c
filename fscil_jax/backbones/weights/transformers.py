"""From a `transformers` model's config and tensors to our architecture and parameters."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fscil_jax.backbones import Architecture
from fscil_jax.backbones.weights import matching, paired
from fscil_jax.backbones.weights.files import Tensors
from fscil_jax.backbones.weights.matching import Path, Shape, Slot
from fscil_jax.backbones.weights.positions import positions_slot, require_multiple
from fscil_jax.backbones.weights.repository import Repository
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.trees import Tree

Config = Mapping[str, Any]

# Applied in order to each tensor's name. Their layers count from 0, and ours from 1.
_RENAMES: list[tuple[str, Any]] = [
    (r"^(resnet|swin|vit|dinov2)\.", ""),
    (
        r"encoder\.(?:stages|layers)\.(\d+)\.(?:layers|blocks)\.(\d+)",
        lambda m: f"stage{int(m[1]) + 1}_block{int(m[2]) + 1}",
    ),
    (r"encoder\.layers\.(\d+)\.downsample\.", lambda m: f"stage{int(m[1]) + 1}_"),
    (r"encoder\.layer\.(\d+)", lambda m: f"block{int(m[1]) + 1}"),
    (r"layer\.(\d+)", lambda m: f"layer{int(m[1]) + 1}"),
    (r"embedder\.embedder", "stem"),
    (r"(convolution|normalization)\.", ""),
    (r"running_mean", "mean"),
    (r"running_var", "variance"),
    (r"embeddings\.patch_embeddings\.projection", "embed"),
    (r"embeddings\.norm", "embed_norm"),
    (r"embeddings\.cls_token", "class_token"),
    (r"embeddings\.position_embeddings", "positions"),
    (r"intermediate\.dense|mlp\.(fc1|weights_in)", "expand"),
    (r"(?<!attention\.)output\.dense|mlp\.(fc2|weights_out)", "contract"),
    (r"attention\.output\.dense", "output"),
    (r"attention\.(attention|self)\.", ""),
    (r"relative_position_bias_table", "offsets"),
    (r"layer_scale(\d)\.lambda1", r"gain\1"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^layernorm", "norm"),
    (r"_reduction", "_merge"),
]


def convert(
    config: Config, repository: Repository, image_size: int
) -> tuple[Architecture, Tree, list[str]]:
    """The architecture, its parameters, and the names of the tensors that it has no use for."""
    families = {"resnet": _resnet, "swin": _swin, "vit": _vit, "dinov2": _vit}
    families |= dict.fromkeys(paired.FAMILIES, paired.image_architecture)
    source = repository.source
    try:
        family = look_up("kind of pretrained model", config["model_type"], families)
        architecture = family(config, image_size)
    except KeyError as error:
        raise UserError(
            f"The config.json of {source} has no {error}. It must be from `transformers` or timm."
        ) from error
    if architecture["family"] in paired.FAMILIES:
        tensors = paired.renamed(repository.tensors(paired.IMAGE_TENSORS))
    else:
        tensors = repository.tensors()
    return architecture, *fitted(matching.shapes(architecture, image_size), tensors, source)


def fitted(shapes: dict[Path, Shape], tensors: Tensors, source: str) -> tuple[Tree, list[str]]:
    """Parameters of these shapes, and the names of the tensors that are left over."""
    renamed, own_names = {}, {}
    for name, tensor in tensors.items():
        path, value = _converted(name, tensor)
        renamed["/".join(path)], own_names[path] = value, name
    class_tokens = int(("backbone", "class_token") in shapes)
    slots = {
        path: positions_slot("/".join(path), renamed, shape, class_tokens)
        if path[-1] == "positions"
        else Slot("/".join(path), shape)
        for path, shape in shapes.items()
    }
    spare = [name for path, name in own_names.items() if path not in slots]
    return matching.fill(slots, renamed, source), spare


def _converted(name: str, tensor: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """A tensor's path in our parameters, and its value in Flax's layout."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    *layer, leaf = name.split(".")
    if leaf == "weight":
        leaf = "scale" if tensor.ndim == 1 else "kernel"
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if layer == ["embed"]:
            tensor = tensor.reshape(-1, tensor.shape[-1])
    branch = "batch_stats" if leaf in ("mean", "variance") else "backbone"
    return (branch, *layer, leaf), np.ascontiguousarray(tensor, np.float32)


def _resnet(config: Config, image_size: int) -> Architecture:
    _require(
        config, hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    depths = config["depths"]
    return {
        "family": "resnet" if config["layer_type"] == "basic" else "bottleneck_resnet",
        "widths": config["hidden_sizes"],
        "blocks": depths if len(set(depths)) > 1 else depths[0],
    }


def _vit(config: Config, image_size: int) -> Architecture:
    _require(config, hidden_act="gelu")
    require_multiple(image_size, config["patch_size"])
    dino = config["model_type"] == "dinov2"
    architecture = {
        "family": "vit",
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "hidden": int(config["mlp_ratio"] * config["hidden_size"])
        if dino
        else config["intermediate_size"],
        "patch": config["patch_size"],
        "epsilon": config["layer_norm_eps"],
        "layer_scale": dino,
    }
    if config.get("use_swiglu_ffn"):  # DINOv2-giant. One layer gives both halves of the product.
        half = 8 * math.ceil(architecture["hidden"] * 2 // 3 / 8)
        architecture |= {"activation": "swiglu", "hidden": 2 * half}
    return architecture


def _swin(config: Config, image_size: int) -> Architecture:
    _require(config, hidden_act="gelu", use_absolute_embeddings=False)
    require_multiple(
        image_size, config["patch_size"] * config["window_size"] * 2 ** (len(config["depths"]) - 1)
    )
    return {
        "family": "swin",
        "width": config["embed_dim"],
        "depths": config["depths"],
        "heads": config["num_heads"],
        "expansion": config["mlp_ratio"],
        "patch": config["patch_size"],
        "window": config["window_size"],
        "epsilon": config["layer_norm_eps"],
    }


def _require(config: Config, **supported: Any) -> None:
    for field, value in supported.items():
        if config.get(field, value) != value:
            raise UserError(
                f"This pretrained model has {field} = {config[field]!r}; "
                f"only {value!r} is supported."
            )
