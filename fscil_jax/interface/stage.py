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
    """A stage is one stretch of gradient descent. Its first four fields are required.

    The number of devices must divide `batch_size` times `views`. That is checked before the base
    session trains if `Method.stages` reads neither parameters nor features, and otherwise when the
    session starts. On a CPU, `JAX_NUM_CPU_DEVICES=1` gives one device.

    Attributes:
        loss: A function from `(params, batch)` to the loss and a dict of scalars to plot. Losses
            and gradients are averaged over the devices.
        trainable: A tuple of paths. Nothing else is differentiated, and a path that does not exist
            is an error. Layers that the config freezes are left out.
        examples: The images to train on, usually `session.examples`.
        training: The schedule and optimiser. `session.training` is the config's, and
            `session.training.steady(epochs=5, batch_size=8, learning_rate=0.01)` starts from the
            defaults instead, at a constant rate.
        name: It labels the progress bar and the curves.
        forward: A function from `(params, net, batch)` to the batch with its `features`, in place
            of `Method.embed`. It may replace `labels` and `images` too, and hand on arrays in
            `extras`.
        carry: A dict from paths to functions of `(params, batch)`. After each step, a function
            gives its path's new value, in the same shapes and the same on every device. It gets the
            updated parameters, and the batch that the loss got. Such paths get no gradient, even
            under a trainable one.
        before_epoch: A function from `params` to the `method` branch for the next epoch, for
            whatever needs a pass over the data. It is not jitted. Only leaves that are neither
            trained nor carried are taken from it, and they keep their shapes.
        optimiser: An optax transformation, or a function from the schedule of `training` to one,
            such as `optax.lion`. It sees a flat dict from paths to arrays. `clip_norm` applies
            before it, and `backbone.rate_factor` after.
        update_statistics: If false, `net` is in inference mode. Batch norm then uses its stored
            statistics, and nothing is dropped.
        order: A function from `(rng, step)` to the positions of `batch_size` examples, in place of
            shuffling. Use it for episodes.
        steps_per_epoch: By default, it is as many whole batches as the examples fill.
        images_per_class: Instead of `order`, each batch has so many images of each of some classes.
        views: How many neighbouring rows each image fills, each augmented by itself. By default it
            is `train.views`. `batch_size` counts images, not rows. An image's views share a device
            if the devices divide `batch_size`.
        augment: In place of `view.transforms`, a function of `(image, rng)`, or a tuple with one
            for each view. `augmentations` gives the built-in ones. The shift and flip of
            `view.augment` still follow.
        augmented: If false, the images are seen as in testing.
        slows_backbone: If false, `backbone.rate_factor` does not apply.

    Example:
        This stage of a `BaseOnly` keeps a momentum encoder and a queue of the newest features. Its
        `begin` adds `"teacher"` and `"queue"` to the `method` branch.

        ```python
        def stage(self, session):
            def follow(params, batch):
                teacher = params["method"]["teacher"]
                return optax.incremental_update(params["backbone"], teacher, 0.01)

            def enqueue(params, batch):
                newest = batch.gather(batch.features.pooled)
                return jnp.concatenate([newest, params["method"]["queue"]])[:1024]

            carry = {"method/teacher": follow, "method/queue": enqueue}
            return replace(super().stage(session), carry=carry)
        ```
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
        if isinstance(self.augment, tuple):
            return self.augment
        return (self.augment,) if self.augment else ()

    @property
    def view_count(self) -> int:
        return self.views or self.training.views
