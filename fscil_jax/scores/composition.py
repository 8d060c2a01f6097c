"""The composition score: linear CKA between an image's patches and a class's primitives."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from fscil_jax.scores.chunking import in_chunks
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.precision import product_precision
from fscil_jax.scores.transforms import centre, inverse_norm, power_transform

Contraction = Literal["cross", "gram"]

_GRAM_BLOCK = 128  # Channels. Smaller blocks skip more of the lower triangle but multiply slower.


def composition_score(
    patches: Float[ArrayLike, "B n d"],
    primitives: Float[ArrayLike, "C N d"],
    power: float | Array = 1.0,
    *,
    contraction: Contraction | None = None,
) -> Float[Array, "B C"]:
    """Score every image against every class, in [0, 1] (Zou et al., ICML 2024).

    With `X = centre(patches ** power)` and `Z = centre(primitives)`, the score is
    `|X Z^T|^2 / (|X X^T| |Z Z^T|)` in Frobenius norms. A constant set scores 0.

    Args:
        patches: n patches of d channels for each of B images.
        primitives: N primitives for each of C classes.
        power: the exponent for the patches' positive entries.
        contraction: `"cross"` or `"gram"`. Both give the same score; the default is
            whichever is cheaper for these shapes.
    """
    x, z = _at_least_float32(patches), _at_least_float32(primitives)
    if x.ndim != 3 or z.ndim != 3 or x.shape[-1] != z.shape[-1]:
        raise ValueError(
            f"Expected patches [B, n, d] and primitives [C, N, d], got {x.shape} and {z.shape}."
        )
    contraction = contraction or cheaper_contraction(x.shape, z.shape)
    if contraction not in _CONTRACTIONS:
        raise ValueError(f"contraction must be 'cross' or 'gram', got {contraction!r}.")
    x, z = centre(power_transform(x, power)), centre(z)
    with jax.default_matmul_precision(product_precision()):
        if contraction == "gram" and x.shape[-1] <= _GRAM_BLOCK:
            # The matrices are small enough to hold whole, and the score is their cosine.
            return cosine(*(_second_moments(sets).reshape(len(sets), -1) for sets in (x, z)))
        overlaps = _CONTRACTIONS[contraction](x, z)
        return overlaps * inverse_gram_norm(x)[:, None] * inverse_gram_norm(z)[None, :]


def cheaper_contraction(patches: tuple[int, ...], primitives: tuple[int, ...]) -> Contraction:
    """Choose the faster contraction, given shapes `[B, n, d]` and `[C, N, d]`."""
    (images, n, d), (classes, per_class, _) = patches, primitives
    cross = images * n * classes * per_class * d
    gram = (images * n + classes * per_class + images * classes) * _gram_entries(d)
    # The Gram form's many thin products run at about half the speed of the cross form's one.
    # On tensor cores its blocks cost more again: with a quarter of the work, it was still slower.
    slowness = 8 if d > _GRAM_BLOCK and product_precision() == "high" else 2
    return "gram" if slowness * gram < cross else "cross"


def _at_least_float32(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _cross(x: Float[Array, "B n d"], z: Float[Array, "C N d"]) -> Float[Array, "B C"]:
    """Square and sum every patch-primitive product."""

    def overlap(images: Array) -> Array:
        products = jnp.einsum("bnd,ckd->bnck", images, z)
        return jnp.square(products).sum(axis=1).sum(axis=-1)

    return in_chunks(overlap, x, elements_per_row=x.shape[1] * z.shape[0] * z.shape[1])


@jax.custom_jvp
def _second_moments(sets: Float[Array, "S m d"]) -> Float[Array, "S d d"]:
    return jnp.einsum("smd,sme->sde", sets, sets, precision=product_precision())


@_second_moments.defjvp
def _second_moments_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # By symmetry, one product serves where automatic differentiation would take two.
    half = jnp.einsum("smd,sme->sde", *primals, *tangents, precision=product_precision())
    return _second_moments(*primals), half + half.mT


def inverse_gram_norm(sets: Float[Array, "S m d"]) -> Float[Array, " S"]:
    # X X^T and X^T X have the same norm, so form the smaller.
    smaller = _second_moments(sets.mT if sets.shape[1] < sets.shape[2] else sets)
    return inverse_norm(jnp.square(smaller).sum(axis=(1, 2)))


def _gram(x: Float[Array, "B n d"], z: Float[Array, "C N d"]) -> Float[Array, "B C"]:
    """The inner product of the d x d matrices X^T X and Z^T Z."""
    entries = _gram_entries(x.shape[-1])

    def against(classes: Array) -> Array:
        class_blocks = _gram_blocks(classes)

        def overlap(images: Array) -> Array:
            pairs = zip(_gram_blocks(images), class_blocks, strict=True)
            return jnp.sum(jnp.stack([count * (a @ b.T) for (count, a), (_, b) in pairs]), axis=0)

        return in_chunks(overlap, x, elements_per_row=entries).T

    return in_chunks(against, z, elements_per_row=entries).T


def _gram_blocks(sets: Float[Array, "S m d"]) -> list[tuple[int, Float[Array, "S entries"]]]:
    """The flattened upper-triangle blocks of each X^T X, with how often each occurs in it."""
    columns = [sets[..., i : i + _GRAM_BLOCK] for i in range(0, sets.shape[-1], _GRAM_BLOCK)]
    return [
        (1 if j == 0 else 2, jnp.einsum("smd,sme->sde", left, right).reshape(len(sets), -1))
        for i, left in enumerate(columns)
        for j, right in enumerate(columns[i:])
    ]


def _gram_entries(d: int) -> int:
    return d * (d + min(d, _GRAM_BLOCK)) // 2


_CONTRACTIONS = {"cross": _cross, "gram": _gram}
