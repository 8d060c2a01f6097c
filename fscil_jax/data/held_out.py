"""Base images that training leaves alone, so that probabilities can be calibrated on them."""

import numpy as np
from jaxtyping import Bool, UInt64
from pydantic import Field

from fscil_jax.core.options import Options
from fscil_jax.data.dataset import Examples

FEWEST = 50  # The accuracy of so many images is known to about 7 points.
_MOST = 500


class HeldOut(Options):
    """How a run that trains keeps images for calibrating its probabilities."""

    held_out: float = Field(default=0.0, ge=0, le=0.5)
    """The share of each base class that is enrolled but not trained on, up to 500 images in all.
    If that gives fewer than 50, all are trained on. `folder` sets 0.15."""

    def among(
        self, examples: Examples, digests: UInt64[np.ndarray, " k"]
    ) -> Bool[np.ndarray, " k"]:
        """Which are held out. Their contents decide, so copies of an image stay together."""
        groups = examples.positions_by_class().values()
        most = max(1, _MOST // len(groups))
        distinct = [np.unique(digests[group]) for group in groups]
        chosen = [some[: min(most, int(self.held_out * len(some)))] for some in distinct]
        held = np.isin(digests, np.concatenate(chosen))
        # A picture that is filed under two classes must leave neither of them empty.
        if sum(map(len, chosen)) < FEWEST or any(held[group].all() for group in groups):
            return np.zeros(len(examples), bool)
        return held
