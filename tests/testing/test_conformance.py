"""Every built-in part conforms, and each check fails a part that deserves it."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from pydantic import PrivateAttr

from fscil_jax import testing
from fscil_jax.backbones.convnets import ConvNet5
from fscil_jax.cli import main
from fscil_jax.core.registry import REGISTRY
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.plugins import Augmentation, register
from fscil_jax.testing import learning, parts

SMALL = {
    "backbone.name": "two_layers",
    "ranpac.width": 200,
    "cec.episodes": 2,
    "savc.small_crops": 1,
    "savc.queue": 128,
    "alice.width": 64,
    "alice.shuffles": 1,
    "joint.session_steps": 30,
    "nc_fscil.dimensions": 16,
    "topic.session_rate": 0.02,  # At its defaults, so few steps learn no new class.
    "topic.session_weight": 1.0,
    "eeil.session_epochs": 40,  # Its 10 epochs are 30 steps on so few images.
}


class TwoLayers(ConvNet5):
    @classmethod
    def fields_for(cls, image_size):
        return {"widths": (16, 32), "strides": (1, 4)}


@pytest.fixture(autouse=True)
def _quick_to_compile(registry):
    register("two_layers", TwoLayers)


def failures(part, **fields):
    register("mine", part)
    return {f.check for f in testing.examine("mine", SMALL | fields) if f.passed is False}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "comp" else pytest.mark.slow)
        for name in REGISTRY.parts("method") | REGISTRY.parts("head")
    ],
)
def test_a_method_or_a_head(name):
    fewer = {"train.epochs": 16} if name in ("aper", "asp", "sec_prompt") else {}
    findings = testing.examine(name, SMALL | fewer)
    assert all(finding.passed for finding in findings), findings


@pytest.mark.parametrize("name", REGISTRY.parts("augmentation"))
def test_an_augmentation(name, capsys):
    assert main(["conform", name]) == 0
    assert capsys.readouterr().out.count("ok  ") == 3


@pytest.mark.parametrize(
    "name",
    [
        "convnet5",
        pytest.param("resnet20", marks=pytest.mark.slow),
        *(pytest.param(f"resnet{n}", marks=pytest.mark.long) for n in (12, 18)),
    ],
)
def test_a_backbone_splits(name):
    findings = parts.backbone(learning.small_settings("backbone", name, {}))
    assert [finding.passed for finding in findings] == [True, True]


def test_zero_epochs_fail():
    with pytest.raises(AssertionError, match=r"the loss falls.*\n.*training beats no training"):
        testing.check("comp_plus", SMALL | {"train.epochs": 0})


@pytest.mark.slow
def test_a_frozen_leaf_that_moves_fails():
    class Meddles(CosineTraining):
        def finish(self, params, session):
            if session.index:
                params["backbone"]["layer1"]["bias"] = params["backbone"]["layer1"]["bias"] + 1e-6
            return params["method"]

    assert failures(Meddles) == {"only trainable leaves move"}


def test_a_head_that_changes_the_method_branch_fails():
    class Meddles(PrototypeHead):
        def enrol(self, params, session):
            params["method"]["weights"] = 2 * params["method"]["weights"]
            return super().enrol(params, session)

    assert failures(Meddles) == {"only trainable leaves move"}


@pytest.mark.slow
def test_learning_no_new_class_fails():
    class Deaf(PrototypeHead):
        def enrol(self, params, session):
            rows = super().enrol(params, session)["prototypes"]
            return {"prototypes": rows * (np.arange(len(rows)) < session.class_counts[0])[:, None]}

    assert failures(Deaf) == {"added classes are predicted"}


@pytest.mark.slow
def test_padding_that_changes_scores_fails():
    class Shares(PrototypeHead):
        class_tables = ("prototypes",)

        def scores(self, head, features):
            return {"prototype": jax.nn.softmax(super().scores(head, features)["prototype"])}

    assert failures(Shares) == {"padded class tables give the same scores"}


@pytest.mark.slow
def test_state_outside_the_parameters_fails():
    class Remembers(PrototypeHead):
        _kept: dict = PrivateAttr(default_factory=dict)

        def enrol(self, params, session):
            self._kept["scale"] = 2.0
            return super().enrol(params, session)

        def scores(self, head, features):
            return {"prototype": self._kept["scale"] * super().scores(head, features)["prototype"]}

    assert failures(Remembers) == {"a checkpoint gives the same results"}


@pytest.mark.slow
def test_mixing_within_a_device_fails():
    class Local(CosineTraining):
        def stage(self, session):
            def forward(params, net, batch):
                return batch.replace(features=net(params, batch.images + 0.3 * batch.images[::-1]))

            return replace(super().stage(session), forward=forward)

    assert failures(Local) == {"one device equals several"}


@pytest.mark.slow
def test_chance_from_elsewhere_fails():
    rng = np.random.default_rng(0)

    class Unseeded(CosineTraining):
        def stages(self, params, session):
            if session.index == 0:
                return super().stages(params, session)
            training = session.training.steady(epochs=1, batch_size=4, learning_rate=1e-3)
            own = {
                "loss": lambda _, batch: (batch.features.pooled.mean(), {}),
                "training": training,
            }
            return (replace(self.stage(session), order=lambda *_: rng.integers(10, size=4), **own),)

    assert "a stopped run resumes" in failures(Unseeded)


def test_a_careless_augmentation_fails(capsys):
    rng = np.random.default_rng(0)

    class Careless(Augmentation):
        def __call__(self, image, _):
            image.putpixel((0, 0), int(rng.integers(255)))
            return image

    assert failures(Careless) == {"all of its chance comes from rng", "it leaves its input alone"}
    assert main(["conform", "mine"]) == 1
    assert "fails 2 of 3 checks" in capsys.readouterr().err
