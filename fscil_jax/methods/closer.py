"""CLOSER (Oh et al., ECCV 2024): spread each class out, and keep the classes close together."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fscil_jax.console import warn
from fscil_jax.methods import tables
from fscil_jax.methods.base_only import BaseOnly
from fscil_jax.methods.interface import Batch, Scalars, Session, Stage, Tree, cross_entropy
from fscil_jax.scores.pooled import cosine


class Closer(BaseOnly):
    default_head = "prototype"

    views: int = Field(3, ge=2, le=8)
    scale: PositiveFloat = 32.0
    contrast_weight: NonNegativeFloat = 0.1
    closeness_weight: NonNegativeFloat = 1.0

    def initial(self, session: Session) -> Tree:
        shape = session.new_classes, session.feature_shape[1]
        return {"weights": tables.random_table(session.key, shape)}

    def stage(self, session: Session) -> Stage:
        if session.loader.view.augment == "none" or not session.layers:
            warn(
                "CLOSER needs a backbone that trains on augmented views. Here all views are alike."
            )
        return replace(super().stage(session), views=self.views)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        pooled, labels = batch.gather(batch.features.pooled), batch.gather(batch.labels)
        cosines, apart = cosine(pooled, pooled), labels[:, None] != labels[None]
        terms = {
            "classes": cross_entropy(
                self.scale * cosine(pooled, params["method"]["weights"]), labels
            ),
            "contrast": info_nce(self.scale * cosines, self.views),
            "closeness": (cosines * apart).sum() / jnp.maximum(apart.sum(), 1),
        }
        spread = self.contrast_weight * terms["contrast"]
        return terms["classes"] + spread - self.closeness_weight * terms["closeness"], terms


def info_nce(logits: Float[Array, "B B"], views: int) -> Float[Array, ""]:
    """Each row must pick, among all the others, its image's views: `views` neighbouring rows."""
    image, other = np.arange(len(logits)) // views, ~np.eye(len(logits), dtype=bool)
    log_chances = logits - jax.nn.logsumexp(logits, axis=1, where=other, keepdims=True)
    return -log_chances.mean(where=other & (image[:, None] == image[None]))
