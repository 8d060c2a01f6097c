"""Whole runs of the methods that keep training the backbone."""

import json
import shutil
from functools import cache

import jax
import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import fscil_jax
from fscil_jax import UserError
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View
from fscil_jax.experiment.writer import RunWriter
from fscil_jax.learner import learning
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices, trainer
from fscil_jax.training.readings import Readings
from tests.support import (
    FIXTURES,
    assert_identical,
    finish,
    picture,
    run,
    start,
)

pytestmark = pytest.mark.slow

METHODS = ("fsc", "sdc", "finetune", "joint", "icarl", "eeil", "lucir", "topic")


@pytest.fixture(scope="module")
def folder_of(photos, tmp_path_factory):
    """Each method's run. All but `finetune` and `fsc` borrow its base session."""

    @cache
    def made(method):
        borrowed = {} if method in ("finetune", "fsc") else {"init_from": str(made("finetune"))}
        run(photos, folder := tmp_path_factory.mktemp(method), f"method={method}", **borrowed)
        return folder

    return made


def read(folder, name="results"):
    return json.loads((folder / f"{name}.json").read_text())


def images_of(photos, split, names):
    files = [file for name in names for file in sorted((photos / split / name).iterdir())]
    return files, np.array([names.index(file.parent.name) for file in files])


def shots_of(photos, folder, session):
    return [photos / name for name in read(folder, "run")["sessions"][session]["shots"]]


def embedded(learner, images):
    layer = learner.params["method"]["projection"]
    raw = learner.patches(images).mean(axis=1) @ layer["weights"].T + layer["bias"]
    return raw / np.linalg.norm(raw, axis=1, keepdims=True)


def squared_gaps(x, centres):
    return np.square(x[:, None] - centres[None]).sum(axis=2)


@pytest.mark.long  # The conformance test and the stored runs take the same paths.
@pytest.mark.parametrize("method", METHODS)
def test_runs_resumes_reloads_and_adds_classes(photos, folder_of, tmp_path, monkeypatch, method):
    folder = folder_of(method)
    results, first, learner = read(folder), fscil_jax.load(folder, 0), fscil_jax.load(folder)
    assert results["summary"]["first_accuracy"] > 75  # Chance is 25.
    assert [len(row) for row in results["summary"]["accuracy_matrix"]] == [1, 2, 3]
    files, truth = images_of(photos, "test", learner.class_names)
    for name, figures in results["sessions"][-1]["scores"].items():
        right = learner.scores(files, name).argmax(axis=1) == truth
        assert 100 * right.mean() == pytest.approx(figures["accuracy"])

    assert_identical(learner.params["batch_stats"], first.params["batch_stats"])
    moved = {
        name
        for name, layer in first.params["backbone"].items()
        if (layer["kernel"] != learner.params["backbone"][name]["kernel"]).any()
    }
    assert moved == (set(first.params["backbone"]) if method in ("fsc", "sdc") else {"layer2"})

    save = RunFolder.save_snapshot

    def crash_in_the_last_session(self, position, tree):
        if position[0] == 2:
            save(self, position, tree)
            raise SystemError

    shutil.copytree(folder, copy := tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/session_02")
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(RunFolder, "save_snapshot", crash_in_the_last_session)
        fscil_jax.run(read(folder, "run")["config"], copy)
    assert fscil_jax.run(read(folder, "run")["config"], copy) == results
    assert_identical(fscil_jax.load(copy).params, learner.params)

    shots = {"heron": picture(20, 0, 40), "owl": [picture(21, i) for i in range(3)]}
    if method == "joint":
        with pytest.raises(UserError, match="retrains on all earlier images"):
            learner.add_classes(shots)
    else:
        fscil_jax.load(folder, 1).add_classes(shots).save(tmp_path / "more")
        assert fscil_jax.load(tmp_path / "more").scores(files).shape == (24, 8)


@pytest.mark.long
def test_the_scores_of_fsc_from_its_two_networks(photos, folder_of):
    folder = folder_of("fsc")
    learners = [fscil_jax.load(folder, session) for session in range(3)]
    first, last = learners[0], learners[-1]
    base_images, base_labels = images_of(photos, "train", first.class_names)
    base = embedded(first, base_images)
    base_centres = lifelong_centres = NearestCentroid().fit(base, base_labels).centroids_
    for session in (1, 2):
        assert_identical(
            learners[session].params["method"]["base"]["backbone"], first.params["backbone"]
        )
        assert_identical(
            learners[session].params["head"]["base"]["projection"],
            first.params["method"]["projection"],
        )
        shots = shots_of(photos, folder, session)
        fixed, before, now = (embedded(learners[s], shots) for s in (0, session - 1, session))
        weights = np.exp(-squared_gaps(lifelong_centres, before) / (2 * 0.3**2))
        drifted = lifelong_centres + weights @ (now - before) / weights.sum(axis=1, keepdims=True)
        lifelong_centres = np.concatenate([drifted, now.reshape(2, 3, -1).mean(axis=1)])
        base_centres = np.concatenate([base_centres, fixed.reshape(2, 3, -1).mean(axis=1)])

    files, _ = images_of(photos, "test", last.class_names)
    pairs = (embedded(first, files), base_centres), (embedded(last, files), lifelong_centres)
    d0, dt = (squared_gaps(*pair) for pair in pairs)
    assert abs(d0 - dt).max() > 0.01
    axes = PCA(4).fit(base).components_.T
    reduced = sum(squared_gaps(x @ axes, centres @ axes) for x, centres in pairs)
    for name, expected in {"base": d0, "lifelong": dt, None: (d0 + dt) / 2, "pca": reduced}.items():
        np.testing.assert_allclose(last.scores(files, name), -expected, atol=1e-4)
    assert_identical(last.scores(files, "a=0"), last.scores(files, "base"))
    assert_identical(last.scores(files, "a=1"), last.scores(files, "lifelong"))
    assert_identical(first.scores(files), first.scores(files, "base"))
    # SDC borrowed its softmax stage, and FSC trained its own.
    assert_identical(fscil_jax.load(folder_of("sdc")).scores(files), last.scores(files, "lifelong"))


@pytest.mark.parametrize(("method", "regulariser"), [("fsc", "lwf"), ("sdc", "ewc")])
@pytest.mark.long
def test_no_old_image_is_read_or_kept(
    photos, folder_of, tmp_path, monkeypatch, method, regulariser
):
    learn, pixels, seen = learning.learn, Loader._pixels, {}

    def watched(model, params, session, *arguments):
        def noted(loader, batch):
            seen.setdefault(session.index, set()).update(batch.ids)
            return pixels(loader, batch)

        assert session.earlier == ()
        with monkeypatch.context() as patch:
            patch.setattr(Loader, "_pixels", noted)
            return learn(model, params, session, *arguments)

    fields = {"init_from": str(folder_of("fsc")), f"{method}__regulariser": regulariser}
    monkeypatch.setattr(learning, "learn", watched)
    run(photos, tmp_path, f"method={method}", **fields)
    for session in (1, 2):
        assert seen[session] == set(read(tmp_path, "run")["sessions"][session]["shots"])
    leaves = jax.tree.leaves(fscil_jax.load(tmp_path).params)
    assert not any(leaf.shape[-3:] == (16, 16, 3) for leaf in leaves)


@pytest.mark.long
def test_triplets_span_the_devices(photos, folder_of, tmp_path):
    flags = (
        "--config.method=sdc",
        f"--config.init_from={folder_of('finetune')}",
        "--config.protocol.sessions=0",
    )
    finish(start(photos, tmp_path, *flags, environment={"JAX_NUM_CPU_DEVICES": "1"}))
    start_, one, two = (
        fscil_jax.load(folder, 0).params["backbone"]["layer2"]["kernel"]
        for folder in (folder_of("finetune"), tmp_path, folder_of("sdc"))
    )
    assert abs(one - two).mean() < 0.01 * abs(start_ - two).mean()


@pytest.mark.long
def test_the_memory_is_shared_out_and_icarl_predicts_from_it(photos, folder_of):
    for session, share in enumerate((4, 2, 2)):
        learner = fscil_jax.load(folder_of("icarl"), session)
        memory = learner.params["method"]["memory"]
        assert list(np.bincount(memory["labels"])) == [share] * len(learner.class_names)
    for pixels, label in zip(memory["pixels"], memory["labels"], strict=True):
        assert any((pixels == picture(label, index)).all() for index in range(8))
    pooled = learner.patches(memory["pixels"]).mean(axis=1)
    means = (pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).reshape(8, 2, -1).mean(axis=1)
    np.testing.assert_allclose(learner.params["head"]["means"], means, atol=1e-5)


@pytest.mark.long
def test_lucir_freezes_old_rows_and_topic_grows_a_node_a_class(folder_of):
    first, last = (fscil_jax.load(folder_of("lucir"), s).params["head"] for s in (0, 2))
    assert_identical(last["weights"][:4], first["weights"])
    first, last = (fscil_jax.load(folder_of("topic"), s).params["method"] for s in (0, 2))
    assert_identical(last["nodes"]["centres"][:-4], first["nodes"]["centres"])
    assert list(last["memory"]["labels"][-4:]) == [4, 5, 6, 7]


@pytest.mark.parametrize("fit", ["stretch", "stretch_crop", "crop"])
@pytest.mark.parametrize("augment", ["shift", "crop_flip"])
def test_a_kept_image_is_seen_as_its_original_was(fit, augment):
    loader = Loader(View(size=28, fit=fit, augment=augment))
    originals = Examples.of(
        Listed([picture(1, 0, 64)[:, :32], picture(2, 0, 50)]), [0, 1], ["a", "b"]
    )
    both = Examples.joined(loader.revive(loader.keep(originals), originals.labels), originals)
    ((pixels, _),) = loader.single_pass(both[np.array([3, 0, 1, 2])], 4)
    assert_identical(pixels[[1, 2]], pixels[[3, 0]])


@pytest.mark.parametrize("method", ["fsc", "lucir"])
@pytest.mark.long
def test_on_a_frozen_backbone(photos, tmp_path, method):
    weights = str(FIXTURES / "pretrained/resnet")
    keys = f"method={method},backbone=resnet18_imagenet"
    run(photos, tmp_path, keys, backbone__weights=weights, view__size=16, protocol__sessions=1)
    first, last = (fscil_jax.load(tmp_path, s) for s in (0, 1))
    assert_identical(last.params["backbone"], first.params["backbone"])
    assert last.add_classes({"heron": picture(20, 0)}).scores(picture(0, 0)).shape == (1, 7)


@pytest.mark.long
def test_many_shots_in_unequal_shuffled_tasks(photos, tmp_path):
    protocol = {"shot": "all", "way": None, "ways": "3,1", "class_seed": 1}
    fields = {f"protocol__{name}": value for name, value in protocol.items()}
    fields |= {"fsc__incremental_pca": True, "fsc__predict_by_pca": True}
    results = run(photos, tmp_path, "method=fsc", **fields)
    assert [s["classes"] for s in results["sessions"]] == [4, 7, 8]
    assert results["summary"]["shots"] == "all" and results["summary"]["last_accuracy"] > 50
    sessions = read(tmp_path, "run")["sessions"]
    names = [name for session in sessions for name in session["class_names"]]
    assert names != sorted(names)
    files, _ = images_of(photos, "train", sessions[1]["class_names"])
    assert shots_of(photos, tmp_path, 1) == files
    rows = [
        embedded(fscil_jax.load(tmp_path, index), images_of(photos, "train", s["class_names"])[0])
        for index, s in enumerate(sessions)
    ]
    last = fscil_jax.load(tmp_path)
    assert_identical(last.scores(files), last.scores(files, "pca"))
    axes = last.params["head"]["lifelong"]["axes"]
    np.testing.assert_allclose(
        abs(PCA(4).fit(np.concatenate(rows)).components_ @ axes), np.eye(4), atol=1e-2
    )


@pytest.mark.parametrize(
    ("keys", "fields", "message"),
    [
        ("method=comp,head=fsc", {}, "needs what method=fsc trains"),
        ("method=fsc", {"fsc__a": 2}, "fsc.a cannot be 2"),
        (
            "method=fsc",
            {"fsc__batch_size": 10},
            "In fsc, batch_size must be images_per_class times",
        ),
        ("method=icarl", {"icarl__session_batch_size": 7}, "icarl.session_batch_size = 7 does not"),
        ("method=fsc", {"protocol__shot": "many"}, "protocol.shot cannot be 'many'"),
        ("method=fsc", {"protocol__ways": "2,2"}, "both set"),
        ("method=icarl", {"init_from": "fsc"}, "its method is 'fsc'"),
        ("method=sdc", {"init_from": "fsc", "sdc__margin": 0.7}, "trained with another margin"),
    ],
)
def test_mistakes_are_refused_early(photos, folder_of, tmp_path, keys, fields, message):
    if "init_from" in fields:
        fields = fields | {"init_from": str(folder_of(fields["init_from"]))}
    with pytest.raises(UserError, match=message):
        run(photos, tmp_path / "run", keys, **fields)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["icarl", "lucir", "topic"])
def test_every_session_runs_one_compiled_program(photos, folder_of, tmp_path, monkeypatch, method):
    programs, start_stage, base = [], trainer.Trainer.start, str(folder_of("finetune"))

    def noted(self, params):
        step, state, frozen = start_stage(self, params)
        ((group, _),) = self.groups(range(1))
        programs.append(step.lower(*devices.replicate((state, frozen)), group).as_text())
        return step, state, frozen

    monkeypatch.setattr(trainer.Trainer, "start", noted)
    run(photos, tmp_path, f"method={method}", init_from=base)
    assert len(programs) == 2 and programs[0] == programs[1]  # So the compilation cache has it.


def accuracy_on_its_shots(photos, folder, session):
    shots = shots_of(photos, folder, session)
    predicted = fscil_jax.load(folder, session).predict(shots)
    return np.mean([name == shot.parent.name for name, shot in zip(predicted, shots, strict=True)])


@pytest.mark.long
def test_joint_and_finetune_fit_their_shots_and_finetune_forgets(
    photos, folder_of, tmp_path, tmp_path_factory
):
    base, joint = str(folder_of("finetune")), tmp_path_factory.mktemp("joint")
    run(photos, joint, "method=joint", init_from=base, joint__session_batch_size=32)
    assert accuracy_on_its_shots(photos, joint, 2) >= 0.9
    results = run(photos, tmp_path, "method=finetune", init_from=base, finetune__session_epochs=70)
    assert accuracy_on_its_shots(photos, tmp_path, 2) == 1
    assert results["sessions"][2]["base_accuracy"] < results["sessions"][0]["base_accuracy"] / 2


def test_lucir_without_steps_is_the_nearest_class_mean(photos, folder_of, tmp_path):
    run(
        photos, tmp_path, "method=lucir", init_from=str(folder_of("lucir")), lucir__session_epochs=0
    )
    learner = fscil_jax.load(tmp_path)
    files, _ = images_of(photos, "train", learner.class_names[:4])
    files += shots_of(photos, tmp_path, 1) + shots_of(photos, tmp_path, 2)
    unit = normalize(learner.embed(files))
    means = NearestCentroid().fit(unit, [file.parent.name for file in files]).centroids_
    np.testing.assert_allclose(learner.scores(files), unit @ normalize(means).T, atol=1e-5)
    linear = fscil_jax.load(folder_of("finetune"), 0).params["method"]["classifier"]
    assert_identical(learner.params["method"]["softmax"], linear)


def test_topic_starts_at_its_anchors_and_keeps_its_old_rows(
    photos, folder_of, tmp_path, monkeypatch
):
    base, logged = str(folder_of("topic")), []
    monkeypatch.setattr(Readings, "LOG_EVERY", 1)
    monkeypatch.setattr(RunWriter, "log", lambda _, group, step, terms: logged.append(terms))
    run(photos, tmp_path, "method=topic", init_from=base, protocol__sessions=1)
    anchors = [terms["anchor"] for terms in logged if "anchor" in terms]
    assert anchors[0] < 1e-9 < max(anchors)
    first, last = (fscil_jax.load(base, s).params["head"]["weights"] for s in (0, 2))
    assert_identical(last[:4], first)
