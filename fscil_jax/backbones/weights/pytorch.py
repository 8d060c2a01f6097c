"""State dicts named as in torchvision, timm, and the FSCIL code that descends from CEC.

Such a file has no config, so the architecture is read from its tensors.
"""

import re
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np

from fscil_jax.backbones import Architecture
from fscil_jax.backbones.convnets import SMALL_IMAGES
from fscil_jax.backbones.weights import matching
from fscil_jax.backbones.weights.files import Tensors
from fscil_jax.backbones.weights.matching import Path, Shape, Slot
from fscil_jax.backbones.weights.positions import positions_slot, require_multiple
from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree

_FSCIL_ENCODERS = ("encoder.", "encoder_q.")  # SAVC's second one only makes keys in training.
_FIRST_LAYER = re.compile(r"(.*?)(layer\d\.|blocks\.\d+\.attn|encoder\.layers\.encoder_layer_)")
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}
_HEAD_WIDTH = 64  # In every ViT from tiny to large.

_TIMM_VIT = {
    "embed": "patch_embed.proj",
    "class_token": "cls_token",
    "positions": "pos_embed",
    "norm": "norm",
    "block": "blocks.{}.",
    "norm1": "norm1",
    "norm2": "norm2",
    "attention": "attn.qkv.{}",
    "output": "attn.proj",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
    "gain1": "ls1.gamma",
    "gain2": "ls2.gamma",
}
_TORCHVISION_VIT = {
    "embed": "conv_proj",
    "class_token": "class_token",
    "positions": "encoder.pos_embedding",
    "norm": "encoder.ln",
    "block": "encoder.layers.encoder_layer_{}.",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attention": "self_attention.in_proj_{}",
    "output": "self_attention.out_proj",
    "expand": "mlp.0",
    "contract": "mlp.3",
}


class Converted(NamedTuple):
    """`maker` is "fscil", "torchvision", "timm", or None where the names do not tell."""

    architecture: Architecture
    params: Tree
    maker: str | None
    spare: Tensors


def convert(tensors: Tensors, image_size: int, source: str) -> Converted:
    tensors = {
        _plain(name): value for name, value in tensors.items() if "num_batches_tracked" not in name
    }
    prefix = _backbone_prefix(tensors, source)
    own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    if any(name.startswith("layer") for name in own):
        architecture, slot = _convnet(own, image_size)
        for_imagenet = architecture["family"] != "resnet12" and not architecture["small_images"]
        maker = "torchvision" if for_imagenet else None
        strays = [name for name in own if re.match(r"layer\d", name)]
    else:
        maker = "timm" if any(name.startswith("blocks.") for name in own) else "torchvision"
        names = _TIMM_VIT if maker == "timm" else _TORCHVISION_VIT
        architecture, slot = _vit(own, names, image_size, source), partial(_vit_slot, own, names)
        strays = [name for name in own if not re.match(r"head|pre_logits|fc\.|mask_token", name)]
    slots = {}
    for path, shape in matching.shapes(architecture, image_size).items():
        found = slot(path, shape)
        slots[path] = found._replace(name=prefix + found.name)
    params = matching.fill(slots, tensors, source, strays=[prefix + name for name in strays])
    used = {found.name for found in slots.values()}
    spare = {name: value for name, value in tensors.items() if name not in used}
    return Converted(architecture, params, "fscil" if prefix in _FSCIL_ENCODERS else maker, spare)


def class_tables(spare: Tensors) -> dict[str, tuple[str, np.ndarray]]:
    """An FSCIL model's classifier and primitives, as `comp` names them, with their own names.

    Comp-FSCIL's release trains the copies that end in `_base`, and tests with those.
    """
    tables = {}
    # SAVC, which has the queue, keeps several rows a class.
    classifier = "fc_base.weight" if "fc_base.weight" in spare else "fc.weight"
    if np.ndim(spare.get(classifier, 0)) == 2 and "queue" not in spare:
        tables["weights"] = classifier, spare[classifier]
    if np.ndim(spare.get("fc_map_base", 0)) == 4:
        maps = spare["fc_map_base"]
        tables["primitives"] = "fc_map_base", maps.reshape(*maps.shape[:2], -1).swapaxes(1, 2)
    if "fc_map_temperature" in spare:
        tables["scale"] = "fc_map_temperature", spare["fc_map_temperature"].squeeze()
    return tables


def _plain(name: str) -> str:
    """Without what DataParallel and torch.compile add, and with torchvision's present MLP names."""
    name = re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name)
    return name.replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3")


def _backbone_prefix(tensors: Tensors, source: str) -> str:
    found = sorted({match[1] for name in tensors if (match := _FIRST_LAYER.match(name))})
    # Swin's blocks lie inside `layers.N`.
    found = [prefix for prefix in found if not re.search(r"\d\.$", prefix)]
    if not found:
        raise UserError(
            f"{source} holds no ResNet or ViT under the names of torchvision, timm or CEC. Its "
            f"tensors are {matching.listed(list(tensors))}. For a `transformers` model, name the "
            "folder that holds its config.json."
        )
    chosen = [prefix for prefix in _FSCIL_ENCODERS if prefix in found] or found
    if len(chosen) > 1:
        raise UserError(f"{source} holds several networks: {', '.join(found)} Save one by itself.")
    return chosen[0]


def _convnet(tensors: Tensors, image_size: int) -> tuple[Architecture, partial[Slot]]:
    stages: dict[int, Tensors] = {}
    for name, value in tensors.items():
        if match := re.fullmatch(r"layer(\d)\.(.*)", name):
            stages.setdefault(int(match[1]), {})[match[2]] = value
    ordered = [stages[number] for number in sorted(stages)]
    # By majority, so that a tensor of the wrong shape is the one to be named.
    widths = [
        Counter(v.shape[0] for v in s.values() if v.ndim).most_common(1)[0][0] for s in ordered
    ]
    depths = [len({name.partition(".")[0] for name in s if name[0].isdecimal()}) for s in ordered]
    three_layers = any("conv3" in name for name in ordered[0])
    if three_layers and "conv1.weight" not in tensors:
        twelve = {"family": "resnet12", "widths": widths, "small_images": image_size < SMALL_IMAGES}
        return twelve, partial(_convnet_slot, "0." if depths[0] else "")
    if three_layers:
        widths = [4 * len(tensors["conv1.weight"]) * 2**stage for stage in range(len(depths))]
    return {
        "family": "bottleneck_resnet" if three_layers else "resnet",
        "widths": widths,
        "blocks": depths if three_layers or depths == [3, 4, 6, 3] else max(1, *depths),
        "small_images": np.shape(tensors.get("conv1.weight", 0))[2:] == (3, 3),
    }, partial(_convnet_slot, "")


def _convnet_slot(lone_block: str, path: Path, shape: Shape) -> Slot:
    _, *layers, leaf = path
    stage, *block = re.findall(r"\d+", layers[0]) or [None]
    where = f"layer{stage}.{f'{int(block[0]) - 1}.' if block else lone_block}" if stage else ""
    convolution = leaf == "kernel"
    if layers[-1] == "shortcut":
        module = "downsample.0" if convolution else "downsample.1"
    else:
        module = ("conv" if convolution else "bn") + (layers[-1][-1] if stage else "1")
    name = f"{where}{module}.{_LEAVES.get(leaf, leaf)}"
    if convolution:
        return Slot(name, (shape[3], shape[2], *shape[:2]), lambda x: x.transpose(2, 3, 1, 0))
    return Slot(name, shape)


def _vit(tensors: Tensors, names: dict[str, str], image_size: int, source: str) -> Architecture:
    needed = f"{names['embed']}.weight", f"{names['block'].format(0)}{names['expand']}.weight"
    if absent := [name for name in needed if np.ndim(tensors.get(name, 0)) < 2]:
        raise UserError(f"{source} is not a plain ViT. It has no {matching.listed(absent)}.")
    embed, expand = (tensors[name] for name in needed)
    width, patch = len(embed), embed.shape[-1]
    if width % _HEAD_WIDTH or width > 1024:
        raise UserError(f"{source} is {width} wide, which does not tell its number of heads.")
    require_multiple(image_size, patch)
    block = re.compile(re.escape(names["block"]).replace(r"\{\}", r"(\d+)"))
    return {
        "family": "vit",
        "width": width,
        "depth": len({match[1] for name in tensors if (match := block.match(name))}),
        "heads": width // _HEAD_WIDTH,
        "hidden": len(expand),
        "patch": patch,
        "epsilon": 1e-6,
        "layer_scale": "blocks.0.ls1.gamma" in tensors,
    }


def _vit_slot(tensors: Tensors, names: dict[str, str], path: Path, shape: Shape) -> Slot:
    _, *layers, leaf = path
    if leaf == "positions":
        return positions_slot(names[leaf], tensors, shape)
    if not layers:
        return Slot(names[leaf], shape)
    kind, module = _LEAVES.get(leaf, leaf), layers[-1]
    if path[1:] == ("embed", "kernel"):
        side = round((shape[0] / 3) ** 0.5)
        pixels_first = lambda x: x.transpose(2, 3, 1, 0).reshape(shape)  # noqa: E731
        return Slot(f"{names['embed']}.weight", (shape[1], 3, side, side), pixels_first)
    number = layers[0].removeprefix("block")
    where = names["block"].format(int(number) - 1) if number != layers[0] else ""
    if leaf in names:
        return Slot(where + names[leaf], shape)
    if module in (fused := ("query", "key", "value")):
        return Slot(
            where + names["attention"].format(kind),
            (3 * shape[0], *shape[1:]),
            lambda x: np.split(x, 3)[fused.index(module)].T,
        )
    return Slot(f"{where}{names[module]}.{kind}", shape[::-1], np.transpose)
