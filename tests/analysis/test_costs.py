"""`fscil table --cost`, against counts by hand."""

import json
import shutil

import jax
import jax.numpy as jnp
import pytest

from fscil_jax import analysis
from fscil_jax.analysis.paper.costs import _flops
from tests.analysis.support import write_run
from tests.support import run


def costs(*runs):
    found = analysis.table(*runs, cost=True)
    return [
        {name: cell and cell[0] for name, cell in zip(found.columns, row.cells, strict=True)}
        for row in found.rows
    ]


@pytest.mark.long
def test_a_prototype_learners_size(finished, photos, tmp_path):
    run(photos, tmp_path, "head=prototype", init_from=finished)
    (found,) = costs(tmp_path)
    # Two 3 x 3 layers of 16 and 32 channels, on maps of 8 x 8 and 4 x 4, and eight prototypes.
    kernels, prototypes = (3 * 3 * 3 * 16, 3 * 3 * 16 * 32), 8 * 32
    assert 1e6 * found["Params (M)"] == pytest.approx(sum(kernels) + 2 * (16 + 32) + prototypes)
    multiply_adds = 64 * kernels[0] + 16 * kernels[1] + prototypes
    assert 1e9 * found["FLOPs (G)"] == pytest.approx(2 * multiply_adds)
    assert found["A class (kB)"] == pytest.approx(32 * 4 / 1000)


def test_a_loops_products_are_counted_each_time():
    def repeated(x):
        return jax.lax.fori_loop(0, 7, lambda _, y: jax.jit(jnp.matmul)(y, jnp.ones((5, 5))), x)

    assert _flops(jax.make_jaxpr(repeated)(jnp.ones((3, 5))).jaxpr) == 7 * 2 * 3 * 5 * 5


def test_times_are_as_recorded_and_what_is_missing_is_a_dash(fscil, finished, tmp_path):
    timed = shutil.copytree(finished, tmp_path / "a")
    sessions = [{"learning": seconds, "testing": 9.0} for seconds in (100.0, 3.0, 1.0)]
    times = {"devices": "an abacus", "base_training": 90.0, "sessions": sessions}
    (timed / "times.json").write_text(json.dumps(times))
    write_run(finished, tmp_path / "b", "absent", 0, 0, 50.0)
    printed = fscil("table", tmp_path, "--cost")
    first, second = (line.split() for line in printed.out.splitlines()[1:3])
    assert (first[-2:], second[2:]) == (["1.5", "2"], ["-"] * 5)
    assert "Times are of an abacus" in printed.out and "absent has no size" in printed.err
