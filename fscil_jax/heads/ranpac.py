"""RanPAC's head (McDonnell et al., NeurIPS 2023): ridge regression on random ReLU features."""

from typing import Any

import numpy as np
from pydantic import Field

from fscil_jax.heads.ridge import Pooled, RidgeHead
from fscil_jax.interface import Tree


class Ranpac(RidgeHead):
    width: int = Field(10_000, ge=1, le=20_000)
    """Random features, at most 20,000."""

    def expansion(self, pooled: Pooled, rng: np.random.Generator) -> Tree:
        return {"projection": rng.standard_normal((pooled.shape[1], self.width), np.float32)}

    def expanded(self, head: Tree, pooled: Any) -> Any:
        return (pooled @ head["projection"]).clip(min=0)
