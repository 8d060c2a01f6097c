"""The baseline: train with cosine logits, then let each class be the mean of its features."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import HeadField
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.interface import BaseOnly, Batch, Method, Scalars, Session, Tree, tables
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise


class CosineTraining(BaseOnly):
    default_head = "prototype"
    stored_tables: ClassVar[tuple[str, ...]] = ("weights",)

    scale: PositiveFloat = 16.0
    """The scale of the cosine logits in training."""

    def initial(self, session: Session) -> Tree:
        if not session.training.epochs:
            return {}
        shape = session.new_classes, session.feature_shape[1]
        return {"weights": tables.random_table(session.key, shape)}

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        logits = self.scale * cosine(batch.features.pooled, params["method"]["weights"])
        right = logits.argmax(axis=1) == batch.labels
        return batch.cross_entropy(logits), {"accuracy": right.mean()}


class Prototype(CosineTraining, PrototypeHead):
    needs_training = False
    head_only: ClassVar = ("keep_classifier",)
    training_only: ClassVar = ("scale",)

    keep_classifier: HeadField[bool] = False
    """Score base classes by their trained rows, and not by their means."""

    def takes_from(self, method: Method) -> bool:
        return self.keep_classifier

    def enrol(self, params: Tree, session: Session) -> Tree:
        if session.index or not self.keep_classifier:
            return super().enrol(params, session)
        if "weights" not in params["method"]:
            raise UserError(
                "prototype.keep_classifier needs a classifier that was trained, here or in the "
                "file of backbone.weights."
            )
        return {"prototypes": params["method"]["weights"]}

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        if self.keep_classifier:  # A trained row's length is not a mean's.
            pair = {"prototypes": np.asarray(normalise(pair["prototypes"]))}
        return super().merged(pair, counts)
