"""What a run records of itself."""

import json

import jax
import pytest

from tests.support import run


def test_a_run_records_its_code_packages_and_devices(finished):
    manifest = json.loads((finished / "run.json").read_text())
    assert manifest["devices"] == "2 x cpu" and len(manifest["code"]["source_hash"]) == 16
    assert manifest["versions"]["jax"] == jax.__version__


@pytest.mark.slow
def test_weights_and_biases_gets_the_accuracies_offline(photos, finished, tmp_path, monkeypatch):
    import wandb

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "DIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run(photos, tmp_path / "run", init_from=str(finished), wandb__project="birds")
    wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"birds" in log.read_bytes() and b"test/harmonic_mean" in log.read_bytes()
