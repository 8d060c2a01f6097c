"""Layouts from public bug reports. No file here is opened."""

import json
import os
from pathlib import Path

import pytest

from fscil_jax import UserError
from fscil_jax.data.sources.opening import Data, open_dataset
from tests.data.trees import write

BIRDS = ("finch", "wren")


def read(root, name="", **fields):
    """For training and for testing, each file's class by its path."""
    dataset = open_dataset(Data(path=str(root / name), **fields))
    return [
        {
            os.path.relpath(part.source.items[row], root): dataset.class_names[label]
            for row, label in zip(part.rows, part.labels, strict=True)
        }
        for part in filter(None, (dataset.train, dataset.test))
    ]


def birds(pattern):
    return {pattern.format(bird): bird for bird in BIRDS}


@pytest.mark.parametrize(
    ("train", "test", "ignored"),
    [
        ("training_set/{}/1.jpg", "test_set/{}/1.jpg", []),
        ("training_set/training_set/{}/1.jpg", "test_set/test_set/{}/1.jpg", []),
        (
            "archive/seg_train/seg_train/{}/1.jpg",
            "archive/seg_test/seg_test/{}/1.jpg",
            ["archive/seg_pred/1.jpg"],
        ),
        ("TrainData/{}/1.jpg", "Testing Images/{}/1.jpg", []),
        ("trainset/{}/1.jpg", "val2017/{}/1.jpg", []),
        ("train/{}/images/1.JPEG", "val/{}/1.JPEG", []),
        ("train/{}/1.jpg", "validation/{}/1.jpg", ["test/1.jpg"]),
        (
            "dataset/train/{}/1.jpg",
            "dataset/test/{}/1.jpg",
            ["dataset/val/wren/1.jpg", "samples/1.jpg"],
        ),
        ("{}/train/1.jpg", "{}/test/1.jpg", []),
    ],
)
def test_splits_under_other_names(tmp_path, train, test, ignored):
    write(tmp_path, *birds(train), *birds(test), *ignored)
    assert read(tmp_path) == [birds(train), birds(test)]


def test_a_class_filed_at_two_depths_and_lists_without_a_header(tmp_path):
    train = {"train/Veg/Brown-Cap/1.jpg": "Veg/Brown-Cap", "train/Leek/1.jpg": "Leek"}
    test = {"test/Veg/Mushroom/Brown-Cap/1.jpg": "Veg/Brown-Cap", "test/Leek/1.jpg": "Leek"}
    lists = ("".join(f"{path}, {n}, 7\n" for n, path in enumerate(part)) for part in (train, test))
    write(tmp_path, *train, *test, train_txt=next(lists), test_txt=next(lists))
    assert read(tmp_path) == [train, test]
    by_number = [dict(zip(part, "01", strict=True)) for part in (train, test)]
    assert read(tmp_path, train_path="train.txt", test_path="test.txt") == by_number


FLAT = {"train/1.jpg": "finch", "train/2.jpg": "wren"}
FLAT_TEST = {"test/1.jpg": "wren", "test/2.jpg": "finch"}


def as_json_lines(labelled):
    return "\n".join(
        json.dumps({"file_name": Path(p).name, "label": c}) for p, c in labelled.items()
    )


@pytest.mark.parametrize(
    ("tables", "tested"),
    [
        (
            {
                "train__metadata_csv": "file_name,label\n1.jpg,finch\n2.jpg,wren",
                "test__metadata_csv": "file_name,label\n1.jpg,wren\n2.jpg,finch",
            },
            True,
        ),
        (
            {
                "train__metadata_jsonl": as_json_lines(FLAT),
                "test__metadata_jsonl": as_json_lines(FLAT_TEST),
            },
            True,
        ),
        (
            {
                "Training_set_csv": "id;species\n1;finch\n2;wren",
                "Testing_set_csv": "id;species\n1;wren\n2;finch",
            },
            True,
        ),
        (
            {
                "meta__train_txt": "1.jpg finch\n2.jpg wren",
                "meta__test_txt": "1.jpg wren\n2.jpg finch",
            },
            True,
        ),
        (
            {
                "labels_csv": "id,breed\n1,finch\n2,wren",
                "sample_submission_csv": "id,breed\n1,wren\n2,wren",
            },
            False,
        ),
        ({"train_csv": "id,breed\n1,finch\n2,wren", "test_csv": "id\n1\n2"}, False),
    ],
)
def test_flat_folders_take_their_classes_from_lists(tmp_path, tables, tested):
    write(tmp_path, *FLAT, *FLAT_TEST, **tables)
    assert read(tmp_path) == [FLAT, FLAT_TEST][: 1 + tested]
    if "labels_csv" in tables:
        assert read(tmp_path, "labels.csv") == [FLAT]


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("is_valid", ("False", "True")),
        ("is_training", "10"),
        ("Usage", ("Training", "PublicTest")),
        ("Test", ("no", "YES")),
    ],
)
@pytest.mark.parametrize("named", ["", "all.csv"])
def test_a_split_column_in_any_form(tmp_path, heading, values, named):
    train, test = birds("images/{}1.jpg"), birds("images/{}2.jpg")
    rows = [
        f"{path},{bird},{value}"
        for part, value in zip((train, test), values, strict=True)
        for path, bird in part.items()
    ]
    write(tmp_path, *train, *test, all_csv="\n".join([f"path,label,{heading}", *rows]))
    assert read(tmp_path, named) == [train, test]
    assert read(tmp_path, named, split_column="none") == [train | test]


def test_lists_give_the_split_of_class_folders(tmp_path):
    train, test = birds("{}/1.jpg"), birds("{}/2.jpg")
    write(tmp_path, *train, *test, meta__train_txt="\n".join(train), meta__test_txt="\n".join(test))
    assert read(tmp_path) == [train, test]


def test_a_lists_paths_give_its_split(tmp_path):
    train, test = birds("train/{}.jpg"), birds("val/{}.jpg")
    rows = "\n".join(f"{path},{bird}" for path, bird in (train | test).items())
    write(tmp_path, *train, *test, all_csv=rows)
    assert read(tmp_path, "all.csv") == [train, test]


@pytest.mark.parametrize(
    ("names", "tables", "message"),
    [
        ([*birds("entrenamiento/{}/1.jpg"), *birds("examen/{}/1.jpg")], {}, "may be splits"),
        ([*birds("images/{}/1.jpg"), *birds("test/{}/1.jpg")], {}, "looks like test images"),
        ([*birds("{}/1.jpg"), "test/1.jpg"], {}, "looks like test images"),
        ([*birds("train/{}/1.jpg"), "train/val/wren/1.jpg"], {}, "looks like test images"),
        (
            [f"{v}/{s}/wren/1.jpg" for v in "ab" for s in ("train", "test")],
            {},
            "Name one as data.path",
        ),
        ([*FLAT, *FLAT_TEST], {}, "no list of their labels"),
        (
            FLAT,
            {"labels_csv": "id,breed,age\n1,finch,2"},
            "data.label_column to one of: breed, age",
        ),
        (FLAT, {"a_csv": "id,breed\n1,finch", "b_csv": "id,breed\n1,wren"}, "another label"),
        (
            ["a/1.jpg", "a/2.jpg", "b/3.jpg"],
            {"labels_csv": "id,label\n1,x\n2,y\n3,x"},
            "holds several of the classes",
        ),
        (
            ["train/a/wren/1.jpg", "train/b/wren/1.jpg", "test/wren/1.jpg"],
            {},
            "no training images: wren",
        ),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_fix(tmp_path, names, tables, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, *names, **tables))


@pytest.mark.parametrize(
    ("names", "tables", "message"),
    [
        ([*birds("{}/1.jpg"), *birds("bird_test/{}/1.jpg")], {}, "looks like test images"),
        (
            [f"{b}/{s}/1.jpg" for b in BIRDS for s in ("train", "dev", "test")],
            {},
            "lies beside a class's",
        ),
        (birds("{}/1.jpg"), {"test_csv": "unreadable"}, "test.csv was not read"),
        (
            birds("{}/1.jpg"),
            {"train1_txt": "finch/1.jpg", "train2_txt": "wren/1.jpg"},
            "different lists for training",
        ),
        (
            birds("{}/1.jpg"),
            {"meta_csv": "img_filename,y,split\nfinch/1.jpg,0,0"},
            "If 0, 1 and 2 mean",
        ),
        (
            ["part_1/1.jpg", "part_2/2.jpg"],
            {"meta_csv": "image_id,dx,age\n1,x,3\n2,y,4"},
            "data.label_column",
        ),
    ],
)
def test_a_split_or_a_label_that_cannot_be_read_is_not_passed_over(
    tmp_path, names, tables, message
):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, *names, **tables))


@pytest.mark.parametrize(
    "tables",
    [
        {"train__finch__boxes_txt": "1.jpg\t0\t9", "train__wren__boxes_txt": "1.jpg\t4\t9"},
        {"credits_csv": "file,author\ntrain/finch/1.jpg,A\ntrain/wren/1.jpg,B"},
        {"cards_csv": "file,set\ntrain/finch/1.jpg,Jungle"},
        {"finch_txt": "train/finch/1.jpg", "wren_txt": "train/wren/1.jpg"},
    ],
)
def test_side_files_change_nothing(tmp_path, tables):
    train, test = birds("train/{}/1.jpg"), birds("test/{}/1.jpg")
    assert read(write(tmp_path, *train, *test, **tables)) == [train, test]
    assert read(tmp_path, test_path="test") == [train, test]


def test_lists_without_extensions_as_food_101_has_them(tmp_path):
    train, test = birds("images/{}/1.jpg"), birds("images/{}/2.jpg")
    write(
        tmp_path, *train, *test, meta__train_txt="finch/1\nwren/1", meta__test_txt="finch/2\nwren/2"
    )
    assert [list(part) for part in read(tmp_path)] == [list(train), list(test)]


@pytest.mark.parametrize(
    "text",
    [
        "id,img_path,label\n2,train/1.jpg,finch\n1,train/2.jpg,wren",
        "image_id,finch,wren\n1,1,0\n2,0,1",
    ],
)
def test_a_path_beats_an_id_and_one_hot_columns_are_labels(tmp_path, text):
    assert read(write(tmp_path, *FLAT, labels_csv=text)) == [FLAT]


def test_whatever_is_stated_is_taken(tmp_path):
    train, test = birds("entrenamiento/{}/1.jpg"), birds("prueba/{}/1.jpg")
    write(
        tmp_path,
        *train,
        *test,
        all_csv="nombre,ave,grupo\nprueba/wren/1.jpg,a,test\nprueba/finch/1.jpg,a,train",
    )
    assert read(tmp_path, train_path="entrenamiento", test_path=str(tmp_path / "prueba")) == [
        train,
        test,
    ]
    assert set(read(tmp_path, class_depth="any", split_column="none")[0].values()) == {
        str(Path(p).parent) for p in train | test
    }
    columns = {"path_column": "nombre", "label_column": "ave", "split_column": "grupo"}
    assert read(tmp_path, "all.csv", **columns) == [
        {"prueba/finch/1.jpg": "a"},
        {"prueba/wren/1.jpg": "a"},
    ]
    with pytest.raises(UserError, match="Did you mean 'grupo'"):
        read(tmp_path, "all.csv", **columns | {"split_column": "group"})


def test_a_stated_test_folder_inside_the_training_one_is_not_trained_on(tmp_path):
    train, test = birds("{}/1.jpg"), birds("kept/{}/1.jpg")
    assert read(write(tmp_path, *train, *test), test_path="kept") == [train, test]


@pytest.mark.parametrize(
    "classes",
    [
        ("freight_train", "test_tube", "train"),
        ("train_station/indoor", "train_station/outdoor", "bus"),
        [f"{a}/character0{n}" for a in ("Greek", "Latin") for n in (1, 2)],
    ],
)
def test_classes_that_only_sound_like_splits(tmp_path, classes):
    expected = {f"{name}/1.jpg": name for name in classes}
    assert read(write(tmp_path, *expected)) == [expected]


def test_a_class_folder_with_a_folder_inside_is_refused(tmp_path):
    write(tmp_path, *birds("{}/1.jpg"), "finch/more/2.jpg")
    with pytest.raises(UserError, match="class_depth=1"):
        read(tmp_path)
    assert read(tmp_path, class_depth="any")[0]["finch/more/2.jpg"] == "finch/more"
    assert read(tmp_path, class_depth=1)[0]["finch/more/2.jpg"] == "finch"
