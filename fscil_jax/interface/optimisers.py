"""Schedules and optimisers that match PyTorch's."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.core.options import BatchSize, Fraction, Incidental, Options

BelowOne = Annotated[float, Field(ge=0, lt=1)]

# From so many images on, a batch size and epochs.
_SCHEDULES = ((512, 64, 30), (256, 32, 30), (0, 16, 15))
_MOST_WARMUP = 50
_STEPS_TO_SETTLE = 500  # No published recipe has fewer.


class Training(Options):
    """`milestones` are shares of `epochs`, so that a shorter run keeps the schedule's shape."""

    epochs: NonNegativeInt = 20
    """Epochs of the base session. An epoch's last, smaller batch is dropped."""
    batch_size: BatchSize = 128
    """Images per step over all devices, which must divide it."""
    algorithm: Literal["sgd", "adam", "adamw"] = "sgd"
    """`sgd`, `adam` or `adamw`."""
    learning_rate: PositiveFloat = 0.1
    """The peak learning rate."""
    schedule: Literal["cosine", "milestones"] = "cosine"
    """`cosine` or `milestones`."""
    milestones: tuple[Fraction, ...] = ()
    """When the rate falls, as shares of `epochs`."""
    milestone_factor: Fraction = 0.1
    """What the rate is multiplied by at each."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up."""
    momentum: BelowOne = 0.9
    """SGD's momentum, or Adam's first beta."""
    nesterov: bool = True
    """False gives SGD plain momentum."""
    weight_decay: NonNegativeFloat = 5e-4
    """Added to the gradient, except in `adamw`."""
    clip_norm: PositiveFloat | None = None
    """The largest norm of all gradients together."""
    label_smoothing: BelowOne = 0.0
    """Applies to every cross-entropy in the base session's first stage."""
    stochastic_depth: BelowOne = 0.0
    """The chance that the last block skips its residual branch for an image. It rises linearly with
    depth."""
    zero_residuals: bool = False
    """Start each residual branch of a ResNet at zero, if it trains from scratch (Goyal 2017).
    Otherwise a short training does little more than undo the noise of those random branches."""
    views: Annotated[int, Field(ge=1, le=64)] = 1
    """How many times each image is in its batch, each augmented separately."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The backbone's arithmetic in training. `auto` is `bfloat16` on accelerators that have it,
    which a T4 or V100 has not, and `float32` elsewhere. Naming `float32` also turns off an
    accelerator's shorter multiplications. Parameters, scores and testing are always float32."""
    accumulation: PositiveInt = 1
    """The number of parts in which a base step's batch is computed."""
    rematerialise: Incidental[bool] = False
    """Compute each layer again for its gradient, to save memory."""
    settle: Literal["auto"] | bool = "auto"
    """End the base session by measuring afresh what lags behind a moving backbone: batch norm's
    statistics, and `comp`'s base classes. `auto` does so after fewer than 500 steps."""
    watch: Incidental[bool] = False
    """Test the base classes after each epoch. This selects nothing."""

    def suited_to(self, *, images: int, devices: int, left_open: frozenset[str]) -> "Training":
        """Choose the fields that are `left_open`, for a base session of so many images.

        Few images get smaller batches, and so more steps, at a rate in proportion. Very few get
        fewer epochs, as they are soon overfitted. The warm-up takes at most a tenth of the steps.
        """

        def chosen(field: str, value: Any) -> Any:
            return value if field in left_open else getattr(self, field)

        _, usual_size, usual_epochs = next(row for row in _SCHEDULES if images >= row[0])
        parts = devices * self.accumulation
        batch_size = chosen("batch_size", parts * math.ceil(usual_size / parts))
        per_epoch = max(1, images // batch_size)
        epochs = chosen("epochs", usual_epochs)
        fields = {
            "batch_size": batch_size,
            "epochs": epochs,
            "warmup_steps": chosen("warmup_steps", min(_MOST_WARMUP, epochs * per_epoch // 10)),
            "learning_rate": chosen("learning_rate", 0.1 * min(1, batch_size / 64)),
        }
        return self.model_copy(update=fields)

    def settles_after(self, steps: int) -> bool:
        return steps < _STEPS_TO_SETTLE if self.settle == "auto" else self.settle

    def rate(self, steps_per_epoch: int) -> optax.Schedule:
        """The learning rate at each step: a linear warm-up, then the schedule."""
        peak, warmup = self.learning_rate, self.warmup_steps
        if self.schedule == "cosine":
            steps = max(1, self.epochs * steps_per_epoch - warmup)
            cosine = optax.cosine_decay_schedule(peak, steps)
            decayed = optax.join_schedules([optax.constant_schedule(peak), cosine], [warmup])
        else:
            drops = Counter(round(part * self.epochs) * steps_per_epoch for part in self.milestones)
            factors = {step: self.milestone_factor**count for step, count in drops.items() if step}
            decayed = optax.piecewise_constant_schedule(peak, factors)
        if warmup < 2:
            return decayed
        rising = optax.linear_schedule(1 / warmup, 1, warmup - 1)
        return lambda step: rising(step) * decayed(step)

    def optimiser(self, steps_per_epoch: int) -> optax.GradientTransformation:
        """Weight decay reaches every parameter. Except in AdamW, it is added to the gradient."""
        rate = self.rate(steps_per_epoch)
        if self.algorithm == "adamw":
            return optax.adamw(rate, self.momentum, weight_decay=self.weight_decay)
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.adam(rate, self.momentum)
            if self.algorithm == "adam"
            else optax.sgd(rate, self.momentum, nesterov=self.nesterov),
        )

    def steady(self, **fields: Any) -> "Training":
        """Give the default fields with these changes, at a constant rate, for a short later stage.

        Only `precision` and `rematerialise` are kept from this one.
        """
        kept = {"precision": self.precision, "rematerialise": self.rematerialise}
        return Training.model_validate({"schedule": "milestones"} | kept | fields)


def descend(
    loss: Callable[[Any, jax.Array], jax.Array],
    start: Any,
    optimiser: optax.GradientTransformation,
    steps: int,
) -> Any:
    """So many full-batch steps on `loss(params, step)`, as one compiled loop."""

    def step(number: Any, state: tuple[Any, optax.OptState]) -> tuple[Any, optax.OptState]:
        params, momentum = state
        updates, momentum = optimiser.update(jax.grad(loss)(params, number), momentum, params)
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
