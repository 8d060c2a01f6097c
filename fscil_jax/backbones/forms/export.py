"""Forms that an exported model can hold. Only the pooling differs from its definition."""

from collections.abc import Sequence
from functools import partial, reduce

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fscil_jax.backbones.forms.plain import Forms, Maps, Scaled, affine


def pooled_sum(terms: Sequence[Scaled], size: int, dtype: DTypeLike) -> Maps:
    """Pool by slices: mapped over images, a window has more axes than ONNX Runtime takes."""
    x = reduce(jnp.add, (affine(*term) for term in terms)).astype(dtype)
    for axis in (1, 2):
        part = partial(lax.slice_in_dim, axis=axis)
        if size == 3:  # Repeating the edges changes no maximum, and the converter cannot pad.
            x = jnp.concatenate([part(x, 0, 1), x, part(x, -1, None)], axis)
        span = x.shape[axis] - size + 1
        x = reduce(jnp.maximum, (part(x, start, start + span, 2) for start in range(size)))
    return x


FORMS = Forms(pooled_sum=pooled_sum)
