"""GKEAL (Zhuang et al., CVPR 2023): ridge regression on Gaussian kernels around base features."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat

from fscil_jax.core.options import SessionField
from fscil_jax.heads.ridge import Pooled, RidgeHead
from fscil_jax.interface import Tree


class Gkeal(RidgeHead):
    centres: int = Field(8192, ge=1, le=20_000)
    """Base features that serve as centres, at most 20,000."""
    bandwidth: PositiveFloat = 1.0
    """The kernel's sigma, over the base features' root mean square distance from their mean."""
    session_weight: SessionField[PositiveFloat | None] = 100.0

    def expansion(self, pooled: Pooled, rng: np.random.Generator) -> Tree:
        sigma = self.bandwidth * (pooled.var(axis=0).sum() ** 0.5 or 1)
        return {"centres": rng.permutation(pooled)[: self.centres], "sigma": np.float32(sigma)}

    def expanded(self, head: Tree, pooled: Any) -> Any:
        centres = head["centres"]
        lengths = (pooled**2).sum(axis=1)[:, None] + (centres**2).sum(axis=1)[None]
        exponents = (2 * pooled @ centres.T - lengths) / (2 * head["sigma"] ** 2)
        return exponents.__array_namespace__().exp(exponents)
