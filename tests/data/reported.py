"""Folders as users reported them: six classes, with 48 training and 24 test images."""

import io
import json
from functools import cache

import pyarrow
from PIL import Image
from pyarrow import parquet

from tests.support import picture

BIRDS = ("crow", "finch", "héron", "owl", "swift", "wren")
TRAIN, TEST = (
    [(bird, n) for bird in BIRDS for n in numbers] for numbers in (range(8), range(8, 12))
)
ALL = TRAIN + TEST


@cache
def photo(bird, number, kind="PNG"):
    Image.fromarray(picture(BIRDS.index(bird), number, 8)).save(out := io.BytesIO(), kind)
    return out.getvalue()


def fill(pattern, bird, number):
    """`{c}` is the class, `{k}` its number, `{n}` the image's within it, and `{s}` its split."""
    k, split = BIRDS.index(bird), "train" if number < 8 else "test"
    return pattern.format(c=bird, k=k, n=number, s=split, i=100 * k + number, f=number % 3)


def photos(pattern, which=ALL, kind="PNG"):
    return {fill(pattern, *image): photo(*image, kind) for image in which}


def names(pattern, which):
    return [fill(pattern, *image) for image in which]


def rows(pattern, which=ALL, header=None):
    return "\n".join([*filter(None, [header]), *names(pattern, which)])


def as_parquet(which, *, stored=True, **columns):
    images = [{"bytes": photo(*i) if stored else None, "path": f"{i[1]}.png"} for i in which]
    kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    table = {"image": pyarrow.array(images, kind), "label": [bird for bird, _ in which]}
    table |= {heading: names(pattern, which) for heading, pattern in columns.items()}
    parquet.write_table(pyarrow.table(table), out := io.BytesIO())
    return out.getvalue()


def put(root, files):
    """Bytes, text, or None for an empty folder."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (root / name).mkdir()
        else:
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


FOLDERS, FLAT = photos("{c}/{n}.jpg"), photos("images/{i}.jpg")
SPLIT = photos("{s}/{c}/{n}.jpg")


def two_lists(pattern, encoding="utf-8", place="{}.txt", header=None):
    parts = {"train": TRAIN, "test": TEST}
    return {
        place.format(s): rows(pattern, own, header).encode(encoding) for s, own in parts.items()
    }


def masks(pattern):
    return dict.fromkeys(names(pattern, ALL), photo("crow", 99))


COOP = json.dumps({"train": names("{c}/{n}.jpg", TRAIN), "test": names("{c}/{n}.jpg", TEST)})
_ZHOU = {
    split: [[fill("{c}/{n}.jpg", *image), BIRDS.index(image[0]), image[0]] for image in own]
    for split, own in (("train", TRAIN), ("test", TEST))
}
ZHOU = photos("images/{c}/{n}.jpg") | {"split_zhou_Birds.json": json.dumps(_ZHOU)}
PETS = (
    photos("images/{c}_{n}.jpg")
    | masks("annotations/trimaps/{c}_{n}.png")
    | two_lists("{c}_{n} {k} 1 {k}", place="annotations/{}.txt")
)
PETS_LISTS = {"train_path": "annotations/train.txt", "test_path": "annotations/test.txt"}
FOUR_SPLITS = {
    "train-00000-of-00001.parquet": as_parquet(TRAIN),
    "train_noisy-00000-of-00001.parquet": as_parquet([(bird, 20) for bird in BIRDS]),
    "test-00000-of-00001.parquet": as_parquet(TEST),
    "test_hard-00000-of-00001.parquet": as_parquet([(bird, 21) for bird in BIRDS]),
}
