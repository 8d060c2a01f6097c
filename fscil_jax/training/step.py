"""One step of gradient descent, as each device runs it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int, UInt32

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.data.pipeline import RawImages
from fscil_jax.data.views import View
from fscil_jax.interface import Batch, Network, Scalars, Stage, Tree
from fscil_jax.interface.network import Embed
from fscil_jax.training import devices, lora, partition, pixels
from fscil_jax.training.partition import Leaves

_NETWORK_STREAM = 2**31 - 1  # Far from the numbers that a loss folds into the same key.


class State(NamedTuple):
    """What a step changes. `carried` are batch norm's statistics and the paths of `Stage.carry`."""

    trainable: Leaves
    carried: Leaves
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
    network: Network,
    embed: Embed,
    preprocessing: View,
) -> Step:
    """`step(state, frozen, inputs)`. Only `state.trainable` is differentiated."""

    def first_batch(params: Tree, inputs: Inputs) -> Batch:
        seen: Any = inputs.seen
        images = pixels.prepare(seen, preprocessing) if isinstance(seen, RawImages) else None

        def features_under(layers: Tree) -> Features:
            if images is None:
                return seen
            # XLA finds the layers that both networks share, and computes them once.
            held = jax.lax.stop_gradient(params)
            return embed(held | {"backbone": held["backbone"] | layers}, replace(network), images)

        return Batch(
            features=seen if images is None else None,  # type: ignore[arg-type]
            labels=inputs.labels,
            images=images,
            key=jax.random.wrap_key_data(inputs.key[0]),
            share=devices.map_sharded,
            positions=inputs.positions,
            gather=devices.gather,
            features_under=features_under,
            rows=devices.own_rows(len(inputs.labels)),
            net=replace(network),
            label_smoothing=stage.training.label_smoothing,
        )

    def loss(trainable: Leaves, others: Leaves, inputs: Inputs) -> tuple[Array, Any]:
        params = lora.folded(partition.merge(others, trainable))
        batch: Any = first_batch(params, inputs)
        key = jax.random.fold_in(batch.key, _NETWORK_STREAM)
        net = replace(network, training=stage.update_statistics, key=key)
        batch = batch.replace(net=net)
        if stage.forward:
            batch = _checked_batch(stage.forward(params, net, batch))
        elif batch.images is not None:
            batch = batch.replace(features=embed(params, net, batch.images))
        value, terms = _checked_loss(stage.loss(params, batch))
        handed_on = ("features", "labels", "images", "extras") if stage.carry else ()
        seen = {name: getattr(batch, name) for name in handed_on}
        return value, (terms | {"loss": value}, net.statistics or {}, seen)

    def differentiate(state: State, frozen: Leaves, inputs: Inputs) -> tuple[State, Any]:
        with jax.default_matmul_precision(
            "highest" if stage.training.precision == "float32" else "default"
        ):
            gradients, (terms, statistics, seen) = jax.grad(loss, has_aux=True)(
                state.trainable, frozen | state.carried, inputs
            )
        measured = flatten_dict({"batch_stats": statistics}, sep="/")
        carried = {path: measured.get(path, leaf) for path, leaf in state.carried.items()}
        return state._replace(carried=carried), (gradients, terms, seen)

    def accumulate(state: State, frozen: Leaves, inputs: Inputs) -> tuple[State, Any]:
        parts = stage.training.accumulation

        def add(so_far: tuple[State, Leaves], part: Inputs) -> tuple[tuple[State, Leaves], Scalars]:
            state, (gradients, terms, _) = differentiate(so_far[0], frozen, part)
            return (state, optax.tree.add_scale(so_far[1], 1 / parts, gradients)), terms

        start = state, optax.tree.zeros_like(state.trainable)
        (state, gradients), terms = jax.lax.scan(
            add, start, _in_parts(inputs, parts, stage.view_count)
        )
        return state, (gradients, jax.tree.map(jnp.mean, terms), {})

    def step(state: State, frozen: Leaves, inputs: Inputs) -> tuple[State, Scalars]:
        whole = accumulate if stage.training.accumulation > 1 else differentiate
        state, (gradients, terms, seen) = whole(state, frozen, inputs)
        gradients, terms = devices.mean((gradients, terms | {"stop": inputs.stop[0]}))
        updates, optimiser_state = optimiser.update(gradients, state.optimiser, state.trainable)
        trainable: Any = optax.apply_updates(state.trainable, updates)
        carried = dict(state.carried)
        params = lora.folded(partition.merge(frozen, carried, trainable))
        for path, carry in stage.carry.items():
            carried |= _checked_carry(
                path, carry(params, first_batch(params, inputs).replace(**seen)), params
            )
        return State(trainable, carried, optimiser_state), terms

    return step


def _in_parts(inputs: Inputs, parts: int, views: int) -> Inputs:
    """Images go to the parts in turn, so that a part has the same ones on any number of devices."""

    def dealt(rows: Array) -> Array:
        by_turn = rows.reshape(-1, parts, views, *rows.shape[1:]).swapaxes(0, 1)
        return by_turn.reshape(parts, -1, *rows.shape[1:])

    keys = jax.random.key_data(jax.random.split(jax.random.wrap_key_data(inputs.key[0]), parts))
    seen, labels, positions = jax.tree.map(dealt, inputs[:3])
    return Inputs(seen, labels, positions, keys[:, None], jnp.zeros((parts, 1)))


# These run while the step is traced, and so cost nothing afterwards.


def _checked_batch(batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise UserError(
            "Stage.forward must return the batch, as in batch.replace(features=...), "
            f"not {type(batch).__name__}."
        )
    return batch


def _checked_loss(result: Any) -> tuple[Array, Scalars]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError(
            "A loss must return a number and a dict of terms to plot, as in `loss, {}`."
        )
    value, terms = result
    for name, term in (terms | {"loss": value}).items():
        if jnp.size(term) != 1:
            raise UserError(
                f"A loss must return single numbers, but {name!r} has the shape "
                f"{list(jnp.shape(term))}."
            )
    return value, terms


def _checked_carry(path: str, value: Any, params: Tree) -> Leaves:
    old, new = partition.split(params, [path])[0], flatten_dict({path: value}, sep="/")
    before, after = ({name: jnp.shape(leaf) for name, leaf in part.items()} for part in (old, new))
    if before != after:
        name = min(before.items() ^ after.items())[0]
        raise UserError(
            f"Stage.carry must keep the shapes under {path!r}, but that of {name} goes from "
            f"{before.get(name)} to {after.get(name)}."
        )
    return {name: jnp.asarray(leaf, old[name].dtype) for name, leaf in new.items()}
