"""No base session; novel classes from a second data set; ImageNet-R; and CoOp's split files."""

import json
import shutil

import numpy as np
import pytest

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.config.settings import Settings
from fscil_jax.data.identity import content_fingerprint
from fscil_jax.data.plan import used_images
from tests.data.reported import BIRDS, SPLIT, TEST, TRAIN, fill, photo, photos, put
from tests.support import FIXTURES, picture, run, save


def settings_of(path, config="folder", **fields):
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    return Settings.of(read_config(config, fields | {"data.path": str(path)}))


def plan_of(*arguments, **fields):
    return settings_of(*arguments, **fields).plan()


def names(plan):
    return [task.class_names for task in plan.tasks]


def sizes(plan):
    return [list(task.train.class_sizes().values()) for task in plan.tasks]


@pytest.fixture
def birds(tmp_path):
    return put(tmp_path / "birds", SPLIT)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [[5] * 3] * 2),
        ({"protocol__sessions": 3, "protocol__shot": 2, "data__train_per_class": 1}, [[2] * 2] * 3),
        ({"protocol__ways": (4, 1), "protocol__shot": 1}, [[1] * 4, [1]]),
        ({"protocol__shot": 0}, [[], []]),
        ({"protocol__way": 6, "protocol__shot": "all"}, [[8] * 6]),
    ],
)
def test_without_a_base_session_every_class_has_only_its_shots(birds, fields, expected):
    plan = plan_of(birds, protocol__base_classes=0, **fields)
    assert sizes(plan) == expected and "no base session" in plan.describe()
    assert len(used_images(plan)[1]) == 4 * plan.classes


def test_a_draw_changes_the_first_sessions_shots_too(birds):
    first, second = (plan_of(birds, protocol__base_classes=0, protocol__seed=n) for n in (0, 1))
    assert set(first.tasks[0].train.ids) != set(second.tasks[0].train.ids)


def test_a_run_without_a_base_session_has_no_base_figures(birds, tmp_path):
    weights = {"backbone.weights": str(FIXTURES / "pretrained/vit"), "view.size": 32}
    fields = weights | {"protocol.base_classes": 0, "data.calibration_images": 0}
    results = run(birds, tmp_path / "run", "backbone=vit_base,method=prototype", **fields)
    assert [session["classes"] for session in results["sessions"]] == [2, 4]
    assert results["sessions"][1]["base_accuracy"] is results["summary"]["harmonic_mean"] is None
    recorded = json.loads((tmp_path / "run/run.json").read_text())["sessions"]
    assert [len(session["shots"]) for session in recorded] == [6, 6]


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        ("folder:backbone=resnet20", {}, "no base session to train the backbone on"),
        ("folder", {"backbone__lora_rank": 4}, "leave it frozen"),
        ("folder", {"protocol__way": 1}, "classifying needs two"),
        ("folder", {"protocol__sessions": 0}, "classifying needs two"),
        ("folder", {"protocol__validation": True}, "needs at least 3 base classes"),
        ("folder", {"novel_data__name": "digits"}, "nothing would come from data"),
    ],
)
def test_what_needs_a_base_session_is_refused(birds, config, fields, message):
    with pytest.raises(UserError, match=message):
        plan_of(birds, config, protocol__base_classes=0, **fields)


@pytest.fixture
def fruit(tmp_path):
    """Four classes of ten images, without a split."""
    for label, name in enumerate(("fig", "kiwi", "lime", "pear"), start=10):
        for n in range(10):
            save(picture(label, n, 8), tmp_path / "fruit" / name / f"{n}.png")
    return tmp_path / "fruit"


def test_a_second_data_set_gives_the_novel_classes_and_leaves_the_base_ones_alone(birds, fruit):
    plan = plan_of(birds, novel_data__path=str(fruit))
    assert names(plan) == [BIRDS, ("fig", "kiwi"), ("lime", "pear")]
    alone = plan_of(birds, protocol__sessions=0)
    assert content_fingerprint(plan.tasks[:1]) == content_fingerprint(alone.tasks)
    for part, each in zip(used_images(plan), (5, 2), strict=True):
        novel = part[part.labels >= 6]
        assert novel.class_sizes() == dict.fromkeys(range(6, 10), each)
        for row, label in zip(novel.rows, novel.labels, strict=True):
            own = (picture(label + 4, n, 8) for n in range(10))
            assert any(np.array_equal(novel.source.open(row), image) for image in own)


def test_validation_uses_no_image_of_the_second_data_set(birds, fruit):
    plan = plan_of(birds, novel_data__path=str(fruit), protocol__validation=True)
    assert names(plan) == [BIRDS[:4], BIRDS[4:]]


def test_a_name_in_both_is_refused_with_fields_that_settle_it(birds, fruit):
    shutil.move(fruit / "kiwi", fruit / "Owl")
    fields = {"novel_data__path": str(fruit), "protocol__sessions": 1}
    with pytest.raises(UserError, match=r"Owl\. Set novel_data.leave_out.*novel_data.rename"):
        plan_of(birds, **fields)
    assert names(plan_of(birds, **fields, novel_data__leave_out="Owl"))[1][0] == "fig"
    assert names(plan_of(birds, **fields, novel_data__rename="Owl=kiwi"))[1][0] == "kiwi"
    assert "Owl" in names(plan_of(birds, **fields, protocol__base_classes=3))[1]


def test_a_base_image_is_in_no_novel_class(birds, fruit):
    put(fruit, {"fig/a.bmp": photo("owl", 0, "BMP"), "pear/b.png": photo("wren", 9)})
    plan = plan_of(birds, novel_data__path=str(fruit), protocol__shot="all")
    images = [part.source.open(row).tobytes() for part in used_images(plan) for row in part.rows]
    assert len(images) == len(set(images)) == 72 + 40
    assert "left out of the novel classes: 2." in plan.describe()


def test_the_second_data_sets_faults_name_its_own_fields(birds, tmp_path):
    with pytest.raises(UserError, match=r"Set --config\.novel_data\.path"):
        plan_of(birds, novel_data__path=str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"no effect without novel_data\.path"):
        refuse_idle_flags(settings_of(birds, novel_data__leave_out="fig"))


def test_imagenet_r_takes_its_classes_in_the_order_of_their_ids(tmp_path):
    readable = dict(settings_of(tmp_path, "imagenet_r").names.readable)
    ids = sorted(readable)
    assert readable[ids[100]] == "llama"  # The first class in the session lists of SEC-Prompt.
    files = ("train/{}/art_0.png", "train/{}/toy_1.png", "test/{}/art_2.png")
    put(tmp_path / "imagenet-r", {f.format(c): photo("owl", 0) for c in ids for f in files})
    plan = plan_of(tmp_path, "imagenet_r", protocol__shot=1)
    assert names(plan) == [tuple(ids[:100]), *(tuple(ids[n : n + 10]) for n in range(100, 200, 10))]
    assert plan.shots == "seeded" and len(used_images(plan)[1]) == 200


@pytest.mark.parametrize(
    ("root", "pattern", "others"),
    [
        ("101_ObjectCategories/", "{k}x/image_{n}.jpg", "101_ObjectCategories/BACKGROUND/{i}.jpg"),
        ("images/", "{c}_{n}.jpg", "annotations/trimaps/{c}_{n}.png"),
        ("", "cars_{s}/{i}.jpg", "devkit/{c}.mat"),
        ("SUN397/", "a/{c}/indoor/sun_{i}.jpg", "Testing_0{k}.txt"),
    ],
    ids=["Caltech101", "OxfordPets", "StanfordCars", "SUN397"],
)
def test_coops_file_gives_the_split_and_the_classes_in_its_order(tmp_path, root, pattern, others):
    def rows(images):
        return [[fill(pattern, c, n), 5 - BIRDS.index(c), f"grey {c}"] for c, n in images]

    splits = {"train": rows(TRAIN[1:]), "val": rows(TRAIN[:1]), "test": rows(TEST)}
    files = photos(root + pattern) | dict.fromkeys(photos(others), photo("owl", 0))
    put(tmp_path, files | {"split_zhou_Birds.json": json.dumps(splits)})
    plan = plan_of(tmp_path, "coop", protocol__sessions=0)
    assert names(plan) == [tuple(f"grey {bird}" for bird in BIRDS[::-1])]
    for part, images in zip(used_images(plan), (TRAIN[1:], TEST), strict=True):
        found = zip(part.labels, map(part.source.encoded, part.rows), strict=True)
        assert sorted(found) == sorted((5 - BIRDS.index(c), photo(c, n)) for c, n in images)
