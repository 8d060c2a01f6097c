"""Sources that are not image files."""

import gzip
import json
import pickle
import struct

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import fscil_jax
from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.data.images import as_png
from fscil_jax.data.sources import arrays
from fscil_jax.data.sources.opening import Data, open_dataset
from tests.support import TINY, assert_same_checkpoints, picture, run

LABELS = np.array([2, 0, 10, 0])
TRAIN, TEST = (np.stack([picture(label, index) for label in LABELS]) for index in (0, 1))


def assert_holds(dataset, train=TRAIN, test=TEST, names=("0", "2", "10")):
    assert dataset.class_names == names
    for part, pixels in ((dataset.train, train), (dataset.test, test)):
        assert (part is None) == (pixels is None)
        if part:
            assert part.labels.tolist() == [1, 0, 2, 0]
            found = np.stack([part.source.open(row) for row in part.rows])
            assert (found == pixels.reshape(4, 16, 16, -1)).all()


def opened(path, **fields):
    return open_dataset(Data(path=str(path), **fields))


@pytest.mark.parametrize("pattern", ["{kind[0]}_{split}", "{split}_{kind[1]}", "{split}{kind[2]}"])
@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (lambda x: x, LABELS),
        (lambda x: x.transpose(0, 3, 1, 2) / 255, LABELS[:, None] * 1.0),
        (lambda x: x.astype(int), np.eye(11)[LABELS]),
    ],
)
def test_npz(tmp_path, pattern, pixels, labels):
    stored = {}
    for split, images in (("train", TRAIN), ("test", TEST)):
        stored[pattern.format(split=split, kind=("x", "images", "X"))] = pixels(images)
        stored[pattern.format(split=split, kind=("y", "labels", "Y"))] = labels
    np.savez(tmp_path / "data.npz", **stored)
    assert_holds(opened(tmp_path / "data.npz"))


def test_an_npz_without_a_split_may_name_its_classes(tmp_path):
    np.savez(tmp_path / "data.npz", images=TRAIN, labels=LABELS, class_names=list("abcdefghijk"))
    assert_holds(opened(tmp_path / "data.npz"), test=None, names=("a", "c", "k"))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"x": TRAIN, "y": LABELS, "test_idx": [0]}, "may be its split"),
        ({"x": 3, "y": 3}, "must be"),
        ({"arr_0": TRAIN}, "must have images and labels"),
        ({"x": TRAIN, "y": LABELS[:3]}, "4 images, but labels of shape"),
        ({"x": TRAIN / 128 - 1, "y": LABELS}, "not normalised"),
        ({"x": TRAIN.reshape(4, -1, 3), "y": LABELS}, "channels on another axis"),
        ({"x": TRAIN[:, :3, :3], "y": LABELS}, "channels on another axis"),
        ({"x": TRAIN // 128, "y": LABELS}, "multiply by 255"),
        ({"x": TRAIN.reshape(4, -1), "y": LABELS}, r"not \[4, 768\]"),
        ({"x": TRAIN, "y": np.array([print] * 4)}, "Python objects"),
    ],
)
def test_a_wrong_npz_is_refused(tmp_path, stored, message):
    np.savez(tmp_path / "data.npz", **stored)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "data.npz")


@pytest.mark.parametrize(("suffix", "pack"), [("-ubyte", bytes), ("-ubyte.gz", gzip.compress)])
def test_idx(tmp_path, suffix, pack):
    for split, pixels in (("train", TRAIN[..., 0]), ("t10k", TEST[..., 0])):
        images = struct.pack(">4i", 2051, 4, 16, 16) + pixels.tobytes()
        (tmp_path / f"{split}-images-idx3{suffix}").write_bytes(pack(images))
        (tmp_path / f"{split}-labels-idx1{suffix}").write_bytes(
            pack(struct.pack(">2i4B", 2049, 4, *LABELS))
        )
    assert_holds(opened(tmp_path), TRAIN[..., 0], TEST[..., 0])
    (tmp_path / f"t10k-images-idx3{suffix}").write_bytes(pack(images)[:-9])
    with pytest.raises(UserError, match=r"t10k-images.* is damaged"):
        opened(tmp_path)


def write_parquet(file, pixels, labels):
    """As the `datasets` library does."""
    features = {"img": {"_type": "Image"}} | {
        name: {"_type": "ClassLabel", "names": list("abcdefghijk")} for name in ("fine", "coarse")
    }
    images = [{"bytes": as_png(Image.fromarray(image)), "path": None} for image in pixels]
    table = pyarrow.table({"img": images, "fine": labels, "coarse": [0] * len(labels)})
    file.parent.mkdir(exist_ok=True)
    parquet.write_table(
        table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        ),
        file,
    )


def test_parquet(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", TRAIN[:3], LABELS[:3])
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", TRAIN[3:], LABELS[3:])
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", TEST, LABELS)
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", TRAIN, [-1] * 4)
    with pytest.raises(UserError, match=r"data\.label_column .*: fine, coarse"):
        opened(tmp_path)
    dataset = opened(tmp_path, label_column="fine")
    assert_holds(pickle.loads(pickle.dumps(dataset)), names=("a", "c", "k"))  # As a worker gets it.
    (tmp_path / "data/train-00001-of-00002.parquet").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="is damaged"):
        opened(tmp_path, label_column="fine")


def test_one_parquet_file_with_a_split_column(tmp_path):
    images = [as_png(Image.fromarray(image)) for image in (*TRAIN, *TEST)]
    columns = {"image": images, "label": [*LABELS] * 2, "split": ["train"] * 4 + ["val"] * 4}
    parquet.write_table(pyarrow.table(columns), tmp_path / "all.parquet")
    assert_holds(opened(tmp_path / "all.parquet"))


def test_from_python():
    assert_holds(
        arrays.from_python((TRAIN, LABELS), zip(map(Image.fromarray, TEST), LABELS, strict=True))
    )
    tensors = zip(TRAIN.transpose(0, 3, 1, 2) / 255, LABELS, strict=True)  # As from torchvision.
    assert_holds(arrays.from_python(tensors, None), test=None)
    for wrong, message in (
        (TRAIN, "must be"),
        ([(TRAIN[0] / 2, 0)], "not normalised"),
        (3, "must be"),
    ):
        with pytest.raises(UserError, match=message):
            arrays.from_python(wrong, None)


@pytest.mark.slow
def test_a_run_on_arrays_is_the_run_on_their_files(photos, tmp_path):
    fields = {"train.epochs": 1, "protocol.shot": "all", "head": "prototype"}
    parts = {
        split: [
            (np.asarray(Image.open(file)), file.parent.name)
            for file in sorted(photos.glob(f"{split}/*/*"))
        ]
        for split in ("train", "test")
    }
    results = fscil_jax.run(read_config(TINY, fields), tmp_path / "arrays", **parts)
    assert results["sessions"] == run(photos, tmp_path / "files", **fields)["sessions"]
    assert_same_checkpoints(tmp_path / "arrays", tmp_path / "files")
    with pytest.raises(UserError, match="came from Python"):
        fscil_jax.run(tmp_path / "arrays/run.json", tmp_path / "again")
