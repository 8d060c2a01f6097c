"""A new run trains what its config says it does, or is refused."""

from dataclasses import replace

import pytest

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.checks import check_trains
from fscil_jax.config.settings import Settings
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.methods.prototype import CosineTraining, Prototype
from fscil_jax.plugins import BaseOnly, Head, register
from tests.support import run

FROZEN = "demo:backbone=dinov2_small"
UNFROZEN = {"backbone.frozen": False, "backbone.trained_blocks": 2}


def checked(spec, fields=None):
    check_trains(settings := Settings.of(read_config(spec, fields)))
    return settings


def with_a_loss(*parents, **attributes):
    hooks = {"initial": lambda self, session: {}, "loss": lambda self, params, batch: (0.0, {})}
    return type("Mine", parents, {"__module__": __name__} | hooks | attributes)


@pytest.mark.parametrize("parent", [BaseOnly, CosineTraining, Prototype])
@pytest.mark.parametrize("backbone", ["dinov2_small", "vit_base", "resnet18_imagenet"])
def test_a_loss_that_cannot_reach_the_scores_is_refused_with_flags_that_work(
    registry, parent, backbone
):
    register("mine", with_a_loss(parent, default_head="prototype"))
    with pytest.raises(UserError, match=r"change no score.*frozen=False.*trained_blocks=2"):
        checked(spec := f"demo:backbone={backbone},method=mine")
    assert checked(spec, UNFROZEN).train.epochs == 20


@pytest.mark.parametrize(
    "own",
    [
        {"embed": lambda self, params, net, images: net(params, images)},
        {"rewrites": ("backbone",)},
        {"default_head": "mine", "stands_alone": False},
        {"default_head": "mine", "takes_from": lambda self, method: True},
    ],
)
def test_a_loss_that_reaches_the_scores_gets_epochs_unasked(registry, own):
    register("mine", with_a_loss(Prototype, **{"takes_from": Head.takes_from} | own))
    assert checked(f"{FROZEN},method=mine").train.epochs == 20


def test_an_embed_without_parameters_does_not_reach_the_scores(registry):
    def check(embed):
        register("mine", with_a_loss(CosineTraining, embed=embed))
        settings = Settings.of(read_config(f"{FROZEN},method=mine"))
        check_trains(settings, {"family": "convnet5", "widths": [4], "strides": [8]})

    check(lambda self, params, net, images: net(params, images + params["method"].get("shift", 0)))
    with pytest.raises(UserError, match="change no score"):
        check(lambda self, params, net, images: net(params, images[:, ::-1]))


def test_a_later_batch_size_is_refused_before_anything_is_written(registry, photos, tmp_path):
    class Tunes(CosineTraining):
        def stages(self, params, session):
            training = session.training.steady(batch_size=5 if session.index == 2 else 8)
            return (replace(self.stage(session), training=training),)

    register("tunes", Tunes)
    with pytest.raises(UserError, match="batch size = 5 does not divide among 2"):
        run(photos, tmp_path / "run", "method=tunes")
    assert not (tmp_path / "run").exists()


def test_only_a_subclass_with_a_loss_of_its_own_loses_a_recipe_without_training(registry):
    register("other_loss", with_a_loss(Comp))
    register("same_loss", type("Same", (Comp,), {"__module__": __name__}))
    assert checked(f"{FROZEN},method=other_loss").train.epochs == 20
    assert checked(f"{FROZEN},method=same_loss").train.epochs == 0


@pytest.mark.parametrize("method", ["comp", "comp_plus", "prototype", "fsc", "sdc"])
def test_these_need_no_epochs_on_a_frozen_backbone(method):
    assert checked(f"{FROZEN},method={method}").train.epochs == 0


@pytest.mark.parametrize(
    ("spec", "fields", "message"),
    [
        ("demo:method=cec", {"train.epochs": 0}, "attention would stay random"),
        ("demo:method=cec", {"cec.episode_epochs": 0}, "attention would stay random"),
        *(
            (f"demo:method={method}", {"train.epochs": 0}, "would leave it untrained")
            for method in ("clom", "fact", "savc", "nc_fscil", "finetune", "softnet", "closer")
        ),
        ("demo:method=closer", {"view.augment": "none"}, "makes them all alike"),
        (FROZEN, UNFROZEN, "Set train.epochs too"),
        (f"{FROZEN},method=alice", {}, "change no score"),
        (f"{FROZEN},method=clom,head=prototype", {}, "change no score"),
        (f"{FROZEN},method=fsc,head=teen", {}, "change no score"),
        (f"{FROZEN},head=comp_plus", {"train.epochs": 5}, "set train.epochs=0"),
    ],
)
def test_training_that_would_do_nothing_is_refused(spec, fields, message):
    with pytest.raises(UserError, match=message):
        checked(spec, fields)


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ("demo:method=cec", {"train.epochs": 0, "cec.episode_epochs": 1}),
        (FROZEN, {"train.epochs": 1}),
        (f"{FROZEN},method=prototype", {"train.epochs": 1, "prototype.keep_classifier": True}),
    ],
)
def test_training_that_the_head_reads_is_accepted(spec, fields):
    assert checked(spec, fields).train.epochs == fields["train.epochs"]


@pytest.mark.parametrize("config", ["demo", "cifar", "cub", "cub_many"])
def test_every_method_trains_under_its_own_recipe(registry, config):
    for method in registry.parts("method"):
        settings = checked(f"{config}:method={method}")
        assert settings.train.epochs or (config, method) in {(config, "fsc"), (config, "sdc")}
