"""A plug-in imports all that it needs from here.

In shapes, `B` counts images, `C` classes, `n` patches and `d` channels.

`params` is one dict of dicts of arrays, and is all that a run remembers. A *path* names a part of
it, as `"method/weights"` names `params["method"]["weights"]`. Checkpoints drop empty dicts. Return
new values, and never edit an array in place.

| Branch | Holds |
|---|---|
| `backbone`, `batch_stats` | the Flax module's parameters and batch statistics |
| `method` | whatever the method keeps, such as a classifier or a memory of images |
| `head` | what scores the classes so far |

Each session calls `Method.begin`, `Method.stages`, `Method.finish`, `Head.enrol` and `Head.scores`,
in that order. Only `scores`, `Method.embed` and the functions of a stage's step are jitted. To
calibrate, a run also enrols a sample of the base images into an empty `head`.

A field's annotation, as in `shift: SessionField[float] = 0.1`, says what must be done again when
the field changes. That decides which runs may share a base session, under `init_from` and in
sweeps.

| Annotation | The field affects |
|---|---|
| `BaseField`, or none | the base session's training |
| `HeadField` | enrolling the base classes, but no training |
| `SessionField` | the incremental sessions alone |
| `Incidental` | no result, so a run resumes under another value |

A field of the type `BatchSize` is checked against the number of devices before training.
"""

import fscil_jax.methods  # noqa: F401  A plug-in may replace a built-in part, so those come first.
from fscil_jax.backbones import Backbone, Features, Pretrained
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import BaseField, BatchSize, HeadField, Incidental, SessionField
from fscil_jax.core.registry import register
from fscil_jax.data.augment import Augmentation, augmentations
from fscil_jax.data.dataset import Examples
from fscil_jax.data.sources.base import DataSource, Sample
from fscil_jax.interface import (
    BaseOnly,
    Batch,
    DescriptorHead,
    Head,
    Method,
    Network,
    Session,
    Stage,
    TextHead,
    Texts,
    cross_entropy,
)
from fscil_jax.interface.optimisers import Training
from fscil_jax.interface.tables import appended, pooled_means, random_table
from fscil_jax.scores.pooled import cosine

__all__ = [
    "Augmentation",
    "Backbone",
    "BaseField",
    "BaseOnly",
    "Batch",
    "BatchSize",
    "DataSource",
    "DescriptorHead",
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
    "TextHead",
    "Texts",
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
