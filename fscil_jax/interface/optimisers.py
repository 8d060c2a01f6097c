"""Schedules and optimisers that match PyTorch's."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fscil_jax.options import BatchSize, Fraction, Incidental, Options


class Training(Options):
    """`milestones` are shares of `epochs`, so that a shorter run keeps the schedule's shape."""

    epochs: NonNegativeInt = 20
    batch_size: BatchSize = 128
    algorithm: Literal["sgd", "adam"] = "sgd"
    learning_rate: PositiveFloat = 0.1
    schedule: Literal["cosine", "milestones"] = "cosine"
    milestones: tuple[Fraction, ...] = ()
    warmup_steps: NonNegativeInt = 0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    watch: Incidental[bool] = False

    def rate(self, steps_per_epoch: int) -> optax.Schedule:
        """The learning rate at each step: a linear warm-up, then the schedule."""
        steps = self.epochs * steps_per_epoch
        drops = [round(share * self.epochs) * steps_per_epoch for share in self.milestones]

        def at(step: Any) -> jax.Array:
            if self.schedule == "cosine":
                elapsed = jnp.maximum(step - self.warmup_steps, 0) / max(
                    1, steps - self.warmup_steps
                )
                decay = (1 + jnp.cos(jnp.pi * elapsed)) / 2
            else:
                decay = 0.1 ** jnp.sum(step >= jnp.array([drop for drop in drops if drop], int))
            return (
                self.learning_rate * jnp.minimum(1, (step + 1) / max(1, self.warmup_steps)) * decay
            )

        return at

    def optimiser(self, steps_per_epoch: int) -> optax.GradientTransformation:
        """Nesterov SGD or Adam, with weight decay added to the gradient of every parameter."""
        rate = self.rate(steps_per_epoch)
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.adam(rate, self.momentum)
            if self.algorithm == "adam"
            else optax.sgd(rate, self.momentum, nesterov=True),
        )

    def steady(self, **fields: Any) -> "Training":
        """For a short later stage: a constant rate, and of these settings only the precision."""
        return Training(schedule="milestones", precision=self.precision, **fields)


def descend(
    loss: Callable[[Any], jax.Array],
    start: Any,
    optimiser: optax.GradientTransformation,
    steps: int,
) -> Any:
    """So many full-batch steps, as one compiled loop."""

    def step(_: int, state: tuple[Any, optax.OptState]) -> tuple[Any, optax.OptState]:
        params, momentum = state
        updates, momentum = optimiser.update(jax.grad(loss)(params), momentum, params)
        return optax.tree.add(params, updates), momentum

    return jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]


def summing_squares() -> optax.GradientTransformation:
    """Moves nothing. Its state is the sum of the squared gradients that it was given."""

    def update(gradients: Any, total: Any, params: Any = None) -> tuple[Any, Any]:
        squares = jax.tree.map(jnp.square, gradients)
        return optax.tree.zeros_like(gradients), optax.tree.add(total, squares)

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def dampened_sgd(learning_rate: float, momentum: float = 0.9) -> optax.GradientTransformation:
    """PyTorch's SGD with `dampening=momentum`: a running mean that starts at the first gradient."""

    def init(params: Any) -> Any:
        return jnp.zeros(()), optax.tree.zeros_like(params)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        keep, buffer = state
        buffer = jax.tree.map(lambda old, new: keep * old + (1 - keep) * new, buffer, gradients)
        return optax.tree.scale(-learning_rate, buffer), (jnp.full_like(keep, momentum), buffer)

    return optax.GradientTransformation(init, update)
