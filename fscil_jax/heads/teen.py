"""TEEN (Wang et al., NeurIPS 2023): pull each novel prototype towards similar base ones."""

import numpy as np
from jaxtyping import Float
from pydantic import PositiveFloat
from scipy.special import softmax

from fscil_jax.core.options import Proportion, SessionField
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.interface import Session, Tree, tables
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise

Means = Float[np.ndarray, "classes d"]
Kinship = Float[np.ndarray, "novel base"]


class Teen(PrototypeHead):
    session_shift: SessionField[Proportion] = 0.1
    """How far a novel prototype moves towards similar base ones. `mini` and `cub` set 0.5."""
    session_sharpness: SessionField[PositiveFloat] = 16.0
    """The sharpness of the softmax over base classes."""

    def enrol(self, params: Tree, session: Session) -> Tree:
        means = tables.pooled_means(session.features(params))
        if session.index:
            base = params["head"]["prototypes"][: session.class_counts[0]]
            weights = kinship(means, base, self.session_sharpness)
            means = shifted(means, base, weights, self.session_shift)
        return tables.appended(params["head"], {"prototypes": means})

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        return super().merged({"prototypes": np.asarray(normalise(pair["prototypes"]))}, counts)


def kinship(novel: Means, base: Means, sharpness: float) -> Kinship:
    """Weights of the base classes, which sum to 1 for each novel one."""
    return softmax(sharpness * np.asarray(cosine(novel, base)), axis=1)


def shifted(novel: Means, base: Means, weights: Kinship, shift: float) -> Means:
    towards = normalise(weights @ np.asarray(normalise(base)))
    return np.asarray((1 - shift) * normalise(novel) + shift * towards)
