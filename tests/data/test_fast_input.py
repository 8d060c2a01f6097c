"""Decoding less, decoding once, and keeping fewer features."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from fscil_jax.data import cache, images
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View
from tests.support import FIXTURES, assert_identical, picture, run, save


def views_of(file):
    examples = Examples.of(Listed([file]), [0], [""])
    views = (View(size=224, fit="crop", augment="none", quick_decoding=q) for q in (False, True))
    return [Loader(view).keep(examples).astype(float) for view in views]


def test_only_a_large_photo_is_decoded_smaller_and_its_view_hardly_changes(tmp_path):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    assert_identical(*views_of(save(photo.resize((800, 600)), tmp_path / "small.jpg")))
    turned = Image.Exif()
    turned[274] = 6
    file = save(photo.resize((1800, 1400)), tmp_path / "large.jpg", exif=turned)
    whole, quick = views_of(file)
    assert 0 < np.abs(whole - quick).mean() < 2
    assert images.load(file, least_side=320).size == (350, 450)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_crops_from_a_decoded_copy_are_those_from_the_files(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pictures = [picture(i, 0, 30 + 9 * i)[:, : 28 + 7 * i] for i in range(6)]
    examples = Examples.of(Listed(pictures), range(6), [""] * 6)[::-1]

    def batches(steps, workers=0, **fields):
        loader = Loader(View(size=28, augment="crop_flip", **fields), workers)
        for raw, _ in loader.training_batches(examples, Order(6, 3, 0), steps, slice(None)):
            assert len(list(tmp_path.glob("fscil-*"))) == (len(steps) > 2 and "crop_from" in fields)
            yield raw.pixels

    copied = list(batches(range(4), workers, crop_from=40))
    assert_identical(copied[2:], list(batches(range(2, 4), crop_from=40)))  # As when resuming.
    assert not np.array_equal(copied, list(batches(range(4))))
    assert_identical(*(list(batches(range(4), fit="crop", **f)) for f in ({"crop_from": 32}, {})))
    assert not list(Path(tmp_path).glob("fscil-*"))


def test_features_past_the_limit_are_never_written_and_give_the_same_results(
    photos, tmp_path, monkeypatch
):
    weights = str(FIXTURES / "pretrained/dinov2")
    fields = {"backbone__weights": weights, "view__size": 32}
    keys, sizes, store = "backbone=dinov2_small,head=frn", [], cache.RowCache.store

    def noted(self, batches, count):
        rows = store(self, batches, count)
        sizes.extend([rows.disk_bytes] * (len(rows.row_shape) == 1))  # Features, and not pixels.
        return rows

    monkeypatch.setattr(cache.RowCache, "store", noted)
    expected = run(photos, tmp_path / "kept", keys, data__cache_mb=0, **fields)
    assert sum(sizes)
    sizes.clear()
    limited = run(photos, tmp_path / "not", keys, data__cache_mb=0, data__temporary_mb=0, **fields)
    assert limited == expected and not sizes


def test_an_images_views_share_one_decoding(monkeypatch):
    opened, load = [], images.load
    monkeypatch.setattr(images, "load", lambda image, **_: opened.append(1) or load(image))
    examples = Examples.of(Listed([picture(i, 0, 40) for i in range(4)]), range(4), [""] * 4)
    loader, order = Loader(View(size=16, augment="crop_flip")), Order(4, 4, 0, views=3)
    ((raw, _),) = loader.training_batches(examples, order, range(1), slice(None))
    assert len(opened) == 4 and len({view.tobytes() for view in raw.pixels}) == 12
