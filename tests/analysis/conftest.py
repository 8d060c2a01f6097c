import os
from pathlib import Path

import pytest
from filelock import FileLock

import fscil_jax
from fscil_jax.config import read_config


@pytest.fixture(scope="session")
def demo():
    """The demo at a third of its size, trained once for all workers. Tests must not change it."""
    folder = Path(os.environ["FSCIL_TEST_SCRATCH"]) / "demo"
    fields = {"protocol.base_classes": 24, "protocol.sessions": 2, "train.epochs": 5}
    with FileLock(f"{folder}.lock"):
        fscil_jax.run(read_config("demo", fields | {"data.test_per_class": 10}), folder)
    return folder
