"""What every backbone takes and gives."""

import math
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

Images = Float[Array, "B H W 3"]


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


class Backbone(nn.Module, kw_only=True):
    """Normalised images in, `Features` out.

    Attributes:
        dtype: of the arithmetic. Parameters are float32 regardless.
        axis_name: the mapped axis over which batch norm pools its statistics in training.
    """

    dtype: Any = jnp.float32
    axis_name: str | None = None
    has_class_token: ClassVar[bool] = False  # If not, the pooled feature is the mean patch.

    def __call__(self, images: Images, train: bool) -> Features:
        raise NotImplementedError

    @property
    def last_block(self) -> tuple[str, ...]:
        """The names of the layers that a method trains if it leaves the trunk alone."""
        raise NotImplementedError
