"""TEEN (Wang et al., NeurIPS 2023): pull each novel prototype towards similar base ones."""

import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat
from scipy.special import softmax

from fscil_jax.backbones import Features
from fscil_jax.methods import tables
from fscil_jax.methods.interface import Head, Session, Tree
from fscil_jax.options import Proportion
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise

Means = Float[np.ndarray, "classes d"]


class Teen(Head):
    explained = "prototype"

    session_shift: Proportion = 0.1
    session_sharpness: PositiveFloat = 16.0

    @property
    def headline(self) -> str:
        return "prototype"

    def enrol(self, params: Tree, session: Session) -> Tree:
        means = tables.pooled_means(session.features(params))
        if session.index:
            base = params["head"]["prototypes"][: session.class_counts[0]]
            means = shifted(means, base, self.session_shift, self.session_sharpness)
        return tables.appended(params["head"], {"prototypes": means})

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"prototype": cosine(features.pooled, head["prototypes"])}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return cosine_terms(features.patches, head["prototypes"])


def kinship(novel: Means, base: Means, sharpness: float) -> Float[np.ndarray, "novel base"]:
    """Weights of the base classes, which sum to 1 for each novel one."""
    return softmax(sharpness * np.asarray(cosine(novel, base)), axis=1)


def shifted(novel: Means, base: Means, shift: float, sharpness: float) -> Means:
    towards = normalise(kinship(novel, base, sharpness) @ np.asarray(normalise(base)))
    return np.asarray((1 - shift) * normalise(novel) + shift * towards)
