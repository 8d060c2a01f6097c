"""Base sessions on few images, or of few steps."""

import os
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Decoded, Examples
from fscil_jax.learner import learning, scoring
from fscil_jax.plugins import Network, Training
from tests.support import assert_identical, picture, run
from tests.training.steps import IMAGES, model_of, start_params, trained

OPEN = frozenset({"epochs", "batch_size", "warmup_steps", "learning_rate"})


@cache
def head_model():
    return model_of(**{"method": "comp_plus", "train.epochs": 0})


def mean_feature(params, batch):
    return batch.features.pooled.mean(), {}


def after_one_step(**fields):
    model = model_of(**{"train.settle": "auto"} | fields)
    return trained(start_params(), model, loss=mean_feature, trainable=("backbone",))


@pytest.mark.parametrize("fields", [{}, {"backbone.trained_blocks": 1}])
def test_a_short_stage_ends_with_the_statistics_of_its_last_weights(fields):
    after, model = after_one_step(**fields), model_of()
    fixed = model.summary.before_last(1) if fields else None
    tested, training = (
        jax.jit(lambda p, net=net: net(p, IMAGES).pooled)(after)
        for net in (
            Network(model.backbone, model.summary, training=mode, fixed_until=fixed)
            for mode in (False, True)
        )
    )
    np.testing.assert_allclose(tested, training, atol=1e-3)
    if fields:
        assert_identical(after["batch_stats"]["stem"], start_params()["batch_stats"]["stem"])


def test_a_block_whose_residual_starts_at_zero_passes_its_input_on():
    model = model_of(**{"train.zero_residuals": True})
    net = Network(model.backbone, model.summary)

    @jax.jit
    def change(params):
        stem, block = (net(params, IMAGES, until=layer) for layer in net.layers[:2])
        return abs(block - stem).max()

    assert change(model.random_params()) == 0 and change(start_params()) > 0.1


def test_settling_changes_only_the_statistics():
    fresh, running = after_one_step(), after_one_step(**{"train.settle": False})
    assert_identical(fresh["backbone"], running["backbone"])
    assert (fresh["batch_stats"]["stem"]["mean"] != running["batch_stats"]["stem"]["mean"]).all()


@pytest.mark.parametrize(("config", "images"), [("cifar", 30_000), ("mini", 30_000), ("cub", 3000)])
def test_no_published_recipe_is_short_enough_to_settle(registry, config, images):
    for method in registry.parts("method"):
        settings = Settings.of(read_config(f"{config}:method={method}"))
        steps = settings.train.epochs * (images // settings.train.batch_size)
        assert not settings.train.settles_after(steps)


@pytest.mark.slow
def test_a_base_session_of_one_step_still_tells_its_classes_from_novel_ones(photos, tmp_path):
    last = run(photos, tmp_path, train__epochs=1, train__batch_size=32)["sessions"][-1]
    assert last["base_accuracy"] > 60 and last["novel_accuracy"] > 30  # Chance is 12.5.


@pytest.mark.parametrize(
    ("spec", "fields", "method", "head"),
    [
        ("folder", {}, "comp_plus", "comp_plus"),
        ("folder:backbone=resnet20", {}, "comp_plus", "comp_plus"),
        ("folder:method=comp", {}, "comp", "comp"),
        ("folder:head=teen", {}, "comp", "teen"),
        ("folder", {"method": "prototype"}, "prototype", "prototype"),
    ],
)
def test_own_images_get_the_best_head_unless_one_is_chosen(spec, fields, method, head):
    settings = Settings.of(read_config(spec, fields))
    assert (settings.method, settings.head) == (method, head)


@pytest.mark.long
@pytest.mark.parametrize("each", [10, 43])  # The second is just enough to train on.
@pytest.mark.parametrize("first", [30, 40])
def test_ten_classes_of_real_images_do_no_worse_than_untrained(tmp_path, first, each):
    """Each is tested on more of CIFAR-100's training split."""
    cifar = Path(os.environ.get("FSCIL_DATA", "data")) / "cifar100/train"
    if not cifar.is_dir():
        pytest.skip(f"needs CIFAR-100's class folders in {cifar}")

    def last_session(fields):
        folders = sorted(cifar.iterdir())[first : first + 10]
        classes = [sorted(folder.iterdir()) for folder in folders]
        train, test = (
            [(file, label) for label, files in enumerate(classes) for file in files[part]]
            for part in (slice(each), slice(400, 450))
        )
        config = read_config("folder:backbone=resnet20", fields)
        folder = tmp_path / str(len(fields))
        return fscil_jax.run(config, folder, train=train, test=test)["sessions"][-1]

    trained, untrained = last_session({}), last_session({"train.epochs": 0})
    print(trained["accuracy"], untrained["accuracy"])
    assert trained["base_accuracy"] > 10  # Chance.
    assert trained["accuracy"] >= untrained["accuracy"]


def test_own_images_get_a_schedule_that_suits_them():
    def chosen(images, keys="", **flags):
        config = read_config(f"folder:backbone=resnet20{keys}", flags)
        return Settings.of(config).suited_to(images, 2).train

    assert [chosen(images).epochs for images in (48, 255, 256)] == [0, 0, 30]
    assert chosen(48, ",method=clom").epochs == chosen(48, **{"train.momentum": 0.5}).epochs == 15
    train = chosen(48, **{"train.epochs": "auto"})
    assert (train.epochs, train.batch_size, train.warmup_steps) == (15, 16, 4)
    assert train.learning_rate == pytest.approx(0.025) and train.zero_residuals


@pytest.mark.parametrize(("base", "each"), [(1, 1), (1, 3), (2, 1), (4, 1)])
def test_the_best_head_needs_neither_many_classes_nor_many_images(base, each):
    model, params = head_model(), start_params()
    labels = np.repeat(np.arange(base + 1), each)
    pixels = np.stack([picture(label, index) for index, label in enumerate(labels)])
    examples = Examples.of(Decoded(pixels, 16), labels, [""] * len(labels))
    names = [tuple(map(str, range(base))), ("novel",)]
    params = learning.learn(
        model, params, learning.make_session(model, names[:1], examples[: base * each])
    )
    params = learning.learn(
        model, params, learning.make_session(model, names, examples[base * each :])
    )
    (scores,) = scoring.scores(
        model, params, lambda extractor, _: extractor.stream(params, examples)
    )
    assert scores["whitened"].argmax(axis=1).tolist() == labels.tolist()


@pytest.mark.parametrize("images", [1, 48, 300, 1120, 30_000])
@pytest.mark.parametrize("devices", [1, 3, 8])
def test_a_chosen_schedule_is_mostly_past_its_warm_up(images, devices):
    train = Training().suited_to(images=images, devices=devices, left_open=OPEN)
    steps = train.epochs * max(1, images // train.batch_size)
    assert 0 < train.warmup_steps <= steps / 10 and not train.batch_size % devices


def test_numbers_that_are_given_stay_and_the_rest_suit_them():
    given = Training(epochs=5, batch_size=8)
    train = given.suited_to(images=48, devices=2, left_open=OPEN - {"epochs", "batch_size"})
    assert (train.epochs, train.batch_size, train.warmup_steps) == (5, 8, 3)
    assert given.suited_to(images=48, devices=2, left_open=frozenset()) == given
