"""Backbones on the Hugging Face hub."""

from fscil_jax.backbones.base import Pretrained


class ResNet18ImageNet(Pretrained):
    weights = "microsoft/resnet-18"
    rectified = True


class ResNet50ImageNet(Pretrained):
    weights = "microsoft/resnet-50"
    rectified = True


class SwinTiny(Pretrained):
    weights = "microsoft/swin-tiny-patch4-window7-224"


class Dinov2Small(Pretrained):
    weights = "facebook/dinov2-small"


class Dinov2Base(Pretrained):
    weights = "facebook/dinov2-base"


class VitBase(Pretrained):
    weights = "google/vit-base-patch16-224"


class ClipBase(Pretrained):
    weights = "openai/clip-vit-base-patch16"


class SiglipBase(Pretrained):
    weights = "google/siglip-base-patch16-224"
