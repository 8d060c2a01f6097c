"""One step of gradient descent, as each device runs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, Float, Int, UInt32

from fscil_jax.backbones import Backbone, Features
from fscil_jax.data.pipeline import RawImages
from fscil_jax.data.views import View
from fscil_jax.interface.method import Batch, Scalars, Stage, Tree
from fscil_jax.training import devices, partition, pixels
from fscil_jax.training.partition import Leaves


class State(NamedTuple):
    """What a step changes. `statistics` are batch norm's, if the stage updates them."""

    trainable: Leaves
    statistics: Leaves
    optimiser: optax.OptState


class Inputs(NamedTuple):
    """One device's images, or their cached features.

    `stop` is 1 on a host that was asked to stop. It is averaged along with the losses, so all
    hosts learn of it at the same step without a round trip of their own.
    """

    seen: RawImages | Features
    labels: Int[Array, " B"]
    positions: Int[Array, " B"]
    key: UInt32[Array, "1 2"]
    stop: Float[Array, " 1"]


Step = Callable[[State, Leaves, Inputs], tuple[State, Scalars]]


def make_step(
    stage: Stage,
    optimiser: optax.GradientTransformation,
    backbone: Backbone,
    view: View,
    backbone_rate: float,
) -> Step:
    """The mapped `step(state, frozen, inputs)`. Only `state.trainable` is differentiated."""

    def loss(
        trainable: Leaves, statistics: Leaves, frozen: Leaves, inputs: Inputs
    ) -> tuple[Array, tuple[Scalars, Leaves]]:
        params = partition.merge(frozen, statistics, trainable)
        features, images = inputs.seen, None
        if isinstance(features, RawImages):
            images = pixels.prepare(features, view)
            features, updated = backbone.apply(
                partition.backbone_variables(params),
                images,
                train=bool(statistics),
                mutable=["batch_stats"],
            )
            if statistics:
                statistics, _ = partition.split(dict(updated), ["batch_stats"])

        def features_under(layers: Tree) -> Any:
            if images is None:
                return features
            # XLA finds the layers that both networks share, and computes them once.
            other = params | {"backbone": params["backbone"] | layers}
            seen = backbone.apply(partition.backbone_variables(other), images, train=False)
            return jax.lax.stop_gradient(seen)

        batch = Batch(
            features=features,
            labels=inputs.labels,
            images=images,
            key=jax.random.wrap_key_data(inputs.key[0]),
            share=devices.map_sharded,
            positions=inputs.positions,
            gather=devices.gather,
            features_under=features_under,
        )
        value, terms = stage.loss(params, batch)
        return value, (terms | {"loss": value}, statistics)

    def step(state: State, frozen: Leaves, inputs: Inputs) -> tuple[State, Scalars]:
        gradients, (terms, statistics) = jax.grad(loss, has_aux=True)(
            state.trainable, state.statistics, frozen, inputs
        )
        gradients, terms = devices.mean((gradients, terms | {"stop": inputs.stop[0]}))
        updates, optimiser_state = optimiser.update(gradients, state.optimiser, state.trainable)
        trainable = {
            path: leaf + (backbone_rate if path.startswith("backbone/") else 1) * updates[path]
            for path, leaf in state.trainable.items()
        }
        return State(trainable, statistics, optimiser_state), terms

    return devices.parallel(step)
