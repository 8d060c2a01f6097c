"""Our own method: Comp-FSCIL's training without reuse, under a whitened, closed-form head.

docs/comp-plus.md derives it, and says what else was tried.
"""

from pydantic import NonNegativeFloat

from fscil_jax.methods.comp_plus_head import CompPlusHead
from fscil_jax.methods.comp_training import CompTraining
from fscil_jax.methods.interface import Session, Tree


class CompPlus(CompTraining, CompPlusHead):
    """The primitives that train only shape the backbone. The head makes its own."""

    default_head = "comp_plus"
    head_fields = frozenset(CompPlusHead.model_fields.keys() - CompTraining.model_fields.keys())

    composition_weight: NonNegativeFloat = 1.5
    reuse_weight: NonNegativeFloat = 0.0

    def begin(self, params: Tree, session: Session) -> Tree:
        return super().begin(params, session) if session.training.epochs else {}

    def finish(self, params: Tree, session: Session) -> Tree:
        return params["method"] if self._trains_primitives else {}  # Or `head=comp` would use them.
