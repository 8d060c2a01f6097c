"""iCaRL (Rebuffi et al. 2017): distil the old classes, and predict by the means of exemplars."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.core.options import SessionField
from fscil_jax.interface import Batch, Scalars, Session, Tree
from fscil_jax.methods.lifelong.baseline import Baseline
from fscil_jax.methods.lifelong.classifier import columns, logits_of_all, previous_logits
from fscil_jax.methods.memory import herded, recall
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise


class Icarl(Baseline):
    default_head = "icarl"
    explained = "exemplars"
    class_tables = ("weights", "bias", "means")

    memory: PositiveInt = 400
    """Images kept in memory."""
    session_weight: SessionField[NonNegativeFloat] = 0.3
    """The weight of the distillation."""

    def remember(self, params: Tree, session: Session) -> Tree:
        return {"memory": herded(params, session, self.memory)}

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        terms = sigmoid_losses(
            logits_of_all(params, batch), previous_logits(params, batch), columns(params, batch)
        )
        return terms["classification"] + self.session_weight * terms["distillation"], terms

    @property
    def headline(self) -> str:
        return "exemplars"

    def enrol(self, params: Tree, session: Session) -> Tree:
        exemplars = recall(params["method"]["memory"], session)
        means = exemplars.class_means(normalise(session.pooled(params, exemplars)))
        return super().enrol(params, session) | {"means": means}

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return super().scores(head, features) | {
            "exemplars": cosine(features.pooled, head["means"])
        }

    def contributions(self, head: Tree, features: Features) -> Terms:
        return cosine_terms(features.patches, head["means"])


def sigmoid_losses(
    logits: Float[Array, "B C"], previous: Float[Array, "B old"], labels: Int[Array, " B"]
) -> Scalars:
    """Each output is a yes or no: new ones aim at the label, old ones at what they said before."""
    old, new = jnp.split(logits, [previous.shape[1]], axis=1)
    is_label = jax.nn.one_hot(labels - old.shape[1], new.shape[1])
    pairs = {"classification": (new, is_label), "distillation": (old, jax.nn.sigmoid(previous))}
    return {
        name: optax.sigmoid_binary_cross_entropy(*pair).sum(axis=1).mean()
        for name, pair in pairs.items()
    }
