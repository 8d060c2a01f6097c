"""The one base class of the softmax baselines: a classifier that grows, and perhaps a memory."""

from typing import ClassVar, Literal

import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.core.options import BatchSize, SessionField
from fscil_jax.interface import Batch, Head, Method, Scalars, Session, Stage, Tree
from fscil_jax.methods import memory
from fscil_jax.methods.lifelong import classifier
from fscil_jax.scores.attribution import Terms, linear_terms


class Baseline(Method, Head):
    """A later session trains on its own images and on the `memory`, by the method's `loss`."""

    stands_alone = False
    lifelong = True
    reads = ("pooled",)
    explained = "classifier"
    class_tables: ClassVar[tuple[str, ...]] = ("weights", "bias")

    session_epochs: SessionField[NonNegativeInt] = 10
    """Epochs of an incremental session."""
    session_rate: SessionField[PositiveFloat] = 0.01
    """Their learning rate."""
    session_batch_size: SessionField[BatchSize] = 64
    """Their batch size."""
    session_layers: SessionField[Literal["last_block", "all"]] = "last_block"
    """The layers that train: `last_block` or `all`."""

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        logits = classifier.logits_of_all(params, batch)
        return batch.cross_entropy(logits, classifier.columns(params, batch)), {}

    def remember(self, params: Tree, session: Session) -> Tree:
        """What its branch keeps beside the classifier, such as a `memory`."""
        return {}

    @property
    def also_trained(self) -> tuple[str, ...]:
        """The paths that a session trains beside the layers and the new rows."""
        return ("method/classifier",)

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index == 0:
            return {"classifier": classifier.first_rows(params, session)}
        return classifier.opened(params, session, self._layers(session))

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index == 0:
            return (classifier.first_stage(session),)
        layers = [f"backbone/{name}" for name in self._layers(session)]
        stage = Stage(
            loss=self.loss,
            trainable=(*layers, "method/new", *self.also_trained),
            examples=memory.rehearsed(params["method"], session),
            training=session.training.steady(
                epochs=self.session_epochs,
                batch_size=self.session_batch_size,
                learning_rate=self.session_rate,
            ),
            update_statistics=False,
        )
        return (stage,)

    def finish(self, params: Tree, session: Session) -> Tree:
        branch = classifier.closed(params["method"], session) if session.index else params["method"]
        return branch | self.remember(params, session)

    def stages_done_by(self, other: Method) -> int:
        return int(isinstance(other, Baseline))

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        rows = classifier.kept_rows(branch["classifier"], kept)
        return memory.forgetting(branch, kept) | {"classifier": rows}

    @property
    def headline(self) -> str:
        return "classifier"

    def enrol(self, params: Tree, session: Session) -> Tree:
        return params["method"]["classifier"]

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"classifier": classifier.linear(head, features.pooled)}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return linear_terms(features.patches, head["weights"], head["bias"])

    def _layers(self, session: Session) -> tuple[str, ...]:
        return session.layers if self.session_layers == "all" else session.last_layers(1)
