"""CASP against a transformer written out in NumPy, one image and one head at a time."""

import jax
import numpy as np
import pytest
from scipy import special

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.interface import Batch
from fscil_jax.methods.vit.casp import Casp
from tests.methods.test_vit_methods import begun, frozen

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.standard_normal((4, 32, 32, 3), np.float32), np.array([0, 1, 1, 0])


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def normed(layer, x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * layer["scale"] + layer[
        "bias"
    ]


def tokens(params, image):
    net, weights = frozen()[1], params["backbone"]
    x = np.array(net(params, image[None], until="embed")[0], float)
    x[0] = weights["class_token"][0, 0] + weights["positions"][0, 0]
    x[0] += params["method"]["tuned"]["token"]
    return x


def through(params, biases, x, blocks):
    for number in blocks:
        block = params["backbone"][f"block{number + 1}"]
        q, k, v = (linear(block[n], normed(block["norm1"], x)) for n in ("query", "key", "value"))
        q[0], k[0], v[0] = np.stack([q[0], k[0], v[0]]) + biases[number]
        heads = zip(*(np.split(each, 2, axis=1) for each in (q, k, v)), strict=True)
        y = np.hstack([special.softmax(q @ k.T / 8**0.5, axis=1) @ v for q, k, v in heads])
        x = x + linear(block["output"], y)
        y = linear(block["expand"], normed(block["norm2"], x))
        x = x + linear(block["contract"], y * special.ndtr(y))
    return x


def class_token(params, x):
    return normed(params["backbone"]["norm"], x)[0]


@pytest.fixture
def params():
    start = begun(Casp())
    tuned = jax.tree.map(lambda x: RNG.standard_normal(x.shape, "f"), start["method"]["tuned"])
    return start | {"method": start["method"] | {"tuned": tuned}}


def test_its_features_by_the_formula(params):
    biases = params["method"]["tuned"]["biases"]
    expected = [
        class_token(params, through(params, biases, tokens(params, x), (0, 1))) for x in IMAGES
    ]
    found = jax.jit(lambda: Casp().embed(params, frozen()[1], IMAGES).pooled)()
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("mixed_after", "blocks"), [(None, 1), (2, 2)])
def test_its_loss_by_the_formula(params, mixed_after, blocks):
    method, key = Casp(mixed_weight=0.5, mixed_after=mixed_after), jax.random.key(1)
    keys, biases = jax.random.split(key, 3), params["method"]["tuned"]["biases"]
    biases = biases * np.asarray(jax.random.bernoulli(keys[0], 0.8, biases.shape)) / 0.8
    partners = np.asarray(jax.random.permutation(keys[1], 4))
    share = float(jax.random.beta(keys[2], 2, 2))
    assert (LABELS[partners] != LABELS).any()

    def entropy(hidden, target):
        z = class_token(params, through(params, biases, hidden, range(blocks, 2)))
        rows = np.asarray(params["method"]["weights"])
        cosines = rows @ z / np.linalg.norm(rows, axis=1) / np.linalg.norm(z)
        return -target @ special.log_softmax(16 * cosines)

    hidden = [through(params, biases, tokens(params, x), range(blocks)) for x in IMAGES]
    y, expected = np.eye(2)[LABELS], 0
    for i, j in enumerate(partners):
        blends = (share * each[i] + (1 - share) * each[j] for each in (hidden, y))
        expected += (entropy(hidden[i], y[i]) + 0.5 * entropy(*blends)) / 4

    @jax.jit
    def loss(labels):
        batch = Batch(None, labels, IMAGES, key, rows=np.arange(4))
        return method.loss(params, method.forward(params, frozen()[1], batch))[0]

    assert loss(LABELS) == pytest.approx(expected, rel=1e-4)


def test_blending_past_the_last_block_is_refused():
    with pytest.raises(UserError, match="past all 2 blocks"):
        begun(Casp(mixed_after=3))


def test_its_authors_preprocessing_applies_to_their_weights_alone():
    specs = "cifar:method=casp", "cub:method=casp", "cifar:method=casp,backbone=dinov2_small"
    configs = list(map(read_config, specs))
    assert [config.view.normalisation for config in configs] == ["cifar", "imagenet", "auto"]
    assert {config.train.algorithm for config in configs} == {"adam"}
