"""Our own method: a whitened, closed-form head, and a training with closeness in place of reuse.

docs/comp-plus.md derives it.
"""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Array, Float
from pydantic import NonNegativeFloat

from fscil_jax.heads.whitened import CompPlusHead
from fscil_jax.interface import Batch, Scalars, Session, Tree
from fscil_jax.interface.method import RecipeChoice
from fscil_jax.methods.closer import closeness
from fscil_jax.methods.comp.training import CompTraining
from fscil_jax.scores.pooled import cosine


class CompPlus(CompTraining, CompPlusHead):
    """The primitives that train only shape the backbone. The head makes its own."""

    default_head = "comp_plus"

    composition_weight: NonNegativeFloat = 1.5
    reuse_weight: NonNegativeFloat = 0.0
    closeness_weight: NonNegativeFloat = 1.0
    """The weight of the closeness term. It is untried beyond CIFAR-100."""

    @classmethod
    def fields_for(cls, choice: RecipeChoice, config: Mapping[str, Any]) -> dict[str, Any]:
        """The benchmark's settings for `comp`, with reuse's weight on composition."""
        comp = {name: config["comp"][name] for name in CompTraining.model_fields}
        return comp | {
            "composition_weight": comp["composition_weight"] + comp["reuse_weight"],
            "reuse_weight": 0.0,
        }

    def begin(self, params: Tree, session: Session) -> Tree:
        return super().begin(params, session) if session.training.epochs else params["method"]

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        loss, terms = super().loss(params, batch)
        pooled = batch.gather(batch.features.pooled)
        close = closeness(cosine(pooled, pooled), batch.gather(batch.labels))
        return loss - self.closeness_weight * close, terms | {"closeness": close}

    def finish(self, params: Tree, session: Session) -> Tree:
        return params["method"] if self._trains_primitives else {}  # Or `head=comp` would use them.
