"""Driving a stage's steps: feeding them, watching them, and saving enough to resume."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fscil_jax.core.console import progress
from fscil_jax.core.seeds import generator
from fscil_jax.data.augment import Chain, Transform
from fscil_jax.data.order import Balanced, Order
from fscil_jax.data.pipeline import Loader, prefetched
from fscil_jax.interface import Network, Stage, Tree
from fscil_jax.interface.network import Embed
from fscil_jax.interface.optimisers import summing_squares
from fscil_jax.training import devices, dispatch, lora, memory, partition, signals
from fscil_jax.training.features import CachedFeatures
from fscil_jax.training.readings import Readings, diverged
from fscil_jax.training.step import Inputs, State, make_step

SAVE_SECONDS = 30  # A kill loses at most this much work, or one epoch if that is longer.
_MEASURED_BATCHES = 8
_BATCHES_HELD = 4  # At least: being read, waiting, grouped, and on the devices.


class Snapshot(NamedTuple):
    """Everything needed to continue a stage after `step` steps."""

    stage: int
    step: int
    params: Tree
    optimiser: list[np.ndarray]


class Observer:
    """Is told how training goes. This one ignores it all."""

    saves_every_epoch = False
    device_count: int | None = None

    def start(self, stage: Stage, snapshot: Snapshot) -> None:
        """Called before a stage's first step, while that compiles."""

    def resume(self) -> Snapshot | None:
        return None

    def save(self, snapshot: Snapshot) -> None:
        pass

    def log(self, stage: str | None, step: int, scalars: dict[str, float]) -> None:
        pass

    def watch(self, step: int, params: Tree) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """Trains one stage, on images or, when given, on their `cached` features.

    Attributes:
        transforms: those that the stage falls back on.
        settles_after: whether so many steps end by measuring batch norm's statistics afresh.
        device_count: how many of this host's to use, if not all.
        lora_rank: if given, the backbone trains only by such factors, in its `lora_layers`.
    """

    stage: Stage
    number: int
    network: Network
    embed: Embed
    backbone_rate: float
    loader: Loader
    transforms: tuple[Transform, ...]
    cached: CachedFeatures | None
    seed: int
    observer: Observer
    settles_after: Callable[[int], bool] | None = None
    device_count: int | None = None
    lora_rank: int | None = None
    lora_layers: tuple[str, ...] = ()
    mapping: Callable[[dispatch.Dispatch], dispatch.Dispatch] = devices.parallel

    @property
    def order(self) -> Order:
        return _order(self.stage, self.seed)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        training, own, steps = self.stage.training, self.stage.optimiser, self.order.steps_per_epoch
        chosen = own(training.rate(steps)) if callable(own) else own or training.optimiser(steps)
        return optax.chain(
            optax.clip_by_global_norm(training.clip_norm)
            if training.clip_norm
            else optax.identity(),
            chosen,
            optax.masked(
                optax.scale(self.backbone_rate),
                lambda leaves: {path: partition.below(path, ["backbone"]) for path in leaves},
            ),
        )

    def start(
        self, params: Tree, optimiser: optax.GradientTransformation | None = None
    ) -> tuple[Any, State, partition.Leaves]:
        """The mapped dispatch, its first state and the frozen leaves, the last two on the host."""
        stage, optimiser = self.stage, optimiser or self.optimiser
        check_batches(stage)
        memory.check_fits("The input of a step", _BATCHES_HELD * self._batch_bytes)
        measured = ["batch_stats"] if self.cached is None and stage.update_statistics else []
        carried, others = partition.split(params, [*stage.carry, *measured])
        trainable, frozen = partition.split(partition.merge(others), stage.trainable)
        if rank := self.lora_rank:
            trainable, frozen = lora.factored(trainable, frozen, rank, self.lora_layers, self.seed)
        step = make_step(stage, optimiser, self.network, self.embed, self.loader.view)
        # Beside them are at least a gradient, an optimiser's state and a snapshot of each.
        memory.check_fits("What the method trains", 5 * memory.size_of(trainable))
        state = State(trainable, carried, jax.jit(optimiser.init)(trainable))
        return self.mapping(dispatch.together(step)), state, frozen

    @property
    def _batch_bytes(self) -> int:
        """Of this host's share."""
        seen = self.cached[np.arange(1)] if self.cached else None
        row = memory.size_of(seen) if seen else 3 * self.loader.view.size**2
        return row * self.order.rows // jax.process_count()

    @property
    def steps_together(self) -> int:
        exact_epochs = self.observer.saves_every_epoch or self.stage.training.watch
        if exact_epochs or self.stage.before_epoch or not devices.accelerated():
            return 1
        return min(dispatch.STEPS_TOGETHER, self.stage.training.epochs * self.order.steps_per_epoch)

    def groups(
        self, steps: range, stop: signals.Request | None = None
    ) -> Generator[tuple[dispatch.Group, int]]:
        """The inputs of each dispatch, and how many of `steps` it takes."""
        with closing(self._inputs(steps, stop or signals.Request())) as batches:
            yield from dispatch.grouped(batches, self.steps_together)

    def _inputs(self, steps: range, stop: signals.Request) -> Generator[Inputs]:
        order, examples, cached = self.order, self.stage.examples, self.cached
        share, count = devices.host_slice(order.rows), self.device_count or devices.local_count()
        batches: Any
        if cached is None:
            batches = self.loader.training_batches(examples, order, steps, share, self._by_view)
        else:
            batches = prefetched(
                lambda s: (cached[order[s][share]], examples.labels[order[s][share]]), steps
            )
        with closing(batches):
            for step, (seen, labels) in zip(steps, batches, strict=True):
                key = generator(self.seed, "loss", step).integers(2**32, size=2, dtype=np.uint32)
                stopping = np.full(count, stop.made, np.float32)
                parts: Any = seen, labels, order[step][share], np.tile(key, (count, 1)), stopping
                yield devices.shard(Inputs(*parts), count)

    @property
    def _by_view(self) -> tuple[Transform, ...]:
        if self.stage.augment is None:
            return (Chain(self.transforms),) if self.transforms else ()
        return tuple(Chain((each,)) for each in self.stage.augments)

    def squared_gradients(self, params: Tree, max_batches: int) -> Tree:
        """Their mean over the first batches of an epoch, all at these same parameters."""
        steps = range(min(max_batches, self.order.steps_per_epoch))
        # A method knows the weights alone, and not LoRA's factors.
        step, state, frozen = replace(self, lora_rank=None).start(params, summing_squares())
        state, frozen = devices.replicate((state, frozen), self.device_count)
        for group, _ in self.groups(steps):
            state, _ = jax.block_until_ready(step(state, frozen, group))
        total: Any = devices.first_copy(state.optimiser)
        return partition.merge({path: leaf / len(steps) for path, leaf in total.items()})

    def run(self, params: Tree, resumed: Snapshot | None = None) -> Tree:
        step, state, frozen = self.start(params)
        if resumed:
            state = state._replace(
                optimiser=jax.tree.unflatten(jax.tree.structure(state.optimiser), resumed.optimiser)
            )
        per_epoch = self.order.steps_per_epoch
        steps = range(resumed.step if resumed else 0, self.stage.training.epochs * per_epoch)
        first = Snapshot(self.number, steps.start, params, jax.tree.leaves(state.optimiser))
        state, frozen_on_devices = devices.replicate((state, frozen), self.device_count)
        self._compile(partial(step.lower, state, frozen_on_devices), first)
        del first  # It holds a copy of the optimiser's state.

        def snapshot(done: int) -> Snapshot:
            trainable, carried, optimiser = devices.first_copy(state)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((trainable, carried))):
                raise diverged(done)
            return Snapshot(
                self.number,
                done,
                partition.merge(frozen, carried, trainable),
                jax.tree.leaves(optimiser),
            )

        clock, done = _SaveClock(), steps.start
        with (
            memory.memory_advice(),
            signals.deferred() as stop,
            progress(
                f"Training {self.stage.name or ''}".strip(),
                steps.stop,
                unit="step",
                done=steps.start,
            ) as bar,
            closing(self.groups(steps, stop)) as groups,
        ):
            readings = Readings(partial(self.observer.log, self.stage.name), bar)
            for group, count in groups:
                if self.stage.before_epoch and done % per_epoch == 0:
                    now = lora.folded(snapshot(done).params)
                    frozen = _renewed(frozen, self.stage.before_epoch, now)
                    frozen_on_devices = devices.replicate(frozen, self.device_count)
                state, terms = step(state, frozen_on_devices, group)
                taken, done = range(done + 1, done + count + 1), done + count
                epoch_over = done % per_epoch < count
                stopping = readings.add(taken, terms, flush=done == steps.stop)
                if epoch_over:  # The hosts are about to confer, which must not overlap a step.
                    jax.block_until_ready((state, terms))
                if stopping or (epoch_over and (self.observer.saves_every_epoch or clock.due())):
                    self.observer.save(snapshot(done))
                if stopping:
                    raise signals.Stopped(stop.signal)
                if epoch_over and self.stage.training.watch:
                    self.observer.watch(done, lora.folded(snapshot(done).params))
            last = snapshot(steps.stop)
            if devices.from_all_hosts(np.array([stop.made])).any():
                self.observer.save(last)
                raise signals.Stopped(stop.signal)
        params = lora.folded(last.params)
        if not (self.settles_after and self.settles_after(steps.stop)):
            return params
        fresh = self._fresh_statistics(step, devices.first_copy(state), frozen_on_devices)
        return partition.merge(partition.flat(params), fresh)

    def _compile(self, lower: Callable[[dispatch.Group], Any], first: Snapshot) -> None:
        """XLA compiles on another thread, so the observer can get on with its own work."""
        without_workers = replace(self, loader=replace(self.loader, workers=0))
        ((sample, _),) = without_workers.groups(range(1))
        with memory.memory_advice(), ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(lower(sample).compile)
            self.observer.start(self.stage, first)
            memory.check_program(memory.TRAINING_STEP, compiling.result())

    def _fresh_statistics(self, step: Any, last: State, frozen: Any) -> partition.Leaves:
        """The mean of some batches' statistics under the `last` weights.

        A step turns a running statistic `r` into `r + share * (batch's - r)`. So steps from zero
        and from one give the batch's own, whatever a layer's momentum, with no further program.
        """
        running, _ = partition.split(partition.merge(last.carried), ["batch_stats"])
        if not running:
            return {}

        def after(start: partition.Leaves, batch: Inputs) -> partition.Leaves:
            state = last._replace(carried=last.carried | start)
            ((group, _),) = dispatch.grouped(iter([batch]), self.steps_together)
            state, _ = step(devices.replicate(state, self.device_count), frozen, group)
            return devices.first_copy({path: state.carried[path] for path in running})

        steps = range(min(_MEASURED_BATCHES, self.order.steps_per_epoch))
        batches = list(self._inputs(steps, signals.Request()))
        # Layers that stay in inference mode read theirs, which must be left alone.
        moved = after(running, batches[0])
        moving = {path: old for path, old in running.items() if (moved[path] != old).any()}
        zeros, ones = (jax.tree.map(fill, moving) for fill in (np.zeros_like, np.ones_like))
        from_zero = [after(zeros, batch) for batch in batches]
        from_one = after(ones, batches[0])
        return {
            path: np.mean([each[path] for each in from_zero], axis=0)
            / (1 - np.median(from_one[path] - from_zero[0][path]))
            for path in moving
        }


def check_batches(stage: Stage) -> None:
    """Refuse a stage whose batches the devices do not divide."""
    order = _order(stage, seed=0)
    devices.check_batch_sizes({"A stage's batch size": order.rows})
    memory.check_accumulation(order.batch_size, stage.training.accumulation)


def _order(stage: Stage, seed: int) -> Order:
    draw, size, steps = stage.order, stage.training.batch_size, stage.steps_per_epoch
    if per_class := stage.images_per_class:
        groups = tuple(stage.examples.positions_by_class().values())
        steps = steps or max(1, len(stage.examples) // size)
        draw, size = Balanced(groups, size // per_class, per_class), size - size % per_class
    return Order(len(stage.examples), size, seed, draw, stage.view_count, steps)


def _renewed(
    frozen: partition.Leaves, before_epoch: Callable[[Tree], Tree], params: Tree
) -> partition.Leaves:
    with devices.full_precision():
        # Each host works it out by itself, and all must go on from the same numbers.
        branch = devices.from_primary({"method": before_epoch(params)})
    leaves, _ = partition.split(branch, ["method"])
    return {path: leaves.get(path, leaf) for path, leaf in frozen.items()}


class _SaveClock:
    def __init__(self) -> None:
        self._saved = self._epoch_began = time.monotonic()

    def due(self) -> bool:
        """Asked at each epoch's end: would one more epoch leave too much unsaved?"""
        now = time.monotonic()
        late = (now - self._saved) + (now - self._epoch_began) >= SAVE_SECONDS
        due = bool(devices.from_primary(np.array(late)))
        self._saved, self._epoch_began = now if due else self._saved, now
        return due
