"""EEIL (Castro et al. 2018): cross-entropy with distillation, then a class-balanced fine-tune."""

from dataclasses import replace

import jax
import optax
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveInt

from fscil_jax.core.options import SessionField
from fscil_jax.interface import Batch, Scalars, Session, Stage, Tree
from fscil_jax.methods.lifelong.baseline import Baseline
from fscil_jax.methods.lifelong.classifier import columns, logits_of_all, previous_logits
from fscil_jax.methods.memory import herded

TEMPERATURE = 2


class Eeil(Baseline):
    default_head = "eeil"

    memory: PositiveInt = 400
    """Images kept in memory."""
    session_weight: SessionField[NonNegativeFloat] = 0.3
    """The weight of the distillation."""

    def remember(self, params: Tree, session: Session) -> Tree:
        return {"memory": herded(params, session, self.memory)}

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        (stage,) = super().stages(params, session)
        if session.index == 0:
            return (stage,)
        gentler = {"learning_rate": self.session_rate / 10, "epochs": -(-self.session_epochs // 2)}
        training = stage.training.model_copy(update=gentler)
        return stage, replace(stage, training=training, images_per_class=1, name="balanced")

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        logits = logits_of_all(params, batch)
        terms = {
            "classification": batch.cross_entropy(logits, columns(params, batch)),
            "distillation": distillation(logits, previous_logits(params, batch)),
        }
        return terms["classification"] + self.session_weight * terms["distillation"], terms


def distillation(logits: Float[Array, "B C"], previous: Float[Array, "B old"]) -> Float[Array, ""]:
    """The cross-entropy between the softened distributions over the old classes, then and now."""
    now, then = logits[:, : previous.shape[1]] / TEMPERATURE, previous / TEMPERATURE
    return optax.softmax_cross_entropy(now, jax.nn.softmax(then)).mean()
