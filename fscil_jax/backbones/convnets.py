"""Convolutional backbones, with PyTorch's padding and initialisation."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fscil_jax.backbones.base import Backbone, Features, Images
from fscil_jax.backbones.convolution import Maps, convolve


class ConvNorm(nn.Module):
    """A convolution without bias, then batch norm."""

    width: int
    size: int = 3
    stride: int = 1
    train: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], self.width))
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        y = convolve(x, kernel.astype(x.dtype), self.stride).astype(jnp.float32)
        mean, variance = self._statistics(y)
        # One multiply-add; `nn.BatchNorm` subtracts first, and keeps that copy for the gradient.
        gain = scale * lax.rsqrt(variance + 1e-5)
        return (y * gain + (bias - mean * gain)).astype(x.dtype)

    def _statistics(self, y: Maps) -> tuple[Array, Array]:
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, self.width)
        if not self.train:
            return running_mean.value, running_variance.value
        moments = jnp.stack([y.mean(axis=(0, 1, 2)), jnp.square(y).mean(axis=(0, 1, 2))])
        mean, mean_square = lax.pmean(moments, self.axis_name) if self.axis_name else moments
        variance = nn.relu(mean_square - jnp.square(mean))
        running_mean.value = 0.9 * running_mean.value + 0.1 * mean
        running_variance.value = 0.9 * running_variance.value + 0.1 * variance
        return mean, variance


class BasicBlock(nn.Module):
    layer: Callable[..., ConvNorm]
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.relu(self.layer(self.width, stride=self.stride, name="layer1")(x))
        y = self.layer(self.width, name="layer2")(y)
        if x.shape != y.shape:
            x = self.layer(self.width, size=1, stride=self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(Backbone):
    """He et al.'s network of basic blocks. The defaults are ResNet-18.

    Attributes:
        small_images: a 3x3 stem that keeps the resolution, instead of one that quarters it.
    """

    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int | tuple[int, ...] = 2  # In each stage.
    small_images: bool = False

    @nn.compact
    def __call__(self, images: Images, train: bool) -> Features:
        layer = partial(ConvNorm, train=train, axis_name=self.axis_name)
        x = images.astype(self.dtype)
        if self.small_images:
            x = nn.relu(layer(self.widths[0], name="stem")(x))
        else:
            x = nn.relu(layer(self.widths[0], size=7, stride=2, name="stem")(x))
            x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        depths = np.broadcast_to(self.blocks, len(self.widths))
        for stage, (width, depth) in enumerate(zip(self.widths, depths, strict=True), start=1):
            for block in range(1, depth + 1):
                stride = 2 if stage > 1 and block == 1 else 1
                x = BasicBlock(layer, width, stride, name=f"stage{stage}_block{block}")(x)
        return Features.of_map(x)

    @property
    def last_block(self) -> tuple[str, ...]:
        return (f"stage{len(self.widths)}_block{np.ravel(self.blocks)[-1]}",)


class WideBlock(nn.Module):
    layer: Callable[..., ConvNorm]
    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.leaky_relu(self.layer(self.width, name="layer1")(x), 0.1)
        y = nn.leaky_relu(self.layer(self.width, name="layer2")(y), 0.1)
        y = self.layer(self.width, name="layer3")(y)
        return nn.leaky_relu(y + self.layer(self.width, size=1, name="shortcut")(x), 0.1)


class ResNet12(Backbone):
    """The few-shot literature's ResNet-12.

    Attributes:
        small_images: the first two blocks do not pool, so 32 px gives an 8x8 map.
    """

    widths: tuple[int, ...] = (64, 160, 320, 640)
    small_images: bool = False

    @nn.compact
    def __call__(self, images: Images, train: bool) -> Features:
        layer = partial(ConvNorm, train=train, axis_name=self.axis_name)
        x = images.astype(self.dtype)
        for block, width in enumerate(self.widths, start=1):
            x = WideBlock(layer, width, name=f"block{block}")(x)
            if block > 2 or not self.small_images:
                x = _halve(x)
        return Features.of_map(x)

    @property
    def last_block(self) -> tuple[str, ...]:
        return (f"block{len(self.widths)}",)


class ConvNet5(Backbone):
    """Five plain layers that quarter the resolution: small enough for a laptop."""

    @nn.compact
    def __call__(self, images: Images, train: bool) -> Features:
        layer = partial(ConvNorm, train=train, axis_name=self.axis_name)
        x = images.astype(self.dtype)
        for index, (width, stride) in enumerate(((16, 1), (32, 2), (32, 1), (64, 2), (32, 1)), 1):
            x = nn.relu(layer(width, stride=stride, name=f"layer{index}")(x))
        return Features.of_map(x)

    @property
    def last_block(self) -> tuple[str, ...]:
        return ("layer5",)


def _halve(x: Maps) -> Array:
    """2x2 max-pooling by reshaping, whose gradient is far cheaper than `max_pool`'s on a CPU.

    It selects, because the gradient of `max` looks for inputs equal to the output. Where XLA
    recomputes them with other rounding, it finds none and gives NaN.
    """
    images, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(images, height // 2, 2, width // 2, 2, channels)
    for axis in (4, 2):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(second > first, second, first)
    return x
