import json

import numpy as np
import pytest
import safetensors.numpy

from fscil_jax import UserError
from fscil_jax.backbones import text
from fscil_jax.backbones.weights import loading
from tests.backbones.towers import MODELS, TEXTS, tiny_siglip

RECORDED = dict(np.load(MODELS / "expected.npz"))


def embedded(source, texts, size=32):
    loaded = loading.load(str(source), size)
    return text.embed(loaded.architecture, str(source), loaded.revision, texts)


@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_tiny_towers_match_transformers_in_any_batch(name):
    others = ["x" * count for count in range(1, 7)]
    rows = embedded(MODELS / name, [*others, *TEXTS, TEXTS[0]])[len(others) :]
    np.testing.assert_allclose(rows, RECORDED[f"text of {name}"][[0, 1, 2, 3, 4, 0]], atol=1e-5)
    assert embedded(MODELS / name, []).shape == (0, rows.shape[1])


@pytest.mark.hub
def test_siglips_tower_matches_transformers():
    name = "google/siglip-base-patch16-224"
    np.testing.assert_allclose(embedded(name, TEXTS, 224), RECORDED[f"text of {name}"], atol=1e-5)


def test_siglips_tokenizer_drops_punctuation_and_says_what_it_cuts(tmp_path, capsys):
    model = tiny_siglip(tmp_path / "model")
    options = {"tokenizer_class": "SiglipTokenizer", "pad_token": {"content": "</s>"}}
    (model / "tokenizer_config.json").write_text(json.dumps(options))
    rows = embedded(model, ["maple/  <tree>", TEXTS[-1]])
    np.testing.assert_allclose(rows[0], RECORDED["text of siglip"][1], atol=1e-5)
    assert "Only the first 48 tokens of 'a very long" in capsys.readouterr().err


def test_the_image_tower_needs_nothing_of_the_text_tower(tmp_path):
    model = tiny_siglip(tmp_path / "model")
    assert loading.load(str(model), 32).spare == []
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    del tensors["text_model.head.weight"]
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    with pytest.raises(UserError, match="has no backbone/projection/kernel"):
        embedded(model, TEXTS)
    (model / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=r"Cannot read .*tokenizer\.json"):
        embedded(model, TEXTS)


def test_a_backbone_without_a_tower_says_so():
    assert not text.has_tower({"registered": "resnet20"})
    with pytest.raises(UserError, match="no text tower"):
        embedded(MODELS / "vit", TEXTS)
