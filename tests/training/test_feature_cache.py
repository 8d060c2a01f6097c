"""Features on disk: who shares them, what tells them apart, and what damage does."""

import os
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import fscil_jax
from fscil_jax.backbones import Features, from_scratch
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.data.cache import RowCache
from fscil_jax.data.dataset import Decoded, Examples, Listed
from fscil_jax.data.feature_cache import FeatureCache
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View
from fscil_jax.interface import Method, tables
from fscil_jax.interface.head import DescriptorHead
from fscil_jax.learner import feature_keys
from fscil_jax.learner.seen import digests
from fscil_jax.training.features import PATCHES, PATCHES_ONCE, POOLED, Extractor
from tests.support import FIXTURES, TINY, picture, run, save

VIEW = View(size=16, fit="crop")
PICTURES = [picture(0, index) for index in range(150)]
TINY_DINO = {"backbone__weights": str(FIXTURES / "pretrained/dinov2"), "view__size": 32}


def examples_of(items):
    return Examples.of(Listed(items), [0] * len(items), [""] * len(items))


def weights(gain=1.0):
    return {"backbone": {"gain": np.float32(gain)}}


class Backbone:
    """An extractor whose network is a line of NumPy, and counts its images."""

    def __init__(self, disk):
        self.images, self.dies_after = 0, np.inf
        self.extractor = Extractor(
            embed=None,
            paths=("backbone",),
            network=None,
            loader=Loader(VIEW),
            cache=RowCache(2**20),
            disk=disk,
            compiled=self,
            per_device=5,
        )

    def __call__(self, params, raw):
        if self.images >= self.dies_after:
            raise KeyboardInterrupt
        self.images += len(raw.pixels)
        patches = raw.pixels.reshape(-1, 16, 48) * np.asarray(params["backbone"]["gain"])
        return Features(patches, patches.sum(axis=1))

    def passes(self, items, reading=POOLED, gain=1.0):
        """How many images it took to give what the network gives."""
        before, examples = self.images, items if isinstance(items, Examples) else examples_of(items)
        found = [*self.extractor.read(weights(gain), examples, reading)]
        (raw,) = Loader(VIEW).single_pass(examples, len(examples))
        expected = gain * raw.pixels.reshape(-1, 16, 48)
        patches, pooled = map(np.concatenate, zip(*found, strict=True))
        np.testing.assert_array_equal(pooled, expected.sum(axis=1))
        np.testing.assert_array_equal(patches, expected[:, :0] if reading is POOLED else expected)
        return self.images - before


@pytest.fixture
def backbone():
    return Backbone(FeatureCache.of_user())


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_rows_follow_an_images_content_and_the_weights_values(backbone, tmp_path):
    assert backbone.passes(PICTURES[::2]) == 75
    assert backbone.passes(PICTURES[::-1]) == 75
    assert backbone.passes(Examples.joined(*map(examples_of, (PICTURES[9:], PICTURES[:3])))) == 0
    assert backbone.passes(PICTURES[:4], gain=2.0) == 4
    file = save(PICTURES[0], tmp_path / "a.png")
    assert backbone.passes([file]) == 1
    assert backbone.passes([file.rename(tmp_path / "b.png")]) == 0
    assert backbone.passes([save(PICTURES[1], tmp_path / "b.png")]) == 1
    # These have been through the view already, so the same pixels are cropped no further.
    viewed = Examples.of(Decoded(np.stack(PICTURES[:2]), 16, viewed=True), [0, 0], ["", ""])
    assert backbone.passes(viewed) == 2


def test_a_file_that_changes_during_a_run_is_not_stored_as_the_old_one(backbone, tmp_path):
    early = examples_of([save(PICTURES[0], tmp_path / "a.png")])
    backbone.passes(early, gain=2.0)
    save(PICTURES[1], tmp_path / "a.png")
    backbone.passes(early)
    assert backbone.passes([save(PICTURES[0], tmp_path / "a.png")]) == 1


def test_only_what_is_read_is_stored_and_the_pooled_feature_always(backbone, feature_cache):
    assert backbone.passes(PICTURES[:9], PATCHES_ONCE) == 9
    assert backbone.passes(PICTURES[:12]) == 3
    assert [file.name.split("-")[0] for file in feature_cache.iterdir()] == ["pooled"]
    assert [backbone.passes(PICTURES[:20], PATCHES) for _ in range(2)] == [20, 0]
    assert backbone.passes(PICTURES[:20]) == 0


def test_extraction_resumes_and_a_copy_of_the_folder_serves(backbone, feature_cache, tmp_path):
    backbone.dies_after = 100
    with pytest.raises(KeyboardInterrupt):
        backbone.passes(PICTURES)
    elsewhere = FeatureCache(shutil.copytree(feature_cache, tmp_path / "copy"), 2**24)
    assert Backbone(elsewhere).passes(PICTURES) == 50


def test_rows_that_vanish_while_they_are_read_are_extracted(backbone, feature_cache):
    expected = [*backbone.extractor.read(weights(), examples_of(PICTURES), POOLED)]
    batches = backbone.extractor.read(weights(), examples_of(PICTURES), POOLED)
    next(batches)
    shutil.rmtree(feature_cache)
    for found, batch in zip(batches, expected[1:], strict=True):
        np.testing.assert_array_equal(found.pooled, batch.pooled)


@pytest.mark.parametrize(
    "damage", ["bits", "header", "schema", "truncated", "swapped", "other weights"]
)
def test_damage_costs_only_a_pass(backbone, feature_cache, damage):
    backbone.passes(PICTURES)
    (file,) = feature_cache.iterdir()
    contents = np.fromfile(file, np.uint8)
    if damage == "bits":
        contents[np.random.default_rng(0).integers(100, len(contents), 400)] ^= 4
    elif damage == "header":
        contents[:16] = 0
    elif damage == "schema":
        contents[contents.tobytes().index(b"CREATE TABLE") + 8] ^= 128
    elif damage == "truncated":
        contents = contents[:70_000]
    contents.tofile(file)
    if damage == "swapped":
        with sqlite3.connect(file) as database:
            last = "SELECT data, checksum FROM arrays WHERE rowid = 150"
            database.execute(f"UPDATE arrays SET (data, checksum) = ({last}) WHERE rowid < 3")
        database.close()
    elif damage == "other weights":
        backbone.passes(PICTURES, gain=2.0)
        next(other for other in feature_cache.iterdir() if other != file).replace(file)
    assert backbone.passes(PICTURES) > 0
    backbone.passes(PICTURES)  # Damage that is found late takes the rows before it along.
    assert backbone.passes(PICTURES) == 0


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    backbone = Backbone(FeatureCache(tmp_path / "file" / "features", 2**24))
    assert [backbone.passes(PICTURES[:30]) for _ in range(2)] == [30, 30]
    assert capsys.readouterr().err.count("Cannot keep features") == 1


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 1"])
def test_a_read_only_or_full_disk_still_serves_its_rows(backbone, monkeypatch, pragma):
    backbone.passes(PICTURES[:10], PATCHES)
    connect = sqlite3.connect

    def limited(*arguments, **options):
        (database := connect(*arguments, **options)).execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", limited)
    assert backbone.passes(PICTURES, PATCHES) == 140
    assert 120 < backbone.passes(PICTURES, PATCHES) <= 140


def test_the_least_recently_used_table_goes_first_and_none_takes_over_half(tmp_path):
    cache, row = FeatureCache(tmp_path, 2**22), np.zeros(2**12, np.float32)
    keys = [str(number).encode() for number in range(400)]
    for age, table in enumerate("abc"):
        cache.put(table, dict.fromkeys(keys[:50], row))
        os.utime(tmp_path / f"{table}.features", (age, age))
    assert cache.get("a", keys[:1])
    for start in range(0, 400, 10):
        cache.put("d", dict.fromkeys(keys[start : start + 10], row))
        assert size_of(tmp_path) <= cache.limit
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["a", "d"]
    assert cache.get("d", keys[-50:]).keys() == set(keys[-50:]) and not cache.get("d", keys[:50])


def test_patches_that_cannot_all_stay_are_not_written(tmp_path):
    backbone = Backbone(FeatureCache(tmp_path, 800_000))
    backbone.passes(PICTURES, PATCHES)
    assert [file.name.split("-")[0] for file in tmp_path.iterdir()] == ["pooled"]


def test_two_processes_write_at_once(feature_cache):
    script = """if True:
        import sys, numpy as np
        from fscil_jax.data.feature_cache import FeatureCache
        cache = FeatureCache.of_user()
        print(flush=True), input()
        for number in range(int(sys.argv[1]), 200, 2):
            cache.put("both", {bytes([number]): np.full(500, number)})
    """
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    both = [subprocess.Popen([sys.executable, "-c", script, first], **pipes) for first in "01"]
    for process in both:
        process.stdout.readline()
    for process in both:
        os.write(process.stdin.fileno(), b"\n")
    for process in both:
        process.communicate(timeout=120)
    found = FeatureCache.of_user().get("both", [bytes([number]) for number in range(200)])
    assert {key[0]: row.mean() for key, row in found.items()} == {n: n for n in range(200)}


def test_the_limit_is_checked_and_zero_turns_it_off(monkeypatch):
    monkeypatch.setenv("FSCIL_FEATURES_MB", "0")
    assert FeatureCache.of_user() is None
    monkeypatch.setenv("FSCIL_FEATURES_MB", "4 GB")
    with pytest.raises(UserError, match="whole number"):
        FeatureCache.of_user()


def test_the_key_has_all_that_decides_a_feature_and_nothing_else(registry, backbone):
    class Scaled(Method):
        default_head = "prototype"
        gain: float = 1.0

        def embed(self, params, net, images):
            return net(params, self.gain * images)

    def key(keys="", changes=None, **fields):
        config = read_config(f"{TINY}:{keys}", {k.replace("__", "."): v for k, v in fields.items()})
        architecture = from_scratch("convnet5", 16) | (changes or {})
        return feature_keys.of_features(Settings.of(config).settled(), architecture)

    registry.register("scaled", Scaled)
    assert key() == key("method=prototype,head=teen", seed=3, view__augment="none")
    keys = [key(), key(changes={"strides": (1, 2)}), key(view__size=24), key(view__bits=12)]
    keys += key(view__fit="crop"), key(view__normalisation="half"), key("method=scaled")
    keys += key(view__interpolation="bicubic"), key("method=scaled", scaled__gain=2.0)
    registry._code[Scaled] = "edited"
    keys.append(key("method=scaled"))
    extractor = replace(backbone.extractor, key=keys[0])
    keys += extractor.averaging(True, False).key, extractor.averaging(False, True).key
    assert len(set(keys)) == len(keys)


class Projected(DescriptorHead):
    """A class is the mean square of its patches, about the base images' mean patch."""

    class_tables = ("means",)
    exponent: float = 2.0

    @property
    def headline(self):
        return "projected"

    @staticmethod
    def fit_basis(batches, exponent):
        patches = np.concatenate([batch.patches for batch in batches])
        return {"centre": patches.mean(axis=(0, 1)), "exponent": np.float32(exponent)}

    def basis(self, head):
        return head["basis"]

    @staticmethod
    def describe(basis, features):
        offsets = jnp.abs(features.patches - basis["centre"][None, None])
        return (offsets ** basis["exponent"]).mean(axis=1)

    def enrol(self, params, session):
        head = params["head"] or {
            "basis": session.fit_basis(params, session.examples[::4], exponent=self.exponent)
        }
        rows = np.concatenate([rows for rows, _ in session.descriptors(params, head["basis"])])
        return tables.appended(head, {"means": session.examples.class_means(rows)})

    def scores_of(self, head, descriptors):
        return {"projected": -jnp.square(descriptors[:, None] - head["means"][None]).sum(axis=2)}


def test_a_descriptor_that_could_read_a_field_is_refused(registry, photos, tmp_path):
    class Bound(Projected):
        def describe(self, basis, features):
            return (jnp.abs(features.patches) ** self.exponent).mean(axis=1)

    registry.register("bound", Bound)
    with pytest.raises(UserError, match=r"Bound\.describe must be a staticmethod"):
        run(photos, tmp_path / "run", "method=prototype,head=bound")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_runs_heads_and_draws_share_one_pass(
    registry, photos, tmp_path, feature_cache, monkeypatch
):
    registry.register("projected", Projected)
    seen, stream = [], Extractor.stream

    def counted(self, params, examples, *seed):
        seen.extend(examples.ids)
        return stream(self, params, examples, *seed)

    def passes(name, head, **fields):
        seen.clear()
        keys = f"backbone=dinov2_small,head={head}"
        run(photos, tmp_path / name, keys, data__calibration_images=0, **TINY_DINO, **fields)
        return len(seen)

    monkeypatch.setattr(Extractor, "stream", counted)
    images = 4 * 8 + 4 * 3 + 8 * 3
    assert passes("first", "projected") == images
    kinds = sorted(file.name.split("-")[0] for file in feature_cache.iterdir())
    assert kinds == ["descriptors", "pooled", "sets"]
    assert passes("second", "prototype") == 0
    shots = set(fscil_jax.load(tmp_path / "first")._manifest.sessions[1].shots)
    assert 0 < passes("draw", "projected", protocol__seed=1) <= 4 * 3
    assert all("train/" in name and name not in shots for name in seen)

    # What was read from the disk is what the backbone gives, and a learner adds nothing to it.
    before = {file: file.read_bytes() for file in feature_cache.iterdir()}
    learner = fscil_jax.load(tmp_path / "draw")
    patches = learner.patches(photos / "train" / "class 1")
    expected = np.square(patches - learner.params["head"]["basis"]["centre"]).mean(axis=(0, 1))
    np.testing.assert_allclose(learner.params["head"]["means"][1], expected, rtol=1e-4)
    learner.add_classes({"private": PICTURES[:2]}).predict(PICTURES[2:4])
    assert before == {file: file.read_bytes() for file in feature_cache.iterdir()}
    np.testing.assert_array_equal(
        np.sort(learner._seen.base),
        np.sort(digests(learner._model, examples_of([*photos.glob("train/class [0-3]/*")]))),
    )


def test_calibrating_passes_no_image_again(photos, tmp_path, monkeypatch):
    seen, stream = [], Extractor.stream

    def counted(self, params, examples, *seed):
        seen.extend(examples.ids)
        return stream(self, params, examples, *seed)

    monkeypatch.setattr(Extractor, "stream", counted)
    monkeypatch.setattr("fscil_jax.experiment.self_calibration.FEWEST", 8)
    run(photos, tmp_path, "backbone=dinov2_small,method=comp_plus", comp_plus__axes=3, **TINY_DINO)
    assert fscil_jax.load(tmp_path).temperature
    assert len(seen) == len(set(seen))
