import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.training import partition
from fscil_jax.weights import loading
from tests.support import FIXTURES, assert_identical, run

MODELS = FIXTURES / "pretrained"
TINY = ["resnet", "swin", "dinov2", "vit"]


def assert_matches_transformers(name, loaded, size):
    architecture, params = loaded
    photo = Image.open(MODELS / "photo.png").resize((size, size), Image.Resampling.BILINEAR)
    images = np.asarray(photo, np.float32)[None] / 127.5 - 1
    apply = jax.jit(backbones.build(architecture).apply, static_argnames="train")
    (patches,), pooled = apply(
        partition.backbone_variables(partition.complete(params)), images, train=False
    )
    sample = np.concatenate([pooled, patches[np.array([0, 5, len(patches) // 2, -1])]])
    np.testing.assert_allclose(sample, np.load(MODELS / "expected.npz")[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers(name):
    assert_matches_transformers(name, loading.load(str(MODELS / name), 32), 32)


@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name in np.load(MODELS / "expected.npz") if "/" in name])
def test_real_models_match_transformers(name):
    try:
        loaded = loading.load(name, 224)
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"the hub did not deliver {name}")
    assert_matches_transformers(name, loaded, 224)


def tiny_run(photos, folder, name, **fields):
    run(
        photos,
        folder,
        "backbone=dinov2_small",
        backbone__weights=str(MODELS / name),
        view__size=32,
        **fields,
    )
    return fscil_jax.load(folder).params


@pytest.mark.parametrize(("epochs", "keys"), [(0, {}), (2, {}), (0, {"head": "prototype"})])
def test_a_frozen_backbone_is_unchanged_and_sees_each_image_once(
    photos, tmp_path, monkeypatch, epochs, keys
):
    from fscil_jax.training.features import Extractor

    seen, stream = [], Extractor.stream
    monkeypatch.setattr(
        Extractor,
        "stream",
        lambda self, params, examples, *a: (
            seen.extend(examples.ids) or stream(self, params, examples, *a)
        ),
    )
    params = tiny_run(
        photos, tmp_path / "run", "resnet", train__epochs=epochs, data__cache_mb=0, **keys
    )
    assert_identical(
        {key: params[key] for key in ("backbone", "batch_stats")},
        loading.load(str(MODELS / "resnet"), 32)[1],
    )
    assert len(seen) == len(set(seen)) == 4 * 8 + 4 * 3 + 8 * 3


@pytest.mark.parametrize("name", ["swin", "dinov2"])
def test_fine_tuning_moves_the_backbone_at_the_reduced_rate(photos, tmp_path, name):
    start = loading.load(str(MODELS / name), 32)[1]["backbone"]["embed"]["kernel"]
    one_step = {
        "backbone__frozen": False,
        "train__epochs": 1,
        "train__batch_size": 32,
        "protocol__sessions": 0,
    }
    full, tenth = (
        tiny_run(photos, tmp_path / str(rate), name, backbone__rate_factor=rate, **one_step)[
            "backbone"
        ]["embed"]["kernel"]
        - start
        for rate in (1.0, 0.1)
    )
    assert abs(full).max() > 1e-4
    np.testing.assert_allclose(tenth, full / 10, atol=2e-7)


def test_a_run_loads_without_its_pretrained_weights(photos, tmp_path):
    shutil.copytree(MODELS / "vit", tmp_path / "vit")
    tiny_run(photos, tmp_path / "run", tmp_path / "vit")
    shutil.rmtree(tmp_path / "vit")
    assert fscil_jax.load(tmp_path / "run").patches(photos / "test/class 0/0.png").shape == (
        1,
        16,
        16,
    )


def test_weights_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(UserError, match="multiple of 8, not 30"):
        loading.load(str(MODELS / "vit"), 30)
    with pytest.raises(UserError, match=r"has no config\.json"):
        loading.load(str(tmp_path), 32)
    shutil.copytree(MODELS / "vit", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match="has no backbone/block3"):
        loading.load(str(tmp_path), 32)
    (tmp_path / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(UserError, match="Cannot read"):
        loading.load(str(tmp_path), 32)
