"""The three benchmarks' layouts, filled with stand-in images."""

import os
import pickle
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


def write_cifar(root, train_labels, test_labels, protocol=2, key=str.encode):
    root.mkdir(parents=True)
    pixels = np.stack([picture(label, 0, 32).transpose(2, 0, 1).ravel() for label in range(100)])
    files = {
        "meta": {"fine_label_names": [key(f"class {label:02d}") for label in range(100)]},
        "train": {"data": pixels[train_labels], "fine_labels": list(map(int, train_labels))},
        "test": {"data": pixels[test_labels], "fine_labels": list(map(int, test_labels))},
    }
    for name, fields in files.items():
        (root / name).write_bytes(pickle.dumps({key(k): v for k, v in fields.items()}, protocol))
    return root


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
