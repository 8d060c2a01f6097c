"""Tables, figures and studies of saved runs. A study returns data, which `plot` draws."""

from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.paper.building import table
from fscil_jax.analysis.paper.layouts import PaperTable
from fscil_jax.analysis.reporting import report
from fscil_jax.analysis.run import Run
from fscil_jax.analysis.studies.accuracy import (
    accuracy_by_session,
    base_and_novel,
    confusion,
    forgetting,
    published,
)
from fscil_jax.analysis.studies.confidence import calibration
from fscil_jax.analysis.studies.parts import part_locations
from fscil_jax.analysis.studies.patches import activation_maps, important_patches, top_patches
from fscil_jax.analysis.studies.reuse import primitive_grid, replaced_primitives, reused_classes
from fscil_jax.analysis.studies.set_scores import compare_set_scores
from fscil_jax.analysis.studies.spaces import current_session, lifelong_share, space_view
from fscil_jax.analysis.sweeping import sweep
from fscil_jax.analysis.tables import Gallery, Table

__all__ = [
    "Gallery",
    "PaperTable",
    "Run",
    "Table",
    "accuracy_by_session",
    "activation_maps",
    "base_and_novel",
    "calibration",
    "compare_set_scores",
    "confusion",
    "current_session",
    "forgetting",
    "important_patches",
    "lifelong_share",
    "part_locations",
    "plot",
    "primitive_grid",
    "published",
    "replaced_primitives",
    "report",
    "reused_classes",
    "space_view",
    "sweep",
    "table",
    "top_patches",
]
