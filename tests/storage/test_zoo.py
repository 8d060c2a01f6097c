"""The base sessions that ship with the package."""

import json
import os

import numpy as np
import pytest

import fscil_jax
from fscil_jax import analysis
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core.resources import ZOO
from fscil_jax.data.plan import make_plan
from fscil_jax.experiment import sharing
from fscil_jax.storage.run_folder import RunFolder
from tests.data.trees import small_cifar
from tests.support import ROOT, assert_same_checkpoints
from tools.tables import accuracies, read
from tools.zoo import MOST_BYTES, ship, size_of

RECIPE = "cifar:backbone=resnet20,method=comp_plus"
TAKING = f"fscil run --config={RECIPE} --config.init_from=zoo:cifar-resnet20-comp_plus"
NOISE = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
NAMES = sorted(entry.name for entry in ZOO.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_an_entry_is_small_listed_and_still_what_its_command_trains(name):
    assert size_of(ZOO / name) < MOST_BYTES
    command = json.loads((ZOO / name / "provenance.json").read_text())["command"]
    config = command.removeprefix("fscil run --config=")
    assert f"| `zoo:{name}` | `--config={config}`" in (ROOT / "docs/hardware.md").read_text()
    shipped = RunFolder(f"zoo:{name}").read_manifest().config
    today = Settings.of(read_config(config)).following(Settings.of(shipped))
    shared = sharing.compare(today, Settings.of(shipped))
    assert (shared.whole or shared.stages) and not shared.refusal
    # The entries predate these, which act only on large JPEGs and on short trainings.
    # Some were trained in bfloat16, which is the default only on an accelerator.
    assert set(shared.unlike) <= {"view.quick_decoding", "train.settle", "train.precision"}
    assert shared.head or shipped["head"] == "prototype"


@pytest.mark.long
def test_an_entry_without_its_head_gives_the_run_that_made_it(tmp_path):
    fields = small_cifar(tmp_path / "data")
    expected = fscil_jax.run(read_config(RECIPE, fields), trained := tmp_path / "trained")
    ship(str(trained), "entry", "a command", "a CPU", None, tmp_path, ["head=prototype"])
    assert fscil_jax.load(tmp_path / "entry").params["head"].keys() == {"prototypes"}
    taking = read_config(RECIPE, fields | {"init_from": str(tmp_path / "entry")})
    assert fscil_jax.run(taking, tmp_path / "taker")["sessions"] == expected["sessions"]
    assert_same_checkpoints(trained, tmp_path / "taker", sessions=2)


@pytest.mark.slow
def test_a_cifar_entry_learns_a_class_without_the_data():
    learner = fscil_jax.load("zoo:cifar-resnet20-comp")
    assert (learner.class_names[0], learner.class_names[-1]) == ("apple", "pine_tree")
    assert list(learner.add_classes({"noise": NOISE[:5]}).predict(NOISE[5:])) == ["noise"] * 5


@pytest.mark.parametrize(
    "use",
    [
        lambda learner: learner.predict(NOISE),
        lambda learner: learner.probabilities(NOISE),
        lambda learner: learner.explain(NOISE[0]),
        lambda learner: learner.add_classes({"noise": NOISE}),
        lambda learner: learner.add_shots({"apple": NOISE}),
        lambda learner: learner.calibrate({"apple": NOISE}),
        lambda learner: learner.export("model.onnx"),
    ],
)
def test_a_stand_in_head_is_refused_with_the_command_for_the_real_one(use, without_head):
    for learner in without_head:
        with pytest.raises(fscil_jax.UserError, match=TAKING):
            use(learner)


@pytest.fixture(scope="module")
def without_head(tmp_path_factory):
    entry = fscil_jax.load("zoo:cifar-resnet20-comp_plus")
    entry.save(saved := tmp_path_factory.mktemp("saved"))
    return entry, fscil_jax.load(saved)


def test_an_entry_knows_the_images_that_it_trained_on():
    learner = fscil_jax.load("zoo:demo-comp")
    settings = Settings.of(read_config("demo"))
    base = make_plan(settings.data, settings.protocol, 0).tasks[0].train
    images = [base.source.open(row) for row in base.rows[:60]]
    with pytest.raises(fscil_jax.UserError, match="60 of these 60 images"):
        learner.calibrate({learner.class_names[0]: images})


def test_another_method_is_told_the_entry_s_command(tmp_path):
    fields = small_cifar(tmp_path / "data") | {"init_from": "zoo:cifar-resnet20-comp_plus"}
    with pytest.raises(fscil_jax.UserError, match=TAKING):
        fscil_jax.run(read_config("cifar:backbone=resnet20", fields), tmp_path / "run")


@pytest.mark.long
@pytest.mark.skipif("FSCIL_TEST_CIFAR" not in os.environ, reason="FSCIL_TEST_CIFAR is not set")
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("cifar")])
def test_a_cifar_entry_gives_its_row_in_the_manual(name, tmp_path):
    (row,) = [row for row in accuracies("full") if row["name"] == name]
    config = row["command"].removeprefix("fscil run --config=").split()[0]
    fields = {"init_from": f"zoo:{name}", "data.path": os.environ["FSCIL_TEST_CIFAR"]}
    results = fscil_jax.run(read_config(config, fields), tmp_path)
    listed = [float(figure) for figure in row["by_session"].split()]
    ours = [each["accuracy"] for each in results["sessions"]]
    # WaRP's sessions tune the backbone, which magnifies a processor's rounding.
    np.testing.assert_allclose(ours, listed, atol=0.5 if name.endswith("warp") else 0.1)
    errors = {each["command"]: float(each["error"]) for each in read("results/calibration.csv")}
    if row["command"] in errors:
        everything, *_ = analysis.calibration(analysis.Run(tmp_path)).rows
        assert everything[3] == pytest.approx(errors[row["command"]], abs=0.2)
