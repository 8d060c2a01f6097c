"""The composition score's rivals: other ways to compare an image's patches with a class's set."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fscil_jax.scores.chunking import in_chunks
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import centre, normalise

Patches = Float[Array, "B n d"]
Sets = Float[Array, "C N d"]
Scores = Float[Array, "B C"]


def pooled_match(x: Patches, z: Sets) -> Scores:
    """The cosine between the two sets' means."""
    return cosine(x.mean(axis=1), z.mean(axis=1))


def all_match(x: Patches, z: Sets) -> Scores:
    """The mean cosine over all pairs."""
    return normalise(x).mean(axis=1) @ normalise(z).mean(axis=1).T


def max_match(x: Patches, z: Sets) -> Scores:
    """The mean over patches of the best cosine."""
    z = normalise(z)

    def match(images: Patches) -> Scores:
        return jnp.einsum("bnd,ckd->bnck", normalise(images), z).max(axis=3).mean(axis=1)

    return in_chunks(match, x, elements_per_row=_pairs(x, z))


def frn(x: Patches, z: Sets) -> Scores:
    """Minus a patch's mean squared residual after ridge regression on Z (Wertheimer 2021)."""
    count, d = z.shape[1:]
    x, z, ridge = x / d**0.5, z / d**0.5, count / d
    # Along a singular direction of Z, a share ridge / (s^2 + ridge) of a patch is left over.
    _, singular, directions = jnp.linalg.svd(z, full_matrices=False)
    explained = jnp.sqrt(1 - jnp.square(ridge / (singular**2 + ridge)))[..., None] * directions

    def fit(images: Patches) -> Scores:
        kept = jnp.square(jnp.einsum("bnd,ckd->bnck", images, explained)).sum(axis=(1, 3))
        return (kept - jnp.square(images).sum(axis=(1, 2))[:, None]) / images.shape[1]

    return in_chunks(fit, x, elements_per_row=_pairs(x, z))


def deep_emd(x: Patches, z: Sets, smoothing: float = 0.03, iterations: int = 40) -> Scores:
    """The mean cosine under the cheapest transport of X to Z (Zhang 2020), by Sinkhorn's method."""
    directions = normalise(centre(z))

    def transport(pair: tuple[Array, Array, Array]) -> Array:
        cosines, supply, demand = pair
        # The floor keeps float32 finite. It caps a cost at 46 smoothings above its row's least.
        kernel = jnp.exp((cosines - cosines.max(axis=1, keepdims=True)) / smoothing) + 1e-20

        def balance(_: int, columns: Array) -> Array:
            return demand / (supply / (kernel @ columns) @ kernel)

        columns = jax.lax.fori_loop(0, iterations, balance, jnp.ones_like(demand))
        return supply / (kernel @ columns) @ (kernel * cosines) @ columns

    def against_all(patches: Float[Array, "n d"]) -> Float[Array, " C"]:
        cosines = jnp.einsum("nd,ckd->cnk", normalise(centre(patches)), directions)
        masses = _masses(z.mean(axis=1) @ patches.T), _masses(z @ patches.mean(axis=0))
        return jax.lax.map(transport, (cosines, *masses), batch_size=_SOLVED_TOGETHER)

    return jax.lax.map(against_all, x)


_SOLVED_TOGETHER = 100  # Classes. Their kernels are read at every iteration, so should stay cached.


def _masses(responses: Float[Array, "C m"]) -> Float[Array, "C m"]:
    masses = jax.nn.relu(responses) + 1e-3
    return masses / masses.sum(axis=1, keepdims=True)


def _pairs(x: Patches, z: Sets) -> int:
    return x.shape[1] * z.shape[0] * z.shape[1]
