"""Folders that a new run reads otherwise or refuses, and their split hashes in format 2."""

from tests.data.reported import (
    COOP,
    FLAT,
    FOLDERS,
    FOUR_SPLITS,
    PETS,
    PETS_LISTS,
    SPLIT,
    TEST,
    masks,
    photo,
    photos,
    rows,
    two_lists,
)

CASES = {
    "copies": (FOLDERS | photos("{c}/{n} (1).png"), {}),
    "copies of test images": (SPLIT | photos("train/{c}/{n}.png", TEST), {}),
    "one image": (FOLDERS | {"zebra/1.jpg": photo("owl", 50)}, {}),
    "a wrapper": (photos("Objects/{c}/images/{n}.jpg"), {}),
    "names": (photos("{c}/{s}_{n}.jpg"), {}),
    "names in a list": (
        photos("{s}_{i}.jpg") | {"a.txt": rows("{s}_{i}.jpg {k}")},
        {"path": "a.txt"},
    ),
    "UTF-16": (
        FOLDERS | {"a.csv": rows("{c}/{n}.jpg,{s}", header="file,split").encode("utf-16")},
        {},
    ),
    "JSON and strays": (
        FOLDERS | {"split.json": COOP, ".22/1.jpg": "", "x": None, "1.jpg": ""},
        {},
    ),
    "only a test list": (FOLDERS | {"test.txt": rows("{c}/{n}.jpg", TEST)}, {}),
    "Oxford Pets": (PETS, PETS_LISTS),
    "masks": (photos("{c}/images/{n}.jpg") | masks("{c}/masks/{n}.png"), {"class_depth": 1}),
    "folders within": (FOLDERS | masks("{c}/GT/{n}.png"), {}),
    "folds": (FLAT | {"a.csv": rows("{i}.jpg,{f}", header="file,fold")}, {}),
    "splits as labels": (FOLDERS | {"a.txt": rows("{c}/{n}.jpg {s}")}, {}),
    "parquet": ({f"data/{name}": content for name, content in FOUR_SPLITS.items()}, {}),
    "format 1": (photos("x/{c}/{n}.jpg") | two_lists("{c}/{n}.jpg"), {"class_depth": "any"}),
}
HASHES = {
    "copies": "34408c785a9f08ee",
    "copies of test images": "82609b55dfa61a58",
    "one image": "25201f72430d889a",
    "a wrapper": "fe75769631d23365",
    "names": "b0a663f6a99088da",
    "names in a list": "caab1503761972fb",
    "UTF-16": "2d48d7502e546c1b",
    "JSON and strays": "2d48d7502e546c1b",
    "only a test list": "9c1c97147a80aac7",
    "Oxford Pets": "9a8bd4afaa23851d",
    "masks": "52942b2667118745",
    "folders within": "a930674a713f2bda",
    "folds": "7a09879c9ee929e4",
    "splits as labels": "2d48d7502e546c1b",
    "parquet": "1dabb271c41117ae",
    "format 1": "94f27abe7ade377c",
}
