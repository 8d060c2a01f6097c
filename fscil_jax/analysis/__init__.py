"""Studies of saved runs. Each returns data, which `plot` draws. docs/analysis.md is the guide."""

from fscil_jax.analysis.accuracy import (
    accuracy_by_session,
    base_and_novel,
    confusion,
    forgetting,
    published,
)
from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.findings import Gallery, Table
from fscil_jax.analysis.patches import activation_maps, important_patches, top_patches
from fscil_jax.analysis.reporting import report
from fscil_jax.analysis.reuse import primitive_grid, replaced_primitives, reused_classes
from fscil_jax.analysis.saved import Run
from fscil_jax.analysis.set_scores import compare_set_scores
from fscil_jax.analysis.spaces import current_session, lifelong_share, space_view
from fscil_jax.analysis.sweeping import sweep

__all__ = [
    "Gallery",
    "Run",
    "Table",
    "accuracy_by_session",
    "activation_maps",
    "base_and_novel",
    "compare_set_scores",
    "confusion",
    "current_session",
    "forgetting",
    "important_patches",
    "lifelong_share",
    "plot",
    "primitive_grid",
    "published",
    "replaced_primitives",
    "report",
    "reused_classes",
    "space_view",
    "sweep",
    "top_patches",
]
