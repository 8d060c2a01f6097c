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
    """A batch of images as a backbone sees them, always in float32.

    Attributes:
        patches: The last feature map `[B, n, d]`, in reading order.
        pooled: One vector for each image `[B, e]`: the mean patch, a ViT's class token, or CLIP's
            and SigLIP's embedding in the space of their texts. It need not be as wide as a patch.
    """

    patches: Float[Array, "B n d"]
    pooled: Float[Array, "B e"]

    @classmethod
    def of_map(cls, feature_map: Float[Array, "B h w d"]) -> "Features":
        """Give a map's positions in reading order, and their mean."""
        patches = feature_map.reshape(len(feature_map), -1, feature_map.shape[-1])
        patches = patches.astype(jnp.float32)
        return cls(patches, patches.mean(axis=1))

    def with_mirrored(self, mirrored: "Features") -> "Features":
        """Give the mean with the mirror images' features, place by place."""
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
    """A Flax module from normalised images to `Features`, through a sequence of named layers.

    It must define `build_layers`. A run stores its plain fields, so changing their defaults changes
    no old run. The library sets the first four attributes.

    Attributes:
        dtype: The precision of the arithmetic. Parameters are float32 regardless.
        axis_name: The axis to give batch norm, so that it pools its statistics over the devices.
        stochastic_depth: The chance that the last block skips its residual branch in training.
        platform: Whose forms of convolution, batch norm and pooling to use, such as `"gpu"`, or
            `"plain"` for their definitions. The default is this machine's. Results are the same.
        has_class_token: Set this if the pooled feature is not the mean patch.
        image_size: The `view.size` that choosing it sets, if any.
    """

    dtype: Any = jnp.float32
    axis_name: str | None = None
    stochastic_depth: float = 0.0
    platform: str | None = None
    has_class_token: ClassVar[bool] = False
    float32_between_layers: ClassVar[bool] = False
    image_size: ClassVar[int | None] = None

    def build_layers(self, train: bool) -> Layers:
        """Yield each layer's name and function, in order.

        Give every submodule a `name`, since a pass may skip layers.
        """
        raise NotImplementedError

    def to_features(self, x: Array) -> Features:
        """Turn the last layer's output into `Features`. By default it must be `[B, h, w, d]`."""
        if x.ndim != 4:
            raise UserError(
                f"The last layer of {type(self).__name__} gives {list(x.shape)}, and not a map "
                "[B, h, w, d]. Leave out the pooling, or define to_features."
            )
        return Features.of_map(x)

    @property
    def blendable_layers(self) -> tuple[str, ...]:
        """These are the last layers, if shortcuts give a channel one meaning in all their outputs.

        A head that `blends_last_stage` sees their mean.
        """
        return ()

    @property
    def patch_width(self) -> int | None:
        """Define this if a patch may be of another width than the pooled feature."""
        return None

    @classmethod
    def fields_for(cls, image_size: int) -> dict[str, Any]:
        """Give the values of the fields that depend on the size of the images."""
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
        """Give a function that applies stochastic depth to a branch at a `depth` from 0 to 1.

        `nn.Dropout` works too, but its draws depend on the number of devices.
        """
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
    """Register a subclass to name some pretrained weights. By default they are frozen.

    Attributes:
        weights: Whatever `backbone.weights` takes. The weights bring their own architecture.
        rectified: Set this if the patches come out of a ReLU.
        image_size: The `view.size` that choosing it sets.
    """

    weights: ClassVar[str]
    rectified: ClassVar[bool] = False
    image_size: ClassVar[int] = 224
