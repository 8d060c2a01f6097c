"""An image as the first two moments of its patches, and a linear score of them, taken apart."""

from collections.abc import Iterable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from fscil_jax.scores.transforms import inverse_norm, normalise

Patches = Float[Array, "B n d"]
Axes = Float[ArrayLike, "d k"]
Rows = TypeVar("Rows", np.ndarray, Array)


def fit_frame(
    batches: Iterable[Float[np.ndarray, "B n d"]], axes: int, *, centred: bool
) -> dict[str, np.ndarray]:
    """The patches' strongest `axes` and, if `centred`, an `origin` to measure them from.

    Whitening takes the fourth power of the number of axes in memory, so wide patches are cut.
    The origin is the mean patch if that holds half of the patches' energy, and would drown their
    second moments. A weaker one does no harm, and less of it is taken.
    """
    count, total, gram = 0, np.zeros(()), np.zeros(())
    for batch in batches:
        patches = batch.reshape(-1, batch.shape[2])
        count += len(patches)
        total = total + patches.sum(axis=0, dtype=np.float64)
        gram = gram + patches.T @ patches
    mean, gram, frame = total / count, gram / count, {}
    if centred:
        taken = min(1.0, float(2 * mean @ mean / (gram.trace() or 1)))
        frame["origin"] = taken * mean
        gram = gram - taken * (2 - taken) * np.outer(mean, mean)
    wide = len(gram) > axes
    frame["axes"] = np.linalg.eigh(gram)[1][:, ::-1][:, :axes] if wide else np.eye(len(gram))
    return {name: np.array(value, np.float32, order="C") for name, value in frame.items()}


def moments(patches: Patches, axes: Axes) -> tuple[Float[Array, "B d"], Float[Array, "B e"]]:
    """The mean patch, and the packed Gram matrix of the patches along `axes`, at unit length."""
    return normalise(patches.mean(axis=1)), normalise(pack(_gram(patches, axes)))


def pack(symmetric: Float[Array, "B k k"]) -> Float[Array, "B e"]:
    """The upper triangles, scaled so that inner products are those of the whole matrices."""
    rows, columns, scale = _triangle(symmetric.shape[-1])
    return symmetric[:, rows, columns] * scale


def unpack(packed: Rows, size: int) -> Rows:
    """The matrices `[B, k, k]` that `pack` made these rows of."""
    rows, columns, scale = _triangle(size)
    places = np.empty((size, size), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return (packed / scale[None])[:, places]


def by_patch(
    patches: Patches, first: Float[Array, "C d"], second: Float[Array, "C e"], axes: Axes
) -> Float[Array, "B C n"]:
    """Each patch's part in the products of these weights with the two `moments`."""
    along = jnp.matmul(patches, jnp.asarray(axes), precision="highest")
    forms = unpack(second, along.shape[2])
    linear = jnp.einsum("bnd,cd->bcn", patches, first, precision="highest")
    squared = jnp.einsum("bnk,ckl,bnl->bcn", along, forms, along, precision="highest")
    by_first = inverse_norm(jnp.square(patches.sum(axis=1)).sum(axis=1))
    by_second = inverse_norm(jnp.square(_gram(patches, axes)).sum(axis=(1, 2)))
    return linear * by_first[:, None, None] + squared * by_second[:, None, None]


def parts(
    first: Float[np.ndarray, "C d"], second: Float[np.ndarray, "C e"], axes: Axes, count: int
) -> Float[np.ndarray, "C N d"]:
    """Typical patches of the classes that have these mean `moments`, at unit length.

    A class's strongest direction is what all its patches share, and would take most of any score.
    Each next one is a way in which they differ, so a step to either side of it gives two parts.
    """
    axes = np.asarray(axes)
    values, vectors = np.linalg.eigh(unpack(second, axes.shape[1]))
    steps = (np.sqrt(values.clip(0))[..., None] * vectors.mT)[:, ::-1] @ axes.T
    # An eigenvector's sign is arbitrary, so the mean patch chooses it.
    steps *= np.where(steps @ first[..., None] < 0, -1, 1)
    number = np.arange(count)
    sides = steps[:, np.minimum(1 + number // 2, axes.shape[1] - 1)] * (-1) ** number[:, None]
    typical = steps[:, :1] + sides
    return (typical / np.linalg.norm(typical, axis=2, keepdims=True).clip(1e-12)).astype(np.float32)


def _gram(patches: Patches, axes: Axes) -> Float[Array, "B k k"]:
    along = jnp.matmul(patches, jnp.asarray(axes), precision="highest")
    return jnp.einsum("bnk,bnl->bkl", along, along, precision="highest")


def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size)
    return rows, columns, np.where(rows == columns, 1, 2**0.5).astype(np.float32)
