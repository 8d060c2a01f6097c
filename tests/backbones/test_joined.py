import json
import shutil

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.backbones import text
from fscil_jax.backbones.weights import files, loading
from fscil_jax.backbones.weights.repository import Repository, repositories
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.experiment import initialisation
from fscil_jax.training import partition
from tests.backbones.towers import MODELS, TEXTS
from tests.support import flax_variables, picture, run

SOURCES = [str(MODELS / name) for name in ("bottleneck", "clip")]
JOINED = "+".join(SOURCES)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def features(weights, pixels, statistics):
    images = np.float32((pixels - statistics[0]) / statistics[1])
    apply = jax.jit(backbones.build(weights.architecture).apply, static_argnums=2)
    return apply(flax_variables(partition.complete(weights.params)), images, False)


def test_each_member_sees_the_images_in_its_own_normalisation():
    pixels = np.random.default_rng(0).random((2, 32, 32, 3))
    first, second = (
        features(loading.load(source, 32), pixels, own)
        for source, own in zip(SOURCES, (IMAGENET, CLIP), strict=True)
    )
    both = loading.load(JOINED, 32, normalisation="auto")
    patches, pooled = features(both, pixels, IMAGENET)
    units = [own.pooled / np.linalg.norm(own.pooled, axis=1)[:, None] for own in (first, second)]
    np.testing.assert_allclose(pooled, np.hstack(units), atol=1e-5)
    np.testing.assert_allclose(patches, first.patches, atol=1e-4)
    backbone = backbones.build(both.architecture)
    assert backbone.patch_width == 32

    rows = text.embed(both.architecture, JOINED, both.revision, TEXTS[:2])
    np.testing.assert_allclose(
        rows, np.load(MODELS / "expected.npz")["text of clip"][:2], atol=1e-5
    )
    assert text.text_columns(both.architecture) == slice(32, 44)


def test_the_views_normalisation_is_the_first_members_only():
    given = loading.load(JOINED, 32, normalisation="unit").architecture["normalisations"]
    assert given == [[0, 0, 0, 1, 1, 1], [*CLIP[0], *CLIP[1]]]


def test_the_recipe_key_joins_weights_and_they_must_stay_frozen():
    config = read_config("cifar:backbone=dinov2_base+siglip_base")
    assert config.backbone.weights == "facebook/dinov2-base+google/siglip-base-patch16-224"
    assert (config.name, config.view.size) == ("cifar-dinov2_base+siglip_base", 224)
    config.backbone.update({"weights": JOINED, "frozen": False})
    with pytest.raises(UserError, match="Joined backbones cannot train"):
        initialisation.untrained(Settings.of(config, needs_data=False))
    with pytest.raises(UserError, match="Only pretrained backbones"):
        read_config("cifar:backbone=dinov2_base+resnet20")


def test_sources_and_revisions_come_apart(tmp_path):
    assert repositories("a/b + c/d", "+v2") == [Repository("a/b"), Repository("c/d", "v2")]
    with pytest.raises(UserError, match="needs a part for each"):
        repositories("a/b+c/d", "main")
    model = shutil.copytree(MODELS / "vit", tmp_path / "one+two")
    assert loading.load(str(model), 32).architecture["family"] == "vit"
    assert len({files.local_hash(source) for source in (JOINED, *SOURCES, None)}) == 4
    (model := model.rename(tmp_path / "vit")).joinpath("preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="vit does not say how its images were normalised"):
        loading.load(f"{SOURCES[0]}+{model}", 32)


@pytest.mark.long
@pytest.mark.parametrize("names", ["dinov2+siglip", "bottleneck+clip+swiglu"])
def test_a_joined_run_reloads_and_exports(photos, tmp_path, names):
    import onnxruntime

    weights = "+".join(str(MODELS / name) for name in names.split("+"))
    fields = {"backbone__weights": weights, "view__size": 32, "view__fit": "stretch"}
    run(photos, tmp_path / "run", "backbone=dinov2_base+siglip_base", **fields)
    learner = fscil_jax.load(tmp_path / "run")
    for kind in ("jaxexport", "onnx"):  # Each compares its scores with the learner's.
        learner.export(tmp_path / f"model.{kind}")
    assert json.loads((tmp_path / "model.json").read_text())["class_names"] == learner.class_names
    images = np.stack([picture(label, 700, 32) for label in range(3)])
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(scores, learner.scores(images), atol=1e-4, rtol=1e-4)
