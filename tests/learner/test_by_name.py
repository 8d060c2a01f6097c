"""Heads that use names, and classes that have nothing else. The towers are tiny and random."""

import json
import shutil
from functools import cache

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.backbones import text
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.experiment import initialisation
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.learner import naming
from fscil_jax.plugins import TextHead, register
from fscil_jax.scores.names import centres_of, suits, with_names_alone
from fscil_jax.training.features import Extractor
from tests.analysis.support import restamped
from tests.backbones.towers import MODELS
from tests.support import TINY, picture, run, save

ANIMALS = "ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen"
READABLE = {f"class {label}": animal for label, animal in enumerate(ANIMALS)}
ABOUT = {"bee": ["It hums.", "It stings."], "class 6": ["It has horns."]}
TEMPLATES = "a {}.", "art of a {}"
IMAGES = [picture(label, 700) for label in range(8)]
WOLVES = [picture(20, index) for index in range(4)]
HELD_OUT = {f"class {c}": [picture(c, 800 + i) for i in range(7)] for c in range(8)}
KEYS = "method=prototype,backbone=siglip_base"
SIGLIP = {"backbone__weights": str(MODELS / "siglip"), "view__size": 32, "train__epochs": 0}


def named_run(photos, folder, head, **fields):
    names = {"names__readable": READABLE, "names__descriptions": ABOUT}
    fields = SIGLIP | names | {"names__templates": TEMPLATES} | fields
    return run(photos, folder, f"{KEYS},head={head}", **fields)


@pytest.fixture(scope="module")
def folder_of(photos, tmp_path_factory):
    @cache
    def made(head):
        named_run(photos, folder := tmp_path_factory.mktemp(head), head)
        return folder

    return made


@pytest.fixture(scope="module")
def bimc(folder_of):
    return fscil_jax.load(folder_of("bimc"))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def words_of(learner, name, descriptions=()):
    def direction(lines):
        rows = text.embed(learner._manifest.architecture, SIGLIP["backbone__weights"], None, lines)
        return unit(rows.mean(axis=0))

    t = direction([template.format(name) for template in TEMPLATES])
    return (t + (direction(descriptions) if descriptions else t)) / 2


def all_words(learner):
    about = {"bee": ABOUT["bee"], "gnu": ABOUT["class 6"]}
    return np.array([words_of(learner, name, about.get(name)) for name in ANIMALS])


@pytest.mark.slow
def test_zero_shot_is_the_cosine_with_the_words(folder_of):
    learner = fscil_jax.load(folder_of("zero_shot")).calibrate(HELD_OUT)
    words = np.vstack([all_words(learner), words_of(learner, "grey wolf", ["It howls."])])
    expected = unit(learner.embed(IMAGES)) @ unit(words).T
    more = learner.add_classes({"grey_wolf": []}, descriptions={"grey wolf": "It howls."})
    np.testing.assert_allclose(more.scores(IMAGES), expected, atol=1e-5)
    assert more.threshold == learner.threshold  # To this head, no class has more than a name.
    np.testing.assert_array_equal(
        more.add_shots({"grey_wolf": WOLVES}).scores(IMAGES), more.scores(IMAGES)
    )


def test_bimc_is_its_equations(bimc, photos):
    shots = [name for session in bimc._manifest.sessions for name in session.shots]
    files = [list((photos / f"train/class {label}").iterdir()) for label in range(4)]
    files += [[photos / name for name in shots[start : start + 3]] for start in range(0, 12, 3)]
    v = np.array([unit(unit(bimc.embed(some)).mean(axis=0)) for some in files])
    for novel in range(4, 8):
        towards = sum(np.exp(16 * v[novel] @ base) * base for base in v[:4])
        v[novel] = unit(0.9 * v[novel] + 0.1 * unit(towards))
    expected = unit(bimc.embed(IMAGES)) @ unit(0.65 * all_words(bimc) + 0.35 * v).T
    np.testing.assert_allclose(bimc.scores(IMAGES), expected, atol=1e-5)
    fewer = bimc.remove_classes(["class 1", "class 6"])
    np.testing.assert_allclose(fewer.scores(IMAGES), np.delete(expected, [1, 6], 1), atol=1e-5)


def test_a_name_alone_wins_where_it_beats_the_name_of_the_best_class_with_images():
    rng = np.random.default_rng(0)
    scores, by_text = 0.5 + rng.random((200, 5)), 0.1 * rng.random((200, 5))
    has_images = np.array([True, False, True, True, False])
    found = np.asarray(with_names_alone(scores, by_text, has_images))
    np.testing.assert_allclose(found[:, has_images], scores[:, has_images], rtol=1e-6)
    for row, own, words in zip(found, scores, by_text, strict=True):
        assert row.argmax() == max(1, 4, max(0, 2, 3, key=own.__getitem__), key=words.__getitem__)
    np.testing.assert_allclose(
        with_names_alone(scores, by_text, np.zeros(5, bool)), by_text, rtol=1e-6
    )


def test_arbitrary_names_are_told_from_true_ones_across_the_gap_between_images_and_text():
    looks, noise, arbitrary = np.random.default_rng(0).normal(size=(3, 30, 512))
    means, counts = np.hstack([9 * noise, looks + 2]), np.full(30, 5)  # Of two joined backbones.
    for words, expected in ((looks + 2 * noise - 2, True), (arbitrary - 2, False)):
        texts = np.hstack([0 * noise, words])
        for base in (2, 20):
            found = suits(means, texts, counts, centres_of(means[:base], texts[:base]))
            assert found[:base].tolist() == [expected] * base
        assert found.tolist() == [expected] * 30


def test_a_name_alone_takes_no_image_from_a_class_whose_name_says_nothing(bimc):
    names, named = np.array(bimc.class_names), bimc.params["head"]["named"]
    before, after = (each.scores(IMAGES) for each in (bimc, bimc.add_classes({"wolf": []})))
    texts = np.vstack([all_words(bimc), words_of(bimc, "wolf")])
    cosines, best = unit(bimc.embed(IMAGES)) @ unit(texts).T, before.argmax(axis=1)
    by_name = cosines[:, 8] > cosines[range(8), best]
    assert (by_name & ~named[best]).any()
    np.testing.assert_array_equal(after.argmax(axis=1) == 8, by_name & named[best])
    with pytest.raises(UserError, match=r"'wolf' has no images.*say too little"):
        bimc.remove_classes(names[named].tolist()).add_classes({"wolf": []})
    with pytest.raises(UserError, match="no well-named class left"):
        bimc.add_classes({"wolf": []}).remove_classes(names[named].tolist())


def test_a_name_and_then_shots_equal_both_at_once(bimc, tmp_path):
    about, lynx = {"wolf": "It howls."}, [picture(21, 0)]
    whole = bimc.add_classes({"wolf": WOLVES, "lynx": lynx}, descriptions=about)
    bimc.add_classes({"wolf": [], "lynx": lynx}, descriptions=about).save(tmp_path / "wolf")
    named = fscil_jax.load(tmp_path / "wolf")
    assert np.abs(named.scores(IMAGES) - whole.scores(IMAGES))[:, 8].min() > 1e-4
    parts = named.add_shots({"wolf": WOLVES[:1]}).add_shots({"wolf": WOLVES[1:]})
    np.testing.assert_allclose(parts.scores(IMAGES), whole.scores(IMAGES), atol=1e-5)
    assert parts._manifest.sessions == whole._manifest.sessions


@pytest.mark.long
def test_a_run_with_no_image_to_learn_from_is_zero_shot(photos, tmp_path):
    named_run(
        photos, tmp_path, "bimc", protocol__base_classes=0, protocol__sessions=4, protocol__shot=0
    )
    learner = fscil_jax.load(tmp_path)
    expected = unit(learner.embed(IMAGES)) @ unit(all_words(learner)).T
    np.testing.assert_allclose(learner.scores(IMAGES), expected, atol=1e-5)
    taught = learner.add_shots({"class 5": WOLVES}).scores(IMAGES)
    v = unit(unit(learner.embed(WOLVES)).mean(axis=0))
    mixed = unit(0.65 * all_words(learner)[5] + 0.35 * v)
    np.testing.assert_allclose(taught[:, 5], unit(learner.embed(IMAGES)) @ mixed, atol=1e-5)


def test_a_calibration_does_not_hold_for_a_name_alone(bimc):
    bimc = bimc.calibrate(HELD_OUT)
    named = bimc.add_classes({"wolf": []})
    with pytest.raises(UserError, match="only a name, as 'wolf' has"):
        named.predict(IMAGES, or_none=True)
    assert named.add_shots({"wolf": WOLVES}).threshold == bimc.threshold
    with pytest.raises(UserError, match=r"no images of 1 .* such as 'wolf'"):
        named.calibrate(HELD_OUT)
    assert named.calibrate(HELD_OUT | {"wolf": WOLVES}).probabilities(IMAGES).shape == (8, 9)


@pytest.mark.slow
def test_the_command_adds_a_name_that_exports(folder_of, fscil, tmp_path):
    lynx = save(picture(21, 0), tmp_path / "n021/0.png").parent
    command = "add", folder_of("bimc"), lynx, "--name=wolf", f"--out={tmp_path / 'more'}"
    assert "such as 'n021'" in fscil(*command, status=1).err
    (tmp_path / "names.csv").write_text("n021,lynx\n")
    fscil(*command, f"--readable={tmp_path / 'names.csv'}")
    learner = fscil_jax.load(tmp_path / "more")
    assert learner.class_names[8:] == ["n021", "wolf"]
    words = [words_of(learner, name) for name in ("lynx", "wolf")]
    np.testing.assert_allclose(learner.params["head"]["texts"][8:], words, atol=1e-5)

    images = np.stack([picture(label, 700, 32) for label in range(8)])
    learner.export(file := tmp_path / "model.jaxexport")
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    np.testing.assert_allclose(exported.call(images), learner.scores(images), atol=1e-4)


def test_a_run_keeps_its_names_and_notices_a_changed_file(photos, folder_of, tmp_path):
    (file := tmp_path / "names.json").write_text(json.dumps(dict(reversed(READABLE.items()))))
    results = named_run(photos, folder := folder_of("bimc"), "bimc", names__readable=str(file))
    file.write_text(json.dumps(READABLE | {"class 7": "owl"}))
    with pytest.raises(UserError, match=r"was {'class 7': 'hen'} and is now {'class 7': 'owl'}"):
        named_run(photos, folder, "bimc", names__readable=str(file))
    file.unlink()
    assert fscil_jax.run(read_config(folder / "run.json"), folder) == results


def test_other_names_enrol_a_donors_classes_again(photos, folder_of, tmp_path):
    changed = {"names__readable": READABLE | {"class 0": "owl"}}
    named_run(photos, tmp_path, "zero_shot", init_from=str(folder_of("zero_shot")), **changed)
    learner = fscil_jax.load(tmp_path)
    np.testing.assert_allclose(
        learner.params["head"]["texts"][0], words_of(learner, "owl"), atol=1e-5
    )


def test_a_donors_words_are_not_kept_for_renamed_classes(photos, folder_of, tmp_path, monkeypatch):
    donor = shutil.copytree(folder_of("zero_shot"), tmp_path / "donor")
    restamped(donor, base_pixel_hash="same")  # As two copies of CIFAR-100 have it.
    monkeypatch.setattr(initialisation, "base_pixel_hash", lambda *_: "same")
    named_run(photos, tmp_path / "run", "zero_shot", init_from=str(donor), data__rename="class 0=a")
    learner = fscil_jax.load(tmp_path / "run")
    np.testing.assert_allclose(
        learner.params["head"]["texts"][0], words_of(learner, "a"), atol=1e-5
    )


def test_a_donor_is_refused_once_its_text_tower_has_changed(photos, folder_of, tmp_path):
    donor = shutil.copytree(folder_of("zero_shot"), tmp_path / "donor")
    restamped(donor, weights_hash="of other weights")
    with pytest.raises(UserError, match="has gone or has changed"):
        named_run(photos, tmp_path / "run", "zero_shot", init_from=str(donor))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"names__readable": READABLE | {"class 7": ""}},
            "1 of these 8 .* 'class 7'.*readable=FILE",
        ),
        ({"names__descriptions": {"bea": "It hums."}}, "'bea', which is no class here"),
        ({"backbone__weights": str(MODELS / "dinov2")}, "has no text tower"),
    ],
)
def test_a_run_is_refused_before_any_feature(photos, tmp_path, monkeypatch, fields, message):
    monkeypatch.delattr(Extractor, "stream")
    with pytest.raises(UserError, match=message):
        named_run(photos, tmp_path / "run", "bimc", **fields)
    assert not (tmp_path / "run").exists()


def test_a_head_that_only_can_use_names_is_told_which_are_missing(photos, tmp_path, registry):
    told = []

    class Listener(PrototypeHead, TextHead):
        needs_names = False

        def enrol(self, params, session):
            told.append(session.texts())
            return super().enrol(params, session)

    register("listener", Listener)
    named_run(photos, tmp_path, "listener", names__readable={"class 1": "bee"})
    assert told[0].named.tolist() == [False, True, False, False]
    np.testing.assert_allclose(np.linalg.norm(told[0].names, axis=1), [0, 1, 0, 0], atol=1e-5)
    assert [len(rows) for rows in told[0].descriptions] == [0, 2, 0, 0]
    with pytest.raises(UserError, match="no images, and its name is a number or an id"):
        fscil_jax.load(tmp_path).add_classes({"n021": []})
    with pytest.raises(UserError, match=r"Listener\.enrol left out a class"):
        fscil_jax.load(tmp_path).add_classes({"wolf": [], "lynx": WOLVES})


def test_a_head_or_a_method_that_needs_images_refuses(finished, bimc):
    with pytest.raises(UserError, match=r"'wolf' has no images.*'comp' does not use names"):
        fscil_jax.load(finished).add_classes({"wolf": []})
    with pytest.raises(UserError, match="would have no effect"):
        fscil_jax.load(finished).add_classes({"wolf": WOLVES}, descriptions={"wolf": "It howls."})
    tuned = Settings.of(read_config(f"{TINY}:method=finetune,head=bimc"))
    with pytest.raises(UserError, match="'finetune' learns from the images of every class"):
        naming.check(tuned, bimc._manifest.architecture, ["wolf"], ["wolf"])
