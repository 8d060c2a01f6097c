"""What every backbone takes and gives."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY

Images = Float[Array, "B H W 3"]
Layers = Iterator[tuple[str, Callable[[Array], Array]]]
Drop = Callable[[Array], Array]


class Features(NamedTuple):
    """A batch of images as seen by a backbone, always in float32."""

    patches: Float[Array, "B n d"]
    pooled: Float[Array, "B d"]

    @classmethod
    def of_map(cls, feature_map: Float[Array, "B h w d"]) -> "Features":
        """Positions in reading order, and their mean."""
        patches = feature_map.reshape(len(feature_map), -1, feature_map.shape[-1])
        patches = patches.astype(jnp.float32)
        return cls(patches, patches.mean(axis=1))

    def with_mirrored(self, mirrored: "Features") -> "Features":
        """The mean with the mirror images' features, place by place."""
        images, n, d = self.patches.shape
        turned_back = mirrored.patches.reshape(images, math.isqrt(n), -1, d)[:, :, ::-1]
        patches = (self.patches + turned_back.reshape(images, n, d)) / 2
        return Features(patches, (self.pooled + mirrored.pooled) / 2)


def _breach(part: type["Backbone"]) -> str | None:
    if part.build_layers is Backbone.build_layers:
        return f"{part.__name__} does not define build_layers"
    fields = (
        field for field in dataclasses.fields(part) if field.default_factory is dataclasses.MISSING
    )
    if required := [field.name for field in fields if field.default is dataclasses.MISSING]:
        return f"the field {required[0]} of {part.__name__} needs a default"
    return None


@REGISTRY.base_class("backbone", _breach)
class Backbone(nn.Module, kw_only=True):
    """Normalised images in, `Features` out, through a sequence of named layers.

    Attributes:
        dtype: of the arithmetic. Parameters are float32 regardless.
        axis_name: the mapped axis over which batch norm pools its statistics in training.
        stochastic_depth: the chance that the last block skips its residual branch in training.
        platform: whose forms of convolution, batch norm and pooling to use, such as `"gpu"`, or
            `"plain"` for their definitions. The default is this machine's. Results are the same.
    """

    dtype: Any = jnp.float32
    axis_name: str | None = None
    stochastic_depth: float = 0.0
    platform: str | None = None
    has_class_token: ClassVar[bool] = False  # If not, the pooled feature is the mean patch.
    float32_between_layers: ClassVar[bool] = False
    image_size: ClassVar[int | None] = None  # The `view.size` that choosing it sets.

    def build_layers(self, train: bool) -> Layers:
        """Each layer's name and function, in order."""
        raise NotImplementedError

    def to_features(self, x: Array) -> Features:
        """From the last layer's output."""
        if x.ndim != 4:
            raise UserError(
                f"The last layer of {type(self).__name__} gives {list(x.shape)}, and not a map "
                "[B, h, w, d]. Leave out the pooling, or define to_features."
            )
        return Features.of_map(x)

    @property
    def blendable_layers(self) -> tuple[str, ...]:
        """The last layers, if shortcuts give each channel the same meaning in all their outputs."""
        return ()

    @classmethod
    def fields_for(cls, image_size: int) -> dict[str, Any]:
        """Those that depend on the size of the images."""
        return {}

    @nn.compact
    def __call__(
        self, x: Array, train: bool, after: str | None = None, until: str | None = None
    ) -> Any:
        x = x.astype(jnp.float32 if after and self.float32_between_layers else self.dtype)
        for name, layer in self.build_layers(train):
            self.sow("intermediates", "layer_names", name)
            if after is None:
                x = layer(x)
            elif name == after:
                after = None
            if name == until:
                return x
        return self.to_features(x)

    def residual_drop(self, train: bool, depth: float) -> Drop:
        """Stochastic depth, for a branch that lies this far (up to 1) along the network."""
        self.sow("intermediates", "residual_depths", depth)
        rate, axis = self.stochastic_depth * depth, self.axis_name
        if not (train and rate):
            return lambda branch: branch
        key = self.make_rng("rows")

        def drop(branch: Array) -> Array:
            # Drawn for the whole batch, so that the number of devices changes nothing.
            devices = jax.lax.axis_size(axis) if axis else 1
            kept = jax.random.bernoulli(key, 1 - rate, (devices, len(branch)))
            own = kept[jax.lax.axis_index(axis) if axis else 0]
            return branch * jnp.expand_dims(own, range(1, branch.ndim)) / (1 - rate)

        return drop


@REGISTRY.base_class("backbone")
class Pretrained:
    """A name for some `weights`, which bring their own architecture. By default they are frozen.

    Attributes:
        rectified: whether its patches come out of a ReLU.
    """

    weights: ClassVar[str]
    rectified: ClassVar[bool] = False
    image_size: ClassVar[int] = 224
