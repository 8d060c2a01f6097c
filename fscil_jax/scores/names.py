"""Which names to trust, and scores for classes that have nothing else."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fscil_jax.scores.transforms import normalise

Rows = Float[np.ndarray, "C d"]
Centres = Float[np.ndarray, "2 1 d"]

# With SigLIP on training images of CIFAR-100 and of birds, 98 % of true names scored above 0.22,
# and 98 % of arbitrary words below 0.15.
_LEAST_AGREEMENT = 0.2
_LEAST_SPREAD = 0.2  # A class with only a name needs names to count for something.
_HALF_TRUST_AT = 20  # Images.


def centres_of(means: Rows, texts: Rows) -> Centres:
    """The average directions of some classes' mean images and of their names. It takes two."""
    if len(means) < 2:
        return np.zeros((2, 1, means.shape[1]), np.float32)
    return _directions(means, texts).mean(axis=1, keepdims=True)


def suits(
    means: Rows, texts: Rows, counts: Int[np.ndarray, " C"], centres: Centres
) -> Bool[np.ndarray, " C"]:
    """Whether each name differs from the usual name as its images do from the usual image.

    One that says nothing of their looks, as a pet's, does not. A mean of few images is noisy, so
    less is asked of it. A name passes if there are no images or no centres to judge it by.
    """
    images, names = np.asarray(normalise(_directions(means, texts) - centres))
    agrees = (images * names).sum(axis=1) >= _LEAST_AGREEMENT * counts / (counts + 1)
    return agrees | (counts == 0) | (not centres.any())


def trust(
    means: Rows, texts: Rows, counts: Int[np.ndarray, " C"], centres: Centres
) -> Float[np.ndarray, " C"]:
    """How far to go by each name, up to 1. The more images a class has, the less its name adds."""
    fading = _HALF_TRUST_AT / (_HALF_TRUST_AT + counts)
    return (suits(means, texts, counts, centres) * fading).astype(np.float32)


def need(means: Rows, counts: Int[np.ndarray, " C"]) -> float:
    """How much classes like these need their names, up to 1. The means are of unit features.

    Where images vary less within classes than between them, a few shots settle a class, and names
    would mostly confuse ones that are called alike.
    """
    spare, between = (counts - 1).sum(), means.var(axis=0, ddof=1).sum()
    if not (spare and between):
        return 1
    within = counts @ (1 - np.square(means).sum(axis=1)) / spare
    return np.clip(within / between, _LEAST_SPREAD, 1) ** 2


def _directions(means: Rows, texts: Rows) -> Float[np.ndarray, "2 C d"]:
    # Texts are zero in the columns of a joined backbone's other members.
    return np.asarray(normalise(np.stack([means * (texts != 0), texts])))


def with_names_alone(
    scores: Float[Array, "B C"], by_text: Float[Array, "B C"], has_images: Bool[Array, " C"]
) -> Float[Array, "B C"]:
    """Give `scores`, with new columns for the classes that have no images.

    Images lie much nearer to one another than to any text, so by its own score such a class would
    never win. It takes the score of the image's best class that has images, plus its lead over that
    class in `by_text`. So it wins wherever the names alone would choose it.
    """
    best = jnp.where(has_images[None], scores, -jnp.inf).argmax(axis=1, keepdims=True)
    gap = jnp.where(has_images.any(), jnp.take_along_axis(scores - by_text, best, axis=1), 0)
    return jnp.where(has_images[None], scores, by_text + gap)
