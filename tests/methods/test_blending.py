"""A head that blends sees the mean map of a trained ResNet's last stage."""

import json
import shutil

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax.backbones.convnets import ConvNet5, ResNet, ResNet12, ResNet20
from fscil_jax.backbones.summary import Summary
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core.registry import REGISTRY
from fscil_jax.data.identity import sample_colours
from fscil_jax.data.plan import make_plan
from fscil_jax.heads.comp_plus import CompPlusHead
from fscil_jax.interface import Network
from fscil_jax.interface.network import blended
from fscil_jax.plugins import register
from tests.support import TINY, picture, run

IMAGES = np.stack([picture(label, 500) for label in (1, 6)])
KEYS, SMALL = "backbone=resnet20,head=comp_plus", {"comp_plus.axes": 4, "train.epochs": 1}
FORMER = {"comp_plus.blend": False, "comp_plus.borrowing": 0, "comp_plus.centre_patches": False}


class Squared(ResNet):
    def build_layers(self, train):
        yield from super().build_layers(train)
        yield "squared", lambda x: x**2


@pytest.mark.parametrize(
    "backbone, blocks",
    [
        (ResNet20(widths=(2, 3), small_images=True), [f"stage2_block{i}" for i in (1, 2, 3)]),
        (ResNet(widths=(2, 3), blocks=(1, 2)), ["stage2_block1", "stage2_block2"]),
        (ResNet12(widths=(3, 3)), ["block2"]),
        (ConvNet5(widths=(3, 3), strides=(1, 1)), ["layer2"]),
        (Squared(widths=(3,)), ["squared"]),
    ],
)
def test_only_blocks_that_share_their_channels_are_averaged(backbone, blocks):
    images = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)

    @jax.jit
    def found_and_maps():
        variables = backbone.init(jax.random.key(0), images, False)
        params = {"backbone": variables["params"], "batch_stats": variables["batch_stats"]}
        embed = blended(lambda params, net, images: net(params, images))
        maps = [backbone.apply(variables, images, False, until=block) for block in blocks]
        return embed(params, Network(backbone, Summary(backbone, 16)), images), maps

    found, maps = found_and_maps()
    expected = np.mean(maps, axis=0).reshape(2, -1, 3)
    np.testing.assert_allclose(found.patches, expected, atol=1e-5)
    np.testing.assert_allclose(found.pooled, expected.mean(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    "keys, fields, blends",
    [
        ("method=prototype", {}, True),
        ("method=comp_plus", {"comp_plus.half_turn": True}, True),
        ("method=savc", {}, False),
        ("method=prototype", {"backbone.frozen": True, "init_from": "a run"}, False),
    ],
)
def test_a_frozen_backbone_or_one_under_a_methods_own_embed_is_not_blended(keys, fields, blends):
    assert Settings.of(read_config(f"{TINY}:{KEYS},{keys}", fields)).blends == blends


@pytest.fixture(scope="module")
def unblended(photos, tmp_path_factory):
    run(photos, folder := tmp_path_factory.mktemp("run"), KEYS, **FORMER, **SMALL)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("head", ["comp_plus", "mine"])
def test_a_run_that_predates_blending_keeps_its_scores_and_resumes(
    unblended, tmp_path, registry, head
):
    register("mine", type("Mine", (CompPlusHead,), {}))
    old = shutil.copytree(unblended, tmp_path / "old")
    manifest = json.loads((old / "run.json").read_text())
    settings = Settings.of(manifest["config"])
    fields = manifest["config"].pop("comp_plus")
    known = REGISTRY.get("head", head).model_fields.keys() - {
        "blend",
        "borrowing",
        "centre_patches",
    }
    manifest["config"] |= {"head": head, head: {name: fields[name] for name in known}}
    by_names = {"split_hash": manifest["names_hash"], "base_hash": manifest["base_names_hash"]}
    colours = sample_colours(make_plan(settings.data, settings.protocol, 0).tasks[0].train)
    manifest |= by_names | {"format": 2, "sample_colours": colours}
    (old / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(sorted((old / "checkpoints").iterdir())[-1])
    fscil_jax.run(old / "run.json", old)
    scores, expected = (fscil_jax.load(folder).scores(IMAGES) for folder in (old, unblended))
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.long
def test_blended_classes_are_enrolled_anew_explained_and_exported(photos, unblended, tmp_path):
    run(photos, tmp_path / "run", KEYS, init_from=str(unblended), **SMALL)
    learner, before = fscil_jax.load(tmp_path / "run"), fscil_jax.load(unblended)
    centres = (each.params["head"]["space"]["centre"] for each in (learner, before))
    assert not np.allclose(*centres, atol=1e-3)
    scores, why = learner.scores(IMAGES), learner.explain(IMAGES[0])
    assert np.sum(why.heat_map) == pytest.approx(scores[0].max(), abs=1e-3)
    learner.export(file := tmp_path / "model.jaxexport")
    exported = jax.export.deserialize(bytearray(file.read_bytes())).call
    np.testing.assert_allclose(exported(IMAGES), scores, atol=1e-4)
