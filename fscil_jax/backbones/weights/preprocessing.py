"""How a model's makers prepare an image for it, as `view` fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fscil_jax.data.views import NORMALISATIONS

Fields = dict[str, Any]

_PILLOW_BICUBIC = 3
_CLIP = 0.48145466, 0.4578275, 0.40821073, 0.26862954, 0.26130258, 0.27577711


def of_processor(config: Mapping[str, Any], size: int) -> Fields:
    """From the preprocessor_config.json of a `transformers` model."""
    fields: Fields = {"fit": "stretch", "normalisation": "unit"}
    if config.get("do_normalize", True):
        half = NORMALISATIONS["half"]
        pair = config.get("image_mean", half[0]), config.get("image_std", half[1])
        fields["normalisation"] = _normalisation(*pair)
    if config.get("do_center_crop") and "crop_size" in config:
        fields |= _cropping(_side(config["crop_size"]) / _side(config["size"]), size)
    elif config.get("crop_pct") and _side(config["size"]) < 384:  # ConvNeXt's rule, and ResNet's.
        fields |= _cropping(config["crop_pct"], size)
    bicubic = config.get("resample") == _PILLOW_BICUBIC
    return fields | {"interpolation": "bicubic" if bicubic else "bilinear"}


def of_timm(config: Mapping[str, Any], size: int) -> Fields:
    """From the `pretrained_cfg` in a timm model's config.json."""
    fields = _cropping(config["crop_pct"], size)
    return fields | {
        "fit": "stretch_crop" if config.get("crop_mode") == "squash" else "crop",
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        "normalisation": _normalisation(config["mean"], config["std"]),
    }


def of_flags(flags: Mapping[str, Any]) -> Fields:
    """From the flags of timm's training script. Its --mean and --std take one value or three."""
    pair: list[Any] = [flags.get("mean"), flags.get("std")]
    if not all(isinstance(values, list | tuple) and len(values) in (1, 3) for values in pair):
        return {}
    return {"normalisation": _normalisation(*(values * (3 // len(values)) for values in pair))}


def usual(maker: str | None, size: int) -> Fields:
    """For weights that come without a description. Those of FSCIL code follow the benchmark.

    ViTs under the same names were trained with different statistics, so theirs stay open.
    """
    by_maker: dict[str, Fields] = {
        "torchvision": _cropping(0.875, size) | {"normalisation": "imagenet"},
        "timm": _cropping(0.9, size) | {"normalisation": "auto", "interpolation": "bicubic"},
        "clip": _cropping(1, size) | {"normalisation": _CLIP, "interpolation": "bicubic"},
        "siglip": {"fit": "stretch", "normalisation": "half", "interpolation": "bicubic"},
        "vit": {"normalisation": "auto"},
        **{name: {"normalisation": "imagenet"} for name in ("resnet", "swin", "dinov2")},
    }
    return by_maker.get(str(maker), {})


def _cropping(share: float, size: int) -> Fields:
    return {"fit": "crop", "resize": max(size, math.floor(size / share))}


def _side(size: int | Mapping[str, int]) -> int:
    return size if isinstance(size, int) else min(size.values())


def _normalisation(mean: Sequence[float], deviation: Sequence[float]) -> str | tuple[float, ...]:
    names: dict[Any, str] = {values: name for name, values in NORMALISATIONS.items()}
    return names.get((tuple(mean), tuple(deviation)), (*mean, *deviation))
