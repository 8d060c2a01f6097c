"""Scores taken apart: terms, one for each patch and primitive, that sum to the score."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from fscil_jax.scores.chunking import in_chunks
from fscil_jax.scores.composition import inverse_gram_norm
from fscil_jax.scores.transforms import centre, inverse_norm, normalise, power_transform

Terms = Float[Array, "B C n N"]


def composition_terms(
    patches: Float[Array, "B n d"], primitives: Float[Array, "C N d"], power: float
) -> Terms:
    """Summed over primitives, these are the paper's CF-CAM."""
    x, z = centre(power_transform(patches, power)), centre(primitives)
    products = jnp.einsum("bnd,ckd->bcnk", x, z, precision="highest")
    scale = jnp.outer(inverse_gram_norm(x), inverse_gram_norm(z))
    return jnp.square(products) * scale[..., None, None]


def importance(primitives: Float[ArrayLike, "N d"]) -> Float[Array, " N"]:
    """Each primitive's part in its class's score against itself, which is 1."""
    itself = jnp.asarray(primitives)[None]
    return composition_terms(itself, itself, 1.0)[0, 0].sum(axis=0)


def linear_terms(
    patches: Float[Array, "B n d"], weights: Float[Array, "C d"], bias: Float[Array, " C"]
) -> Terms:
    """The CAM of a linear classifier on the mean patch (Zhou 2016). A class has one primitive."""
    products = jnp.einsum("bnd,cd->bcn", patches, weights, precision="highest")
    return (products + bias[None, :, None])[..., None] / patches.shape[1]


def cosine_terms(patches: Float[Array, "B n d"], weights: Float[Array, "C d"]) -> Terms:
    """The same for the cosine with the mean patch."""
    shrink = inverse_norm(jnp.square(patches.mean(axis=1)).sum(axis=1))
    unit = normalise(weights)
    return linear_terms(patches * shrink[:, None, None], unit, jnp.zeros(len(unit)))


def likeness(rows: Float[ArrayLike, "R d"], others: Float[ArrayLike, "S d"]) -> Float[Array, "R S"]:
    """The cosine of centred rows. The composition score sees its square, and so not its sign."""
    a, b = (normalise(centre(jnp.asarray(x))) for x in (rows, others))
    return jnp.matmul(a, b.T, precision="highest")


def nearest_primitives(
    primitives: Float[ArrayLike, "R d"], sources: Float[ArrayLike, "S d"]
) -> tuple[Int[Array, " R"], Float[Array, " R"]]:
    """For each primitive, the source most like it or its negative, and their signed likeness.

    Not the nearest by distance: each class's primitives have a scale of their own.
    """

    def best(rows: Array) -> Array:
        cosines = likeness(rows, sources)
        index = jnp.abs(cosines).argmax(axis=1)
        return jnp.stack([index, cosines[jnp.arange(len(rows)), index]], axis=1)

    found = in_chunks(best, jnp.asarray(primitives), elements_per_row=jnp.shape(sources)[0])
    return found[:, 0].astype(int), found[:, 1]
