"""The only module that knows about devices and hosts."""

import itertools
import math
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np
from flax import jax_utils
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from fscil_jax.core import machine
from fscil_jax.core.errors import UserError
from fscil_jax.scores.chunking import RowFunction, join_rows, split_rows
from fscil_jax.training import memory

T = TypeVar("T")

AXIS = "devices"
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_PROGRAMS_KEPT = 32
_programs = itertools.count(1)


# Setting up. Only a command calls these, and before any array exists.


def use_cpu_cores(batch_size: int) -> None:
    """Make each core a device: XLA's CPU convolutions parallelise better that way."""
    in_flags = "device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 1 and not in_flags:  # The user has not chosen.
        usable = 2 ** int(math.log2(min(machine.cores(), 8)))
        with suppress(RuntimeError):  # A plug-in has made an array, which fixed the devices.
            jax.config.update("jax_num_cpu_devices", math.gcd(batch_size, usable))


def join_hosts(coordinator: str | None, hosts: int | None, host_id: int | None) -> None:
    """Join a multi-host run. Without a coordinator, JAX asks Cloud TPU or Slurm for one."""
    if coordinator is None:
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_id,
            # Not to a host's name, which Debian and Ubuntu often resolve to 127.0.1.1.
            coordinator_bind_address=coordinator
            if coordinator.rpartition(":")[0] in _LOOPBACK
            else None,
            cluster_detection_method="deactivate",
        )


# What there is.


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}{hosts}"


def accelerated() -> bool:
    return jax.default_backend() != "cpu"


def precision(asked: str) -> str:
    """What `train.precision` means here. A GPU below compute capability 8 has no bfloat16."""
    if asked != "auto":
        return asked
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    too_old = re.fullmatch(r"[0-7]\.\d", capability)
    return "bfloat16" if accelerated() and not too_old else "float32"


def is_primary() -> bool:
    return jax.process_index() == 0


def local_count() -> int:
    return jax.local_device_count()


def check_batch_sizes(by_field: dict[str, int]) -> None:
    for field, size in by_field.items():
        if size % (count := jax.device_count()):
            raise UserError(
                f"{field} = {size} does not divide among {count} devices. "
                f"Choose a multiple, such as {-(-size // count) * count}."
            )


def host_slice(count: int) -> slice:
    """This host's part of `count` things."""
    host, hosts = jax.process_index(), jax.process_count()
    return slice(count * host // hosts, count * (host + 1) // hosts)


# Training: one program over every device of every host.


def parallel(step: Callable[..., T]) -> Callable[..., T]:
    """Map `step` over the devices, reusing the memory of its first argument."""
    # pmap never frees a program. On a CPU, a few hundred use up Linux's 65,530 memory maps.
    if next(_programs) % _PROGRAMS_KEPT == 0:
        jax.clear_caches()
    return jax.pmap(step, AXIS, donate_argnums=0)


def on_one_cpu(step: Callable[..., T]) -> Callable[..., T]:
    """The same mapping by another route, to compare a step with."""
    mapped, cpu = jax.jit(jax.vmap(step, axis_name=AXIS)), jax.local_devices(backend="cpu")[0]
    return lambda *arguments: mapped(*jax.device_put(arguments, cpu))


def replicate(tree: T, count: int | None = None) -> T:
    """Copy to the first `count` of this host's devices: by default, to all."""
    on_host = jax.device_get(tree)  # Arrays on a device would compile two programs for each shape.
    chosen = jax.local_devices()[:count] if count else None
    return jax_utils.replicate(on_host, chosen, axis_name=AXIS)


def shard(batch: T, count: int | None = None) -> T:
    """Divide this host's batch among its devices."""
    return jax.tree.map(lambda x: x.reshape(count or local_count(), -1, *x.shape[1:]), batch)


def first_copy(tree: T) -> T:
    """A replicated tree as NumPy arrays, safe from later donation."""
    return jax.tree.map(lambda x: np.array(x.addressable_shards[0].data).reshape(x.shape[1:]), tree)


def mean(tree: T) -> T:
    return jax.lax.pmean(tree, AXIS)


def gather(rows: Array) -> Array:
    """Inside a step, every device's rows."""
    return jax.lax.all_gather(rows, AXIS, tiled=True)


def own_rows(count: int) -> Array:
    """Inside a step, the places of this device's `count` rows in the whole batch."""
    return jax.lax.axis_index(AXIS) * count + np.arange(count)


def map_sharded(function: RowFunction, rows: Array) -> Array:
    """Inside a step, `function(rows)` for rows that all devices hold, each computing a part."""
    mine = split_rows(rows, jax.lax.axis_size(AXIS))[jax.lax.axis_index(AXIS)]
    return join_rows(jax.lax.all_gather(function(mine), AXIS), len(rows))


# Inference: each host by itself.


@cache
def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("local",))


def place(tree: T) -> T:
    """Copy to each of this host's devices once, for many calls of a `data_parallel` function."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec()))


def data_parallel(
    function: Callable[[Any, Any], Any], rows_per_device: int
) -> Callable[[Any, Any], Any]:
    """Compile `function(shared, batch)` for so many rows a device. A longer batch is divided.

    The result comes back as NumPy arrays.
    """
    specs = PartitionSpec(), PartitionSpec("local")
    mapped = jax.shard_map(
        function, mesh=_local_mesh(), in_specs=specs, out_specs=specs[1], check_vma=False
    )
    compiled = memory.checked("The work on one batch of images", jax.jit(mapped))

    def run(shared: Any, batch: Any, rows: int) -> Any:
        missing = _padded(rows, rows_per_device) - rows
        padded = jax.tree.map(
            lambda x: np.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1)) if missing else x, batch
        )
        with full_precision():
            return jax.tree.map(lambda x: np.asarray(x)[:rows], compiled(shared, padded))

    def call(shared: Any, batch: Any) -> Any:
        rows, most = len(jax.tree.leaves(batch)[0]), rows_per_device * local_count()
        if rows <= most:
            return run(shared, batch, rows)
        parts = (
            jax.tree.map(itemgetter(slice(at, at + most)), batch) for at in range(0, rows, most)
        )
        return jax.tree.map(
            lambda *pieces: np.concatenate(pieces), *(call(shared, p) for p in parts)
        )

    return call


def _padded(rows: int, most_per_device: int) -> int:
    """A CPU compiles one size. An accelerator's largest is so large that a photo gets a smaller."""
    smaller = (size for size in (8, 32) if accelerated() and rows <= size * local_count())
    return min(next(smaller, most_per_device), most_per_device) * local_count()


def full_precision() -> AbstractContextManager[Any]:
    """Accelerators otherwise multiply with fewer bits, and would each predict differently."""
    return jax.default_matmul_precision("highest")


# Agreeing. Every host must make the same calls in the same order.


def from_primary(tree: T) -> T:
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def from_all_hosts(rows: Shaped[np.ndarray, "r ..."]) -> Shaped[np.ndarray, "R ..."]:
    """Every host's rows, in order. Their numbers may differ."""
    if jax.process_count() == 1:
        return rows
    counts = multihost_utils.process_allgather(np.array(len(rows)))
    padded = np.pad(rows, [(0, counts.max() - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    gathered = multihost_utils.process_allgather(padded)
    return np.concatenate([part[:count] for part, count in zip(gathered, counts, strict=True)])


def on_primary(action: Callable[[], object]) -> None:
    """Run `action` on one host while the others wait. If it fails, all stop."""
    failed = True
    try:
        if is_primary():
            action()
        failed = False
    finally:
        failed = bool(from_primary(np.array(failed)))
    if failed:
        raise UserError("Stopping, because host 0 did. Its log has the cause.")
