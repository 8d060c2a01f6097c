"""How finely the scores multiply. Left alone, each accelerator would round in its own way."""

import jax


def product_precision() -> str:
    """Give `"high"`, which is TF32 on a GPU, inside a bfloat16 step, and `"highest"` elsewhere.

    Such a step sets JAX's precision to `"default"`. Its features have 8 significant bits, so the 11
    of TF32 lose little, and `"highest"` would keep the products off the tensor cores.
    """
    asked = jax.config.values["jax_default_matmul_precision"]
    return "high" if asked in ("default", "high") else "highest"
