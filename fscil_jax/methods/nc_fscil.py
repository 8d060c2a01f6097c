"""NC-FSCIL (Yang et al., ICLR 2023): project each class onto its own corner of a fixed simplex."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Proportion, SessionField, StoredOnly
from fscil_jax.interface import BaseOnly, Batch, Head, Scalars, Session, Tree, tables
from fscil_jax.interface.optimisers import Training, descend
from fscil_jax.scores.transforms import normalise

Pooled = Float[Array, "B d"]


class Projector(nn.Module):
    dimensions: int

    @nn.compact
    def __call__(self, pooled: Pooled) -> Float[Array, "B dimensions"]:
        as_pytorch = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        dense, x = partial(nn.Dense, kernel_init=as_pytorch), pooled
        for layer in (1, 2):
            x = dense(2 * pooled.shape[1], name=f"linear{layer}")(x)
            x = nn.leaky_relu(nn.LayerNorm(epsilon=1e-5, name=f"norm{layer}")(x), 0.1)
        x = dense(self.dimensions, use_bias=False, name="linear3")(x)
        return normalise(x + dense(self.dimensions, use_bias=False, name="skip")(pooled))


class NcFscil(BaseOnly, Head):
    """The head keeps the `projector` that sessions tune, and each class's mean pooled feature."""

    default_head = "nc_fscil"
    stands_alone = False
    head_only: ClassVar = ("session_steps", "session_rate", "session_nesterov", "session_mixing")
    reads = ("pooled",)
    class_tables = ("means",)

    dimensions: int = Field(512, ge=2, le=8192)
    """The size of the projector's output."""
    classes: int | None = Field(None, ge=2)
    """The simplex's corners. The authors have exactly the benchmark's classes. By default there are
    `dimensions`, which leaves room to add more."""
    session_steps: SessionField[NonNegativeInt] = 100
    """Full-batch steps of a session, on a cosine schedule."""
    session_rate: SessionField[PositiveFloat] = 0.25
    """Their peak learning rate."""
    session_nesterov: StoredOnly[SessionField[bool]] = False
    """Nesterov's momentum instead of the authors' plain one. It can diverge at their rate."""
    session_mixing: SessionField[Proportion] = 0.75
    """The chance that such a step mixes pairs of projected features."""

    @model_validator(mode="after")
    def _the_simplex_fits(self) -> "NcFscil":
        if self._corners > self.dimensions:
            raise ValueError("classes must not exceed dimensions")
        return self

    def check_room(self, classes: int) -> None:
        if classes > self._corners:
            raise UserError(
                f"NC-FSCIL has room for {self._corners} classes, not {classes}. That is fixed "
                "before training, by nc_fscil.classes and nc_fscil.dimensions."
            )

    def initial(self, session: Session) -> Tree:
        blank = np.zeros((1, session.feature_shape[1]), np.float32)
        return {"projector": jax.jit(Projector(self.dimensions).init)(session.key, blank)["params"]}

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        cosines = self._cosines(params["method"]["projector"], batch.features.pooled)
        return _errors(cosines, batch.labels).mean(), {}

    @property
    def headline(self) -> str:
        return "simplex"

    def enrol(self, params: Tree, session: Session) -> Tree:
        shots = session.pooled(params)
        means = {"means": session.examples.class_means(shots)}
        if session.index == 0:
            return params["method"] | means
        head = params["head"]
        pooled = np.concatenate([head["means"], shots])
        labels = np.concatenate([np.arange(session.old_classes), session.examples.labels])
        counts = np.bincount(labels)
        weights = 1 / (len(counts) * counts[labels])  # All classes weigh alike.
        # Rows of no weight, so that one compiled program serves several sessions.
        extra = 0, -len(labels) % 64
        rows = np.pad(np.arange(len(labels)), extra)
        projector = self._tuned(
            head["projector"], pooled[rows], labels[rows], np.pad(weights, extra), session.key
        )
        return tables.appended(head | {"projector": projector}, means)

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {
            "simplex": self._cosines(head["projector"], features.pooled)[:, : len(head["means"])]
        }

    def keep_classes(self, head: Tree, kept: np.ndarray) -> Tree:
        raise UserError("NC-FSCIL ties each class to a corner, so it cannot remove or extend one.")

    @partial(jax.jit, static_argnums=0)
    def _tuned(
        self,
        projector: Tree,
        pooled: Pooled,
        labels: Int[Array, " B"],
        weights: Float[Array, " B"],
        key: PRNGKeyArray,
    ) -> Tree:
        training = Training(
            epochs=self.session_steps,
            learning_rate=self.session_rate,
            warmup_steps=5,
            nesterov=self.session_nesterov,
        )

        def loss(projector: Tree, step: Array) -> Float[Array, ""]:
            cosines = self._cosines(projector, pooled)  # Linear in the projected feature.
            keys = jax.random.split(jax.random.fold_in(key, step), 3)
            partners = jax.random.choice(keys[0], len(labels), labels.shape, p=weights)
            mixes = jax.random.bernoulli(keys[1], self.session_mixing)
            share = jnp.where(mixes, jax.random.beta(keys[2], 0.5, 0.5), 1)
            mixed = share * cosines + (1 - share) * cosines[partners]
            own, theirs = (_errors(mixed, aims) for aims in (labels, labels[partners]))
            return weights @ (share * own + (1 - share) * theirs)

        optimiser = training.optimiser(steps_per_epoch=1)
        return descend(loss, projector, optimiser, self.session_steps)

    def _cosines(self, projector: Tree, pooled: Pooled) -> Float[Array, "B corners"]:
        directions = Projector(self.dimensions).bind({"params": projector})(pooled)
        return simplex_cosines(directions, self._corners)

    @property
    def _corners(self) -> int:
        return self.classes or self.dimensions


def _errors(cosines: Float[Array, "B corners"], labels: Int[Array, " B"]) -> Float[Array, " B"]:
    return 5 * jnp.square(jnp.take_along_axis(cosines, labels[:, None], axis=1)[:, 0] - 1)


def simplex_cosines(
    directions: Float[Array, "B dimensions"], corners: int
) -> Float[Array, "B corners"]:
    """Cosines with the columns of `sqrt(K / (K - 1)) U (I - 1 / K)`, for U the first K axes.

    The authors draw U at random. The projector's last layers are random and linear, so that gains
    nothing.
    """
    along = directions[:, :corners]
    return (corners / (corners - 1)) ** 0.5 * (along - along.mean(axis=1, keepdims=True))
