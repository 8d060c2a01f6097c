"""LUCIR (Hou et al. 2019): a cosine classifier, features held in direction, and a margin."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.core.options import SessionField, StoredOnly
from fscil_jax.interface import Batch, Scalars, Session, Tree
from fscil_jax.methods.lifelong.baseline import Baseline
from fscil_jax.methods.lifelong.classifier import columns, previous_pooled, without_padding
from fscil_jax.methods.memory import herded
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise

FIRST_SCALE, LESS_FORGETTING, MARGIN, HARD_NEGATIVES = 16.0, 5.0, 0.5, 2


class Lucir(Baseline):
    """Every row starts as its class's mean direction: linear rows have far lower cosines."""

    default_head = "lucir"
    class_tables = ("weights", "bias")

    memory: PositiveInt = 400
    """Images kept in memory."""
    session_weight: SessionField[NonNegativeFloat] = 0.3
    """The weight of the term that holds the features' directions."""
    base_means: StoredOnly[bool] = True
    """False keeps the linear classifier's base rows."""

    def remember(self, params: Tree, session: Session) -> Tree:
        return {"memory": herded(params, session, self.memory)}

    def begin(self, params: Tree, session: Session) -> Tree:
        branch = super().begin(params, session)
        if session.index == 0:
            return branch | {"scale": np.float32(FIRST_SCALE)}
        return branch | {"new": branch["new"] | _imprinted(params, session)}

    def finish(self, params: Tree, session: Session) -> Tree:
        branch = super().finish(params, session)
        if session.index or not self.base_means:
            return branch
        linear = branch["classifier"]
        return branch | {"softmax": linear, "classifier": linear | _imprinted(params, session)}

    @property
    def also_trained(self) -> tuple[str, ...]:
        return ("method/scale",)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        branch, pooled = params["method"], batch.features.pooled
        old, new = (cosine(pooled, branch[name]["weights"]) for name in ("classifier", "new"))
        logits = jnp.hstack([without_padding(params, branch["scale"] * old), branch["scale"] * new])
        labels = columns(params, batch)
        terms = {
            "classification": batch.cross_entropy(logits, labels),
            "less_forgetting": less_forgetting(
                pooled, previous_pooled(params, batch), branch["old_classes"], new.shape[1]
            ),
            "ranking": margin_ranking(*map(batch.gather, (old, new, labels))),
        }
        held = self.session_weight * terms["less_forgetting"]
        return terms["classification"] + held + terms["ranking"], terms

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"classifier": cosine(features.pooled, head["weights"])}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return cosine_terms(features.patches, head["weights"])


def _imprinted(params: Tree, session: Session) -> Tree:
    """The session's classes' mean directions, as long as the rows so far."""
    means = session.examples.class_means(normalise(session.pooled(params)))
    length = np.linalg.norm(params["method"]["classifier"]["weights"], axis=1).mean()
    return {"weights": length * normalise(means)}


def less_forgetting(
    now: Float[Array, "B d"], then: Float[Array, "B d"], old_classes: int, new_classes: int
) -> Float[Array, ""]:
    alike = (normalise(now) * normalise(then)).sum(axis=1)
    return LESS_FORGETTING * (old_classes / new_classes) ** 0.5 * (1 - alike).mean()


def margin_ranking(
    old: Float[Array, "B old"], new: Float[Array, "B new"], labels: Int[Array, " B"]
) -> Float[Array, ""]:
    """The mean hinge between an exemplar's own cosine and each of its best two new classes'."""
    is_label = jax.nn.one_hot(labels, old.shape[1])  # All zeros for an image of a new class.
    rivals, _ = jax.lax.top_k(new, min(HARD_NEGATIVES, new.shape[1]))
    hinges = jax.nn.relu(MARGIN - (is_label * old).sum(axis=1, keepdims=True) + rivals)
    return (is_label.sum(axis=1) * hinges.mean(axis=1)).sum() / jnp.maximum(is_label.sum(), 1)
