"""Which examples make up each training step, as a pure function of the step's number."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from fscil_jax.seeds import generator


@dataclass(frozen=True)
class Order:
    """An epoch's remainder is dropped, and a set smaller than one batch is repeated to fill it."""

    examples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return max(1, self.examples // self.batch_size)

    def __getitem__(self, step: int) -> Int[np.ndarray, " B"]:
        epoch, start = divmod(step, self.steps_per_epoch)
        positions = start * self.batch_size + np.arange(self.batch_size)
        return _permutation(self.examples, self.seed, epoch)[positions % self.examples]


@dataclass(frozen=True)
class BalancedOrder(Order):
    """Each batch has `per_class` images of each of some classes, all equally likely.

    An image or a class repeats within a batch only if there are too few to fill it.
    """

    positions_by_class: tuple[Int[np.ndarray, " k"], ...]
    per_class: int

    def __getitem__(self, step: int) -> Int[np.ndarray, " B"]:
        rng, groups = generator(self.seed, "balanced", step), self.positions_by_class
        classes = np.resize(rng.permutation(len(groups)), self.batch_size // self.per_class)
        return np.concatenate(
            [np.resize(rng.permutation(groups[c]), self.per_class) for c in classes]
        )


@dataclass(frozen=True)
class RepeatedOrder(Order):
    """Each image fills `views` neighbouring rows. `batch_size` counts the rows."""

    views: int

    @property
    def steps_per_epoch(self) -> int:
        return self._distinct.steps_per_epoch

    def __getitem__(self, step: int) -> Int[np.ndarray, " B"]:
        return np.repeat(self._distinct[step], self.views)

    @property
    def _distinct(self) -> Order:
        return Order(self.examples, self.batch_size // self.views, self.seed)


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(count)
