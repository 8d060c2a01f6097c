"""Refusing what cannot fit in memory, before the system kills the process for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from fscil_jax.core import machine
from fscil_jax.core.errors import UserError

_SMALLER = "Lower the size that you set: view.size, a batch size, or a width or count of a part."
_LEANER_STEP = (
    "Add --config.train.rematerialise, which changes no result. In the base session's first stage, "
    "--config.train.accumulation=2 or more also helps. The run then continues in the same folder."
)
TRAINING_STEP = "A training step"


def check_fits(what: str, size: int, room: int | None = None) -> None:
    """Refuse so many bytes if they exceed the `room`, by default the host's."""
    if size > (room := room or machine.memory()):
        raise _refusal(what, f": it needs {size / 2**30:,.1f} GB of {room / 2**30:,.1f}")


def check_result(what: str, function: Callable[[], Any]) -> None:
    """Refuse what `function` would return, by its shapes alone."""
    shapes = None
    with suppress(Exception):  # It needs real values, or has a fault that the real call will show.
        shapes = jax.eval_shape(function)
    check_fits(what, size_of(shapes))


def size_of(tree: Any) -> int:
    """The bytes of its arrays, or of those that its shapes stand for."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arrays)


def check_program(what: str, compiled: Any) -> None:
    """Refuse a compiled program that needs more than the devices have."""
    if use := compiled.memory_analysis():
        held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        size = held + use.temp_size_in_bytes
        if room := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
            check_fits(what, size, room)
        else:  # The devices are cores, which share the host's memory.
            check_fits(what, size * jax.local_device_count())


def checked(what: str, program: Any) -> Callable[..., Any]:
    """The jitted `program`, which is first held against the devices' memory for each new shape."""
    fitting = set()

    def call(*arguments: Any) -> Any:
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(arguments))
        if shapes not in fitting:
            check_program(what, program.lower(*arguments).compile())
            fitting.add(shapes)
        return program(*arguments)

    return call


@contextmanager
def memory_advice(what: str = TRAINING_STEP) -> Iterator[None]:
    """Turn an allocation that fails into a refusal."""
    try:
        yield
    except MemoryError as error:
        raise _refusal(what) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A later call raises the latter.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise _refusal(what) from error


def _refusal(what: str, figures: str = "") -> UserError:
    advice = (
        f"{_LEANER_STEP} If that is not enough: {_SMALLER}" if what == TRAINING_STEP else _SMALLER
    )
    return UserError(f"{what} does not fit in memory{figures}. {advice}")


def check_accumulation(batch_size: int, parts: int) -> None:
    if parts > 1 and batch_size % (parts * jax.device_count()):
        raise UserError(
            f"train.batch_size = {batch_size} does not divide into train.accumulation = {parts} "
            f"parts on each of {jax.device_count()} devices."
        )
