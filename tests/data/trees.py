"""Layouts on disk: the three benchmarks', filled with stand-in images, and any of empty files."""

import os
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support import picture, save


def official_lists():
    """CEC's data/index_list folder, which is not ours to ship."""
    if "FSCIL_TEST_LISTS" not in os.environ:
        pytest.skip("set FSCIL_TEST_LISTS to a folder of the official session lists")
    return Path(os.environ["FSCIL_TEST_LISTS"])


def read_lists(folder):
    files = sorted(folder.glob("session_*.txt"), key=lambda file: int(file.stem.split("_")[1]))
    return [file.read_text().split() for file in files]


def cifar_picture(label, row):
    return picture(label, row % 700 // 100, 32)


def write_cifar(root, train_labels, test_labels, protocol=2, key=str.encode):
    root.mkdir(parents=True)

    @cache
    def row(label, index):
        return cifar_picture(label, index).transpose(2, 0, 1).ravel()

    def pixels(labels):
        return np.stack(
            [row(label, index % 700 // 100 * 100) for index, label in enumerate(labels)]
        )

    files = {
        "meta": {"fine_label_names": [key(f"class {label:02d}") for label in range(100)]},
        "train": {"data": pixels(train_labels), "fine_labels": list(map(int, train_labels))},
        "test": {"data": pixels(test_labels), "fine_labels": list(map(int, test_labels))},
    }
    for name, fields in files.items():
        (root / name).write_bytes(pickle.dumps({key(k): v for k, v in fields.items()}, protocol))
    return root


def small_cifar(root):
    """The fields with which a CIFAR-100 recipe of `comp_plus` runs in seconds."""
    labels = np.arange(100)
    return {
        "data.path": str(write_cifar(root, labels.repeat(6), labels)),
        "data.official_split": False,
        "protocol.shots": "seeded",
        "protocol.base_classes": 4,
        "protocol.sessions": 1,
        "view.size": 16,
        "train.epochs": 2,
        "train.batch_size": 8,
        "comp_plus.axes": 4,
    }


def write_cub(root, train, test, *, images=True):
    """`train` and `test` hold names such as `001.Albatross/Albatross_0001.jpg`."""
    names = [*train, *test]
    classes = sorted({name.split("/")[0] for name in names})
    labels = [classes.index(name.split("/")[0]) for name in names]
    tables = {
        "images": names,
        "classes": classes,
        "image_class_labels": [label + 1 for label in labels],
        "train_test_split": [1] * len(train) + [0] * len(test),
    }
    root.mkdir(parents=True)
    for table, values in tables.items():
        (root / f"{table}.txt").write_text(
            "".join(f"{i} {value}\n" for i, value in enumerate(values, 1))
        )
    for index, (name, label) in enumerate(zip(names, labels, strict=True) if images else ()):
        image = picture(label, index, 48)
        save(image[..., 0] if index % 50 == 0 else image, root / "images" / name)
    return root


def write_mini(root, train, test, *, images=True):
    """`train` and `test` hold file names, whose first nine characters are the class."""
    (root / "split").mkdir(parents=True)
    for split, names in (("train", train), ("test", test)):
        (root / f"split/{split}.csv").write_text(
            "filename,label\n" + "".join(f"{name},{name[:9]}\n" for name in names)
        )
        for index, name in enumerate(names if images else ()):
            save(picture(int(name[1:9]), index, 48), root / "images" / name)
    return root


def mini_names(numbers):
    return [f"n{label:08d}{number:08d}.jpg" for label in range(5) for number in numbers]


MINI_TRAIN, MINI_TEST = mini_names((0, 2, 3, 5)), mini_names((1, 4))
MINI_SHOTS = mini_names((2, 5))[-4:]


def write_mini_lists(root):
    """As CEC distributes them, for a miniImageNet of five classes."""
    write_mini(root.with_name("unpacked"), MINI_TRAIN, MINI_TEST, images=False)
    (root.with_name("unpacked") / "split").rename(root)
    for number, names in enumerate((MINI_TRAIN[:12], MINI_SHOTS), start=1):
        lines = (f"MINI-ImageNet/train/{name[:9]}/{name}\n" for name in names)
        (root / f"session_{number}.txt").write_text("".join(lines))


def write_episodic(root, layout):
    """The same images, with classes of their own for train, val and test."""
    for split, classes in (("train", "034"), ("val", "1"), ("test", "2")):
        names = [name for name in mini_names(range(6)) if name[8] in classes]
        for name in names:
            folder = f"{split}/{name[:9]}" if layout == "folders" else "images"
            save(picture(int(name[8]), int(name[-5])), root / folder / name)
        tables = root / "split" if layout == "split" else root
        tables.mkdir(exist_ok=True)
        rows = "".join(f"{name},{name[:9]}\n" for name in names)
        (tables / f"{split}.csv").write_text(f"filename,label\n{rows}")
    return root


def write(root, *names, **tables):
    """A table's keyword is its path, with `__` for `/` and its last `_` for the dot."""
    files = dict.fromkeys(names, "") | {
        ".".join(k.replace("__", "/").rsplit("_", 1)): v for k, v in tables.items()
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def stand_in_tree(name, root, *, reduced):
    """The data under its real names. Reduced, it has one image a base class and real files."""
    lists = read_lists(official_lists() / name)
    if name == "cifar100":
        labels = 60 + np.arange(50_000) % 40
        labels[list(map(int, lists[0]))] = np.arange(30_000) % 60
        labels[[int(row) for rows in lists[1:] for row in rows]] = np.repeat(np.arange(60, 100), 5)
        return write_cifar(root, labels, np.arange(100))
    base, shots = (
        ["/".join(line.split("/")[-2:]) for line in lines]
        for lines in (lists[0], np.concatenate(lists[1:]).tolist())
    )
    base = list({path.split("/")[0]: path for path in base}.values()) if reduced else base
    classes = sorted({path.split("/")[0] for path in base + shots})
    novel = sorted({path.split("/")[0] for path in shots})
    train, test = (
        base + shots + [f"{c}/{c}_decoy.jpg" for c in novel],
        [f"{c}/{c}_test.jpg" for c in classes],
    )
    if name == "cub200":
        return write_cub(root, train, test, images=reduced)
    return write_mini(
        root, *([path.split("/")[1] for path in part] for part in (train, test)), images=reduced
    )
