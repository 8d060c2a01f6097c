"""What to do when a step does not fit a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from fscil_jax.errors import UserError


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A later call raises the latter.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "A training step does not fit the device's memory. Add --config.train.rematerialise, "
            "which changes no result. In the base session's first stage, "
            "--config.train.accumulation=2 or more also helps. The run then continues in the same "
            "folder."
        ) from error


def check_accumulation(batch_size: int, parts: int) -> None:
    if parts > 1 and batch_size % (parts * jax.device_count()):
        raise UserError(
            f"train.batch_size = {batch_size} does not divide into train.accumulation = {parts} "
            f"parts on each of {jax.device_count()} devices."
        )
