"""Scores of classes that have only a name, beside those of classes that have images."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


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
