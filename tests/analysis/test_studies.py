import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, silhouette_score

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.analysis.studies.reuse import _aligned, _alike, _partly_replaced
from tests.support import ROOT, picture, run, save


@pytest.fixture(scope="module")
def opened(demo):
    return analysis.Run(demo)


@pytest.fixture(scope="module")
def images(opened):
    return opened.pictures(opened.sample())


def test_confusion_is_scikit_learns(opened, images):
    names = opened.class_names
    truth = [names[label] for label in opened.test.labels]
    counts = np.array([row[1:] for row in analysis.confusion(opened).rows])
    expected = confusion_matrix(truth, opened.learner.predict(images), labels=names)
    np.testing.assert_array_equal(counts, expected)
    assert 100 * np.trace(counts) / counts.sum() == pytest.approx(opened.summary["last_accuracy"])


def test_any_methods_features_have_a_view(opened, images):
    names = opened.class_names[-3:]
    view = analysis.space_view(opened, names)
    features, labels = opened.learner.embed(images[-90:]), opened.test.labels[-90:]
    expected = silhouette_score(features / np.linalg.norm(features, axis=1)[:, None], labels)
    assert float(view.note.split()[-1].rstrip(".")) == pytest.approx(expected, abs=2e-3)
    assert view["class"] == [opened.class_names[label] for label in labels]
    assert silhouette_score(np.transpose([view["x"], view["y"]]), labels) > 0


def test_a_study_takes_a_path_or_a_sweep(finished, tmp_path, capsys):
    for name in ("a", "b"):
        shutil.copytree(finished, tmp_path / name)
    assert analysis.accuracy_by_session(tmp_path).columns == ["session", "a", "b"]
    assert analysis.forgetting(tmp_path).rows == analysis.forgetting(str(finished)).rows
    assert "holds 2 runs. This is of the first, a." in capsys.readouterr().err


def test_an_earlier_session_has_its_own_classes_and_accuracy(demo):
    early = analysis.Run(demo, session=1)
    counts = np.array([row[1:] for row in analysis.confusion(early).rows])
    assert counts.shape == (65, 65)
    assert 100 * np.trace(counts) / counts.sum() == pytest.approx(early.sessions[1]["accuracy"])


def test_forgetting_agrees_with_the_results(opened):
    table = analysis.forgetting(opened)
    assert f"{opened.summary['forgetting']:.2f}" in table.note
    assert table["2"] == [None, None, opened.summary["accuracy_matrix"][2][2]]


@pytest.mark.slow
def test_top_patches_against_a_loop(opened, images):
    x = opened.learner.patches(images) ** 0.8
    z = opened.params["head"]["primitives"]
    x, z = (a - a.mean(axis=-1, keepdims=True) for a in (x, z))
    maps = np.stack([np.square(x @ c.T).sum(axis=2) / np.linalg.norm(c @ c.T) for c in z], axis=1)
    table = analysis.top_patches(opened)
    for kept, accuracy, _ in table.rows:
        best = np.sort(maps)[..., -kept:].sum(axis=2).argmax(axis=1)
        assert accuracy == pytest.approx(100 * np.mean(best == opened.test.labels), abs=0.3)
    assert table.rows[-1] == (64, *[pytest.approx(opened.summary["last_accuracy"], abs=0.3)] * 2)
    assert table["most important"][3] > table["random"][3]


def test_important_patches_have_ink_and_the_least_do_not(opened):
    gallery = analysis.important_patches(opened, opened.class_names[::8], count=3)
    assert (np.diff(gallery.values) <= 0).all()
    ink = gallery.pictures.mean(axis=(0, 2, 3, 4))
    assert ink[:3].mean() > 1.5 * ink[3:].mean()


def test_the_grids_cells_are_the_closest_patches(opened, images):
    name = opened.class_names[-1]
    grid = analysis.primitive_grid(opened, [name], each=2)
    assert grid.columns[0] == name
    assert set(grid.columns[1:]) <= set(opened.class_names[:60])
    patches = (opened.learner.patches(images[-30:]) ** 0.8).reshape(-1, 32)
    for label, value in zip(grid.rows, grid.values[:, 0], strict=True):
        primitive = opened.params["head"]["primitives"][-1, int(label.split("#")[1])]
        closest = np.nanmax(np.abs(np.corrcoef(primitive, patches)[0, 1:]))
        assert value == pytest.approx(closest, abs=1e-3)


def test_replacing_takes_that_share_from_the_base():
    rng = np.random.default_rng(0)
    novel, base = rng.normal(size=(4, 5, 12)), rng.normal(size=(3, 5, 12))
    rows = novel.reshape(20, 12), base.reshape(15, 12)
    intact, some, every = _partly_replaced(novel, _alike(*rows), (0, 25, 100))
    np.testing.assert_array_equal(intact, novel)
    assert (some != novel).any(axis=2).sum() == 5
    alike = np.abs(np.corrcoef(every.reshape(20, 12), base.reshape(15, 12))[:20, 20:])
    np.testing.assert_allclose(alike.max(axis=1), 1)
    np.testing.assert_allclose(every.std(axis=2), novel.std(axis=2), rtol=1e-5)


def test_a_score_that_sees_signs_gets_no_negated_stand_in():
    found = _aligned(np.array([[0.0, 10]]), np.array([[0.0, -1], [3, 4], [9, 1]]))
    np.testing.assert_allclose(found, [[6, 8]], rtol=1e-5)


def test_reused_classes_against_correlations(opened):
    primitives = opened.params["head"]["primitives"]
    count, width = primitives.shape[1:]
    alike = abs(np.corrcoef(primitives[-1], primitives[:60].reshape(-1, width))[:count, count:])
    weights = np.square(np.cov(primitives[-1])).sum(axis=0)
    weights /= weights.sum()
    votes = np.bincount(alike.argmax(axis=1) // count, weights)
    name, listed, likeness = analysis.reused_classes(opened, top=1).rows[-1]
    assert name == opened.class_names[-1]
    assert listed == f"{opened.class_names[votes.argmax()]} ({100 * votes.max():.0f} %)"
    assert likeness == pytest.approx(weights @ alike.max(axis=1), abs=1e-4)


def test_activation_maps_are_the_true_classes_explanations(opened, images):
    name = opened.class_names[-1]
    gallery = analysis.activation_maps(opened, classes=name)
    expected = opened.learner.explain(images[-30], name).heat_map
    np.testing.assert_allclose(gallery.heat_maps[1][0], expected, atol=1e-5)


@pytest.mark.slow
def test_replacing_starts_from_the_recorded_novel_only_accuracy(opened):
    table = analysis.replaced_primitives(opened, (100,))
    assert f"composition {opened.sessions[-1]['novel_only_accuracy']:.2f}" in table.note
    assert table["composition"] != [100]


def test_a_prototype_is_replaced_whole(opened):
    base, prototypes = opened.base_classes, opened.mean_maps.mean(axis=1)
    prototypes /= np.linalg.norm(prototypes, axis=1, keepdims=True)
    positions = opened.sample(None, opened.novel_classes)
    pooled, labels = opened.features(positions).pooled, opened.labels(positions) - base
    intact = np.sum((pooled @ prototypes[base:].T).argmax(axis=1) == labels)
    sources = (prototypes[base:] @ prototypes[:base].T).argmax(axis=1)
    right = sources[(pooled @ prototypes[sources].T).argmax(axis=1)] == sources[labels]
    alone = np.bincount(sources)[sources[labels]] == 1  # Classes with one source tie.
    (kept,) = analysis.replaced_primitives(opened, (100,))["prototype"]
    assert np.sum(right & alone) <= round(kept * intact / 100) <= np.sum(right) < intact


def test_set_scores_use_the_training_images_mean_maps(finished, photos):
    opened, learner = analysis.Run(finished), fscil_jax.load(finished)
    taught = [photos / "train" / name for name in opened.class_names[:4]]
    for task in opened.tasks[1:]:
        paths = np.array(task.train.source.items)[task.train.rows]
        taught += [paths[at].tolist() for at in task.train.positions_by_class().values()]
    means = np.stack([learner.patches(images).mean(axis=0) for images in taught])
    np.testing.assert_allclose(opened.mean_maps, means, atol=1e-4)

    best = fscil_jax.composition_score(learner.patches(photos / "test"), means).argmax(axis=1)
    rows = {name: figures for name, *figures in analysis.compare_set_scores(opened).rows}
    assert rows["CKA"][0] == pytest.approx(100 * np.mean(best == opened.test.labels))


@pytest.mark.long
def test_the_studies_of_the_two_spaces(photos, finished, tmp_path):
    last = run(photos, tmp_path, "method=fsc", train__epochs=2)["sessions"][-1]["scores"]
    opened = analysis.Run(tmp_path)
    spaces = "base", "composite", "lifelong"
    shares = analysis.lifelong_share(opened, (0, 0.5, 1))
    for column, key in (("all", "accuracy"), ("novel", "novel_accuracy")):
        assert shares[f"{column} classes"] == pytest.approx([last[s][key] for s in spaces])
    current = analysis.current_session(opened)
    assert [current[s][2] for s in spaces] == [last[s]["accuracy_by_session"][2] for s in spaces]
    view = analysis.space_view(opened)
    assert len(view.rows) == 3 * 24
    assert [axes.get_title() for axes in analysis.plot(view).axes] == sorted(
        set(view["space"]), key=view["space"].index
    )

    with pytest.raises(UserError, match="method=fsc"):
        analysis.lifelong_share(analysis.Run(finished))
    with pytest.raises(UserError, match="do not come apart"):
        opened.learner.explain(picture(0, 0))


def test_moved_data_is_found_and_other_data_refused(finished, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert len(analysis.Run(finished, data=moved).test) == 24
    save(picture(0, 0), moved / "test" / "class 0" / "more.png")
    with pytest.raises(UserError, match="does not hold the images"):
        analysis.confusion(analysis.Run(finished, data=moved))


@pytest.mark.long
def test_the_manuals_study_runs(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(demo, "runs/demo")
    page = (ROOT / "docs/analysis.md").read_text()
    exec(re.search(r"## Studies\n.*?```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "most important" in capsys.readouterr().out
    assert Path("top_patches.pdf").read_bytes().startswith(b"%PDF")
