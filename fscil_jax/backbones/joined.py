"""Several frozen backbones as one."""

import jax.numpy as jnp
import numpy as np

from fscil_jax.backbones.base import Backbone, Features, Images, Layers
from fscil_jax.scores.transforms import normalise


class Joined(Backbone, kw_only=True):
    """The first member's patches, and each member's unit pooled feature, side by side.

    Attributes:
        normalisations: three means and three deviations for each member. The images arrive in the
            first one's.
        widths: of each member's pooled feature.
    """

    members: tuple[Backbone, ...]
    normalisations: tuple[tuple[float, ...], ...]
    widths: tuple[int, ...]
    has_class_token = True

    @property
    def patch_width(self) -> int:
        return self.members[0].patch_width or self.widths[0]

    def build_layers(self, train: bool) -> Layers:
        yield "images", lambda images: images  # A pass cannot stop or start inside a member.

    def to_features(self, images: Images) -> Features:
        statistics = np.array(self.normalisations, np.float32).reshape(-1, 2, 1, 1, 1, 3)
        (given_mean, given_deviation), seen = statistics[0], []
        for index, (mean, deviation) in enumerate(statistics):
            gain, shift = given_deviation / deviation, (given_mean - mean) / deviation
            member = self.members[index].copy(dtype=self.dtype, name=f"member{index + 1}")
            seen.append(member(images * gain + shift, False))
        return Features(seen[0].patches, jnp.hstack([normalise(own.pooled) for own in seen]))
