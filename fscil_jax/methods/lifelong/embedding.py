"""The lifelong embedding network that SDC and Feature Space Composition share.

Its branch holds the `projection` from the pooled feature, each class's `centres`, the parameters'
`importance` under EWC or MAS, and during a session the `previous` one's network.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import BatchSize, SessionField
from fscil_jax.interface import Batch, Head, Method, Scalars, Session, Stage, Tree
from fscil_jax.methods.lifelong import classifier
from fscil_jax.methods.lifelong.baseline import Baseline
from fscil_jax.methods.lifelong.classifier import copy_of_layers, linear
from fscil_jax.scores.embeddings import Mining, drift, triplet_loss
from fscil_jax.scores.transforms import normalise

Embeddings = Float[Array, "k e"]

WEIGHTS = {"lwf": 1.0, "ewc": 1e7, "mas": 1e6, "none": 0.0}  # Of SDC's release.
_IMPORTANCE_BATCHES = 100
_TRAIN_THE_BASE = (
    "dimensions",
    "margin",
    "mining",
    "batch_size",
    "images_per_class",
    "base_epochs",
    "base_rate",
)


class Embedding(Method, Head):
    """The base session trains a linear classifier first, and then the embedding on triplets."""

    stands_alone = False
    lifelong = True
    reads = ("pooled",)
    needs_training = False  # Its second stage has epochs of its own.

    dimensions: int = Field(512, ge=2, le=4096)
    """The size of the embedding."""
    margin: NonNegativeFloat = 0.0
    """The triplet loss's margin."""
    mining: Mining = "hard"
    """`hard` takes each anchor's hardest triplet, and `all` every one."""
    batch_size: BatchSize = 32
    """Images per triplet step."""
    images_per_class: int = Field(8, ge=2)
    """Images per class in such a batch. They repeat if a class has too few."""
    base_epochs: NonNegativeInt = 1
    """Epochs of the base session's triplet stage."""
    base_rate: PositiveFloat = 1e-5
    """Its learning rate, for the backbone too: `backbone.rate_factor` applies to no triplets."""

    regulariser: Literal["lwf", "ewc", "mas", "none"] = "lwf"
    """`lwf`, `ewc`, `mas` or `none`."""
    session_weight: SessionField[NonNegativeFloat | None] = None
    """The regulariser's weight. By default its usual one."""
    session_epochs: SessionField[NonNegativeInt] = 50
    """Epochs of an incremental session."""
    session_rate: SessionField[PositiveFloat] = 1e-5
    """Their learning rate."""
    session_drift: SessionField[bool] = True
    """Whether old centres are compensated for drift."""
    session_sigma: SessionField[PositiveFloat] = 0.3
    """The width of that compensation's kernel."""

    @model_validator(mode="after")
    def _whole_classes_fill_a_batch(self) -> "Embedding":
        classes, left = divmod(self.batch_size, self.images_per_class)
        if left or classes < 2:
            raise ValueError("batch_size must be images_per_class times 2 or more classes")
        return self

    def stages_done_by(self, other: Method) -> int:
        if not isinstance(other, Embedding):
            return int(isinstance(other, Baseline))
        if unlike := [f for f in _TRAIN_THE_BASE if getattr(self, f) != getattr(other, f)]:
            raise UserError(
                f"its embedding was trained with another {unlike[0]}. To train a new one on a "
                "finished backbone, take the base session of a run with method=finetune."
            )
        return 2

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index:
            return params["method"] | {"previous": network(params, session.layers)}
        shape = self.dimensions, session.feature_shape[1]
        # Orthogonal, so that training starts from the distances that the backbone has learnt.
        weights = jax.nn.initializers.orthogonal()(jax.random.fold_in(session.key, 1), shape)
        projection = {"weights": weights, "bias": np.zeros(self.dimensions, np.float32)}
        return {
            "classifier": classifier.first_rows(params, session),
            "projection": params["method"].get("projection", projection),
        }

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index == 0:
            triplets = self._stage(self._triplets, session, self.base_epochs, self.base_rate)
            return classifier.first_stage(session), triplets
        # One class alone has no triplet, and Adam would magnify the weight decay that is left.
        epochs = self.session_epochs if session.new_classes > 1 else 0
        return (self._stage(self.loss, session, epochs, self.session_rate),)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        branch, (triplets, _) = params["method"], self._triplets(params, batch)
        previous, held = branch["previous"], jnp.zeros(())
        if self.regulariser == "lwf":
            then = batch.features_under(previous.get("backbone", {})).pooled
            moved = embed(branch, batch.features.pooled) - embed(previous, then)
            held = 0.5 * jnp.square(batch.gather(moved)).sum()
        elif self.regulariser != "none":
            now = network(params, tuple(previous.get("backbone", ())))
            held = weighted_movement(now, previous, branch["importance"])
        weight = WEIGHTS[self.regulariser] if self.session_weight is None else self.session_weight
        return triplets + weight * held, {"triplet": triplets, "regulariser": weight * held}

    def finish(self, params: Tree, session: Session) -> Tree:
        branch = {k: v for k, v in params["method"].items() if k != "previous"}
        if self.regulariser in ("ewc", "mas"):
            probe = self._triplets if self.regulariser == "ewc" else _length
            stage = self._stage(probe, session, 1, self.base_rate)
            squares = session.squared_gradients(params, stage, _IMPORTANCE_BATCHES)
            importance = network(squares, session.layers)
            # With no triplet violated the gradient is zero, and would switch the penalty off.
            if "importance" not in branch or any(map(np.any, jax.tree.leaves(importance))):
                branch["importance"] = importance
        now = embed_all(network(params, session.layers), params, session)
        return branch | self.enrolled(now, params, session)

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        centres = {name: branch[name][kept] for name in branch.keys() & {"centres", "base_centres"}}
        return branch | centres | {"classifier": classifier.kept_rows(branch["classifier"], kept)}

    def enrolled(self, now: Embeddings, params: Tree, session: Session) -> Tree:
        """The tables to keep, given the embeddings of the session's images after its training."""
        old = params["method"].get("centres", now[:0])
        if session.index and self.session_drift:
            before = embed_all(params["method"]["previous"], params, session)
            old = old + drift(old, before, now, self.session_sigma)
        return {"centres": np.concatenate([old, session.examples.class_means(now)])}

    def _triplets(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        embeddings = batch.gather(embed(params["method"], batch.features.pooled))
        return triplet_loss(embeddings, batch.gather(batch.labels), self.margin, self.mining), {}

    def _stage(self, loss: Any, session: Session, epochs: int, rate: float) -> Stage:
        return Stage(
            name="embedding",
            loss=loss,
            trainable=("backbone", "method/projection"),
            examples=session.examples,
            training=session.training.steady(
                algorithm="adam",
                epochs=epochs,
                batch_size=self.batch_size,
                learning_rate=rate,
                weight_decay=2e-4,
            ),
            update_statistics=False,  # A batch of four classes is no sample of the data.
            images_per_class=self.images_per_class,
            slows_backbone=False,  # These rates are already meant for a trained backbone.
        )


def network(params: Tree, layers: tuple[str, ...]) -> Tree:
    """What training changes. A frozen backbone has no part in it."""
    backbone = {"backbone": copy_of_layers(params, layers)} if layers else {}
    return backbone | {"projection": params["method"]["projection"]}


def embed(space: Tree, pooled: Float[Array, "B d"]) -> Float[Array, "B e"]:
    return normalise(linear(space["projection"], pooled))


def embed_all(space: Tree, params: Tree, session: Session) -> Embeddings:
    """The session's images under the network `space`."""
    weights = params | {"backbone": space.get("backbone", params["backbone"])}
    return embed(space, jnp.asarray(session.pooled(weights)))


def weighted_movement(now: Tree, then: Tree, importance: Tree) -> Float[Array, ""]:
    """The penalty of EWC and MAS: `0.5 * sum(importance * (now - then)^2)`."""
    parts = jax.tree.map(lambda a, b, f: (f * jnp.square(a - b)).sum(), now, then, importance)
    return 0.5 * jnp.stack(jax.tree.leaves(parts)).sum()


def _length(params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
    """What MAS differentiates: the summed lengths of the embeddings before they are normalised."""
    raw = batch.gather(linear(params["method"]["projection"], batch.features.pooled))
    return (raw * normalise(raw)).sum(), {}
