"""Which examples make up each training step, as a pure function of the step's number."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator

Draw = Callable[[np.random.Generator, int], Int[np.ndarray, " B"]]


@dataclass(frozen=True)
class Order:
    """An epoch's remainder is dropped, and a set smaller than one batch is repeated to fill it.

    Attributes:
        draw: makes each batch, in place of shuffling.
        views: how many neighbouring rows each image fills.
        steps: of an epoch, if not as many as the examples fill.
    """

    examples: int
    batch_size: int
    seed: int
    draw: Draw | None = None
    views: int = 1
    steps: int | None = None

    @property
    def rows(self) -> int:
        return self.views * self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return self.steps or self._whole_batches

    def __getitem__(self, step: int) -> Int[np.ndarray, " rows"]:
        return np.repeat(
            self._drawn(self.draw, step) if self.draw else self._shuffled(step), self.views
        )

    @property
    def _whole_batches(self) -> int:
        return max(1, self.examples // self.batch_size)

    def _shuffled(self, step: int) -> Int[np.ndarray, " B"]:
        epoch, start = divmod(step, self._whole_batches)
        positions = start * self.batch_size + np.arange(self.batch_size)
        return _permutation(self.examples, self.seed, epoch)[positions % self.examples]

    def _drawn(self, draw: Draw, step: int) -> Int[np.ndarray, " B"]:
        # Stored runs resume only while the stream keeps this name.
        positions = np.asarray(draw(generator(self.seed, "balanced", step), step))
        valid = positions.shape == (self.batch_size,) and positions.dtype.kind in "iu"
        if not (valid and 0 <= positions.min() <= positions.max() < self.examples):
            raise UserError(
                f"A stage's order must give its batch_size of {self.batch_size} whole numbers, "
                f"from 0 to {self.examples - 1}. At step {step} it gave {positions.size}: "
                f"{np.array2string(positions, threshold=8)}."
            )
        return positions


@dataclass(frozen=True)
class Balanced:
    """Draws `per_class` images of each of some classes, all equally likely.

    An image or a class repeats within a batch only if there are too few to fill it.
    """

    positions_by_class: tuple[Int[np.ndarray, " k"], ...]
    classes: int
    per_class: int

    def __call__(self, rng: np.random.Generator, step: int) -> Int[np.ndarray, " B"]:
        groups = self.positions_by_class
        classes = np.resize(rng.permutation(len(groups)), self.classes)
        return np.concatenate(
            [np.resize(rng.permutation(groups[c]), self.per_class) for c in classes]
        )


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(count)
