"""The layers of fields in configs/shared/layers.py, which is not inside a package."""

import runpy
from typing import Any

from fscil_jax.core.resources import CONFIGS

Layer = dict[str, Any]

SHARED: dict[str, Layer] = runpy.run_path(str(CONFIGS / "shared/layers.py"))

MANY_SHOTS: Layer = SHARED["MANY_SHOTS"]
"""A layer for `Recipe.config` that gives each session every training image of its classes.

The baselines that keep training then tune all layers for 50 epochs, and `fsc` refits its PCA.
"""

PRETRAINED_EMBEDDINGS: Layer = SHARED["PRETRAINED_EMBEDDINGS"]
"""A layer for `Recipe.config` with the triplet settings of `fsc` and `sdc` on an ImageNet ResNet.

They are those of SDC's release (Yu et al. 2020).
"""
