"""A class is the mean of its pooled features, and an image goes to the nearest by cosine."""

import numpy as np
from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.interface import Head, Session, Tree, tables
from fscil_jax.scores.attribution import Terms, cosine_terms
from fscil_jax.scores.pooled import cosine


class PrototypeHead(Head):
    reads = ("pooled",)
    class_tables = ("prototypes",)
    explained = "prototype"

    @property
    def headline(self) -> str:
        return "prototype"

    def enrol(self, params: Tree, session: Session) -> Tree:
        return with_prototypes(params["head"], params, session)

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"prototype": cosine(features.pooled, head["prototypes"])}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return cosine_terms(features.patches, head["prototypes"])

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        return {"prototypes": tables.mean_row(pair["prototypes"], counts)}


def with_prototypes(branch: Tree, params: Tree, session: Session) -> Tree:
    """The branch with the mean of each of the session's classes added to its `prototypes`."""
    return tables.appended(branch, {"prototypes": tables.pooled_means(session.features(params))})
