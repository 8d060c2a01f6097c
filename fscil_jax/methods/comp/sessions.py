"""Comp-FSCIL (Zou et al., ICML 2024): a class is a set of primitives, matched to patches by CKA.

The defaults are the authors' release for CIFAR-100 with ResNet-20. docs/composition.md has the
maths, and says where the release and the paper differ.
"""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from scipy.special import logsumexp

from fscil_jax.backbones import Features
from fscil_jax.core.options import SessionField
from fscil_jax.interface import Head, Method, Session, Tree, tables
from fscil_jax.interface.optimisers import dampened_sgd, descend
from fscil_jax.methods.comp import primitives
from fscil_jax.methods.comp.training import CompTraining, Logits
from fscil_jax.scores.attribution import Terms, composition_terms
from fscil_jax.scores.composition import composition_score
from fscil_jax.scores.reuse import reuse_from
from fscil_jax.scores.transforms import power_transform

_RIVALS_AT_ONCE = 64


class Comp(CompTraining, Head):
    """Its head starts from the base session's tables, and extends them."""

    default_head = "comp"
    needs_training = False
    explained = "composition"
    has_primitives = True
    class_tables = ("weights", "primitives")
    head_only: ClassVar = (
        "session_steps",
        "session_rate",
        "session_trains_weights",
        "session_reuse_weight",
        "session_sharpness",
    )

    session_steps: SessionField[NonNegativeInt] = 100
    """Gradient steps of an incremental session."""
    session_rate: SessionField[PositiveFloat] = 0.1
    """Their learning rate."""
    session_trains_weights: SessionField[bool] = True
    """Whether new rows of `W` train too."""
    session_reuse_weight: SessionField[NonNegativeFloat] = 0.0
    """The weight of reuse in an incremental session."""
    session_sharpness: SessionField[PositiveFloat] = 16.0
    """The sharpness of reuse there."""

    def takes_from(self, method: Method) -> bool:
        return isinstance(method, CompTraining)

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
        size = tables.padded_size(len(labels))
        is_shot = np.arange(size) < len(labels)
        shots, labels = jax.tree.map(partial(tables.padded, size=size), (shots, labels))
        # Old classes reach the loss only through each softmax's denominator. Summing them once
        # makes a step's cost, and its compiled program, the same in every session.
        frozen = {"rivals": self._old_sums(old, shots), "scale": old["scale"], "is_shot": is_shot}
        if self.session_reuse_weight:
            frozen["sources"] = old["primitives"][:base_classes]
        trainable = dict(new)
        if not self.session_trains_weights:
            frozen["weights"] = trainable.pop("weights")
        return new | self._descend(trainable, frozen, shots, labels)

    def _old_sums(self, old: Tree, shots: Features) -> dict[str, Float[np.ndarray, " B"]]:
        """The log of each softmax's sum over the old classes. One program serves any number."""
        classes, blocks = len(old["weights"]), []
        for start in range(0, classes, _RIVALS_AT_ONCE):
            block = {
                name: tables.padded(old[name][start:], _RIVALS_AT_ONCE)
                for name in ("weights", "primitives")
            }
            blocks.append(jax.device_get(self._rivals(block | {"scale": old["scale"]}, shots)))
        return jax.tree.map(lambda *each: logsumexp(np.hstack(each)[:, :classes], axis=1), *blocks)

    @partial(jax.jit, static_argnums=0)
    def _rivals(self, block: Tree, shots: Features) -> dict[str, Logits]:
        return self._session_logits(block, shots)

    @partial(jax.jit, static_argnums=0)
    def _descend(
        self, trainable: Tree, frozen: Tree, shots: Features, labels: Int[Array, " B"]
    ) -> Tree:
        def loss(trainable: Tree, _: Array) -> Float[Array, ""]:
            table = trainable | frozen
            logits = self._session_logits(table, shots)
            rivals = frozen["rivals"] | {"reuse": frozen["rivals"]["composition"]}
            if self.session_reuse_weight:
                reused = reuse_from(table["primitives"], table["sources"], self.session_sharpness)
                logits["reuse"] = table["scale"] * composition_score(
                    shots.patches, reused, self.power
                )
            terms = {
                name: optax.softmax_cross_entropy_with_integer_labels(
                    jnp.column_stack([value, rivals[name]]), labels
                ).mean(where=frozen["is_shot"])
                for name, value in logits.items()
            }
            return self._weighted(terms, self.session_reuse_weight)

        return descend(loss, trainable, dampened_sgd(self.session_rate), self.session_steps)

    def _session_logits(self, table: Tree, shots: Features) -> dict[str, Logits]:
        return {
            "pooled": self._training_logits(shots.pooled, table["weights"]),
            "composition": table["scale"]
            * composition_score(shots.patches, table["primitives"], self.power),
        }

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

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        lengths = np.linalg.norm(pair["weights"], axis=1, keepdims=True).clip(1e-12)
        return {
            "weights": lengths[0] * tables.mean_row(pair["weights"] / lengths, counts),
            "primitives": primitives.of_mean_gram(pair["primitives"], counts / counts.sum()),
        }
