"""Images in, patches and a pooled feature out."""

from typing import Any

from fscil_jax.backbones.base import Backbone, Features
from fscil_jax.backbones.convnets import ConvNet5, ResNet, ResNet12
from fscil_jax.backbones.transformers import Swin, ViT

__all__ = ["Architecture", "Backbone", "Features", "build", "from_scratch"]

# A family's name and its module's fields. It is plain JSON, so that a run can store it.
Architecture = dict[str, Any]

_FAMILIES: dict[str, type[Backbone]] = {
    "convnet5": ConvNet5,
    "resnet": ResNet,
    "resnet12": ResNet12,
    "swin": Swin,
    "vit": ViT,
}


def build(architecture: Architecture, **common: Any) -> Backbone:
    fields: Architecture = {
        k: tuple(v) if isinstance(v, list) else v for k, v in architecture.items()
    }
    return _FAMILIES[fields.pop("family")](**fields, **common)


def from_scratch(image_size: int) -> dict[str, Architecture]:
    """The networks that need no pretrained weights, by name."""
    small = image_size < 64
    return {
        "convnet5": {"family": "convnet5"},
        "resnet12": {"family": "resnet12", "small_images": small},
        "resnet18": {"family": "resnet", "small_images": small},
        "resnet20": {"family": "resnet", "widths": [16, 32, 64], "blocks": 3, "small_images": True},
    }
