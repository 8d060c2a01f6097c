"""Each published recipe trains and finishes, at its real size, on stand-in images."""

import pytest

import fscil_jax
from fscil_jax.config import read_config
from tests.data.trees import stand_in_tree, write_cub
from tests.support import write_classes


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize(
    "spec",
    [
        "mini",
        "mini:backbone=resnet18",
        "cifar",
        "cifar:backbone=resnet18",
        "cifar:backbone=resnet20",
        "cub",
        "cub:backbone=swin_tiny",
    ],
)
def test_each_recipe_trains_and_finishes_at_its_real_size(tmp_path, spec):
    name = read_config(spec).data.name
    fields = {
        "data.path": str(stand_in_tree(name, tmp_path / "data", reduced=True)),
        "data.train_per_class": 1,
        "protocol.shots": "seeded",
        "train.epochs": 1,
        "train.batch_size": 20,
        "train.warmup_steps": 100,
        "comp.session_steps": 3,
    }
    sessions = fscil_jax.run(read_config(spec, fields), tmp_path / "run")["sessions"]
    assert (len(sessions), sessions[-1]["test_images"]) == (
        (11, 200) if name == "cub200" else (9, 100)
    )


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize(
    ("spec", "classes"),
    [("cub_many", [34, 68, 101, 134, 167, 200]), ("imagenet_subset", list(range(50, 101, 5)))],
)
def test_the_many_shot_recipes_finish_at_their_real_size(tmp_path, spec, classes):
    if spec == "cub_many":
        names = ([f"{c:03d}.bird/{i}.jpg" for c in range(1, 201)] for i in ("train", "test"))
        data = write_cub(tmp_path / "data", *names)
    else:
        data = write_classes(tmp_path / "data", 100, (("train", 1), ("val", 1)))
    fields = {"data.path": str(data), "fsc.base_epochs": 1, "fsc.session_epochs": 1}
    fields["train.epochs"] = min(1, read_config(spec).train.epochs)
    fields["train.batch_size"] = 20
    sessions = fscil_jax.run(read_config(spec, fields), tmp_path / "run")["sessions"]
    assert [session["classes"] for session in sessions] == classes
