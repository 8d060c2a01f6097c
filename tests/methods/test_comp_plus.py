"""`comp_plus`, against whole Gram matrices and a general linear solver."""

from itertools import combinations
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pytest import approx

from fscil_jax.backbones import Features
from fscil_jax.heads.comp_plus import CompPlusHead
from fscil_jax.interface import Batch
from fscil_jax.learner.explanation import terms_of
from fscil_jax.methods.comp.plus import CompPlus
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.scores.estimators import whitening
from tests.methods.arrays import classes, features_of, taught, unit

BASE, NOVEL = classes(4, 30), [*classes(2, 5, seed=1), *classes(1, 1, seed=2)]
QUERIES = classes(3, 1, seed=3)[:, 0]


def slow_scores(head, token, centred=False):
    everything = np.concatenate(BASE).reshape(-1, 6).astype(float) ** head.power
    usual = everything.mean(axis=0)
    energy = usual @ usual / np.square(everything).sum(axis=1).mean()
    origin = usual * min(1, 2 * energy) if centred else 0
    axes = np.linalg.svd(everything - origin, full_matrices=False)[2][: head.axes].T

    def describe(patches):
        x = patches.astype(float) ** head.power - origin
        second = head.second_weight * unit((axes.T @ x.T @ x @ axes).ravel())
        return np.concatenate(
            [unit(x.mean(axis=0)), second, *[head.token_weight * unit(patches[0] ** 2)] * token]
        )

    groups = [np.array([describe(image) for image in group]) for group in (*BASE, *NOVEL)]
    within = np.mean([np.cov(group.T) for group in groups[:4]], axis=0)
    k = axes.shape[1]
    size = len(within) - k * (k - 1) // 2  # A symmetric matrix repeats that many entries.
    between = np.cov([group.mean(axis=0) for group in groups[:4]], rowvar=False, bias=True)
    spread = within + head.between_weight * between
    metric = np.linalg.inv(spread + head.shrinkage * spread.trace() / size * np.eye(len(spread)))
    centre = np.mean([group.mean(axis=0) for group in groups[:4]], axis=0)
    means = [group.mean(axis=0) - centre for group in groups]
    noise = np.trace(metric @ within)
    signal = np.mean([m @ metric @ m for m in means[:4]]) - noise / 30

    def score(image, mean, count):
        v, share = describe(image) - centre, noise / (count * signal + noise)
        base = np.array(means[:3]).T  # The fourth is minus their sum.
        inside = base @ np.linalg.solve(base.T @ metric @ base, base.T @ metric @ mean)
        mean = mean - head.borrowing * share * (mean - inside)
        lengths = (v @ metric @ v) * (mean @ metric @ mean) * (1 - head.calibration * share)
        return v @ metric @ mean / np.sqrt(lengths)

    return [[score(q, m, len(g)) for m, g in zip(means, groups, strict=True)] for q in QUERIES]


@pytest.mark.parametrize(("axes", "token", "between"), [(64, False, 0.7), (3, True, 0)])
def test_scores_and_their_parts(axes, token, between, monkeypatch):
    monkeypatch.setattr(whitening, "_ROWS_AT_ONCE", 50)
    head = CompPlusHead(axes=axes, shrinkage=0.5, between_weight=between)
    queries = features_of(QUERIES, token)
    branch, expected = taught(head, BASE, NOVEL, token=token), slow_scores(head, token)
    np.testing.assert_allclose(
        jax.jit(head.scores)(branch, queries)["whitened"], expected, atol=2e-3
    )
    parts = jax.jit(head.contributions)(branch, queries)
    assert parts.shape == (3, 7, 4, 16)
    np.testing.assert_allclose(parts.sum(axis=(2, 3)), expected, atol=2e-3)
    alone = terms_of(head, branch, 5, queries)
    np.testing.assert_allclose(alone, parts[0, 5], atol=1e-5)


@pytest.mark.parametrize(("layers", "between"), [(("stem",), 0.3), ((), 0)])
def test_the_class_means_spread_and_the_origin_count_unless_the_backbone_is_frozen(layers, between):
    branch = taught(CompPlusHead(), BASE, NOVEL, layers=layers)
    scores = CompPlusHead().scores(branch, features_of(QUERIES))["whitened"]
    expected = slow_scores(CompPlusHead(between_weight=between), False, centred=bool(layers))
    np.testing.assert_allclose(scores, expected, atol=2e-3)


def test_the_loss_is_comps_less_the_mean_cosine_between_classes():
    features, labels = features_of(classes(5, 1)[:, 0]), np.array([0, 1, 1, 2, 0])
    session = SimpleNamespace(key=jax.random.key(0), new_classes=3, feature_shape=(4, 6))
    session.backbone = SimpleNamespace(patch_width=None)
    comp, x = Comp(composition_weight=1.5, reuse_weight=0), unit(features.pooled)
    given = {"method": comp.initial(session)}, Batch(features, labels)
    apart = [x[i] @ x[j] for i, j in combinations(range(5), 2) if labels[i] != labels[j]]
    difference = comp.loss(*given)[0] - CompPlus(closeness_weight=2).loss(*given)[0]
    assert difference == approx(2 * np.mean(apart), rel=1e-4)


def test_the_order_of_sessions_changes_nothing():
    head = CompPlusHead()
    together, backwards = taught(head, BASE, NOVEL), taught(head, BASE, NOVEL[2:], NOVEL[1::-1])
    for name in ("weights", "primitives"):
        expected = together[name][[0, 1, 2, 3, 6, 5, 4]]
        np.testing.assert_allclose(backwards[name], expected, rtol=1e-3, atol=1e-3)


def test_each_part_of_a_class_has_its_own_primitive():
    rng = np.random.default_rng(0)
    # All of a class's patches share one strong channel. Half have one part, and half another.
    shared, marks = 3 * np.eye(10)[:4, None, None], np.eye(10)[[[4, 5], [6, 7], [8, 9], [4, 9]]]
    images = shared + marks.repeat(2, axis=1)[:, None] + 0.1 * rng.random((4, 20, 4, 10))
    head, query = CompPlusHead(), features_of(images[3, 5:].astype(np.float32))
    branch = taught(head, images[:3].astype(np.float32), images[3:, :5].astype(np.float32))
    terms = np.asarray(head.contributions(branch, query))[:, 3]
    (one, again, other, other_again), *rest = np.abs(terms).argmax(axis=2).tolist()
    assert one == again != other == other_again
    assert rest == [[one, one, other, other]] * 14
    assert branch["primitives"][3, [one, other], 4:].argmax(axis=1).tolist() == [0, 5]
    assert (terms.sum(axis=1).max(axis=1) < 0.7 * terms.sum(axis=(1, 2))).all()


def test_a_patchs_term_is_its_own_share_of_the_moments():
    head, query = CompPlusHead(power=1), features_of(QUERIES[:1])
    branch, x = taught(head, BASE), QUERIES[0].astype(float)
    upper = np.triu_indices(6)
    squares = np.stack([(np.outer(p, p) * (2**0.5 + (1 - 2**0.5) * np.eye(6)))[upper] for p in x])
    shares = np.hstack(
        [x / np.linalg.norm(x.sum(0)), head.second_weight * squares / np.linalg.norm(x.T @ x)]
    )
    shares -= branch["space"]["centre"] / 4
    length = np.linalg.norm(branch["space"]["whitening"] @ shares.sum(axis=0))
    found = np.asarray(head.contributions(branch, query))[0].sum(axis=2)
    np.testing.assert_allclose(found, branch["weights"] @ shares.T / length, atol=2e-3)


def test_merged_shots_give_the_class_of_all_of_them():
    head, shots = CompPlusHead(), NOVEL[0]
    apart, whole = taught(head, BASE, [shots[:2], shots[2:]]), taught(head, BASE, [shots])
    pair = apart | {name: apart[name][4:] for name in apart.keys() - {"space"}}
    merged = head.merged(pair, np.array([2, 3]))
    for name in ("weights", "lengths", "primitives"):
        np.testing.assert_allclose(merged[name], whole[name][4], atol=2e-3)


def test_an_earlier_releases_eigenvectors_give_way_to_parts():
    head = CompPlusHead(borrowing=0)
    branch = taught(head, BASE, NOVEL)
    old = branch | dict.fromkeys(("signs", "usual"), np.ones((7, 7)))
    upgraded = head.upgraded(old | {"primitives": np.ones((7, 7, 6))})
    assert upgraded.keys() == branch.keys()
    np.testing.assert_allclose(upgraded["primitives"], branch["primitives"][:, :7], atol=2e-3)


def test_signal_and_noise_are_those_that_made_the_data():
    rng = np.random.default_rng(0)
    rows = 3 * rng.normal(size=(400, 1, 20)) + 2 * rng.normal(size=(400, 3, 20))
    batches = [(rows.reshape(-1, 20), np.repeat(np.arange(400), 3))]
    space = whitening.fit(whitening.summarise(batches, np.arange(400), spread=True), shrinkage=1)
    shares = whitening.noise_share(space, np.array([1, 5]))
    assert shares == approx([4 / (9 + 4), 0.8 / (9 + 0.8)], rel=0.05)


@pytest.mark.parametrize("between", [0, 0.3])
@pytest.mark.parametrize("base", [classes(20, 1), 0 * BASE])
def test_base_classes_without_spread_give_finite_scores(base, between):
    head = CompPlusHead(between_weight=between)
    branch = taught(head, base, NOVEL)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(branch))
    assert np.isfinite(head.scores(branch, features_of(QUERIES))["whitened"]).all()


def test_mirrored_features_are_turned_back_before_the_mean():
    plain = Features(np.arange(4.0).reshape(1, 4, 1), np.array([[1.0]]))
    both = plain.with_mirrored(Features(np.array([[[10.0], [20], [30], [40]]]), np.array([[3.0]])))
    assert (both.patches.ravel().tolist(), both.pooled.item()) == ([10, 5.5, 21, 16.5], 2)
