"""Sizes that cannot fit are refused before they are allocated."""

import jax
import jax.numpy as jnp
import psutil
import pytest

from fscil_jax import UserError
from fscil_jax.core import machine
from fscil_jax.training import memory
from tests.support import run

GB = 2**30


@pytest.mark.parametrize(
    ("keys", "fields", "what"),
    [
        ("", {"comp__primitives": 10_000}, "A training step"),
        ("", {"comp__primitives": 10**9}, "What the method trains"),
        ("", {"comp__primitives": 10**9, "train__epochs": 0}, "The table of primitives"),
        ("", {"train__batch_size": 10**9}, "The input of a step"),
        ("", {"view__size": 1024, "train__batch_size": 256}, "The input of a step"),
        ("method=alice", {"alice__width": 10**6}, "What the method trains"),
        ("method=savc", {"savc__dimensions": 10**9}, "What the method trains"),
    ],
)
@pytest.mark.slow
def test_a_size_that_cannot_fit_is_refused(photos, tmp_path, monkeypatch, keys, fields, what):
    monkeypatch.setattr(machine, "memory", lambda: 2 * GB)
    with pytest.raises(UserError, match=f"{what} does not fit in memory: it needs .* GB of 2.0"):
        run(photos, tmp_path, keys, **fields)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": GB}),
        ("0::/job/step", {"job/memory.max": GB, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": GB}),
        ("4:memory:/seen/only/outside", {"memory/memory.limit_in_bytes": GB}),
    ],
)
def test_a_containers_limit_counts(tmp_path, groups, files):
    assert machine.memory(tmp_path) == psutil.virtual_memory().total
    inside = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, text in (inside | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.memory(tmp_path) == GB


def test_an_accelerators_program_is_held_against_its_own_memory(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 2**20}

    doubled, small, large = jax.jit(lambda x: 2 * x), jnp.ones(2**16), jnp.ones(2**18)
    monkeypatch.setattr(jax, "local_devices", lambda: [Card()])
    assert memory.checked("This", doubled)(small)[0] == 2
    with pytest.raises(UserError, match="This does not fit"):
        memory.checked("This", doubled)(large)


def test_an_allocation_that_fails_becomes_a_refusal():
    with pytest.raises(UserError, match="does not fit"), memory.memory_advice():
        bytearray(2**62)
