"""A stated split is used, or the run is refused with the field that settles it."""

import json
import unicodedata

import numpy as np
import pytest

from fscil_jax import UserError
from fscil_jax.data.plan import make_plan, used_images
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data
from tests.data.reported import (
    ALL,
    BIRDS,
    COOP,
    FLAT,
    FOLDERS,
    FOUR_SPLITS,
    PETS,
    PETS_LISTS,
    SPLIT,
    TEST,
    TRAIN,
    ZHOU,
    as_parquet,
    fill,
    masks,
    names,
    photo,
    photos,
    put,
    rows,
    two_lists,
)

IMAGE_OF = {photo(*image): image for image in ALL}


def planned(root, path="", **fields):
    """The classes, and which images are trained and tested on, told by their bytes."""
    plan = make_plan(Data(path=str(root / path), **fields), Protocol(sessions=0), 0)
    parts = [[IMAGE_OF[p.source.encoded(row)] for row in p.rows] for p in used_images(plan)]
    for part, images in zip(used_images(plan), parts, strict=True):
        assert (
            len({(label, bird) for label, (bird, _) in zip(part.labels, images, strict=True)}) == 6
        )
    return plan.tasks[0].class_names, *map(sorted, parts)


def assert_stated(found):
    assert len(found[0]) == 6 and found[1:] == (sorted(TRAIN), sorted(TEST))


def assert_drawn(found):
    assert len(found[0]) == 6 and (len(found[1]), len(found[2])) == (60, 12)


GTSRB = (
    photos("Final_Training/Images/0000{k}/{n}.ppm", TRAIN)
    | photos("Final_Test/Images/{i}.ppm", TEST)
    | {
        f"Final_Training/Images/0000{k}/GT-0000{k}.csv": f"Filename;Width;ClassId\n0.ppm;8;{k}"
        for k in range(6)
    }
    | {"GT-final_test.csv": rows("{i}.ppm;8;{n};{k}", TEST, "Filename;Width;Height;ClassId")}
    | {"Readme-Images.txt": "The test set is in Final_Test."}
)
GROCERY = (
    photos("{s}/Birds/{c}/{c}_{n}.jpg")
    | photos("iconic-images-and-descriptions/Birds/{c}/{c}_Iconic.jpg", TRAIN[::8])
    | {f"iconic-images-and-descriptions/Birds/{c}/{c}_Description.txt": "A test" for c in BIRDS}
    | two_lists("{s}/Birds/{c}/{c}_{n}.jpg, {k}, 0")
    | {"classes.csv": rows("{c},{k},/iconic/{c}/{c}_Iconic.jpg", TRAIN[::8], "Name,ID,Image Path")}
)
FOOD = (
    photos("images/{c}/{i}.jpg")
    | two_lists("{c}/{i}", place="meta/{}.txt")
    | {"meta/classes.txt": "\n".join(BIRDS), "meta/test.json": json.dumps(names("{c}/{i}", TEST))}
)
DTD = photos("images/{c}/{n}.jpg") | two_lists("{c}/{n}.jpg", place="labels/{}1.txt")
NAMED = photos("{s}_{i}.jpg") | {"list.txt": rows("{s}_{i}.jpg {k}")}
SPACED = FLAT | two_lists("images/{i}.jpg {k} 8 {n}")
DECOMPOSED = {unicodedata.normalize("NFD", name): content for name, content in FOLDERS.items()}
TWO = {"train_path": "train.txt", "test_path": "test.txt"}

USED = {
    "names in one list": (NAMED, {"path": "list.txt"}),
    "names in a list beside them": (NAMED, {}),
    "names in class folders": (photos("{c}/{s}_{n}.jpg"), {}),
    "only test names": (photos("{c}/{n}.jpg", TRAIN) | photos("{c}/test_{n}.jpg", TEST), {}),
    "Windows-1252": (FOLDERS | two_lists("{c}/{n}.jpg", "cp1252"), {}),
    "UTF-16": (FOLDERS | two_lists("{c}/{n}.jpg", "utf-16"), {}),
    "a split and no label": (FOLDERS | {"all.txt": rows("{c}/{n}.jpg {s}")}, {}),
    "Food-101": (FOOD, {}),
    "Food-101's lists": (FOOD, {"train_path": "meta/train.txt", "test_path": "meta/test.txt"}),
    "DTD": (DTD, {"train_path": "labels/train1.txt", "test_path": "labels/test1.txt"}),
    "GTSRB": (GTSRB, {}),
    "CoOp": (ZHOU, {}),
    "CoOp by name": (ZHOU, {"path": "split_zhou_Birds.json"}),
    "accents as macOS writes them": (DECOMPOSED | two_lists("{c}/{n}.jpg"), {}),
    "those in a stated list": (DECOMPOSED | two_lists("{c}/{n}.jpg"), {"test_path": "test.txt"}),
    "an empty test class": (SPLIT | {"test/dodo": None}, {"test_path": "test"}),
    "Grocery Store": (GROCERY, {}),
    "headings that differ": (
        FLAT
        | {"train.csv": rows("{i}.jpg,{c}", TRAIN, "file,label")}
        | {"test.csv": rows("{c},{i}.jpg", TEST, "class,image")},
        {},
    ),
    "masks at a stated depth": (
        photos("{s}/{c}/images/{n}.jpg") | masks("{s}/{c}/masks/{n}.png"),
        {"class_depth": 1},
    ),
    "the hub's converted parquet": (
        {
            "default/train/0000.parquet": as_parquet(TRAIN),
            "default/test/0000.parquet": as_parquet(TEST),
        },
        {},
    ),
}


@pytest.mark.parametrize(("files", "fields"), USED.values(), ids=USED)
def test_a_stated_split_is_used(tmp_path, files, fields):
    assert_stated(planned(put(tmp_path, files), **fields))


def refused(files, message, settled_by, outcome=assert_drawn, **fields):
    return files, fields, message, settled_by, outcome


def unread(name, content):
    return refused(FOLDERS | {name: content}, "was not read.*data.ignore", {"ignore": name})


def of_masks(pattern, mask, ignore):
    return refused(photos(pattern) | masks(mask), "data.ignore", {"ignore": ignore})


def second_column(heading, cell):
    files = FOLDERS | {"all.csv": rows("{c}/{n}.jpg," + cell, header=heading and f"file,{heading}")}
    settled = {"label_column": "none", "split_column": "none"}
    return refused(files, "data.label_column", settled, path="all.csv")


def left_out(name, pattern):
    return refused(SPLIT | {name: b"\0"}, "cannot be read", {"ignore": pattern}, assert_stated)


def flat_list(cell, message):
    files = FLAT | {"all.csv": rows("{i}.jpg," + cell + ",{c},{s}")}
    return refused(files, message, {"label_column": 3}, assert_stated)


REFUSED = {
    "JSON": unread("split.json", COOP),
    "Stanford Dogs": unread("lists/test_list.mat", b"MATLAB 5.0\0\0"),
    "positions": unread("idx.txt", "8\n9\n10\n11"),
    "a hidden list": unread(".held", rows("{c}/{n}.jpg", TEST) + "\ntest"),
    "a README that lists them": unread("README.md", "Test on:\n" + rows("- `{c}/{n}.jpg`", TEST)),
    "JSON against the folders": refused(
        SPLIT | {"other.json": json.dumps({"test": names("{c}/{n}.jpg", TRAIN[::4])})},
        "was not read",
        {"ignore": "*.json"},
        assert_stated,
    ),
    "a list against the folders": refused(
        SPLIT | {"val.txt": rows("train/{c}/{n}.jpg", TRAIN[::4])},
        "not for training",
        {"ignore": "val.txt"},
        assert_stated,
    ),
    "images in neither list": refused(
        FOLDERS | photos("{c}/{n}.jpg", [("owl", 30)]) | two_lists("{c}/{n}.jpg"),
        "none of the lists.*: 1, such as .*owl/30.jpg",
        TWO,
        assert_stated,
    ),
    "only a test list": refused(
        FOLDERS | {"test.txt": rows("{c}/{n}.jpg", TEST)},
        "data.test_path",
        {"test_path": "test.txt"},
        assert_stated,
    ),
    "a list of no stated purpose": refused(
        FOLDERS | {"b.txt": rows("{c}/{n}.jpg", TEST)},
        "singles out",
        {"test_path": "b.txt"},
        assert_stated,
    ),
    "one name that says test": refused(
        photos("{c}/{n}.jpg", ALL[:-1]) | photos("{c}/test_{n}.jpg", ALL[-1:]),
        "test_11.jpg may mark",
        {"split_column": "none"},
    ),
    "Oxford Pets": refused(
        PETS, "4 columns separated by spaces", {"label_column": 2}, assert_stated, **PETS_LISTS
    ),
    "four columns": refused(
        SPACED, "4 columns separated by spaces", {"label_column": "2"}, assert_stated, **TWO
    ),
    "lung masks": of_masks("{c}/images/{n}.jpg", "{c}/lung masks/{n}.png", "lung masks"),
    "GT beside a class": of_masks("{c}/{n}.jpg", "{c} GT/{n}.png", "* GT"),
    "GT inside a class": of_masks("{c}/{c}/{n}.jpg", "{c}/{c} GT/{n}.png", "* GT"),
    "masks by their names": of_masks("{c}/{c} ({n}).jpg", "{c}/{c} ({n})_mask.png", "*_mask.png"),
    "masks in one folder": of_masks("{c}/{i}.jpg", "masks/{i}.png", "masks"),
    "other pictures of a class": of_masks("{c}/images/{n}.jpg", "{c}/depth/{n}.png", "depth"),
    "JSON at any depth of classes": refused(
        FOLDERS | {"a.json": COOP}, "was not read", {"split_column": "none"}, class_depth="any"
    ),
    "folds": second_column("fold", "{f}"),
    "photographers": second_column("photographer", "A{f}"),
    "widths without a header": second_column(None, "{f}00"),
    "folds beside the labels": refused(
        FLAT | {"all.csv": rows("{i}.jpg,{c},{f}", header="file,label,kfold")},
        "column kfold",
        {"split_column": "none"},
    ),
    "folds in parquet": refused(
        {"all.parquet": as_parquet(ALL, part="{f}")}, "column part", {"split_column": "none"}
    ),
    "four splits in parquet": refused(
        FOUR_SPLITS, "different splits", {"ignore": "*_noisy*,*_hard*"}, assert_stated
    ),
    "a hidden class": refused(
        FOLDERS | {".22 caliber/1.jpg": ""}, "caliber has images, but is hidden", {"ignore": ".22*"}
    ),
    "an empty class": refused(FOLDERS | {"dodo": None}, "dodo has no images", {"ignore": "dodo"}),
    "another format": left_out("train/owl/77.HEIC", "*.HEIC"),
    "another format to test on": left_out("test/owl/77.HEIC", "*.HEIC"),
    "no extension": left_out("train/owl/77", "*77"),
    "a split beside each image": refused(
        FOLDERS | {fill("{c}/{n}.json", *i): fill('{{"set": "{s}"}}', *i) for i in ALL},
        "was not read",
        {"ignore": "*.json"},
    ),
    "positions by class": unread("b.json", json.dumps({bird: [8, 9] for bird in BIRDS})),
    "a class spelt twice": refused(
        FOLDERS | {"Owl /77.jpg": ""}, "both 'Owl ' and 'owl'", {"ignore": "Owl?"}
    ),
    "ids for labels": flat_list("{i}", "hardly repeat"),
    "scores for labels": flat_list("0.{f}5", "fractions"),
    "widths before labels": flat_list("{f}00", "column 3 has names"),
    "a loose image": refused(
        FOLDERS | {"x [1].jpg": ""}, r"no class.*'x \[\[\]1\].jpg'", {"ignore": "x [[]1].jpg"}
    ),
    "images elsewhere": refused(
        photos("images/{c}/{n}.jpg") | {"labels/all.txt": rows("{c}/{n}.jpg")},
        "data.image_root",
        {"image_root": "../images"},
        path="labels/all.txt",
    ),
}


@pytest.mark.parametrize(
    ("files", "fields", "message", "settled_by", "outcome"), REFUSED.values(), ids=REFUSED
)
def test_a_doubt_is_refused_until_a_field_settles_it(
    tmp_path, files, fields, message, settled_by, outcome
):
    with pytest.raises(UserError, match=message):
        planned(put(tmp_path, files), **fields)
    outcome(planned(tmp_path, **fields, **settled_by))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,labels\n0.jpg,rust\n1.jpg,scab\n2.jpg,rust scab", "Line 4 .* only one"),
        ("a.csv", "image,tags\n0.jpg,rust scab\n1.jpg,scab", "Which column"),
        ("a.csv", "image,rust,scab\n0.jpg,1,1\n1.jpg,0,1", "only one"),
        ("a.txt", "images/0.jpg 1\nimages/1.jpg 1 2", "Line 2 .* only one"),
        ("a.csv", "0.jpg,rust,scab\n1.jpg,rust", "Line 2 .* only one"),
        ("a.csv", "image,label\n0.jpg,rust\n0.jpg,scab", "Line 3 .* only one"),
        ("a.csv", "image,label\n0.jpg,rust\n1.jpg,nan", "missing value"),
        ("a.parquet", as_parquet(ALL, stored=False), "holds their paths"),
    ],
    ids=range(8),
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        planned(put(tmp_path, FLAT | {name: content}), name)


def test_documents_and_litter_need_no_flag(tmp_path):
    harmless = {
        "README.md": "Split into train and test as you like. ![](owl/1.jpg)",
        "LICENSE": "MIT",
        "owl/notes.txt": "Taken at dusk.",
        "licence.pdf": b"%PDF\0",
        "classes.txt": "\n".join(BIRDS),
        ".gitignore": "test/",
        ".git/objects/a": b"\0",
        "owl/.DS_Store": b"\0",
        "owl/.ipynb_checkpoints/1-checkpoint.jpg": "",
        "owl/Thumbs.db": b"\0",
        "Folder.jpg": "",
        "runs/first/run.json": "{}",
        "__MACOSX/owl/._1.jpg": b"\0",
        "class_indices.json": json.dumps(dict(enumerate(BIRDS))),
        "owl/1.xml": "<annotation><filename>1.jpg</filename></annotation>",
        "owl/1.CR2": b"\0",
        "owl/flight.mp4": b"\0",
        "owl.zip": b"\0",
    }
    odd_names = {"owl/0.jpg": "owl/x7Val9qZk2w.jpg", "owl/2.jpg": "owl/hold-a-mouse.jpg"}
    odd_names["wren/0.jpg"] = "wren/split-rail.jpg"
    files = {odd_names.get(name, name): content for name, content in FOLDERS.items()}
    assert_drawn(planned(put(tmp_path, files | harmless)))


@pytest.mark.parametrize(
    "classes",
    [
        ("mask", "no_mask"),
        ("face", "mask"),
        ("beetle", "ground beetle"),
        ("test_tube", "tube rack"),
        ("banana_split", "scottish_fold"),
    ],
)
def test_classes_that_only_sound_doubtful_need_no_flag(tmp_path, classes):
    files = {
        f"{name}/{n}.jpg": photo(bird, n)
        for name, bird in zip(classes, BIRDS, strict=False)
        for n in range(4)
    }
    plan = make_plan(Data(path=str(put(tmp_path, files))), Protocol(), 0)
    assert plan.tasks[0].class_names == classes


def stating(rng):
    """Class folders, and some way of saying which of their images are for testing."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    some = [image for image in ALL if image[0] in BIRDS[:3] and image[1] in (0, 1, 2, 8, 9)]
    train, test = ([i for i in some if (i[1] < 8) == side] for side in (True, False))
    word = pick(str, str.upper, str.title)(
        pick("test", "val", "eval", "holdout", "dev", "held_out")
    )
    path = pick("{c}/{i}.jpg", "{c}/{c} {n}.png", "images/{c}/{i}.jpg")
    kind = pick("name", "file", "file", "file", "column")
    if kind == "name":
        marked = pick(
            "{c}/W_{i}.jpg",
            "{c}/{i}-W.jpg",
            "{c}/W/{i}.jpg",
            "{c}_W/{i}.jpg",
            "W/{c}/{i}.jpg",
            "{c}/a_W_b{i}.jpg",
        )
        return photos("{c}/{i}.jpg", train) | photos(marked.replace("W", word), test)
    row = pick(path, path.rpartition("/")[2], path[:-4], "C:\\" + path.replace("/", "\\"))
    listed = names(row, test)
    if kind == "column":
        yes, no = pick((word, "train"), ("1", "0"), ("b", "a"), ("x", ""))
        lines = [f"file,label,{pick(word, 'group', 'fold', 'usage', 'is_' + word)}"]
        lines += names(f"{row},{{c}},{no}", train) + names(f"{row},{{c}},{yes}", test)
        text, name = "\n".join(lines), pick("meta.csv", "meta.txt", "meta.dat")
    else:
        text = pick(
            "\n".join(listed),
            json.dumps({word: listed}),
            f"{word}:\n" + "".join(f"  - {each}\n" for each in listed),
            "".join(f'<image split="{word}" file="{each}"/>' for each in listed),
            "\0".join(listed),
        )
        name = pick(word, "split", "b", f"birds_{word}", f".{word}") + pick(
            ".txt", ".csv", ".json", ".yaml", ".xml", ".pkl", ".lst", ""
        )
    place = pick("", "", "meta/", "a/b/c/d/", ".splits/", f"{path.partition('{c}')[0]}crow/")
    return photos(path, some) | {place + name: text.encode(pick("utf-8", "utf-16", "cp1252"))}


def test_no_stated_test_image_is_trained_on_whatever_states_it(tmp_path):
    accepted = 0
    for seed in range(300):
        files = stating(np.random.default_rng(seed))
        try:
            plan = make_plan(Data(path=str(put(tmp_path / str(seed), files))), Protocol(), 0)
        except UserError as refusal:
            assert "data." in str(refusal), (seed, list(files)[-1])
            continue
        train, _ = used_images(plan)
        trained = {IMAGE_OF[train.source.encoded(row)] for row in train.rows}
        assert trained.isdisjoint(TEST), (seed, list(files)[-1])
        accepted += 1
    assert accepted > 10
