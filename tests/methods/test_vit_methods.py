"""APER, ASP and SEC-Prompt, on a tiny frozen ViT."""

from functools import cache
from itertools import product

import jax
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial import distance

import fscil_jax
from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.experiment import initialisation
from fscil_jax.interface import Batch, Network
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.methods.vit import asp, sec_prompt
from fscil_jax.methods.vit.aper import Aper
from fscil_jax.methods.vit.tuning import with_prompts
from tests.support import FIXTURES, TINY, assert_identical, picture, run

VIT = {"backbone.weights": str(FIXTURES / "pretrained" / "vit"), "view.size": 32}
RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((3, 32, 32, 3), np.float32)


@cache
def frozen():
    settings = Settings.of(read_config("demo:backbone=vit_base,method=prototype", VIT))
    initial = initialisation.untrained(settings)
    model = Model(initial.settings, initial.architecture)
    pictures = [picture(index // 4, index) for index in range(8)]
    examples = Examples.of(Listed(pictures), np.arange(8) // 4, list(map(str, range(8))))
    net = Network(model.backbone, model.summary)
    return initial.params, net, learning.make_session(model, [("a", "b")], examples)


def begun(method):
    params, _, session = frozen()
    return params | {"method": method.begin(params, session)}


def test_an_untrained_adapter_gives_the_frozen_features_twice():
    params, net = begun(Aper()), frozen()[1]
    joined = Aper().embed(params, net, IMAGES).pooled
    np.testing.assert_allclose(joined, np.tile(net(params, IMAGES).pooled, 2), atol=1e-5)


def test_an_adapters_bias_joins_the_stream_after_its_block():
    params, net = begun(Aper()), frozen()[1]
    bias = params["method"]["tuned"]["up_bias"]
    bias[0] = RNG.standard_normal(bias.shape[1])
    stream = net(params, IMAGES, until="block1") + 0.1 * bias[None, :1]
    expected = net(params, stream, after="block1").pooled
    np.testing.assert_allclose(Aper().adapted(params, net, IMAGES).pooled, expected, atol=1e-5)


def test_scales_and_shifts_start_from_the_pretrained_features():
    method, net = Aper(variant="ssf"), frozen()[1]
    params = begun(method)
    actual = method.adapted(params, net, IMAGES).pooled
    np.testing.assert_allclose(actual, net(params, IMAGES).pooled, atol=1e-5)


def test_scales_and_shifts_fold_into_the_weights():
    method, net = Aper(variant="ssf", ssf_noise=0.02), frozen()[1]
    params = begun(method)

    def folded(layer, tuned):
        if "bias" not in layer:
            return {k: folded(v, tuned[k]) if k in tuned else v for k, v in layer.items()}
        scaled = {name: leaf * tuned["scale"] for name, leaf in layer.items()}
        return scaled | {"bias": scaled["bias"] + tuned["shift"]}

    other = params | {"backbone": folded(params["backbone"], params["method"]["tuned"])}
    actual = method.adapted(params, net, IMAGES).pooled
    np.testing.assert_allclose(actual, net(other, IMAGES).pooled, atol=1e-4)
    assert np.abs(actual - net(params, IMAGES).pooled).max() > 1e-2


@pytest.mark.parametrize("variant", ["shallow", "deep"])
def test_prompts_change_the_features_and_not_their_shape(variant):
    method, net = Aper(variant=variant), frozen()[1]
    params = begun(method)
    tokens = params["method"]["tuned"]["tokens"]
    plain, before = net(params, IMAGES), method.adapted(params, net, IMAGES)
    tokens[-1] = RNG.standard_normal(tokens.shape[1:])
    after = method.adapted(params, net, IMAGES)
    assert after.patches.shape == plain.patches.shape
    assert np.abs(after.pooled - before.pooled).max() > 1e-3


def test_a_pass_without_prompts_is_the_backbones_own():
    params, net, _ = frozen()
    found = with_prompts(params, net, IMAGES, lambda *_: [])
    np.testing.assert_allclose(found.patches, net(params, IMAGES).patches, atol=1e-5)


@pytest.mark.slow
def test_asps_usual_prompt_is_the_mean_one_and_its_divergence_is_the_gaussians():
    method, (_, net, session) = asp.Asp(), frozen()
    params = begun(method)
    tuned = params["method"]["tuned"]
    each = asp.encoded(tuned, "mean", session.pooled(params))
    np.testing.assert_allclose(tuned["usual"], each.mean(axis=0), atol=1e-5)
    mean, spread = (asp.encoded(tuned, n, net(params, IMAGES).pooled) for n in ("mean", "spread"))
    sampled = stats.norm(mean, np.log1p(np.exp(spread - 5)))
    kl = (sampled.moment(2) + np.log(2 * np.pi)) / 2 - sampled.entropy()
    assert method.prompted(params, net, IMAGES)[1] == pytest.approx(kl.sum((2, 3)).mean(), rel=1e-4)


@pytest.mark.parametrize("fields, scale", [({}, 1), ({"initial_scale": 16}, 16)])
def test_asps_first_loss_is_the_cross_entropy_of_cosines_at_its_initial_scale(fields, scale):
    method = asp.Asp(anchor_weight=0, kl_weight=0, **fields)
    params, labels = begun(method), np.arange(len(IMAGES)) % 2
    features = method.embed(params, frozen()[1], IMAGES)
    logits = scale * (1 - distance.cdist(features.pooled, params["method"]["weights"], "cosine"))
    expected = -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()
    batch = Batch(features=features, labels=labels, extras={"kl": 0.0})
    assert method.loss(params, batch)[0] == pytest.approx(expected, rel=1e-4)


def test_sec_prompts_clustering_and_new_entries_by_their_definitions():
    prompts, labels = RNG.standard_normal((5, 7)), np.array([0, 1, 0, 0, 1])
    unit = prompts / np.linalg.norm(prompts, axis=1, keepdims=True)
    pairs = [(i, j) for i, j in product(range(5), repeat=2) if labels[i] == labels[j]]
    found = sec_prompt.clustering(prompts, prompts, labels[:, None] == labels)
    assert found == pytest.approx(sum(1 - unit[i] @ unit[j] for i, j in pairs) / 5, rel=1e-5)
    old = sec_prompt.orthonormal(RNG, np.zeros((1, 0, 6)), 3)
    (rows,) = np.concatenate([old, sec_prompt.orthonormal(RNG, old, 2)], axis=1)
    np.testing.assert_allclose(rows @ rows.T, np.eye(5), atol=1e-5)


def sessions_of(photos, folder, method, **fields):
    keys, train = f"backbone=vit_base,method={method}", {"train.epochs": 2, "protocol.sessions": 1}
    run(photos, folder, keys, **VIT | train | fields)
    base, later = (fscil_jax.load(folder, session).params for session in (0, 1))
    assert_identical(later["backbone"], jax.device_get(frozen()[0]["backbone"]))
    return base["method"], later["method"]


@pytest.mark.long
def test_asps_shared_tokens_stay_equal_and_a_session_moves_only_the_mean_prompt(photos, tmp_path):
    base, later = sessions_of(photos, tmp_path, "asp")
    shared = base["tuned"]["shared"]
    assert np.abs(shared).max() > 1e-4 and np.abs(base["anchors"]).min(axis=1).all()
    np.testing.assert_allclose(shared, shared[:, :1].repeat(3, axis=1), atol=1e-3 * shared.max())
    assert not np.array_equal(base["tuned"].pop("usual"), later["tuned"].pop("usual"))
    assert_identical(later["tuned"], base["tuned"])


@pytest.mark.long
def test_a_session_of_sec_prompt_leaves_the_earlier_entries_alone(photos, tmp_path):
    base, later = sessions_of(photos, tmp_path, "sec_prompt", sec_prompt__session_epochs=2)
    assert_identical(later["tuned"]["old"], base["tuned"]["new"])
    assert_identical(later["tuned"]["other"], base["tuned"]["other"])
    assert later["scale"] != base["scale"]


def test_a_convolutional_backbone_is_refused_before_anything_is_written(photos, tmp_path):
    with pytest.raises(UserError, match="needs a backbone that is a ViT"):
        fscil_jax.run(
            read_config(f"{TINY}:method=asp,backbone=convnet5", {"data.path": str(photos)}),
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_their_recipes_choose_the_authors_weights():
    config = read_config("cub:method=asp")
    assert config.backbone.frozen and config.backbone.weights.endswith("augreg_in21k_ft_in1k")
    assert (config.train.batch_size, config.view.normalisation) == (24, "unit")
