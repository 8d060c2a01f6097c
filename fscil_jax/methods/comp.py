"""Comp-FSCIL (Zou et al., ICML 2024): a class is a set of primitives, matched to patches by CKA.

The defaults are the authors' release for CIFAR-100 with ResNet-20. docs/comp-fscil.md has the
maths, and says where the release and the paper differ.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.methods import primitives, tables
from fscil_jax.methods.interface import (
    Batch,
    FeatureStream,
    Head,
    Method,
    Scalars,
    Session,
    Stage,
    Tree,
    cross_entropy,
)
from fscil_jax.methods.optimisers import dampened_sgd
from fscil_jax.scores.attribution import Terms, composition_terms
from fscil_jax.scores.composition import composition_score
from fscil_jax.scores.pooled import cosine, squared_distance
from fscil_jax.scores.reuse import reuse_among, reuse_from
from fscil_jax.scores.transforms import centre, power_transform

Logits = Float[Array, "B C"]


class Comp(Method, Head):
    """Its tables are `weights [C, d]`, `primitives [C, N, d]` and the scalar `scale`."""

    default_head = "comp"
    explained = "composition"
    has_primitives = True

    primitives: PositiveInt | None = None  # None: as many as an image has patches.
    power: PositiveFloat = 0.8
    scale: PositiveFloat = 1.0
    learn_scale: bool = True
    start: Literal["random", "data"] = "random"

    pooled_head: Literal["distance", "cosine"] = "distance"
    pooled_scale: PositiveFloat = 1.0
    pooled_power: PositiveFloat = 1.2
    centre_pooled: bool = True

    composition_weight: NonNegativeFloat = 0.5
    reuse_weight: NonNegativeFloat = 1.0
    sharpness: PositiveFloat = 1024.0
    power_in_reuse: bool = False

    session_steps: NonNegativeInt = 100
    session_rate: PositiveFloat = 0.1
    session_trains_weights: bool = True
    session_reuse_weight: NonNegativeFloat = 0.0
    session_sharpness: PositiveFloat = 16.0

    # The base session.

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index:
            return params["method"]
        if self.start == "data":
            return self._base_from_data(params, session)
        patches, d = session.feature_shape
        keys = jax.random.split(session.key)
        return {
            "weights": tables.random_table(keys[0], (session.new_classes, d)),
            "primitives": tables.random_table(
                keys[1], (session.new_classes, self.primitives or patches, d)
            ),
            "scale": np.float32(self.scale),
        }

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index:
            return ()
        trainable = ("backbone", "method/weights", "method/primitives") + (
            "method/scale",
        ) * self.learn_scale
        return (
            Stage(
                loss=self.loss,
                trainable=trainable,
                examples=session.examples,
                training=session.training,
            ),
        )

    def finish(self, params: Tree, session: Session) -> Tree:
        if session.index or self._trains_primitives:
            return params["method"]
        return self._base_from_data(params, session)  # No loss has touched the primitives.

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
        terms = {name: cross_entropy(value, batch.labels) for name, value in logits.items()}
        right = logits.get("composition", logits["pooled"]).argmax(axis=1) == batch.labels
        return self._weighted(terms, self.reuse_weight), terms | {"accuracy": right.mean()}

    # Incremental sessions.

    def enrol(self, params: Tree, session: Session) -> Tree:
        if session.index == 0:
            trained = "primitives" in params["method"]
            return params["method"] if trained else self._base_from_data(params, session)
        old = params["head"]
        shots = list(session.features(params, augment=True))
        new = self._from_data(iter(shots), old["primitives"].shape[1], session)
        if self.session_steps:
            features, labels = jax.tree.map(lambda *parts: np.concatenate(parts), *shots)
            new = self.fit_new_classes(
                new, old, session.class_counts[0], features, labels - session.old_classes
            )
        return tables.appended(old, jax.device_get(new))

    def fit_new_classes(
        self, new: Tree, old: Tree, base_classes: int, shots: Features, labels: Int[Array, " B"]
    ) -> Tree:
        """Refine the `new` rows by full-batch steps. `labels` count from the first new class."""
        # Old classes reach the loss only through each softmax's denominator. Summing them once
        # makes a step's cost, and its compiled program, the same in every session.
        frozen = {"rivals": self._rivals(old, shots), "scale": old["scale"]}
        if self.session_reuse_weight:
            frozen["sources"] = old["primitives"][:base_classes]
        trainable = dict(new)
        if not self.session_trains_weights:
            frozen["weights"] = trainable.pop("weights")
        return new | self._descend(trainable, frozen, shots, labels)

    @partial(jax.jit, static_argnums=0)
    def _rivals(self, old: Tree, shots: Features) -> dict[str, Float[Array, " B"]]:
        return {
            name: jax.nn.logsumexp(value, axis=1)
            for name, value in self._session_logits(old, shots).items()
        }

    @partial(jax.jit, static_argnums=0)
    def _descend(
        self, trainable: Tree, frozen: Tree, shots: Features, labels: Int[Array, " B"]
    ) -> Tree:
        optimiser = dampened_sgd(self.session_rate)

        def loss(trainable: Tree) -> Float[Array, ""]:
            table = trainable | frozen
            logits = self._session_logits(table, shots)
            rivals = frozen["rivals"] | {"reuse": frozen["rivals"]["composition"]}
            if self.session_reuse_weight:
                reused = reuse_from(table["primitives"], table["sources"], self.session_sharpness)
                logits["reuse"] = table["scale"] * composition_score(
                    shots.patches, reused, self.power
                )
            terms = {
                name: cross_entropy(jnp.column_stack([value, rivals[name]]), labels)
                for name, value in logits.items()
            }
            return self._weighted(terms, self.session_reuse_weight)

        def step(_: int, state: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
            updates, momentum = optimiser.update(jax.grad(loss)(state[0]), state[1])
            return optax.tree.add(state[0], updates), momentum

        return jax.lax.fori_loop(
            0, self.session_steps, step, (trainable, optimiser.init(trainable))
        )[0]

    def _session_logits(self, table: Tree, shots: Features) -> dict[str, Logits]:
        return {
            "pooled": self._training_logits(shots.pooled, table["weights"]),
            "composition": table["scale"]
            * composition_score(shots.patches, table["primitives"], self.power),
        }

    # Prediction.

    @property
    def headline(self) -> str:
        return "composition" if self._trains_primitives else "pooled"

    def scores(self, head: Tree, features: Features) -> dict[str, Logits]:
        pooled = self._cosine_logits(
            power_transform(features.pooled, self.pooled_power), head["weights"]
        )
        composition = composition_score(features.patches, head["primitives"], self.power)
        return {
            "pooled": pooled,
            "composition": composition,
            "combined": pooled + head["scale"] * composition,
        }

    def contributions(self, head: Tree, features: Features) -> Terms:
        return composition_terms(features.patches, head["primitives"], self.power)

    # Shared parts.

    @property
    def _trains_primitives(self) -> bool:
        return bool(self.composition_weight or self.reuse_weight)

    def _base_from_data(self, params: Tree, session: Session) -> Tree:
        count = self.primitives or session.feature_shape[0]
        return self._from_data(session.features(params), count, session) | {
            "scale": np.float32(self.scale)
        }

    def _from_data(self, stream: FeatureStream, count: int, session: Session) -> Tree:
        if count == session.feature_shape[0]:
            return primitives.from_mean_maps(stream)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(session.key)))
        return primitives.from_second_moments(stream, count, self.power, rng)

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
