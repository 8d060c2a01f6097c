"""The two ends of the softmax baselines: learn from the new images alone, or from all so far."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.core.options import BatchSize, SessionField, StoredOnly
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Session, Stage, Tree
from fscil_jax.methods.lifelong.baseline import Baseline


class Finetune(Baseline):
    """Cross-entropy over all classes, on the session's images."""

    default_head = "finetune"

    session_epochs: SessionField[NonNegativeInt] = 70
    session_batch_size: SessionField[BatchSize] = 32


class Joint(Baseline):
    """Not incremental: every session trains on every image so far."""

    default_head = "joint"
    needs_old_data = True

    session_epochs: SessionField[NonNegativeInt] = 1
    session_rate: SessionField[PositiveFloat] = 0.03
    session_batch_size: SessionField[BatchSize] = 128
    session_steps: SessionField[PositiveInt] = 100
    """Steps of an epoch. They draw all classes equally often, or five shots would be lost."""
    session_balanced: StoredOnly[SessionField[bool]] = True
    """False draws all images equally often."""

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        (stage,) = super().stages(params, session)
        if session.index == 0:
            return (stage,)
        stage = replace(stage, examples=Examples.joined(*session.earlier, session.examples))
        if self.session_balanced:
            stage = replace(stage, images_per_class=1, steps_per_epoch=self.session_steps)
        return (stage,)
