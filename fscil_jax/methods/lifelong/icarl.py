"""iCaRL (Rebuffi et al. 2017): distil the old classes, and predict by the means of exemplars."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.core.options import SessionField
from fscil_jax.interface import Batch, Scalars, Session, Tree
from fscil_jax.methods.lifelong.finetune import columns, logits_of_all, previous_logits
from fscil_jax.methods.lifelong.memory import Rehearsal, recall
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise


class Icarl(Rehearsal):
    default_head = "icarl"
    explained = "exemplars"
    class_tables = ("weights", "bias", "means")

    session_rate: SessionField[PositiveFloat] = 0.01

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
