"""The two ends of the softmax baselines: learn from the new images alone, or from all so far."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import (
    Batch,
    Method,
    Scalars,
    Session,
    Stage,
    Tree,
    tables,
)
from fscil_jax.methods.lifelong.softmax import Softmax, copy_of_layers, linear, random_classifier
from fscil_jax.options import BatchSize, SessionField
from fscil_jax.scores.attribution import Terms, linear_terms


class Finetune(Softmax):
    """Cross-entropy over all classes, on the session's images. The other baselines add to it.

    During a session its branch holds the old classes' `classifier`, the `new` rows, and the
    `previous` session's classifier and layers.
    """

    default_head = "finetune"
    needs_training = True
    explained = "classifier"

    session_epochs: SessionField[NonNegativeInt] = 20
    session_rate: SessionField[PositiveFloat] = 0.0001
    session_batch_size: SessionField[BatchSize] = 32
    session_layers: SessionField[Literal["last_block", "all"]] = "last_block"

    def stages_done_by(self, other: Method) -> int:
        return int(isinstance(other, Finetune))

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index == 0:
            return {"classifier": self.first_classifier(params, session)}
        previous = {
            "classifier": params["method"]["classifier"],
            "backbone": copy_of_layers(params, self._layers(session)),
        }
        return params["method"] | {"new": random_classifier(session), "previous": previous}

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index == 0:
            return (self.first_stage(session),)
        layers = [f"backbone/{name}" for name in self._layers(session)]
        stage = Stage(
            loss=self.loss,
            trainable=(*layers, "method/new", *self.also_trained()),
            examples=self.examples(params, session),
            training=session.training.steady(
                epochs=self.session_epochs,
                batch_size=self.session_batch_size,
                learning_rate=self.session_rate,
            ),
            update_statistics=False,
        )
        return (stage,)

    def finish(self, params: Tree, session: Session) -> Tree:
        kept = {k: v for k, v in params["method"].items() if k not in ("new", "previous")}
        new = params["method"].get("new", {})
        return kept | {"classifier": tables.appended(kept["classifier"], new)}

    def also_trained(self) -> tuple[str, ...]:
        """The paths that a session trains beside the layers and the new rows."""
        return ("method/classifier",)

    def examples(self, params: Tree, session: Session) -> Examples:
        return session.examples

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        return batch.cross_entropy(logits_of_all(params, batch)), {}

    @property
    def headline(self) -> str:
        return "classifier"

    def enrol(self, params: Tree, session: Session) -> Tree:
        return params["method"]["classifier"]

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"classifier": linear(head, features.pooled)}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return linear_terms(features.patches, head["weights"], head["bias"])

    def _layers(self, session: Session) -> tuple[str, ...]:
        return session.layers if self.session_layers == "all" else session.last_layers(1)


class Joint(Finetune):
    """Not incremental: every session trains on every image so far."""

    default_head = "joint"
    needs_old_data = True

    session_epochs: SessionField[NonNegativeInt] = 1
    session_rate: SessionField[PositiveFloat] = 0.003
    session_batch_size: SessionField[BatchSize] = 128

    def examples(self, params: Tree, session: Session) -> Examples:
        return Examples.joined(*session.earlier, session.examples)


def logits_of_all(params: Tree, batch: Batch) -> Float[Array, "B C"]:
    """During a session: the old classes' logits, then the new ones'."""
    parts = (params["method"][name] for name in ("classifier", "new"))
    return jnp.concatenate([linear(part, batch.features.pooled) for part in parts], axis=1)


def previous_pooled(params: Tree, batch: Batch) -> Float[Array, "B d"]:
    # A checkpoint drops the empty branch that a frozen backbone leaves.
    return batch.features_under(params["method"]["previous"].get("backbone", {})).pooled


def previous_logits(params: Tree, batch: Batch) -> Float[Array, "B old"]:
    return linear(params["method"]["previous"]["classifier"], previous_pooled(params, batch))
