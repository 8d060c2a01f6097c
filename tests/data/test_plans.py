"""Copies, shots and classes' names; and that stored runs keep the plans that they began with."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from fscil_jax import UserError
from fscil_jax.data import images
from fscil_jax.data.contents import copy_keys, digests
from fscil_jax.data.dataset import Decoded, Examples, Listed
from fscil_jax.data.identity import fingerprint
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.plan import make_plan, used_images
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.classes import images_by_class
from fscil_jax.data.sources.opening import Data
from fscil_jax.data.views import View
from tests.data.released import CASES, HASHES
from tests.data.reported import ALL, BIRDS, FOLDERS, SPLIT, TEST, TRAIN, photo, photos, put, rows
from tests.support import save


def plan_of(root, rules=None, **fields):
    return make_plan(Data(path=str(root), **fields), Protocol(**rules or {}), 0)


def pixels(part):
    return [part.source.open(row).tobytes() for row in part.rows]


def names(plan):
    return tuple(name for task in plan.tasks for name in task.class_names)


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize(
    "copies",
    [
        photos("{c}/{n} (1).png"),
        photos("{c}/again {i}.bmp", kind="BMP"),
        photos("wren/{i}b.png", ALL[::5]),
    ],
    ids=["bytes", "pixels", "another class"],
)
def test_copies_stay_on_one_side_of_a_drawn_split(tmp_path, copies, validation):
    plan = plan_of(put(tmp_path, FOLDERS | copies), {"sessions": 0, "validation": validation})
    train, test = (set(pixels(part)) for part in used_images(plan))
    assert train.isdisjoint(test) and 12 <= len(test) <= 15


def test_a_large_jpeg_with_other_metadata_is_a_copy(tmp_path):
    for bird, n in ALL[:16]:
        (tmp_path / bird).mkdir(exist_ok=True)
        image = Image.fromarray(
            np.random.default_rng([len(bird), n]).integers(0, 255, (160, 160), np.uint8)
        )
        for comment in ("a", "b"):
            image.save(tmp_path / bird / f"{n}{comment}.jpg", comment=comment)
    train, test = (pixels(part) for part in used_images(plan_of(tmp_path)))
    assert set(train).isdisjoint(test) and (len(train), len(test)) == (24, 8)


def test_copies_of_stated_test_images_are_not_trained_on(tmp_path):
    put(tmp_path, SPLIT | photos("train/{c}/{n}.bmp", TEST[::2], "BMP"))
    plan = plan_of(tmp_path, {"shot": "all"})
    assert [len(part) for part in used_images(plan)] == [48, 24]
    assert (
        "left out of training: 12. For example, test/crow/10.jpg is train/crow/10.bmp"
        in plan.summary
    )


def test_a_class_of_one_image_leaves_the_others_their_five_shots(tmp_path):
    plan = plan_of(
        put(tmp_path, FOLDERS | {"zebra/1.jpg": photo("owl", 50)}), {"way": 3, "sessions": 1}
    )
    assert np.bincount(plan.tasks[1].train.labels)[4:].tolist() == [5, 5, 1]
    assert "3-way 1 to 5-shot" in plan.describe()


@pytest.mark.parametrize(
    "pattern", ["Objects/{c}/{n}.jpg", "a/b/{c}/images/{n}.jpg", "{s}/x/{c}/{n}.jpg"]
)
def test_wrappers_are_no_part_of_a_name(tmp_path, pattern):
    assert names(plan_of(put(tmp_path, photos(pattern)))) == BIRDS
    assert tuple(images_by_class(tmp_path)) == BIRDS


def test_classes_can_be_left_out_renamed_and_merged(tmp_path):
    plan = plan_of(
        put(tmp_path, SPLIT), leave_out="crow, owl", rename="finch=song bird,wren=song bird"
    )
    assert names(plan) == ("song bird", "héron", "swift")
    assert np.bincount(plan.tasks[0].test.labels).tolist() == [8, 4, 4]
    with pytest.raises(UserError, match="Did you mean 'finch'"):
        plan_of(tmp_path, leave_out="finh")
    with pytest.raises(UserError, match="Write old=new"):
        plan_of(tmp_path, rename="finch")


def test_users_choose_their_shots_which_are_never_held_out(tmp_path):
    chosen = [(bird, n) for bird in BIRDS[4:] for n in range(10)]
    shots = str(put(tmp_path, FOLDERS | {"mine.txt": rows("{c}/{n}.jpg", chosen)}) / "mine.txt")
    plan = plan_of(tmp_path, shot_lists=shots)
    assert plan.shots == "listed" and sorted(plan.tasks[2].test.ids) == [
        "wren/10.jpg",
        "wren/11.jpg",
    ]
    assert plan.tasks[2].train.ids.tolist() == [f"wren/{n}.jpg" for n in range(10)]
    for text, message in (
        ("swift/1.jpg", "0 images of the novel class 'wren'"),
        ("1.jpg", "several"),
    ):
        (tmp_path / "mine.txt").write_text(text)
        with pytest.raises(UserError, match=message):
            plan_of(tmp_path, shot_lists=shots)


def test_a_test_image_cannot_be_chosen_as_a_shot(tmp_path):
    put(tmp_path, SPLIT | {"mine.txt": "test/wren/9.jpg"})
    with pytest.raises(UserError, match="not a training image"):
        plan_of(tmp_path, shot_lists=str(tmp_path / "mine.txt"))


def test_a_file_is_read_once_for_its_copies_and_its_identity(tmp_path, monkeypatch):
    read, original = [], images.read_bytes
    monkeypatch.setattr(images, "read_bytes", lambda path: read.append(path) or original(path))
    train, _ = used_images(plan_of(put(tmp_path, SPLIT), {"sessions": 0}))
    assert digests(train) == [hashlib.sha256(photo(*image)).digest() for image in TRAIN]
    assert len(read) == 72


def test_an_array_is_identified_by_its_shape_and_values():
    array = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    expected = [hashlib.sha256(b"(2, 2, 3)" + bytes(range(n, n + 12))).digest() for n in (0, 12)]
    for source in (Decoded(array, 2), Listed([array[0], Image.fromarray(array[1])])):
        examples = Examples.of(source, [0, 0], ["a", "b"])
        assert digests(examples) == digests(Examples.joined(examples)) == expected


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_keeps_its_split_names_and_shots(tmp_path, name):
    files, fields = CASES[name]
    fields = fields | {"path": str(put(tmp_path, files) / fields.get("path", ""))}
    assert (
        fingerprint(make_plan(Data(**fields, as_released=True), Protocol(), 0).tasks)
        == HASHES[name]
    )


def test_every_lossless_encoding_is_a_copy_and_a_shared_top_line_is_not(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8)
    image, turn = Image.fromarray(grey), Image.Exif()
    turn[274] = 3
    copies = {
        "a.png": (image, {}),
        "b.png": (image.convert("RGB"), {"compress_level": 0}),
        "c.png": (image.convert("P"), {}),
        "d.png": (image.convert("RGBA"), {}),
        "e.png": (image.rotate(180), {"exif": turn}),
        "f.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "g.webp": (image, {"lossless": True}),
    }
    others = {
        "top.png": (Image.fromarray(np.vstack([grey[:-1], grey[:1]])), {}),
        "clear.png": (image, {"transparency": int(grey[0, 0])}),
    }
    for name, (picture, options) in (copies | others).items():
        picture.save(tmp_path / name, **options)
    files = [str(tmp_path / name) for name in copies | others]
    (keys,) = copy_keys(Examples.of(Listed(files), [0] * 9, files))
    assert len(set(keys[:7])) == 1 and len(set(keys)) == 3
    assert images.top_line((tmp_path / "a.png").read_bytes()) == grey[0].repeat(3).tobytes()


def test_a_dark_16_bit_image_has_the_depth_of_its_neighbours(tmp_path):
    for name, level in {"a/1": 200, "a/2": 4095, "b/1": 1000, "b/2": 2000}.items():
        save(Image.fromarray(np.full((16, 16), level, np.uint16)), tmp_path / f"{name}.png")
    assert plan_of(tmp_path).bits == 12 and plan_of(tmp_path, as_released=True).bits is None
    dark = Examples.of(Listed([tmp_path / "a/1.png"]), [0], [""])
    seen = [Loader(View(bits=bits)).keep(dark).max() for bits in (None, 10, 12)]
    assert seen == [200, round(200 * 255 / 1023), round(200 * 255 / 4095)]
