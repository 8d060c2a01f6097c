import os
from pathlib import Path

import pytest
from filelock import FileLock

import fscil_jax
from fscil_jax.config import read_config


@pytest.fixture(scope="session")
def demo():
    """Two sessions from the demo's shipped base, once for all workers. Tests must not change it."""
    folder = Path(os.environ["FSCIL_TEST_SCRATCH"]) / "demo"
    fields = {"protocol.sessions": 2, "comp.session_steps": 10, "init_from": "zoo:demo-comp"}
    with FileLock(f"{folder}.lock"):
        fscil_jax.run(read_config("demo", fields), folder)
    return folder
