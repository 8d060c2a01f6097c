"""The rival heads and losses, against their authors' formulas written out slowly."""

from itertools import combinations
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.spatial.distance import cdist, mahalanobis
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge

from fscil_jax import UserError
from fscil_jax.data.order import Order
from fscil_jax.heads import ranpac, ridge
from fscil_jax.heads.fecam import Fecam
from fscil_jax.heads.teen import Teen
from fscil_jax.interface import Batch
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods import nc_fscil
from fscil_jax.methods.clom import Clom
from fscil_jax.methods.closer import Closer
from fscil_jax.methods.nc_fscil import NcFscil
from tests.methods.arrays import classes, features_of, taught, unit
from tests.support import run

BASE, FIRST, SECOND = classes(3, 20), classes(2, 5, seed=1), classes(1, 5, seed=2)
POOLED = [group.mean(axis=1, dtype=float) for group in (*BASE, *FIRST, *SECOND)]
MEANS = np.stack([rows.mean(axis=0) for rows in POOLED])
QUERIES = features_of(classes(4, 1, seed=3)[:, 0])


def scores_of(head, **more):
    branch = taught(head, BASE, FIRST, SECOND, **more)
    return branch, head.scores(branch, QUERIES)[head.headline]


def initial(method, classes=3):
    session = SimpleNamespace(
        key=jax.random.key(1), new_classes=classes, feature_shape=(4, 6), training=Training()
    )
    return jax.tree.map(np.asarray, method.initial(session))


def calibrated(label, shift, means=MEANS):
    """TEEN's weights of the base classes, and its prototype."""
    weights = softmax([16 * unit(means[label]) @ unit(base) for base in means[:3]])
    pull = unit(sum(w * unit(base) for w, base in zip(weights, means, strict=False)))
    return weights, means[label] if label < 3 else (1 - shift) * unit(means[label]) + shift * pull


def test_teen():
    prototypes = np.stack([calibrated(label, 0.5)[1] for label in range(6)])
    _, scores = scores_of(Teen(session_shift=0.5))
    np.testing.assert_allclose(scores, unit(QUERIES.pooled) @ unit(prototypes).T, atol=1e-5)


def test_fecam():
    _, scores = scores_of(Fecam(shrinkage=0.5, session_shift=0.25))
    for label in range(6):
        weights, mean = calibrated(label, 0.25)
        covariance = np.cov(POOLED[label].T)
        if label >= 3:
            covariance += sum(w * np.cov(x.T) for w, x in zip(weights, POOLED, strict=False))
        covariance += 0.5 * np.diag(covariance).mean() * np.eye(6)
        correlation = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
        inverse = np.linalg.inv(correlation)
        expected = [-(mahalanobis(x, unit(mean), inverse) ** 2) for x in unit(QUERIES.pooled)]
        np.testing.assert_allclose(scores[:, label], expected, rtol=1e-3)


@pytest.mark.parametrize(("given", "weight"), [(1, 1), (9, 9), (None, 20 / 5)])
def test_ranpacs_updates_end_at_one_ridge_regression_on_all_images(given, weight, monkeypatch):
    monkeypatch.setattr(ridge, "_ROWS_AT_ONCE", 7)
    branch, scores = scores_of(ranpac.Ranpac(width=40, session_weight=given))
    labels = np.repeat(np.arange(6), list(map(len, POOLED)))
    fitted = Ridge(float(branch["ridge"]), fit_intercept=False).fit(
        np.maximum(np.concatenate(POOLED) @ branch["projection"], 0),
        np.eye(6)[labels],
        sample_weight=np.where(labels < 3, 1, weight),
    )
    expected = fitted.predict(np.maximum(QUERIES.pooled @ branch["projection"], 0))
    np.testing.assert_allclose(scores, expected, atol=5e-3)


def test_ranpacs_ridge_is_the_best_on_the_held_out_images():
    rng = np.random.default_rng(0)
    h = rng.normal(size=(100, 40))
    targets = h @ rng.normal(size=(40, 2)) + 4 * rng.normal(size=(100, 2))

    def error(strength):
        fitted = Ridge(strength, fit_intercept=False).fit(h[:50], targets[:50])
        return np.square(fitted.predict(h[50:]) - targets[50:]).sum()

    found = ridge._best_ridge(h[:50].T @ h[:50], h[:50].T @ targets[:50], [(h[50:], targets[50:])])
    assert 1e-3 < found == min(10.0 ** np.arange(-8, 9), key=error) < 1e3


def test_a_ridge_below_the_rounding_is_refused():
    with pytest.raises(UserError, match="choose at least"):
        taught(ranpac.Ranpac(width=200, ridge=1e-6), BASE)


def cloms_layer(layer, x, among):
    before, others = x @ layer["kernel"], among @ layer["kernel"]
    normed = (before - others.mean(axis=0)) / np.sqrt(others.var(axis=0) + 1e-5)
    return np.maximum(normed, 0.1 * normed)


def test_cloms_loss():
    method, labels = Clom(width=5, second_weight=0.5), np.array([0, 2, 1, 2])
    branch, x = initial(method), QUERIES.pooled

    def with_margins(x, weights, average, extreme):
        likeness = unit(weights) @ unit(weights).T
        usual = np.mean([likeness[pair] for pair in combinations(range(3), 2)])
        total = 0
        for row, label in zip(unit(x) @ unit(weights).T, labels, strict=True):
            for other in {0, 1, 2} - {label}:
                nearness = (likeness[label, other] - usual) / (1 - usual)
                row[other] += average + (extreme - average) * nearness
            total -= log_softmax(16 * row)[label] / 4
        return total

    first = with_margins(x, branch["weights"], -0.2, -0.5)
    second = with_margins(cloms_layer(branch["layer"], x, x), branch["second_weights"], 0.1, 0.2)
    loss, _ = method.loss({"method": branch}, Batch(QUERIES, labels))
    assert loss == approx(first + 0.5 * second, rel=1e-4)


def test_clom_predicts_by_both_layers_under_the_base_images_statistics():
    method = Clom(width=5)
    branch = initial(method)
    layer, base = branch["layer"], np.concatenate(POOLED[:3])
    second = np.stack([cloms_layer(layer, rows, base).mean(axis=0) for rows in POOLED])
    expected = unit(QUERIES.pooled) @ unit(MEANS).T
    expected += unit(cloms_layer(layer, QUERIES.pooled, base)) @ unit(second).T
    np.testing.assert_allclose(scores_of(method, method=branch)[1], expected, atol=1e-4)


def test_closers_loss():
    method, labels = Closer(closeness_weight=1.5), np.repeat([0, 1, 1], 3)
    branch, features = initial(method), features_of(classes(3, 3).reshape(9, 4, 6))
    x, classify, contrast = unit(features.pooled), [], []
    for i in range(9):
        classify.append(-log_softmax(32 * unit(branch["weights"]) @ x[i])[labels[i]])
        others = [j for j in range(9) if j != i]
        chances = dict(zip(others, log_softmax(32 * x[others] @ x[i]), strict=True))
        contrast += [-chances[j] for j in others if j // 3 == i // 3]
    apart = [x[i] @ x[j] for i, j in combinations(range(9), 2) if labels[i] != labels[j]]
    expected = np.mean(classify) + 0.1 * np.mean(contrast) - 1.5 * np.mean(apart)
    assert method.loss({"method": branch}, Batch(features, labels))[0] == approx(expected, rel=1e-4)


def test_views_are_neighbours_and_leave_the_epoch_as_it_was():
    repeated, plain = Order(20, 4, 0, views=3), Order(20, 4, 0)
    assert repeated.steps_per_epoch == 5
    assert (repeated[7].reshape(4, 3) == plain[7][:, None]).all()


def test_the_simplex_is_equiangular():
    corners = np.asarray(nc_fscil.simplex_cosines(np.eye(7, dtype=np.float32), 5)).T
    np.testing.assert_allclose(corners @ corners.T, np.where(np.eye(5), 1, -1 / 4), atol=1e-6)


@pytest.mark.long
def test_nc_fscils_sessions_move_old_means_and_new_shots_to_their_corners():
    method = NcFscil(dimensions=16, session_steps=300)
    branch = taught(method, BASE, FIRST, method=initial(method))
    np.testing.assert_allclose(branch["means"], MEANS[:5], atol=1e-5)
    means = features_of(MEANS[:5, None].astype(np.float32))
    cosines = np.asarray(method.scores(branch, means)["simplex"])
    assert list(cosines.argmax(axis=1)) == [0, 1, 2, 3, 4]
    loss, _ = method.loss({"method": branch}, Batch(means, np.array([1, 0, 2, 3, 4])))
    assert loss == approx(5 * np.square(cosines[range(5), [1, 0, 2, 3, 4]] - 1).mean(), rel=1e-4)


@pytest.mark.long
def test_nc_fscils_sessions_take_plain_momentum():
    def first_step(**fields):
        method = NcFscil(dimensions=16, session_steps=1, **fields)
        start = initial(method)
        tuned = taught(method, BASE, FIRST, method=start)
        return tuned["projector"]["skip"]["kernel"] - start["projector"]["skip"]["kernel"]

    # Nesterov's form looks ahead, so its first step is longer by the momentum.
    plain = first_step()
    assert np.abs(plain).max() > 1e-4
    np.testing.assert_allclose(first_step(session_nesterov=True), 1.9 * plain, atol=1e-6)


def test_too_many_classes_for_the_simplex_are_refused_before_training(photos, tmp_path):
    with pytest.raises(UserError, match="room for 7 classes, not 8"):
        run(photos, tmp_path / "run", "method=nc_fscil", nc_fscil__classes=7)
    assert not (tmp_path / "run").exists()


LONE = np.concatenate([BASE[:, 0], FIRST[:, 0]]).mean(axis=1)  # One image a class.


def from_lone_images(head):
    branch = taught(head, BASE[:, :1], FIRST[:, :1])
    return branch, head.scores(branch, QUERIES)[head.headline]


@pytest.mark.parametrize(
    ("head", "metric", "best"),
    [(Teen(session_shift=0.25), "cosine", 1), (Fecam(session_shift=0.25), "sqeuclidean", 0)],
)
def test_lone_images_have_no_spread_and_are_scored_by_plain_distances(head, metric, best):
    prototypes = unit(np.stack([calibrated(label, 0.25, LONE)[1] for label in range(5)]))
    expected = best - cdist(unit(QUERIES.pooled), prototypes, metric)
    np.testing.assert_allclose(from_lone_images(head)[1], expected, atol=1e-5)


def test_ranpac_regresses_on_lone_images():
    branch, scores = from_lone_images(ranpac.Ranpac(width=20))
    seen, asked = (np.maximum(x @ branch["projection"], 0) for x in (LONE, QUERIES.pooled))
    expected = (
        Ridge(float(branch["ridge"]), fit_intercept=False).fit(seen, np.eye(5)).predict(asked)
    )
    np.testing.assert_allclose(scores, expected, atol=1e-3 * abs(expected).max())
