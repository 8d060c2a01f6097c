"""What a later session trains on, starts from, and leaves for the next."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fscil_jax
from fscil_jax import backbones
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View
from fscil_jax.training import trainer
from tests.support import assert_identical, picture, run


@pytest.fixture(scope="module")
def base(photos, tmp_path_factory):
    run(photos, folder := tmp_path_factory.mktemp("base"), "method=finetune", protocol__sessions=0)
    return folder


def shots_of(photos, folder):
    sessions = json.loads((folder / "run.json").read_text())["sessions"]
    return [photos / name for name in sessions[1]["shots"]]


@pytest.fixture
def stages_of(photos, base, tmp_path, monkeypatch):
    """Each stage of one later session, with its trainer and first parameters. None is trained."""

    def collect(method, **fields):
        seen = []

        def noted(self, params, resumed=None):
            seen.append((self, params))
            return params

        monkeypatch.setattr(trainer.Trainer, "run", noted)
        run(photos, tmp_path, f"method={method}", init_from=base, protocol__sessions=1, **fields)
        return seen

    return collect


def test_joint_sees_the_old_images_and_may_train_every_layer(stages_of):
    ((made, params),) = stages_of("joint", joint__session_layers="all")
    assert list(np.bincount(made.stage.examples.labels)) == [8, 8, 8, 8, 3, 3]
    assert {f"backbone/{name}" for name in params["backbone"]} <= set(made.stage.trainable)


def test_eeil_ends_with_balanced_batches_at_a_tenth_of_the_rate(stages_of):
    first, second = (made.stage for made, _ in stages_of("eeil", eeil__session_rate=0.02))
    assert (first.training.learning_rate, first.images_per_class) == (0.02, None)
    assert (second.training.learning_rate, second.images_per_class) == (0.002, 1)


def test_lucirs_new_rows_start_at_the_class_means(stages_of, photos, base, tmp_path):
    ((_, params),) = stages_of("lucir")
    pooled = fscil_jax.load(base).patches(shots_of(photos, tmp_path)).mean(axis=1)
    means = unit(unit(pooled).reshape(2, 3, -1).mean(axis=1))
    np.testing.assert_allclose(unit(params["method"]["new"]["weights"]), means, atol=1e-4)


def test_triplets_train_the_backbone_at_their_whole_rate(stages_of):
    assert {made.backbone_rate for made, _ in stages_of("sdc", backbone__rate_factor=0.1)} == {1}


def unit(rows):
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def summed_lengths(raw):
    return jnp.linalg.norm(raw, axis=1).sum()


def hardest_triplets(raw):
    """Of two classes of three images, at the tiny config's margin."""
    x, total = unit(raw), 0
    for anchor in range(6):
        gaps = {i: jnp.linalg.norm(x[anchor] - x[i]) for i in range(6) if i != anchor}
        same = jnp.stack([gap for i, gap in gaps.items() if i // 3 == anchor // 3])
        other = jnp.stack([gap for i, gap in gaps.items() if i // 3 != anchor // 3])
        total += jnp.maximum(same.max() - other.min() + 1.2, 0)
    return total / 6


@pytest.mark.parametrize(("name", "probe"), [("mas", summed_lengths), ("ewc", hardest_triplets)])
@pytest.mark.long
def test_importance_is_the_squared_gradient_of_the_whole_batch(photos, base, tmp_path, name, probe):
    """Without augmentation, a batch of 2 classes x 3 images is the whole session."""
    own = {"regulariser": name, "batch_size": 6, "images_per_class": 3, "session_drift": False}
    fields = {"view__augment": "none", "protocol__sessions": 1, "init_from": base}
    run(photos, tmp_path, "method=sdc", **fields, **{f"sdc__{k}": v for k, v in own.items()})
    learner = fscil_jax.load(tmp_path)
    params = learner.params
    shots = Examples.of(Listed(shots_of(photos, tmp_path)), [0] * 6, [""] * 6)
    pixels = Loader(View(size=16)).keep(shots) / 255
    images = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    def probed(network):
        variables = {"params": network["backbone"], "batch_stats": params["batch_stats"]}
        pooled = (
            backbones.build(backbones.from_scratch("convnet5", 16))
            .apply(variables, images, False)
            .pooled
        )
        return probe(pooled @ network["projection"]["weights"].T + network["projection"]["bias"])

    network = {"backbone": params["backbone"], "projection": params["method"]["projection"]}
    jax.tree.map(
        lambda found, g: np.testing.assert_allclose(found, g**2, atol=1e-3 * (g**2).max()),
        params["method"]["importance"],
        jax.jit(jax.grad(probed))(network),
    )
    # Without drift compensation, the old centres stay.
    first = fscil_jax.load(tmp_path, 0).params["head"]["centres"]
    assert_identical(params["head"]["centres"][:4], first)
    if name == "ewc":  # One class has no triplet, and must not wipe the importance.
        after = learner.add_classes({"heron": picture(20, 0)}).params["method"]["importance"]
        assert_identical(after, params["method"]["importance"])
