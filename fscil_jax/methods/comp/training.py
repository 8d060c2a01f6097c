"""Comp-FSCIL's base session: the backbone trains under a pooled head and a set of primitives."""

import math
from dataclasses import replace
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fscil_jax.interface import (
    BaseOnly,
    Batch,
    FeatureStream,
    Scalars,
    Session,
    Stage,
    Tree,
    tables,
)
from fscil_jax.methods.comp import primitives
from fscil_jax.scores.composition import composition_score
from fscil_jax.scores.pooled import cosine, squared_distance
from fscil_jax.scores.reuse import reuse_among
from fscil_jax.scores.transforms import centre, power_transform
from fscil_jax.training.memory import check_fits

Logits = Float[Array, "B C"]


class CompTraining(BaseOnly):
    """Its tables are `weights [C, d]`, `primitives [C, N, d]` and the scalar `scale`."""

    stored_tables = ("weights", "primitives", "scale")

    primitives: PositiveInt | None = None
    """Primitives per class, `N`. By default as many as an image has patches."""
    power: PositiveFloat = 0.8
    """The exponent `alpha` of the patches."""
    scale: PositiveFloat = 1.0
    """The first value of the scale `s`."""
    learn_scale: bool = True
    """Whether `s` trains."""
    start: Literal["random", "data"] = "random"
    """`random`, or `data` to start base classes as novel ones start."""

    pooled_head: Literal["distance", "cosine"] = "distance"
    """The pooled logits: `distance` or `cosine`."""
    pooled_scale: PositiveFloat = 1.0
    """The scale of cosine logits."""
    pooled_power: PositiveFloat = 1.2
    """The exponent of the pooled feature."""
    centre_pooled: bool = True
    """Whether the pooled feature is centred over its channels."""

    composition_weight: NonNegativeFloat = 0.5
    """The weight of the composition loss. 0 removes it."""
    reuse_weight: NonNegativeFloat = 1.0
    """The weight of the reuse loss. 0 removes it."""
    sharpness: PositiveFloat = 1024.0
    """The sharpness of reuse in the base session."""
    power_in_reuse: bool = False
    """Whether reuse scores powered patches."""

    def begin(self, params: Tree, session: Session) -> Tree:
        if not session.training.epochs:  # A head that needs primitives takes them from the data.
            return params["method"]
        if self.start == "data" and not session.index and not params["method"]:
            return self._base_from_data(params, session)
        return super().begin(params, session)

    def initial(self, session: Session) -> Tree:
        patches, d = session.feature_shape
        keys, width = jax.random.split(session.key), session.backbone.patch_width or d
        return {
            "weights": tables.random_table(keys[0], (session.new_classes, d)),
            "primitives": tables.random_table(
                keys[1], (session.new_classes, self.primitives or patches, width)
            ),
            "scale": np.float32(self.scale),
        }

    def stage(self, session: Session) -> Stage:
        learnt = ["method/weights", "method/primitives"]
        if self.learn_scale:
            learnt.append("method/scale")
        return replace(super().stage(session), trainable=("backbone", *learnt))

    def finish(self, params: Tree, session: Session) -> Tree:
        if session.index or not params["method"] or self._keeps_primitives(session):
            return params["method"]
        from_data = self._base_from_data(params, session)
        if self._trains_primitives and self._hold_their_own(params, from_data, session):
            return params["method"]
        return from_data

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        table, (patches, pooled) = params["method"], batch.features
        logits = {
            "pooled": self._training_logits(
                power_transform(pooled, self.pooled_power), table["weights"]
            )
        }
        if self.composition_weight:
            logits["composition"] = table["scale"] * composition_score(
                patches, table["primitives"], self.power
            )
        if self.reuse_weight:
            reused = reuse_among(table["primitives"], self.sharpness, batch.share)
            logits["reuse"] = table["scale"] * composition_score(
                patches, reused, self.power if self.power_in_reuse else 1.0
            )
        terms = {name: batch.cross_entropy(value) for name, value in logits.items()}
        right = logits.get("composition", logits["pooled"]).argmax(axis=1) == batch.labels
        return self._weighted(terms, self.reuse_weight), terms | {"accuracy": right.mean()}

    @property
    def _trains_primitives(self) -> bool:
        return bool(self.composition_weight or self.reuse_weight)

    def _keeps_primitives(self, session: Session) -> bool:
        """Half-trained ones match nothing well, so novel classes would take every image."""
        training = session.training
        steps = training.epochs * max(1, len(session.examples) // training.batch_size)
        lagging = steps and session.layers and training.settles_after(steps)
        return self._trains_primitives and not lagging

    def _hold_their_own(self, params: Tree, from_data: Tree, session: Session) -> bool:
        """Whether briefly trained primitives get more base images right than those from the data.

        Other classes' primitives from the data stand in for novel classes, as rivals to both.
        """
        lead = 0
        for features, labels in session.features(params):
            own = labels[:, None] == np.arange(session.new_classes)
            trained, rivals = (
                np.asarray(composition_score(features.patches, table["primitives"], self.power))
                for table in (params["method"], from_data)
            )
            with_trained = np.where(own, trained, np.maximum(trained, rivals))
            lead += (with_trained.argmax(1) == labels).sum() - (rivals.argmax(1) == labels).sum()
        return lead > 0

    def _base_from_data(self, params: Tree, session: Session) -> Tree:
        count = self.primitives or session.feature_shape[0]
        return self._from_data(session.features(params), count, session) | {
            "scale": np.float32(self.scale)
        }

    def _from_data(self, stream: FeatureStream, count: int, session: Session) -> Tree:
        if count == session.feature_shape[0]:
            return primitives.from_mean_maps(stream)
        shape = session.new_classes, count, session.feature_shape[1]
        check_fits("The table of primitives", 3 * 8 * math.prod(shape))  # In float64, and copies.
        return primitives.from_second_moments(stream, count, self.power, session.numpy_rng())

    def _weighted(self, terms: Scalars, reuse_weight: float) -> Float[Array, ""]:
        composition = self.composition_weight * terms.get("composition", 0)
        return terms["pooled"] + composition + reuse_weight * terms.get("reuse", 0)

    def _training_logits(self, pooled: Float[Array, "B d"], weights: Float[Array, "C d"]) -> Logits:
        if self.pooled_head == "cosine":
            return self._cosine_logits(pooled, weights)
        return -squared_distance(self._centred(pooled), self._centred(weights))

    def _cosine_logits(self, pooled: Float[Array, "B d"], weights: Float[Array, "C d"]) -> Logits:
        return self.pooled_scale * cosine(self._centred(pooled), self._centred(weights))

    def _centred(self, rows: Float[Array, "R d"]) -> Float[Array, "R d"]:
        return centre(rows) if self.centre_pooled else rows
