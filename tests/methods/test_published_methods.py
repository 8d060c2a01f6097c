"""CEC, FACT, SAVC, ALICE, SoftNet, WaRP, GKEAL, DeepEMD and FRN, against their definitions."""

from itertools import combinations
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import fscil_jax
from fscil_jax.backbones import Features
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Examples
from fscil_jax.heads.deepemd import DeepEmd
from fscil_jax.heads.frn import Frn
from fscil_jax.heads.gkeal import Gkeal
from fscil_jax.interface import Batch, Network, Session
from fscil_jax.methods import alice, cec, fact, savc, warp
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.methods.session_tuning import kernels
from tests.support import assert_identical, assert_same_checkpoints, run
from tests.training.steps import IMAGES, model_of, start_params

RNG = np.random.default_rng(0)
PATCHES = RNG.random((24, 4, 6), np.float32) ** 3
FEATURES = Features(PATCHES, PATCHES.mean(axis=1))
LABELS = np.arange(24) // 4


def session_of(rows, *class_counts):
    labels, features = LABELS[rows], Features(*(part[rows] for part in FEATURES))
    unused = dict.fromkeys(("earlier", "squared_gradients", "backbone", "layers", "loader"))
    return Session(
        class_counts=class_counts,
        examples=Examples.of(None, labels, [""] * len(labels)),
        features=lambda *_: iter([(features, labels)]),
        feature_shape=(4, 6),
        training=SimpleNamespace(epochs=1),
        key=jax.random.key(0),
        **unused,
    )


BASE, NOVEL = session_of(slice(16), 4), session_of(slice(16, 24), 4, 2)


def enrolled(head, method=None):
    params = {"method": method, "head": {}}
    return head.enrol(params | {"head": head.enrol(params, BASE)}, NOVEL)


@pytest.mark.slow
def test_cec_is_one_attention_layer_and_treats_classes_and_images_alike():
    method = cec.Cec()
    head = enrolled(method, method.begin({"method": {}}, BASE))
    scores, order = method.scores(head, FEATURES)["adapted"], RNG.permutation(6)
    z, (q, k, v, o) = (
        np.vstack([head["prototypes"], FEATURES.pooled[3]]),
        map(head["attention"].get, "QKVO"),
    )
    z = z + jax.nn.dot_product_attention(*((z @ m)[:, None] for m in (q, k, v)))[:, 0] @ o
    np.testing.assert_allclose(scores[3], np.corrcoef(z)[-1, :-1], atol=1e-5)
    permuted = method.scores(
        head | {"prototypes": head["prototypes"][order]}, Features(PATCHES[:5], FEATURES.pooled[:5])
    )
    np.testing.assert_allclose(permuted["adapted"], scores[:5, order], atol=1e-5)


@pytest.mark.long
def test_fact_without_its_virtual_parts_is_the_baseline():
    extras = {"mixed": FEATURES.pooled[15::-1], "unlike": np.ones(16, bool)}
    batch = Batch(Features(PATCHES[:16], FEATURES.pooled[:16]), LABELS[:16], extras=extras)
    plain = fact.Fact(virtual_weight=0, blend=0, virtual_classes=2)
    params = {"method": plain.initial(BASE)}
    loss, terms = plain.loss(params, batch)
    assert loss == pytest.approx(CosineTraining().loss(params, batch)[0])
    assert fact.Fact(virtual_weight=1).loss(params, batch)[0] == pytest.approx(sum(terms.values()))
    assert (params["method"]["owns"].sum(axis=0) >= 3).all()
    scores = plain.scores(enrolled(plain, params["method"]), FEATURES)
    np.testing.assert_allclose(
        scores["blended"], jax.nn.softmax(16 * scores["prototype"]), atol=1e-6
    )


def test_savc_is_symmetric_under_its_half_turn():
    method, model, params = savc.Savc(), model_of(), start_params()
    embed = jax.jit(lambda x: method.embed(params, Network(model.backbone, model.summary), x))
    prototypes = RNG.random((3, 16), np.float32)
    upright = method.scores({"prototypes": prototypes}, embed(IMAGES))
    turned = method.scores({"prototypes": np.roll(prototypes, 8, 1)}, embed(IMAGES[:, ::-1, ::-1]))
    np.testing.assert_allclose(turned["transforms"], upright["transforms"], atol=1e-5)
    assert np.abs(turned["prototype"] - upright["prototype"]).max() > 1e-3


def test_savcs_contrast_by_its_formula():
    queries, keys, queued = 0.1 * RNG.standard_normal((3, 4, 5))
    labels, queue, losses = (
        np.array([0, 1, 2, 0]),
        {"keys": queued, "labels": np.array([0, 0, 1, -1])},
        [],
    )
    for query, key, label in zip(queries, keys, labels, strict=True):
        negatives = queued[queue["labels"] != label] @ query / 0.07
        positives = np.vstack([key, queued[queue["labels"] == label]]) @ query / 0.07
        losses.append(np.mean([np.log1p(np.exp(negatives - p).sum()) for p in positives]))
    assert savc.contrast(queries, keys, labels, queue) == pytest.approx(np.mean(losses), rel=1e-5)


def test_alices_pair_labels_are_symmetric_and_consecutive():
    a, b = jnp.array(list(combinations(range(7), 2))).T
    assert sorted(alice.pair_label(a, b, 7).tolist()) == list(range(7, 28))
    assert (alice.pair_label(a, b, 7) == alice.pair_label(b, a, 7)).all()


def test_gkeal_session_by_session_is_one_ridge_regression():
    head = enrolled(Gkeal(centres=10, ridge=0.1, session_weight=3))
    expanded = rbf_kernel(FEATURES.pooled, head["centres"], gamma=0.5 / head["sigma"] ** 2)
    ridge = Ridge(0.1, fit_intercept=False).fit(expanded, np.eye(6)[LABELS], 1 + 2 * (LABELS > 3))
    np.testing.assert_allclose(
        Gkeal().scores(head, FEATURES)["ridge"], ridge.predict(expanded), atol=1e-3
    )


def test_frn_is_the_residual_of_ridge_regression_on_a_classs_patches():
    x, z = PATCHES[0] / 6**0.5, PATCHES[20:].reshape(-1, 6) / 6**0.5
    rebuilt = Ridge(2 * 16 / 6, fit_intercept=False).fit(z.T, x.T).predict(z.T).T
    method = Frn(ridge=2, gain=1.5)
    found = method.scores(enrolled(method), FEATURES)["residual"][0, 5]
    assert found == pytest.approx(-np.square(1.5 * rebuilt - x).sum(axis=1).mean(), rel=1e-4)


def test_deepemd_ignores_the_order_of_patches_and_gives_a_map_itself_full_marks():
    shuffled = Features(PATCHES[:3, ::-1], FEATURES.pooled[:3])
    scores = DeepEmd().scores({"maps": PATCHES[:3]}, shuffled)["transport"]
    np.testing.assert_allclose(np.diag(scores), 12.5, atol=0.1)
    assert scores[~np.eye(3, dtype=bool)].max() < 11


def test_cec_turns_each_class_by_an_angle_of_its_own():
    images = np.random.default_rng(0).random((40, 4, 4, 3), np.float32)
    batch = SimpleNamespace(
        images=images, labels=np.arange(40) // 2, key=jax.random.key(0), replace=dict
    )
    plain, turned = np.split(cec.with_turned_copies({}, lambda _, x: x, batch)["features"], 2)
    quarters = [
        next(k for k in range(4) if np.array_equal(np.rot90(image, k), copy))
        for image, copy in zip(images, turned, strict=True)
    ]
    assert np.array_equal(plain, images)
    assert quarters[::2] == quarters[1::2] and set(quarters) == {1, 2, 3}


def test_warps_moments_give_a_convolutions_energy():
    model, params = model_of(), start_params()
    net, tuned = (
        Network(model.backbone, model.summary),
        kernels({"stage2_block1": params["backbone"]["stage2_block1"]}),
    )
    moments = jax.jit(lambda: warp.input_moments(tuned, params, net, IMAGES, None))()
    keys = "stage2_block1", "layer1", "kernel"
    hidden, flat = net(params, IMAGES, until="stage1_block1"), tuned[keys].reshape(-1, 8)
    output = jax.lax.conv_general_dilated(
        hidden, tuned[keys], (2, 2), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    assert np.trace(flat.T @ flatten_dict(moments)[keys] @ flat) == pytest.approx(
        np.square(output).sum(), rel=1e-4
    )


@pytest.mark.long
def test_warp_moves_only_free_entries_and_only_ever_freezes_more(photos, finished, tmp_path):
    run(photos, tmp_path, "method=warp", init_from=str(finished), protocol__sessions=1)
    before, after = (fscil_jax.load(tmp_path, session).params for session in (0, 1))
    for keys, free in flatten_dict(before["method"]["free"]).items():
        change = kernels(after["backbone"])[keys] - kernels(before["backbone"])[keys]
        moved = np.abs(warp.rotated(change, flatten_dict(before["method"]["bases"])[keys]))
        assert moved[~free].max(initial=0) < 1e-3 * moved[free].max()
        assert not (flatten_dict(after["method"]["free"])[keys] & ~free).any()


@pytest.mark.long
def test_warp_takes_its_own_base_session_with_other_fields(photos, tmp_path):
    fields = {"protocol__sessions": 1, "warp__session_epochs": 2, "train__epochs": 1}
    run(photos, tmp_path / "donor", "method=warp", warp__blocks=1, **fields)
    run(photos, tmp_path / "fresh", "method=warp", warp__blocks=2, **fields)
    donor = str(tmp_path / "donor")
    run(photos, tmp_path / "taker", "method=warp", warp__blocks=2, init_from=donor, **fields)
    assert_same_checkpoints(tmp_path / "fresh", tmp_path / "taker", sessions=2)


@pytest.mark.long
def test_warp_predicts_by_the_means_from_before_it_tuned(photos, finished, tmp_path):
    def prototypes(name, keys, **fields):
        run(photos, tmp_path / name, keys, init_from=str(finished), protocol__sessions=1, **fields)
        return fscil_jax.load(tmp_path / name).params["head"]["prototypes"]

    untuned = prototypes("untuned", "method=warp,head=prototype", warp__session_epochs=0)
    np.testing.assert_allclose(prototypes("own", "method=warp"), untuned, atol=1e-5)
    afterwards = prototypes("former", "method=warp,head=prototype")
    assert not np.allclose(afterwards, untuned, atol=1e-3)


@pytest.mark.long
def test_softnet_changes_minor_weights_alone(photos, tmp_path):
    run(photos, tmp_path, "method=softnet", softnet__major=0.8, protocol__sessions=1)
    before, after = (fscil_jax.load(tmp_path, session).params for session in (0, 1))
    minor = before["method"]["minor"]["layer2"]["kernel"] > 0
    moved = after["backbone"]["layer2"]["kernel"] != before["backbone"]["layer2"]["kernel"]
    assert minor.mean() == pytest.approx(0.2, abs=0.01) and moved.any() and not moved[~minor].any()
    assert_identical(after["backbone"]["layer1"], before["backbone"]["layer1"])


@pytest.mark.parametrize("config", ["cifar", "mini", "cub"])
def test_a_benchmarks_config_gives_each_its_authors_schedule(config):
    methods = "cec", "fact", "savc", "alice", "softnet", "warp"
    trainings = [
        Settings.of(read_config(f"{config}:backbone=resnet18,method={m}")).train for m in methods
    ]
    epochs = {"cifar": [100, 600, 600], "mini": [100, 1000, 120], "cub": [100, 400, 120]}
    assert [training.epochs for training in trainings[:3]] == epochs[config]
    # Each release but SoftNet's builds its optimiser with `nesterov=True`.
    assert all(t.nesterov for m, t in zip(methods, trainings, strict=True) if m != "softnet")
