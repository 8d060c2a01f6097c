"""Watching the losses of a stage."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from fscil_jax.errors import UserError
from fscil_jax.training import devices


class Readings:
    """Reads each step's losses a little late, so that the devices never wait for the host."""

    LOG_EVERY = 20

    def __init__(self, log: Callable[[int, dict[str, float]], None], bar: Any) -> None:
        self._log, self._bar = log, bar
        self._lag = 4 if devices.accelerated() else 1
        self._pending: deque[tuple[int, Any]] = deque()
        self._window: list[dict[str, float]] = []

    def add(self, step: int, terms: Any, *, flush: bool) -> bool:
        """Whether some host has asked to stop."""
        self._pending.append((step, terms))
        stop = False
        while len(self._pending) > (0 if flush else self._lag):
            step, terms = self._pending.popleft()
            values = {name: float(value) for name, value in devices.first_copy(terms).items()}
            if not np.isfinite(values["loss"]):
                raise diverged(step)
            stop |= values.pop("stop") > 0
            self._window.append(values)
            self._bar.update()
            if step % self.LOG_EVERY == 0 or (flush and not self._pending):
                means = {name: float(np.mean([v[name] for v in self._window])) for name in values}
                self._log(step, means)
                self._bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
                self._window.clear()
        return stop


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
