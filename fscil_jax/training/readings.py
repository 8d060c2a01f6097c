"""Watching the losses of a stage."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from fscil_jax.core.errors import UserError
from fscil_jax.training import devices
from fscil_jax.training.dispatch import Terms


class Readings:
    """Reads the losses a little late, so that an accelerator never waits for the host."""

    LOG_EVERY = 20

    def __init__(self, log: Callable[[int, dict[str, float]], None], bar: Any) -> None:
        self._log, self._bar = log, bar
        # On a CPU, each step that is under way holds scratch memory of its own.
        self._lag = 2 if devices.accelerated() else 0
        self._pending: deque[tuple[range, Terms]] = deque()
        self._window: list[dict[str, float]] = []

    def add(self, steps: range, terms: Terms, *, flush: bool) -> bool:
        """Whether some host has asked to stop. `steps` count from 1."""
        self._pending.append((steps, terms))
        stop = False
        while len(self._pending) > (0 if flush else self._lag):
            read, terms = self._pending.popleft()
            for step, row in zip(read, devices.first_copy(terms.values).tolist(), strict=False):
                values = dict(zip(terms.names, row, strict=True))
                stop |= values.pop("stop") > 0
                self._note(step, values, last=flush and step == steps[-1])
        return stop

    def _note(self, step: int, values: dict[str, float], *, last: bool) -> None:
        if not np.isfinite(values["loss"]):
            raise diverged(step)
        self._window.append(values)
        self._bar.update()
        if last or step % self.LOG_EVERY == 0:
            means = {name: float(np.mean([v[name] for v in self._window])) for name in values}
            self._log(step, means)
            self._bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
            self._window.clear()


def diverged(step: int) -> UserError:
    if step == 1:
        return UserError(
            "Training diverged at step 1: the loss or its gradient is not finite. If the method is "
            "your own, check that the logits have a column for every label: they are numbered "
            "across all sessions. Otherwise, lower train.learning_rate and use a new --workdir."
        )
    return UserError(
        f"Training diverged: the loss or the weights were not finite at step {step}. "
        "Lower train.learning_rate or raise train.warmup_steps (after the base session, lower the "
        "method's session_rate), and use a new --workdir."
    )
