"""Small data sets, and ways to run on them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import fscil_jax
from fscil_jax.config import read_config

ROOT = Path(__file__).parent.parent
TINY = str(ROOT / "tests" / "tiny.py")
FIXTURES = ROOT / "tests" / "fixtures"
WITHOUT_TORCH = FIXTURES / "without_torch"


def picture(label, index, size=16):
    """Noisy stripes, whose colour and width tell the class."""
    colour = np.random.default_rng(label).integers(40, 256, 3)
    stripes = (np.arange(size) * 16 // size + index) // (1 + label % 3) % 2
    noise = np.random.default_rng([label, index]).normal(0, 25, (size, size, 3))
    return (stripes[:, None, None] * colour + noise).clip(0, 255).astype(np.uint8)


def save(array, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def write_classes(root, classes=8, splits=(("train", 8), ("test", 3))):
    for label in range(classes):
        for offset, (split, count) in enumerate(splits):
            for index in range(count):
                save(
                    picture(label, 100 * offset + index),
                    root / split / f"class {label}" / f"{index}.png",
                )
    return root


def run(data, workdir, keys="", **fields):
    """`train__epochs=1` sets `train.epochs`."""
    overrides = {name.replace("__", "."): value for name, value in fields.items()}
    return fscil_jax.run(
        read_config(f"{TINY}:{keys}", {"data.path": str(data)} | overrides), workdir
    )


def start(data, workdir, *arguments, environment=None, **options):
    """The real command, in a process of its own."""
    command = [
        sys.executable,
        ROOT / "launch" / "run.py",
        f"--config={TINY}",
        f"--config.data.path={data}",
        f"--workdir={workdir}",
        *arguments,
    ]
    path = os.pathsep.join(filter(None, [str(WITHOUT_TORCH), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": path} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_snapshot(workdir):
    return any(workdir.glob("snapshots/*/checksums.json"))


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def assert_same_checkpoints(folder, other, sessions=3):
    for session in range(sessions):
        assert_identical(
            fscil_jax.load(folder, session).params, fscil_jax.load(other, session).params
        )


def flax_variables(params):
    return {"params": params["backbone"], "batch_stats": params.get("batch_stats", {})}


def contents(folder):
    return {
        file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }


def assert_same_to_rounding(actual, expected, backbone):
    """As two float32 passes through a network are, in whatever order each processor adds.

    Each product that is added to an activation may round it by half an ulp, and such errors add
    up as a random walk. Four deviations of that, at the largest value, is the tolerance.
    """
    kernels = [leaf for leaf in jax.tree.leaves(backbone) if leaf.ndim in (2, 4)]
    additions = sum(kernel.size // kernel.shape[-1] for kernel in kernels)
    deviation = np.finfo(np.float32).eps / 2 * np.sqrt(additions)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=4 * deviation * np.abs(expected).max()
    )
