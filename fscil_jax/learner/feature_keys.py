"""All that decides a feature, beside the image and the weights.

It leaves out the device and the versions of libraries, which change only the rounding.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fscil_jax.backbones import Architecture
from fscil_jax.config.settings import Settings
from fscil_jax.core import digests
from fscil_jax.core.registry import REGISTRY


def _source(*patterns: str) -> str:
    files = sorted(file for each in patterns for file in Path(__file__).parents[1].glob(each))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()


# Read on import, since a file that is edited later is not the code that runs.
_OF_BACKBONES = _source(
    *("backbones/*.py", "backbones/forms/*.py", "data/images.py", "data/views.py"),
    *("data/pipeline.py", "interface/network.py", "scores/transforms.py", "training/pixels.py"),
)
_OF_PARTS = _source("heads/*.py", "interface/*.py", "methods/**/*.py", "scores/**/*.py")


def of_features(settings: Settings, architecture: Architecture) -> str:
    view, method = settings.view, settings.chosen_method
    seen = view.model_dump(mode="json", exclude={"augment", "transforms", "crop_from"})
    code: list[Any] = [REGISTRY.code_hash("backbone", name) for name in _registered(architecture)]
    if method.has_own_embed:
        fields = method.model_dump(mode="json")
        code += type(method).__qualname__, REGISTRY.code_hash("method", settings.method), fields
    parts = _OF_PARTS if any(code) else None
    return digests.of_json(_OF_BACKBONES, parts, code, architecture, seen, view.least_side)


def of_head(settings: Settings) -> str:
    """Of its code alone, as `describe` and `fit_basis` cannot see its fields."""
    own = REGISTRY.code_hash("head", str(settings.head))
    return digests.of_json(_OF_PARTS, type(settings.chosen_head).__qualname__, own)


def _registered(architecture: Any) -> Iterator[str]:
    """The backbones that it names, itself or in its parts."""
    if isinstance(architecture, dict):
        if "registered" in architecture:
            yield architecture["registered"]
        architecture = [architecture[field] for field in sorted(architecture)]
    if isinstance(architecture, list | tuple):
        for part in architecture:
            yield from _registered(part)
