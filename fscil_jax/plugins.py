"""All that a plug-in imports. docs/extending.md is the guide."""

from fscil_jax.backbones import Backbone, Features, Pretrained
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import BaseField, BatchSize, HeadField, Incidental, SessionField
from fscil_jax.data.augment import Augmentation, augmentations
from fscil_jax.data.dataset import Examples
from fscil_jax.data.sources.base import DataSource, Sample
from fscil_jax.interface import (
    BaseOnly,
    Batch,
    Head,
    Method,
    Network,
    Session,
    Stage,
    cross_entropy,
)
from fscil_jax.interface.optimisers import Training
from fscil_jax.interface.tables import appended, pooled_means, random_table
from fscil_jax.methods import register
from fscil_jax.scores.pooled import cosine

__all__ = [
    "Augmentation",
    "Backbone",
    "BaseField",
    "BaseOnly",
    "Batch",
    "BatchSize",
    "DataSource",
    "Examples",
    "Features",
    "Head",
    "HeadField",
    "Incidental",
    "Method",
    "Network",
    "Pretrained",
    "Sample",
    "Session",
    "SessionField",
    "Stage",
    "Training",
    "UserError",
    "appended",
    "augmentations",
    "cosine",
    "cross_entropy",
    "pooled_means",
    "random_table",
    "register",
]
