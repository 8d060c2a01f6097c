"""Feature transforms with finite gradients everywhere."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

_FAINT = 0.01


def centre(x: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Subtract from each row its mean over channels."""
    # Shifting first makes a constant row exactly zero; its rounded mean alone leaves a residue
    # that a scale-free score would blow up.
    shifted = x - jax.lax.stop_gradient(x[..., :1])
    return shifted - shifted.mean(axis=-1, keepdims=True)


def power_transform(x: Float[Array, "..."], power: float | Array) -> Float[Array, "..."]:
    """`x ** power` where x is positive, and x elsewhere.

    The slope has no bound near 0, and below a power of 0.5 its square has no mean. The faintest
    entries would then decide every step, so they pass no gradient.
    """
    if isinstance(power, int | float) and power == 1:
        return x
    positive = x > 0
    if isinstance(power, float) and power < 0.5:
        x = jnp.where(positive & (x < _FAINT), jax.lax.stop_gradient(x), x)
    # The slope at 0 is infinite, so the argument is guarded as well as the result.
    # exp(log) vectorises on CPUs, where pow is a scalar library call.
    return jnp.where(positive, jnp.exp(power * jnp.log(jnp.where(positive, x, 1))), x)


def inverse_norm(squared_norm: Float[Array, "..."]) -> Float[Array, "..."]:
    """`1 / sqrt(squared_norm)`, and 0 for a vanishing norm. NaN stays NaN."""
    vanishing = squared_norm < 1e-24  # Below this the derivative overflows float32.
    return jnp.where(vanishing, 0, 1 / jnp.sqrt(jnp.where(vanishing, 1, squared_norm)))


def normalise(x: Float[ArrayLike, "... d"]) -> Float[Array, "... d"]:
    """Scale rows to unit length. A zero row stays zero."""
    return inverse_norm(jnp.square(x).sum(axis=-1, keepdims=True)) * x
