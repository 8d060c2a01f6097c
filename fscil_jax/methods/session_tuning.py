"""What SoftNet and WaRP share: a linear base session, then kernels tuned towards prototypes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import SessionField
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import BaseOnly, Batch, Scalars, Session, Stage, Tree, tables
from fscil_jax.scores.pooled import cosine

Kernels = dict[tuple[str, ...], Array]  # By their keys in the backbone's branch.

_LARGEST_BATCH = 256


class SessionTuning(BaseOnly):
    """It keeps `prototypes` of its own, so that it goes with any head."""

    default_head = "prototype"

    blocks: PositiveInt = 3
    """Sessions tune the convolutions of so many last blocks."""
    session_epochs: SessionField[NonNegativeInt] = 30
    """Passes over a session's images, which are one batch if there are at most 256."""
    session_rate: SessionField[PositiveFloat] = 0.01
    """Their learning rate."""
    session_scale: SessionField[PositiveFloat] = 16.0
    """The scale of their cosine logits."""

    def initial(self, session: Session) -> Tree:
        return {
            "weights": tables.random_table(
                session.key, (session.new_classes, session.feature_shape[1])
            )
        }

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        return batch.cross_entropy(batch.features.pooled @ params["method"]["weights"].T), {}

    def session_loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        cosines = cosine(batch.features.pooled, params["method"]["prototypes"])
        return batch.cross_entropy(self.session_scale * cosines), {}

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        return branch | {"prototypes": branch["prototypes"][kept]}

    def tuned_kernels(self, params: Tree, session: Session) -> Kernels:
        found = kernels(
            {name: params["backbone"][name] for name in session.last_layers(self.blocks)}
        )
        if not found:
            raise UserError(
                f"{type(self).__name__} needs a convolutional backbone that is not frozen."
            )
        return found

    def tuning(
        self,
        params: Tree,
        session: Session,
        examples: Examples,
        allowed: Callable[[tuple[str, ...], Array], Array],
        weight_decay: float,
    ) -> Stage:
        """`allowed(keys, update)` is the part of a kernel's update that is made."""
        paths = {
            "/".join(("backbone", *keys)): keys for keys in self.tuned_kernels(params, session)
        }
        count = jax.device_count()
        size = min(math.lcm(len(examples), count), count * -(-_LARGEST_BATCH // count))
        training = session.training.steady(
            epochs=self.session_epochs,
            batch_size=size,
            learning_rate=self.session_rate,
            weight_decay=weight_decay,
            nesterov=False,
        )

        def limited(updates: Any, _: Any) -> Tree:
            return {path: allowed(paths[path], update) for path, update in updates.items()}

        return Stage(
            loss=self.session_loss,
            trainable=tuple(paths),
            examples=examples,
            training=training,
            optimiser=optax.chain(training.optimiser(1), optax.stateless(limited)),
            update_statistics=False,
            augmented=False,
            slows_backbone=False,
        )


def kernels(layers: Tree) -> Kernels:
    """Those of the convolutions."""
    return {keys: leaf for keys, leaf in flatten_dict(layers).items() if leaf.ndim == 4}


def with_kernels(params: Tree, replaced: Kernels) -> Tree:
    return params | {"backbone": unflatten_dict(flatten_dict(params["backbone"]) | replaced)}
