"""FeCAM (Goswami et al., NeurIPS 2023), with the few-shot calibration of Goswami et al. 2024."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.core.options import Proportion, SessionField
from fscil_jax.heads import teen
from fscil_jax.interface import Head, Session, Tree, tables
from fscil_jax.scores.chunking import in_chunks
from fscil_jax.scores.transforms import normalise

Matrix = Float[np.ndarray, "d d"]


class Fecam(Head):
    """Its tables are `means [C, d]`, `precisions [C, d, d]` and the base classes' `covariances`."""

    reads = ("pooled",)
    class_tables = ("means", "precisions")

    shrinkage: PositiveFloat = 1.0
    """Added to a covariance's diagonal, in units of its mean."""
    session_shift: SessionField[Proportion] = 0.25
    """As TEEN's. `cub` sets 0.1."""
    session_sharpness: SessionField[PositiveFloat] = 16.0
    """As TEEN's."""

    @property
    def headline(self) -> str:
        return "mahalanobis"

    def enrol(self, params: Tree, session: Session) -> Tree:
        old, pooled = params["head"], session.pooled(params)
        means, groups = session.examples.class_means(pooled), session.examples.positions_by_class()
        covariances = np.stack([_covariance(pooled[rows]) for rows in groups.values()])
        if session.index == 0:
            old = {"covariances": covariances}
        else:
            base = old["means"][: session.class_counts[0]]
            weights = teen.kinship(means, base, self.session_sharpness)
            covariances += np.tensordot(weights, old["covariances"], 1)
            means = teen.shifted(means, base, weights, self.session_shift)
        precisions = np.stack([self._precision(covariance) for covariance in covariances])
        return tables.appended(old, {"means": means, "precisions": precisions})

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        means = normalise(head["means"])

        def distances(images: Array) -> Array:
            gaps = images[None] - means[:, None]
            return (jnp.matmul(gaps, head["precisions"]) * gaps).sum(axis=2).T

        images = normalise(features.pooled)
        return {"mahalanobis": -in_chunks(distances, images, elements_per_row=means.size)}

    def keep_classes(self, head: Tree, kept: np.ndarray) -> Tree:
        return {name: rows[kept[: len(rows)]] for name, rows in head.items()}

    def _precision(self, covariance: Matrix) -> Matrix:
        """The inverse of the shrunk covariance's correlation matrix."""
        variance = covariance.diagonal().mean() or 1  # One image has none.
        shrunk = covariance / variance + self.shrinkage * np.eye(len(covariance))
        deviations = np.sqrt(shrunk.diagonal())
        return np.linalg.inv(shrunk / np.outer(deviations, deviations)).astype(np.float32)


def _covariance(rows: Float[np.ndarray, "k d"]) -> Matrix:
    centred = rows - rows.mean(axis=0)
    return centred.T @ centred / max(1, len(rows) - 1)
