"""The on-device half of preprocessing: shift, flip and normalise."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fscil_jax.data.pipeline import RawImages
from fscil_jax.data.views import SHIFT, View


def prepare(raw: RawImages, preprocessing: View) -> Float[Array, "B H W 3"]:
    pixels, jitter = jnp.asarray(raw.pixels), raw.jitter
    if preprocessing.shifts:
        padded = jnp.pad(pixels, ((0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)))
        shape = pixels.shape[1:]
        crop = jax.vmap(
            lambda image, top, left: jax.lax.dynamic_slice(image, (top, left, 0), shape)
        )
        pixels = crop(padded, SHIFT + jitter[:, 0], SHIFT + jitter[:, 1])
    if preprocessing.flips:
        pixels = jnp.where(jitter[:, 2, None, None, None] == 1, pixels[:, :, ::-1], pixels)
    mean, deviation = map(jnp.asarray, preprocessing.mean_and_deviation[:, None, None, None])
    return (pixels / 255 - mean) / deviation
