"""The two ends of the softmax baselines: learn from the new images alone, or from all so far."""

from dataclasses import replace
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.core.options import BatchSize, SessionField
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
from fscil_jax.scores.attribution import Terms, linear_terms

_ROWS_AT_ONCE = 256
_NO_CLASS = -1e4  # A logit whose softmax and sigmoid are exactly 0.


class Finetune(Softmax):
    """Cross-entropy over all classes, on the session's images. The other baselines add to it.

    During a session its branch holds the old classes' `classifier`, the `new` rows, and the
    `previous` session's classifier and layers. The old rows are padded beyond the number of
    `old_classes`, so that every session runs the same compiled program.
    """

    default_head = "finetune"
    explained = "classifier"
    class_tables: ClassVar[tuple[str, ...]] = ("weights", "bias")

    session_epochs: SessionField[NonNegativeInt] = 70
    """Epochs of an incremental session."""
    session_rate: SessionField[PositiveFloat] = 0.01
    """Their learning rate."""
    session_batch_size: SessionField[BatchSize] = 32
    """Their batch size."""
    session_layers: SessionField[Literal["last_block", "all"]] = "last_block"
    """The layers that train: `last_block` or `all`."""

    def stages_done_by(self, other: Method) -> int:
        return int(isinstance(other, Finetune))

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index == 0:
            return {"classifier": self.first_classifier(params, session)}
        old = jax.tree.map(padded, params["method"]["classifier"])
        previous = {"classifier": old, "backbone": copy_of_layers(params, self._layers(session))}
        return params["method"] | {
            "classifier": old,
            "old_classes": np.int32(session.old_classes),
            "new": random_classifier(session),
            "previous": previous,
        }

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
        branch = dict(params["method"])
        if session.index == 0:
            return branch
        del branch["previous"], branch["old_classes"]
        old = {name: rows[: session.old_classes] for name, rows in branch["classifier"].items()}
        new = branch.pop("new")
        return branch | {"classifier": tables.appended(old, new)}

    def also_trained(self) -> tuple[str, ...]:
        """The paths that a session trains beside the layers and the new rows."""
        return ("method/classifier",)

    def examples(self, params: Tree, session: Session) -> Examples:
        return session.examples

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        return batch.cross_entropy(logits_of_all(params, batch), columns(params, batch)), {}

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
    session_rate: SessionField[PositiveFloat] = 0.03
    session_batch_size: SessionField[BatchSize] = 128
    session_balanced: SessionField[bool] = True
    """Draw all classes equally often. Otherwise five shots are lost among the other images."""
    session_steps: SessionField[PositiveInt] = 100
    """Steps of a balanced epoch."""

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        (stage,) = super().stages(params, session)
        if session.index and self.session_balanced:
            stage = replace(stage, images_per_class=1, steps_per_epoch=self.session_steps)
        return (stage,)

    def examples(self, params: Tree, session: Session) -> Examples:
        return Examples.joined(*session.earlier, session.examples)


def logits_of_all(params: Tree, batch: Batch) -> Float[Array, "B C"]:
    """During a session: the old classes' logits, then the new ones'."""
    old, new = (
        linear(params["method"][part], batch.features.pooled) for part in ("classifier", "new")
    )
    return jnp.hstack([without_padding(params, old), new])


def padded(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, [(0, -len(rows) % _ROWS_AT_ONCE)] + [(0, 0)] * (rows.ndim - 1))


def without_padding(params: Tree, logits: Float[Array, "B old"]) -> Float[Array, "B old"]:
    real = jnp.arange(logits.shape[1])[None] < params["method"]["old_classes"]
    return jnp.where(real, logits, _NO_CLASS)


def columns(params: Tree, batch: Batch) -> Int[Array, " B"]:
    """Each label's place in `logits_of_all`."""
    old, rows = params["method"]["old_classes"], len(params["method"]["classifier"]["bias"])
    return jnp.where(batch.labels < old, batch.labels, batch.labels - old + rows)


def previous_pooled(params: Tree, batch: Batch) -> Float[Array, "B d"]:
    # A checkpoint drops the empty branch that a frozen backbone leaves.
    return batch.features_under(params["method"]["previous"].get("backbone", {})).pooled


def previous_logits(params: Tree, batch: Batch) -> Float[Array, "B old"]:
    logits = linear(params["method"]["previous"]["classifier"], previous_pooled(params, batch))
    return without_padding(params, logits)
