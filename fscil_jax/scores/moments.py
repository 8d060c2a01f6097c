"""An image as the first two moments of its patches, and a linear score of them, taken apart."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from fscil_jax.scores.attribution import Terms
from fscil_jax.scores.transforms import inverse_norm, normalise

Patches = Float[Array, "B n d"]
Axes = Float[ArrayLike, "d k"]


class Primitives(NamedTuple):
    """Each class's first primitive responds to a patch linearly, and the others by a square.

    Attributes:
        signs: 1 if a response speaks for the class, and -1 if against.
    """

    vectors: Float[np.ndarray, "C N d"]
    signs: Float[np.ndarray, "C N"]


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
        taken = min(1, 2 * mean @ mean / (gram.trace() or 1))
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


def unpack(packed: Float[np.ndarray, "B e"], size: int) -> Float[np.ndarray, "B k k"]:
    rows, columns, scale = _triangle(size)
    symmetric = np.empty((len(packed), size, size), packed.dtype)
    symmetric[:, rows, columns] = symmetric[:, columns, rows] = packed / scale
    return symmetric


def as_primitives(
    first: Float[np.ndarray, "C d"], second: Float[np.ndarray, "C e"], axes: Axes
) -> Primitives:
    """The primitives whose responses sum to these weights' products with the two `moments`."""
    values, vectors = np.linalg.eigh(unpack(second, np.shape(axes)[1]))
    values, vectors = values[:, ::-1], vectors.mT[:, ::-1]
    squared = np.sqrt(np.abs(values))[..., None] * (vectors @ np.transpose(axes))
    signs = np.pad(np.sign(values), [(0, 0), (1, 0)], constant_values=1)
    return Primitives(np.concatenate([first[:, None], squared], axis=1), signs)


def responses(patches: Patches, primitives: Primitives, axes: Axes) -> Terms:
    products = jnp.einsum("bnd,ckd->bcnk", patches, primitives.vectors, precision="highest")
    by_first = inverse_norm(jnp.square(patches.sum(axis=1)).sum(axis=1))
    by_second = inverse_norm(jnp.square(_gram(patches, axes)).sum(axis=(1, 2)))
    linear = products[..., :1] * by_first[:, None, None, None]
    squared = jnp.square(products[..., 1:]) * by_second[:, None, None, None]
    return jnp.concatenate([linear, squared], axis=3) * primitives.signs[None, :, None]


def total_responses(
    first: Float[np.ndarray, " d"],
    second: Float[np.ndarray, " e"],
    primitives: Primitives,
    axes: Axes,
) -> Float[np.ndarray, "C N"]:
    """The `responses` of an image with these `moments`, summed over its patches."""
    along = primitives.vectors[:, 1:] @ np.asarray(axes)
    squared = (along @ unpack(second[None], along.shape[2]) * along).sum(axis=2)
    return np.column_stack([primitives.vectors[:, 0] @ first, squared]) * primitives.signs


def _gram(patches: Patches, axes: Axes) -> Float[Array, "B k k"]:
    along = jnp.matmul(patches, jnp.asarray(axes), precision="highest")
    return jnp.einsum("bnk,bnl->bkl", along, along, precision="highest")


def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size)
    return rows, columns, np.where(rows == columns, 1, 2**0.5).astype(np.float32)
