"""Class means and their pooled spread in one pass, and the space in which that spread is round."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

Labelled = tuple[Float[np.ndarray, "B D"], Int[np.ndarray, " B"]]

_ROWS_AT_ONCE = 1024  # With fewer, adding up the D x D products costs more than making them.


class Classes(NamedTuple):
    """`within` is the covariance of rows about their own class's mean, if it was asked for."""

    means: Float[np.ndarray, "C D"]
    counts: Int[np.ndarray, " C"]
    within: Float[np.ndarray, "D D"]


def summarise(
    batches: Iterable[Labelled], labels: Int[np.ndarray, " C"], *, spread: bool
) -> Classes:
    sums, counts, scatter = np.zeros(()), np.zeros(len(labels), int), np.zeros(())
    # Rows are measured from their class's first, so that a small spread is not lost to rounding.
    firsts: dict[int, np.ndarray] = {}
    for rows, found in _in_blocks(batches):
        for label, position in zip(*np.unique(found, return_index=True), strict=True):
            firsts.setdefault(label, rows[position].copy())
        gaps = rows - np.stack([firsts[label] for label in found])
        members = labels[:, None] == found
        sums = sums + members.astype(np.float64) @ gaps
        counts += members.sum(axis=1)
        if spread:
            scatter = scatter + (gaps.T @ gaps).astype(np.float64)
    mean_gaps = sums / counts[:, None]
    if spread:
        scatter = (scatter - mean_gaps.T @ sums) / max(1, counts.sum() - len(labels))
    means = mean_gaps + np.stack([firsts[label] for label in labels])
    return Classes(means.astype(np.float32), counts, scatter)


def fit(base: Classes, shrinkage: float, between_weight: float = 0) -> dict[str, np.ndarray]:
    """The space `whitening @ (row - centre)`, and two mean squared lengths in it.

    It whitens the covariance within classes plus `between_weight` times that of their means.
    `noise` is that of a row about its class's mean, and `signal` that of a class's true mean.
    The rows of `span` are an orthonormal basis of the classes' whitened means.
    """
    size = len(base.within)
    # A lone class at the centre would have no direction.
    centre = base.means.mean(axis=0) if len(base.means) > 1 else np.zeros(size)
    offsets = (base.means - centre).astype(np.float64)
    covariance = base.within + between_weight / len(offsets) * offsets.T @ offsets
    variance = covariance.trace() / size or 1e-30  # Classes of one image have none.
    factor = linalg.cholesky(covariance / variance + shrinkage * np.eye(size), lower=True)
    whitening, _ = linalg.lapack.dtrtri(factor, lower=True)
    whitened = offsets @ whitening.T
    lengths = np.square(whitened).sum(axis=1)
    whitened_trace = variance * (size - shrinkage * np.square(whitening).sum())
    noise = max(0, whitened_trace - between_weight * lengths.mean())
    signal = max(0, np.mean(lengths - noise / base.counts))
    fitted = {"whitening": whitening, "centre": centre, "noise": noise, "signal": signal}
    # Centring has taken one dimension, unless the class is alone.
    fitted["span"] = np.linalg.svd(whitened, full_matrices=False)[2][: max(1, len(whitened) - 1)]
    return {name: np.array(value, np.float32, order="C") for name, value in fitted.items()}


def noise_share(space: dict[str, np.ndarray], counts: Int[np.ndarray, " C"]) -> np.ndarray:
    """How much of the squared length of a mean of so many rows is expected to be noise."""
    noise = space["noise"] / counts
    return noise / np.maximum(space["signal"] + noise, 1e-30)


def scaled_outside(
    space: dict[str, np.ndarray], rows: Float[np.ndarray, "C D"], factors: Float[np.ndarray, " C"]
) -> Float[np.ndarray, "C D"]:
    """Whitened rows, whose parts outside the space's `span` are multiplied by these factors."""
    if (factors == 1).all():  # Earlier releases, which scaled nothing, kept no span.
        return rows
    inside = rows @ space["span"].T @ space["span"]
    return inside + factors[:, None] * (rows - inside)


def _in_blocks(batches: Iterable[Labelled]) -> Iterator[Labelled]:
    held: list[Labelled] = []
    for batch in batches:
        if sum(len(labels) for _, labels in held) >= _ROWS_AT_ONCE:
            yield _joined(held)
            held = []
        held.append(batch)
    yield _joined(held)


def _joined(batches: list[Labelled]) -> Labelled:
    rows, labels = zip(*batches, strict=True)
    return np.concatenate(rows), np.concatenate(labels)
