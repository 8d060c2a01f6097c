"""A class's starting weights and primitives, in closed form from its images."""

import numpy as np
from jaxtyping import Float

from fscil_jax.backbones import Features
from fscil_jax.interface import FeatureStream, Tree, tables


def from_mean_maps(stream: FeatureStream) -> Tree:
    """The release's rule: one primitive a position, the mean of the patches there."""
    means = tables.class_means(
        stream, lambda f: {"weights": f.pooled.sum(axis=0), "primitives": f.patches.sum(axis=0)}
    )
    return tables.stacked(means)


def from_second_moments(
    stream: FeatureStream, count: int, power: float, rng: np.random.Generator
) -> Tree:
    """The `count` primitives whose Gram matrix is closest to the class's mean one."""

    def total(features: Features) -> Tree:
        x = np.asarray(features.patches)
        x = np.where(x > 0, np.abs(x) ** power, x).reshape(-1, x.shape[-1])
        x -= x.mean(axis=1, keepdims=True)
        return {"weights": features.pooled.sum(axis=0), "gram": x.T @ x, "patch": x.sum(axis=0)}

    return tables.stacked(
        {
            "weights": mean["weights"],
            "primitives": _top_directions(mean["gram"], mean["patch"], count, rng),
        }
        for mean in tables.class_means(stream, total)
    )


def of_mean_gram(
    sets: Float[np.ndarray, "k N d"], shares: Float[np.ndarray, " k"]
) -> Float[np.ndarray, "N d"]:
    """The primitives closest to these sets' mean unit Gram matrix, on the scale of the first."""
    centred = sets - sets.mean(axis=2, keepdims=True)
    grams = centred.mT @ centred
    norms = np.linalg.norm(grams, axis=(1, 2)).clip(1e-24)
    gram = norms[0] * np.tensordot(shares / norms, grams, 1)
    found = _top_directions(gram, centred[0].sum(axis=0), sets.shape[1], np.random.default_rng(0))
    return found.astype(np.float32)


def _top_directions(
    gram: Float[np.ndarray, "d d"],
    along: Float[np.ndarray, " d"],
    count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "count d"]:
    values, vectors = np.linalg.eigh(gram)
    values, vectors = values[::-1][:count], vectors.T[::-1][:count]
    rank = int((values > 1e-6 * values[0]).sum())
    directions = vectors[:rank] * np.sqrt(values[:rank, None])
    # The score ignores a primitive's sign, but reuse does not.
    directions *= np.where(directions @ along < 0, -1, 1)[:, None]
    # A zero row has a zero gradient, and would never start to learn.
    noise = (
        1e-3
        * np.sqrt(max(values[0], 0) / len(gram))
        * rng.standard_normal((count - rank, len(gram)))
    )
    return np.concatenate([directions, noise])
