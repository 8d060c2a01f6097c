"""What a base session costs: one step of each of its stages, times that stage's steps.

A run's own clock would also count whatever else the machine did in those hours.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from benchmarks.bench import Fields
from benchmarks.leaderboard import BASES
from benchmarks.measuring import print_header, print_row
from benchmarks.step import base_session
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.training import devices
from fscil_jax.training.trainer import Observer, Trainer
from fscil_jax.trees import Tree

METHODS = ("comp", "comp_plus", "clom", "nc_fscil", "closer")
BASE_IMAGES = 30_000  # Of CIFAR-100.
ROUNDS = 6  # The first also compiles.


@dataclass
class _Timed:
    """A stage, of which `dispatches` calls of `dispatch` would be the whole."""

    dispatch: Callable[[], None]
    dispatches: float
    fastest: float = float("inf")


def base_minutes(recipes: Sequence[tuple[str, Fields]], images: int = BASE_IMAGES) -> list[float]:
    """For each config and its fields. They take turns, as a shared machine's speed wanders."""
    stages = [_stages(Settings.of(read_config(*recipe)), images) for recipe in recipes]
    for stage in [stage for some in stages for stage in some] * ROUNDS:
        began = time.perf_counter()
        stage.dispatch()
        stage.fastest = min(stage.fastest, time.perf_counter() - began)
    return [sum(stage.fastest * stage.dispatches for stage in some) / 60 for some in stages]


def _stages(settings: Settings, images: int) -> list[_Timed]:
    model, params, session = base_session(settings, images)
    return [
        _timed(model.trainer(params, stage, 0, number, Observer()), params)
        for number, stage in enumerate(model.method.stages(params, session))
        if stage.training.epochs
    ]


def _timed(trainer: Trainer, params: Tree) -> _Timed:
    step, *on_host = trainer.start(params)
    state, frozen = devices.replicate(on_host)
    ((inputs, steps),) = trainer.groups(range(trainer.steps_together))

    def dispatch() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, frozen, inputs))

    return _Timed(dispatch, trainer.stage.training.epochs * trainer.order.steps_per_epoch / steps)


def main() -> None:
    devices.use_cpu_cores(32)
    minutes = base_minutes([(BASES[method].config, BASES[method].fields) for method in METHODS])
    print_header("Method", "Minutes", "Against `comp`'s")
    for method, own in zip(METHODS, minutes, strict=True):
        print_row([f"`{method}`", own, f"{own / minutes[0]:.2f}"])


if __name__ == "__main__":
    main()
