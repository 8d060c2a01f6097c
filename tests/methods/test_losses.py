"""The maths of Feature Space Composition and its baselines, against loops and hand-worked cases."""

from itertools import permutations
from math import exp, log, sqrt

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from sklearn.decomposition import PCA

from fscil_jax.backbones import Features
from fscil_jax.data.order import Balanced, Order
from fscil_jax.interface import Batch
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods import memory
from fscil_jax.methods.lifelong import eeil, icarl, lucir, topic
from fscil_jax.methods.lifelong.fsc import Fsc
from fscil_jax.scores.embeddings import drift, triplet_loss
from fscil_jax.scores.estimators import neural_gas, pca


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def floats(rows):
    return jnp.array(rows, float)


def batch_of(pooled, labels, then=None, **more):
    return Batch(
        Features(None, floats(pooled)),
        jnp.array(labels),
        features_under=lambda layers: Features(None, floats(then)),
        **more,
    )


def layer(weights):
    return {"weights": floats(weights), "bias": jnp.zeros(len(weights))}


@pytest.mark.parametrize("margin", [0, 0.3])
def test_triplet_loss(margin):
    x, labels = normal(8, 3), np.array([0, 0, 0, 1, 1, 2, 2, 3])
    hinges = {}
    for a, p, n in permutations(range(8), 3):
        if labels[a] == labels[p] != labels[n]:
            gap = np.linalg.norm(x[a] - x[p]) - np.linalg.norm(x[a] - x[n])
            hinges.setdefault(a, []).append(max(0, gap + margin))
    everything, hardest = np.concatenate(list(hinges.values())), list(map(max, hinges.values()))
    assert triplet_loss(x, labels, margin, "all") == approx(everything.mean(), rel=1e-4)
    assert triplet_loss(x, labels, margin, "hard") == approx(np.mean(hardest), rel=1e-4)


@pytest.mark.parametrize("mining", ["hard", "all"])
def test_triplets_with_repeated_images_or_one_class(mining):
    x = np.repeat(np.eye(2, dtype=np.float32), 2, axis=0)
    gradient = jax.grad(triplet_loss)(x, np.array([0, 0, 1, 1]), 2.0, mining)
    assert 0 < abs(gradient).max() < 1
    assert triplet_loss(x, np.zeros(4, int), 2.0, mining) == 0


def test_drift_recovers_a_translation_even_far_from_every_image():
    before, shift = normal(20, 4), np.array([0.3, -0.2, 0, 1])
    centres = np.concatenate([normal(3, 4, seed=1), np.full((1, 4), 50)])
    np.testing.assert_allclose(drift(centres, before, before + shift, 0.2), [shift] * 4, atol=1e-5)


def test_drift_weighs_images_by_their_distance_before_they_moved():
    found = drift(floats([[0]]), floats([[1], [2]]), floats([[11], [1]]), sigma=1)
    assert found[0, 0] == approx((10 * exp(-0.5) - exp(-2)) / (exp(-0.5) + exp(-2)))


@pytest.mark.parametrize(
    ("regulariser", "expected"),
    [
        ("lwf", 0.5 * ((0.6 - 1) ** 2 + 0.8**2 + 2**2)),
        ("ewc", 1e7 * 0.5 * (3 * 1**2 + 5 * 2**2)),
        ("mas", 1e6 * 0.5 * (3 * 1**2 + 5 * 2**2)),
        ("none", 0),
    ],
)
def test_regularisers(regulariser, expected):
    previous = {"backbone": {"stem": floats([0, 3])}, "projection": layer(np.eye(2))}
    importance = {"backbone": {"stem": floats([3, 5])}, "projection": layer(np.ones((2, 2)))}
    params = {
        "backbone": {"stem": floats([1, 1])},
        "method": {"projection": layer(np.eye(2)), "previous": previous, "importance": importance},
    }
    batch = batch_of([[3, 4], [0, 2]], [0, 1], then=[[7, 0], [0, -1]])
    assert Fsc(regulariser=regulariser).loss(params, batch)[0] == approx(expected)


def test_adam_decays_through_the_gradient():
    optimiser = Training().steady(algorithm="adam", weight_decay=1, learning_rate=0.1).optimiser(1)
    params = floats([2, 2])
    updates, _ = optimiser.update(floats([-1, -3]), optimiser.init(params), params)
    assert updates == approx([-0.1, 0.1], rel=1e-4)  # Its first step is the rate times the sign.


def test_balanced_batches():
    labels = np.repeat(np.arange(5), [9, 9, 9, 9, 2])
    groups = tuple(np.flatnonzero(labels == label) for label in range(5))
    batches = [Order(38, 12, 0, Balanced(groups, 3, 4))[step] for step in range(200)]
    for batch in batches:
        assert sorted(np.unique(labels[batch], return_counts=True)[1]) == [4, 4, 4]
        assert len(set(batch)) == (10 if 4 in labels[batch] else 12)
    assert np.bincount(labels[np.concatenate(batches)]) == approx([480] * 5, rel=0.15)


def test_incremental_pca_is_the_pca_of_all_rows():
    parts = [normal(n, 6, seed=n) * np.arange(1, 7) + n for n in (30, 7, 1)]
    moments = {}
    for part in parts:
        moments = pca.accumulate(moments, part)
    expected = PCA(3).fit(np.concatenate(parts)).components_
    np.testing.assert_allclose(abs(expected @ pca.components(moments, 3)), np.eye(3), atol=1e-3)


def test_herding():
    assert list(memory.herd(np.array([[0.0], [4], [10], [7]]), 9)) == [1, 3, 0, 2]
    x, chosen = normal(30, 5), []
    for _ in range(6):
        rest = set(range(30)) - set(chosen)
        chosen.append(min(rest, key=lambda i: np.linalg.norm(x[[*chosen, i]].mean(0) - x.mean(0))))
    assert list(memory.herd(x, 6)) == chosen


def test_a_thinned_memory_keeps_each_class_s_first_images():
    thin = memory.thinned({"labels": np.array([0, 0, 0, 1, 2, 2, 2]), "pixels": np.arange(7)}, 2)
    assert list(thin["pixels"]) == [0, 1, 3, 4, 5]


# Two old classes and one new. The image's logits are (1, 0, 2), and were (0, 2) on the old ones.
# The third old row is padding, and must change nothing.
SESSION = {
    "method": {
        "old_classes": 2,
        "classifier": layer([[1, 0], [0, 1], [5, 5]]),
        "new": layer([[2, 0]]),
        "previous": {"classifier": layer([[1, 0], [0, 1], [5, 5]])},
        "scale": 3.0,
    }
}


def yes_or_no(logit, target):
    chance = 1 / (1 + exp(-logit))
    return -target * log(chance) - (1 - target) * log(1 - chance)


@pytest.mark.parametrize("label", [0, 2])
def test_icarl(label):
    loss, _ = icarl.Icarl(session_weight=2).loss(SESSION, batch_of([[1, 0]], [label], [[0, 2]]))
    held = yes_or_no(1, 0.5) + yes_or_no(0, 1 / (1 + exp(-2)))
    assert loss == approx(yes_or_no(2, label == 2) + 2 * held)


def test_eeil():
    loss, _ = eeil.Eeil(session_weight=2).loss(SESSION, batch_of([[1, 0]], [2], [[0, 2]]))
    then, now = 1 / (1 + exp(1)), 1 / (1 + exp(-0.5))
    held = -then * log(now) - (1 - then) * log(1 - now)
    assert loss == approx(log(exp(1) + 1 + exp(2)) - 2 + 2 * held)


def test_lucir():
    loss, _ = lucir.Lucir(session_weight=1).loss(SESSION, batch_of([[3, 4]], [1], [[0, 2]]))
    classification = log(2 * exp(3 * 0.6) + exp(3 * 0.8)) - 3 * 0.8
    assert loss == approx(classification + 5 * sqrt(2) * (1 - 0.8) + (0.5 - 0.8 + 0.6))


def test_lucir_ranks_exemplars_against_their_two_best_new_classes():
    old, new = floats([[0.9, 0], [0, 0]]), floats([[0.1, 0.8, 0.5], [1, 1, 1]])
    assert lucir.margin_ranking(old, new, jnp.array([0, 3])) == approx((0.4 + 0.1) / 2)


def test_topic():
    old = np.array([[0.0, 1], [9, 9]])
    growth = topic.grown(old, np.array([[1.0, 0], [1, 2]]), np.array([0, 0]))
    assert growth["centres"][2] == approx([1, 1]) and growth["reach"] == approx(sqrt(81 + 64))
    assert growth["neighbours"].tolist() == [[True, False, False]]
    nodes = {"centres": floats(old), "variances": floats([[1, 1], [2, 4]])}
    own = {"anchors": nodes, "growth": jax.device_put(growth), "share_of_shots": 0.5}
    params = {"method": SESSION["method"] | own}
    batch = batch_of([[7, 8], [1, 0]], [1, 2], [[0, 3], [1, 0]], positions=jnp.array([1, 2]))
    x, y = (np.array([7, 8]) - [0, 3]) / 3
    released = topic.Topic().loss(params, batch)[1]["anchor"]
    assert released == approx((x**2 / 2 + y**2 / 4) / (3 / 8))
    method = topic.Topic(session_weight=2, session_min_max_weight=0.1, session_as_released=False)
    loss, terms = method.loss(params, batch)
    assert loss == approx(terms["classification"] + 2 * terms["anchor"] + 0.1 * terms["min_max"])
    assert terms == {
        "classification": approx(log(exp(1) + 1 + exp(2)) - 2),
        "anchor": approx((4 / 2 + 1 / 4) / 2),
        "min_max": approx(1 + sqrt(145) - sqrt(2)),
    }


def test_as_in_topics_release_old_logits_give_the_features_no_gradient():
    old = np.array([[0.0, 1], [9, 9]])
    growth = jax.device_put(topic.grown(old, np.array([[1.0, 0]]), np.array([0])))
    nodes = {"centres": floats(old), "variances": jnp.ones((2, 2))}
    branch = SESSION["method"] | {"anchors": nodes, "growth": growth, "share_of_shots": 0.5}

    def classification(shot):
        batch = batch_of(shot, [2], [[1, 0]], positions=jnp.array([2]))
        return topic.Topic().loss({"method": branch}, batch)[1]["classification"]

    own = exp(2) / (exp(1) + 1 + exp(2))
    slope = jax.grad(classification)(floats([[1, 0]]))
    np.testing.assert_allclose(slope, 2 * (own - 1) * branch["new"]["weights"], rtol=1e-5)


def test_neural_gas_finds_clusters_and_their_spread():
    centres = np.array([[0, 0], [20, 0], [0, 20]], np.float32)
    points = np.repeat(centres, 2000, axis=0) + normal(6000, 2) * np.float32([1, 2])
    found = neural_gas.fit(points, 3, np.random.default_rng(0))
    nodes, images = topic.described(found, points, neural_gas.nearest(points, found))
    np.testing.assert_allclose(found[neural_gas.nearest(centres, found)], centres, atol=0.2)
    np.testing.assert_allclose(nodes["variances"], [[1, 4]] * 3, rtol=0.15)
    assert list(images) == [np.linalg.norm(points - node, axis=1).argmin() for node in found]


def test_removing_a_class_removes_its_rows_images_and_nodes():
    branch = {
        "classifier": {"weights": np.arange(3)},
        "memory": {"labels": np.array([0, 1, 1, 2]), "pixels": np.arange(4)},
        "nodes": {"centres": 10 * np.arange(4)},
    }
    left = topic.Topic().keep_rows(branch, np.array([True, False, True]))
    assert jax.tree.map(list, left) == {
        "classifier": {"weights": [0, 2]},
        "memory": {"labels": [0, 1], "pixels": [0, 3]},
        "nodes": {"centres": [0, 30]},
    }
