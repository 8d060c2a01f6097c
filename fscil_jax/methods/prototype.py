"""The baseline: train with cosine logits, then let each class be the mean of its features."""

from jaxtyping import Array, Float
from pydantic import PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.methods import tables
from fscil_jax.methods.base_only import BaseOnly
from fscil_jax.methods.interface import Batch, Head, Scalars, Session, Tree, cross_entropy
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine


class CosineTraining(BaseOnly):
    default_head = "prototype"

    scale: PositiveFloat = 16.0

    def initial(self, session: Session) -> Tree:
        shape = session.new_classes, session.feature_shape[1]
        return {"weights": tables.random_table(session.key, shape)}

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        logits = self.scale * cosine(batch.features.pooled, params["method"]["weights"])
        return cross_entropy(logits, batch.labels), {
            "accuracy": (logits.argmax(axis=1) == batch.labels).mean()
        }


class PrototypeHead(Head):
    explained = "prototype"

    @property
    def headline(self) -> str:
        return "prototype"

    def enrol(self, params: Tree, session: Session) -> Tree:
        means = tables.pooled_means(session.features(params))
        return tables.appended(params["head"], {"prototypes": means})

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"prototype": cosine(features.pooled, head["prototypes"])}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return cosine_terms(features.patches, head["prototypes"])


class Prototype(CosineTraining, PrototypeHead):
    pass
