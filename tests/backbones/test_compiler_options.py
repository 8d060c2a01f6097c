"""The command's flags for a GPU's compiler. XLA aborts on a flag that it does not know."""

import os
import subprocess
import sys

import pytest

from fscil_jax.cli import tuning

GEMM, FUSIONS = tuning.QUICK_GPU_TUNING


@pytest.mark.parametrize(
    ("plugin", "jaxlib", "own", "expected"),
    [
        ("jax_cuda12_plugin", "0.10.0", "", f"{GEMM} {FUSIONS}"),
        ("jax_cuda13_plugin", "0.12.0.1", "--xla_dump_to=x", f"{GEMM} {FUSIONS} --xla_dump_to=x"),
        ("jax_cuda12_plugin", "0.11.2", GEMM[:-5] + "true", f"{FUSIONS} {GEMM[:-5]}true"),
        ("jax_cuda12_plugin", "0.11.2", "flags.txt", "flags.txt"),
        ("jax_cuda12_plugin", "0.13.0.dev1", "", ""),
        ("libtpu", "0.11.2", "", ""),
    ],
)
def test_they_are_set_only_where_safe_and_the_users_own_win(
    monkeypatch, plugin, jaxlib, own, expected
):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": own, "MALLOC_ARENA_MAX": "8"})
    monkeypatch.setattr(tuning, "find_spec", lambda name: name == plugin)
    monkeypatch.setattr(tuning, "version", lambda _: jaxlib)
    for _ in range(2):  # A sweep's processes inherit them.
        tuning.tune(several_hosts=True)
        assert os.environ["XLA_FLAGS"] == expected


@pytest.mark.slow
def test_the_installed_xla_knows_them():
    environment = os.environ | {"XLA_FLAGS": f"{GEMM} {FUSIONS}"}
    code = "import jax; print(jax.numpy.ones(()) + 1)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"2.0"
