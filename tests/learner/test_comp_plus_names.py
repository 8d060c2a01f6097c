"""`comp_plus` with a text tower, which is tiny and random."""

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.heads.comp_plus import CompPlusHead
from fscil_jax.scores.estimators import calibration
from fscil_jax.scores.names import need
from tests.learner.test_by_name import (
    HELD_OUT,
    IMAGES,
    READABLE,
    WOLVES,
    all_words,
    named_run,
    unit,
    words_of,
)
from tests.support import picture

SMALL = {"comp_plus__axes": 3, "data__calibration_images": 0}


@pytest.fixture(scope="module")
def learner(photos, tmp_path_factory):
    named_run(photos, folder := tmp_path_factory.mktemp("named"), "comp_plus", **SMALL)
    return fscil_jax.load(folder)


@pytest.fixture(scope="module")
def well_named(photos, tmp_path_factory):
    """The random tower happens to find each of these names fitting."""
    words = "hen", "table", "snake", "house", "emu", "seal", "toad", "otter"
    names = {"names__readable": dict(zip(READABLE, words, strict=True)), "names__descriptions": {}}
    named_run(photos, folder := tmp_path_factory.mktemp("well"), "comp_plus", **names, **SMALL)
    return fscil_jax.load(folder)


@pytest.fixture(scope="module")
def without_names(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unnamed")
    named_run(photos, folder, "comp_plus", comp_plus__name_weight=0.0, **SMALL)
    return fscil_jax.load(folder)


def slow_scores(images, words, trust):
    scores = np.empty_like(images)
    for row, (own, text) in enumerate(zip(images, words, strict=True)):
        best = max(np.flatnonzero(np.isfinite(own) & (trust > 0)), key=own.__getitem__)
        scores[row] = np.nan_to_num(own, nan=own[best]) + trust * (text - text[best])
    return scores


def test_a_name_counts_if_it_suits_its_images_and_less_if_they_are_many(learner, photos):
    shots = [name for session in learner._manifest.sessions for name in session.shots]
    files = [list((photos / f"train/class {label}").iterdir()) for label in range(4)]
    files += [[photos / name for name in shots[start : start + 3]] for start in range(0, 12, 3)]
    means = unit(np.array([unit(learner.embed(some)).mean(axis=0) for some in files]))
    images, names = (unit(x - x[:4].mean(axis=0)) for x in (means, unit(all_words(learner))))
    expected = [images[c] @ names[c] >= 0.2 * len(files[c]) / (len(files[c]) + 1) for c in range(8)]
    assert 0 < sum(expected) < 8
    trust = [suits * 20 / (20 + len(some)) for suits, some in zip(expected, files, strict=True)]
    np.testing.assert_allclose(learner.params["head"]["trust"], trust, atol=1e-6)
    base = np.array([unit(learner.embed(some)) for some in files[:4]])
    spread = base.var(axis=1, ddof=1).mean(axis=0).sum() / base.mean(axis=1).var(0, ddof=1).sum()
    stored = learner.params["head"]["naming"]["need"]
    assert stored == pytest.approx(np.clip(spread, 0.2, 1) ** 2, abs=0.01)


@pytest.mark.parametrize(("spread", "expected"), [(0.01, 0.04), (0.5, 0.25), (3, 1)])
def test_names_count_for_less_where_a_class_varies_little(spread, expected):
    rng = np.random.default_rng(0)
    features = unit(rng.normal(size=(20, 1, 500)) + spread**0.5 * rng.normal(size=(20, 50, 500)))
    assert need(features.mean(axis=1), np.full(20, 50)) == pytest.approx(expected, rel=0.1)
    assert need(features[:, 0], np.ones(20, int)) == 1


@pytest.mark.slow
def test_names_are_weighed_against_that_of_the_best_whole_class(learner, without_names, tmp_path):
    pictured = {"n021": [picture(21, 0)]}
    more = learner.add_classes({"wolf": []} | pictured | {"lynx": []})
    images = np.insert(without_names.add_classes(pictured).scores(IMAGES), [8, 9], np.nan, axis=1)
    texts = [*all_words(learner), *(words_of(learner, name) for name in ("wolf", "none", "lynx"))]
    weight = CompPlusHead().name_weight * learner.params["head"]["naming"]["need"]
    words = weight * unit(learner.embed(IMAGES)) @ unit(np.array(texts)).T
    expected = slow_scores(images, words, np.append(learner.params["head"]["trust"], [1, 0, 1]))
    np.testing.assert_allclose(more.scores(IMAGES), expected, atol=1e-4)
    np.testing.assert_allclose(learner.scores(IMAGES), expected[:, :8], atol=1e-4)
    for name in ("class 0", "wolf", "n021"):
        why = more.explain(IMAGES[0], name)
        assert why.contributions.sum() == pytest.approx(why.score, abs=1e-4)
        assert all(np.isfinite(source.likeness) for source in why.sources)

    pixels = np.stack([picture(label, 700, 32) for label in range(8)])
    more.export(file := tmp_path / "model.jaxexport")
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    np.testing.assert_allclose(exported.call(pixels), more.scores(pixels), atol=1e-4)


def test_each_name_has_its_own_weight(well_named):
    head = well_named.params["head"]
    assert head["trust"].all() and np.ptp(head["trust"]) > 0.05
    images, names = (well_named.scores(IMAGES, part) for part in ("images", "names"))
    words = CompPlusHead().name_weight * head["naming"]["need"] * names
    expected = slow_scores(images, words, head["trust"])
    np.testing.assert_allclose(well_named.scores(IMAGES), expected, atol=1e-4)


def test_the_threshold_is_fitted_to_scores_that_unknown_images_get(well_named):
    known = well_named.scores([image for some in HELD_OUT.values() for image in some])
    unknown = [well_named.remove_classes(name).scores(some) for name, some in HELD_OUT.items()]
    expected = calibration.threshold(known, np.concatenate(unknown))
    assert well_named.calibrate(HELD_OUT).threshold == pytest.approx(expected, abs=1e-4)


def test_a_head_with_names_of_one_weight_is_refused(learner):
    with pytest.raises(UserError, match="Run it again"):
        CompPlusHead().upgraded(learner.params["head"] | {"named": np.ones(8, bool)})


def test_a_name_and_then_shots_equal_both_at_once(learner):
    named = learner.add_classes({"wolf": []})
    parts = named.add_shots({"wolf": WOLVES[:1]}).add_shots({"wolf": WOLVES[1:]})
    whole = learner.add_classes({"wolf": WOLVES})
    np.testing.assert_allclose(parts.scores(IMAGES), whole.scores(IMAGES), atol=1e-4)


def test_the_last_whole_class_stays_while_a_name_alone_needs_it(learner):
    whole = np.array(learner.class_names)[learner.params["head"]["trust"] > 0].tolist()
    with_wolf = learner.add_classes({"wolf": []})
    with pytest.raises(UserError, match="no well-named class left"):
        with_wolf.remove_classes(whole)
    with pytest.raises(UserError, match="no well-named class left"):
        with_wolf.add_shots({name: [picture(0, 900 + i) for i in range(40)] for name in whole})
    assert len(with_wolf.remove_classes([*whole, "wolf"]).class_names) == 8 - len(whole)


def test_a_name_alone_needs_a_whole_class_to_be_weighed_against(without_names, photos, tmp_path):
    with pytest.raises(UserError, match="turn names off"):
        without_names.add_classes({"wolf": []})
    with pytest.raises(UserError, match="would have no effect"):
        without_names.add_classes({"n021": WOLVES}, readable={"n021": "wolf"})
    named_run(photos, tmp_path, "comp_plus", names__readable={}, names__descriptions={}, **SMALL)
    numbered = fscil_jax.load(tmp_path)
    assert numbered.class_names == list(READABLE)
    np.testing.assert_allclose(numbered.scores(IMAGES), without_names.scores(IMAGES), atol=1e-5)
    with pytest.raises(UserError, match="missing or say too little"):
        numbered.add_classes({"wolf": []})
