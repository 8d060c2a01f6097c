"""The base sessions that ship with the package."""

import json
import os

import numpy as np
import pytest

import fscil_jax
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.experiment import sharing
from fscil_jax.resources import ZOO
from fscil_jax.storage.run_folder import RunFolder
from tests.data.trees import small_cifar
from tests.support import ROOT, assert_same_checkpoints
from tools.zoo import MOST_BYTES, ship, size_of

RECIPE = "cifar:backbone=resnet20,method=comp_plus"
TAKING = f"fscil run --config={RECIPE} --config.init_from=zoo:cifar-resnet20-comp_plus"
NAMES = sorted(entry.name for entry in ZOO.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_an_entry_is_small_listed_and_still_what_its_command_trains(name):
    assert size_of(ZOO / name) < MOST_BYTES
    command = json.loads((ZOO / name / "provenance.json").read_text())["command"]
    config = command.removeprefix("fscil run --config=")
    assert f"| `zoo:{name}` | `--config={config}`" in (ROOT / "docs/run-folder.md").read_text()
    shipped = RunFolder(f"zoo:{name}").read_manifest().config
    today = Settings.of(read_config(config)).following(Settings.of(shipped))
    shared = sharing.compare(today, Settings.of(shipped))
    assert shared.whole and not shared.refusal and not shared.unlike
    assert shared.head or shipped["head"] == "prototype"


@pytest.mark.slow
def test_an_entry_without_its_head_gives_the_run_that_made_it(tmp_path):
    fields = small_cifar(tmp_path / "data")
    expected = fscil_jax.run(read_config(RECIPE, fields), trained := tmp_path / "trained")
    ship(str(trained), "entry", "a command", "a CPU", None, tmp_path, head="prototype")
    assert fscil_jax.load(tmp_path / "entry").params["head"].keys() == {"prototypes"}
    taking = read_config(RECIPE, fields | {"init_from": str(tmp_path / "entry")})
    assert fscil_jax.run(taking, tmp_path / "taker")["sessions"] == expected["sessions"]
    assert_same_checkpoints(trained, tmp_path / "taker", sessions=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["comp", "comp_plus"])
def test_a_cifar_entry_learns_a_class_without_the_data(name):
    learner = fscil_jax.load(f"zoo:cifar-resnet20-{name}")
    assert (learner.class_names[0], learner.class_names[-1]) == ("apple", "pine_tree")
    noise = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
    assert list(learner.add_classes({"noise": noise[:5]}).predict(noise[5:])) == ["noise"] * 5


def test_loading_an_entry_without_its_head_says_how_to_get_it(capsys):
    fscil_jax.load("zoo:cifar-resnet20-comp")
    assert not capsys.readouterr().err
    fscil_jax.load("zoo:cifar-resnet20-comp_plus")
    assert TAKING in capsys.readouterr().err


def test_another_method_is_told_the_entry_s_command(tmp_path):
    fields = small_cifar(tmp_path / "data") | {"init_from": "zoo:cifar-resnet20-comp_plus"}
    with pytest.raises(fscil_jax.UserError, match=TAKING):
        fscil_jax.run(read_config("cifar:backbone=resnet20", fields), tmp_path / "run")


@pytest.mark.long
@pytest.mark.skipif("FSCIL_TEST_CIFAR" not in os.environ, reason="FSCIL_TEST_CIFAR is not set")
@pytest.mark.parametrize(
    ("name", "config", "page", "label"),
    [
        ("comp", "cifar:backbone=resnet20", "reproduction", "ours, `composition`"),
        ("comp_plus", RECIPE, "results", "`comp_plus`, 200 epochs"),
    ],
)
def test_a_cifar_entry_gives_its_row_in_the_manual(name, config, page, label, tmp_path):
    fields = {
        "init_from": f"zoo:cifar-resnet20-{name}",
        "data.path": os.environ["FSCIL_TEST_CIFAR"],
    }
    results = fscil_jax.run(read_config(config, fields), tmp_path)
    lines = (ROOT / f"docs/{page}.md").read_text().splitlines()
    (row,) = [line for line in lines if line.startswith(f"| {label}")]
    listed = [float(cell.strip(" *")) for cell in row.split("|")[2:-1]]
    np.testing.assert_allclose([each["accuracy"] for each in results["sessions"]], listed, atol=0.1)
