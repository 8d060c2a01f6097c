"""CLOSER (Oh et al., ECCV 2024): spread each class out, and keep the classes close together."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fscil_jax.core.errors import UserError
from fscil_jax.data.views import View
from fscil_jax.interface import Batch, Scalars, Session, Stage, Tree
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.scores.pooled import cosine


class Closer(CosineTraining):
    views: int = Field(3, ge=2, le=8)
    """Views of each image."""
    scale: PositiveFloat = 32.0
    """The scale of both softmaxes."""
    contrast_weight: NonNegativeFloat = 0.1
    """The weight of InfoNCE."""
    closeness_weight: NonNegativeFloat = 1.0
    """The weight of the closeness term."""

    def check_training(self, training: Training, view: View) -> None:
        super().check_training(training, view)
        if view.augment == "none" and not view.transforms:
            raise UserError(
                "it contrasts views of an image, and view.augment=none makes them all alike. "
                "Choose shift, shift_flip or crop_flip."
            )

    def stage(self, session: Session) -> Stage:
        return replace(super().stage(session), views=self.views)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        pooled, labels = batch.gather(batch.features.pooled), batch.gather(batch.labels)
        cosines = cosine(pooled, pooled)
        terms = {
            "classes": super().loss(params, batch)[0],
            "contrast": info_nce(self.scale * cosines, self.views),
            "closeness": closeness(cosines, labels),
        }
        spread = self.contrast_weight * terms["contrast"]
        return terms["classes"] + spread - self.closeness_weight * terms["closeness"], terms


def closeness(cosines: Float[Array, "B B"], labels: Int[Array, " B"]) -> Float[Array, ""]:
    """The mean cosine between images of different classes, or 0 if all are of one."""
    apart = labels[:, None] != labels[None]
    return (cosines * apart).sum() / jnp.maximum(apart.sum(), 1)


def info_nce(logits: Float[Array, "B B"], views: int) -> Float[Array, ""]:
    """Each row must pick, among all the others, its image's views: `views` neighbouring rows."""
    image, other = np.arange(len(logits)) // views, ~np.eye(len(logits), dtype=bool)
    log_chances = logits - jax.nn.logsumexp(logits, axis=1, where=other, keepdims=True)
    return -log_chances.mean(where=other & (image[:, None] == image[None]))
