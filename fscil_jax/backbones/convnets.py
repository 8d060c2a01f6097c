"""Convolutional backbones, with PyTorch's padding and initialisation."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fscil_jax.backbones.base import Backbone, Drop, Layers
from fscil_jax.backbones.forms import for_platform
from fscil_jax.backbones.forms.plain import Forms, Maps, Scaled

SMALL_IMAGES = 64  # Pixels. Below this, the first layers keep the resolution.


def _forms(module: nn.Module) -> Forms:
    """The outermost backbone chooses, so a plug-in need not hand its `platform` down."""
    while isinstance(module.parent, nn.Module):
        module = module.parent
    return for_platform(module.platform if isinstance(module, Backbone) else None)


class ConvNorm(nn.Module):
    """A convolution without bias, then batch norm. `report` is given the output and its factors."""

    width: int
    size: int = 3
    stride: int = 1
    train: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Maps, report: Callable[[Maps, Scaled], None] | None = None) -> Maps:
        forms = _forms(self)
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], self.width))
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        y = forms.convolve(x, kernel.astype(x.dtype), self.stride).astype(jnp.float32)
        mean, variance = self._statistics(y)
        # One multiply-add; `nn.BatchNorm` subtracts first, and keeps that copy for the gradient.
        gain = scale * lax.rsqrt(variance + 1e-5)
        factors = Scaled(y, gain, bias - mean * gain)
        output = forms.affine(*factors).astype(x.dtype)
        if report:
            report(output, factors)
        return output

    def _statistics(self, y: Maps) -> tuple[Array, Array]:
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, self.width)
        if not self.train:
            return running_mean.value, running_variance.value
        moments = _forms(self).moments(y)
        mean, mean_square = lax.pmean(moments, self.axis_name) if self.axis_name else moments
        variance = nn.relu(mean_square - jnp.square(mean))
        running_mean.value = 0.9 * running_mean.value + 0.1 * mean
        running_variance.value = 0.9 * running_variance.value + 0.1 * variance
        return mean, variance


def _factored(layer: ConvNorm, x: Maps, drop: Drop = lambda y: y) -> Scaled:
    """`drop(layer(x))` with batch norm's scaling still to do, so that pooling can come first."""
    reports: list[tuple[Maps, Scaled]] = []
    y = drop(layer(x, lambda *report: reports.append(report)))
    for output, factors in reports:
        if output is y:  # Neither stochastic depth nor `Network.wrapping` has changed it.
            return factors
    return Scaled(y.astype(jnp.float32), jnp.ones(layer.width), jnp.zeros(layer.width))


class BasicBlock(nn.Module):
    layer: Callable[..., ConvNorm]
    width: int
    stride: int
    drop: Drop

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.relu(self.layer(self.width, stride=self.stride, name="layer1")(x))
        return self._added(x, self.layer(self.width, name="layer2")(y))

    def _added(self, x: Maps, y: Maps) -> Maps:
        if x.shape != y.shape:
            x = self.layer(self.width, size=1, stride=self.stride, name="shortcut")(x)
        return nn.relu(x + self.drop(y))


class Bottleneck(BasicBlock):
    """It is a quarter as wide inside, and strides in its 3x3 layer, as torchvision's does."""

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.relu(self.layer(self.width // 4, size=1, name="layer1")(x))
        y = nn.relu(self.layer(self.width // 4, stride=self.stride, name="layer2")(y))
        return self._added(x, self.layer(self.width, size=1, name="layer3")(y))


class ResNet(Backbone):
    """He et al.'s network of basic blocks. The defaults are ResNet-18.

    Attributes:
        small_images: a 3x3 stem that keeps the resolution, instead of one that quarters it.
    """

    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int | tuple[int, ...] = 2  # In each stage.
    small_images: bool = False
    bottlenecks: ClassVar[bool] = False

    def build_layers(self, train: bool) -> Layers:
        layer = partial(ConvNorm, train=train, axis_name=self.axis_name)
        kind, stem = BasicBlock, self.widths[0]
        if self.bottlenecks:
            kind, stem = Bottleneck, stem // 4
        if self.small_images:
            yield "stem", partial(_rectified, layer(stem, name="stem"))
        else:
            yield "stem", partial(_pooled, layer(stem, size=7, stride=2, name="stem"))
        depths = np.broadcast_to(self.blocks, len(self.widths))
        places = [(stage, block) for stage, depth in enumerate(depths) for block in range(depth)]
        for number, (stage, block) in enumerate(places, start=1):
            name, stride = f"stage{stage + 1}_block{block + 1}", 2 if stage and not block else 1
            drop = self.residual_drop(train, number / len(places))
            yield name, kind(layer, self.widths[stage], stride, drop, name=name)

    @property
    def blendable_layers(self) -> tuple[str, ...]:
        depth = np.broadcast_to(self.blocks, len(self.widths))[-1]
        return tuple(f"stage{len(self.widths)}_block{block + 1}" for block in range(depth))

    @classmethod
    def fields_for(cls, image_size: int) -> dict[str, Any]:
        return {"small_images": image_size < SMALL_IMAGES}


class ResNet20(ResNet):
    """Their network for CIFAR."""

    widths: tuple[int, ...] = (16, 32, 64)
    blocks: int | tuple[int, ...] = 3
    image_size = 32

    @classmethod
    def fields_for(cls, image_size: int) -> dict[str, Any]:
        return {"small_images": True}


class BottleneckResNet(ResNet):
    """ResNet-50, 101 and 152, to be given pretrained weights."""

    bottlenecks = True


class WideBlock(nn.Module):
    layer: Callable[..., ConvNorm]
    width: int
    drop: Drop
    pools: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.leaky_relu(self.layer(self.width, name="layer1")(x), 0.1)
        y = nn.leaky_relu(self.layer(self.width, name="layer2")(y), 0.1)
        last = self.layer(self.width, name="layer3")
        shortcut = self.layer(self.width, size=1, name="shortcut")
        if not self.pools:
            return nn.leaky_relu(self.drop(last(y)) + shortcut(x), 0.1)
        # The activation keeps the order of its inputs, so it can follow the pooling.
        terms = _factored(last, y, self.drop), _factored(shortcut, x)
        return nn.leaky_relu(_forms(self).pooled_sum(terms, 2, x.dtype), 0.1)


class ResNet12(Backbone):
    """The few-shot literature's ResNet-12.

    Attributes:
        small_images: the first two blocks do not pool, so 32 px gives an 8x8 map.
    """

    widths: tuple[int, ...] = (64, 160, 320, 640)
    small_images: bool = False

    def build_layers(self, train: bool) -> Layers:
        layer = partial(ConvNorm, train=train, axis_name=self.axis_name)
        for number, width in enumerate(self.widths, start=1):
            name, pools = f"block{number}", number > 2 or not self.small_images
            drop = self.residual_drop(train, number / len(self.widths))
            yield name, WideBlock(layer, width, drop, pools, name=name)

    @classmethod
    def fields_for(cls, image_size: int) -> dict[str, Any]:
        return {"small_images": image_size < SMALL_IMAGES}


class ConvNet5(Backbone):
    """Five plain layers that quarter the resolution: small enough for a laptop."""

    widths: tuple[int, ...] = (16, 32, 32, 64, 32)
    strides: tuple[int, ...] = (1, 2, 1, 2, 1)
    image_size = 32

    def build_layers(self, train: bool) -> Layers:
        for number, (width, stride) in enumerate(zip(self.widths, self.strides, strict=True), 1):
            layer = ConvNorm(width, 3, stride, train, self.axis_name, name=f"layer{number}")
            yield f"layer{number}", partial(_rectified, layer)


def _rectified(layer: ConvNorm, x: Maps) -> Maps:
    return nn.relu(layer(x))


def _pooled(layer: ConvNorm, x: Maps) -> Maps:
    return nn.relu(_forms(layer).pooled_sum([_factored(layer, x)], 3, x.dtype))
