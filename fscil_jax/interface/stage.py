"""One stretch of gradient descent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import optax
from jaxtyping import Array, Float

from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree
from fscil_jax.data.augment import Transform
from fscil_jax.data.dataset import Examples
from fscil_jax.data.order import Draw
from fscil_jax.interface.batch import Batch
from fscil_jax.interface.network import Network
from fscil_jax.interface.optimisers import Training

Scalars = dict[str, Float[Array, ""]]
Optimiser: TypeAlias = optax.GradientTransformation


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A loss, what it trains, and on what. All else has a default.

    Attributes:
        loss: `(params, batch)` to the loss and any terms worth plotting.
        trainable: paths such as `"backbone"` or `"method/scale"`. The rest is not differentiated.
        name: labels its progress bar and its curves.
        forward: `(params, net, batch)` to the batch with its features, in place of `Method.embed`.
        carry: for paths that no gradient trains, `(params, batch)` to their values after a step.
        before_epoch: the parameters to the `method` branch for the next epoch. Only leaves that
            are neither trained nor carried are taken from it, and they keep their shapes.
        optimiser: in place of that of `training`; or a function from its schedule to one.
        update_statistics: whether batch norm uses and remembers each batch's statistics.
        order: `(rng, step)` to the positions of a batch among the examples.
        steps_per_epoch: by default, as many whole batches as the examples fill.
        images_per_class: if set, a batch has so many images of each of some classes.
        views: how many times each image is in its batch, in neighbouring rows that are augmented
            independently. By default that of `training`.
        augment: in place of `view.transforms`: one function for all views, or one for each.
        augmented: if not, its images are seen as in testing.
        slows_backbone: whether `backbone.rate_factor` applies.
    """

    loss: Callable[[Tree, Batch], tuple[Float[Array, ""], Scalars]]
    trainable: tuple[str, ...]
    examples: Examples
    training: Training
    name: str | None = None
    forward: Callable[[Tree, Network, Batch], Batch] | None = None
    carry: Mapping[str, Callable[[Tree, Batch], Any]] = field(default_factory=dict)
    before_epoch: Callable[[Tree], Tree] | None = None
    optimiser: Optimiser | Callable[[optax.Schedule], Optimiser] | None = None
    update_statistics: bool = True
    order: Draw | None = None
    steps_per_epoch: int | None = None
    images_per_class: int | None = None
    views: int | None = None
    augment: Transform | tuple[Transform, ...] | None = None
    augmented: bool = True
    slows_backbone: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.trainable, str):
            raise UserError(f"Stage.trainable is a tuple of paths. Write ({self.trainable!r},).")
        if self.order and self.images_per_class:
            raise UserError("A stage has order or images_per_class, and not both.")
        if self.carry and self.training.accumulation > 1:
            raise UserError(
                "A stage with carry sees its whole batch at once, so train.accumulation must be 1. "
                "Try train.rematerialise."
            )
        if not all(map(callable, self.augments)):
            raise UserError(
                'Stage.augment takes functions. For built-in ones, write augmentations("cutout").'
            )
        if isinstance(self.augment, tuple) and len(self.augment) != self.view_count:
            raise UserError(
                f"Stage.augment has {len(self.augment)} functions for {self.view_count} views."
            )

    @property
    def augments(self) -> tuple[Transform, ...]:
        return (
            self.augment
            if isinstance(self.augment, tuple)
            else (self.augment,)
            if self.augment
            else ()
        )

    @property
    def view_count(self) -> int:
        return self.views or self.training.views
