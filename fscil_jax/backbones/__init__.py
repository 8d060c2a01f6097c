"""Images in, patches and a pooled feature out."""

import dataclasses
from typing import Any

from fscil_jax.backbones import pretrained
from fscil_jax.backbones.base import Backbone, Features, Images, Pretrained
from fscil_jax.backbones.convnets import BottleneckResNet, ConvNet5, ResNet, ResNet12, ResNet20
from fscil_jax.backbones.joined import Joined
from fscil_jax.backbones.transformers import Clip, Siglip, Swin, ViT
from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY

__all__ = ["Architecture", "Backbone", "Features", "Images", "Pretrained", "build", "from_scratch"]

# A module's fields, and either its `registered` name or its `family`. It is plain JSON, so that a
# run can store it.
Architecture = dict[str, Any]

REGISTRY.add_built_in(
    {
        "convnet5": ConvNet5,
        "resnet12": ResNet12,
        "resnet18": ResNet,
        "resnet20": ResNet20,
        "resnet18_imagenet": pretrained.ResNet18ImageNet,
        "resnet50_imagenet": pretrained.ResNet50ImageNet,
        "swin_tiny": pretrained.SwinTiny,
        "dinov2_small": pretrained.Dinov2Small,
        "dinov2_base": pretrained.Dinov2Base,
        "vit_base": pretrained.VitBase,
        "clip_base": pretrained.ClipBase,
        "siglip_base": pretrained.SiglipBase,
    }
)

# What weights files hold, and what format 1 stored.
_FAMILIES: dict[str, type[Backbone]] = {
    "bottleneck_resnet": BottleneckResNet,
    "clip": Clip,
    "convnet5": ConvNet5,
    "joined": Joined,
    "resnet": ResNet,
    "resnet12": ResNet12,
    "siglip": Siglip,
    "swin": Swin,
    "vit": ViT,
}


def build(architecture: Architecture, **common: Any) -> Backbone:
    fields = {name: _with_tuples(value) for name, value in architecture.items()}
    if fields.get("family") not in _FAMILIES and "registered" not in fields:
        raise UserError(f"The run's run.json is damaged: {architecture} is no architecture.")
    if fields.get("family") == "joined":
        fields["members"] = tuple(build(member, parent=None) for member in fields["members"])
    if "family" in fields:
        return _FAMILIES[fields.pop("family")](**fields, **common)
    kind = REGISTRY.get("backbone", name := fields.pop("registered"))
    if gone := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise UserError(f"The backbone {name!r} had the field {min(gone)} when this run was made.")
    return kind(**fields, **common)


def named(name: str) -> Any:
    """The registered class, or for `a+b` a `Pretrained` that joins the weights of both."""
    kinds = [REGISTRY.get("backbone", part.strip()) for part in name.split("+")]
    if len(kinds) == 1:
        return kinds[0]
    if not all(issubclass(kind, Pretrained) for kind in kinds):
        raise UserError(f"Only pretrained backbones can be joined, and {name} has another.")
    return type(name, (kinds[0],), {"weights": "+".join(kind.weights for kind in kinds)})


def from_scratch(name: str, image_size: int) -> Architecture:
    """With all its plain fields, so that changing a default changes no stored run."""
    kind = named(name)
    if not issubclass(kind, Backbone):
        raise UserError(f"The backbone {name} needs backbone.weights, such as {kind.weights}.")
    common = {field.name for field in dataclasses.fields(Backbone)}
    defaults = {f.name: f.default for f in dataclasses.fields(kind) if f.name not in common}
    plain = {field: value for field, value in defaults.items() if _is_plain(value)}
    return {"registered": name} | plain | kind.fields_for(image_size)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
