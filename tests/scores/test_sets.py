import numpy as np
import pytest
from scipy.optimize import linprog

from fscil_jax.scores import attribution, chunking, sets


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def ridge_residual(x, z):
    count, d = z.shape
    x, z = x / d**0.5, z / d**0.5
    rebuilt = x @ z.T @ np.linalg.inv(z @ z.T + count / d * np.eye(count)) @ z
    return -np.square(x - rebuilt).sum(axis=1).mean()


def exact_transport(x, z):
    cosines = np.array([[cosine(a - a.mean(), b - b.mean()) for b in z] for a in x])
    masses = [np.maximum(own @ other.mean(axis=0), 0) + 1e-3 for own, other in ((x, z), (z, x))]
    sums = [np.kron(np.eye(len(x)), np.ones(len(z))), np.kron(np.ones(len(x)), np.eye(len(z)))]
    totals = np.concatenate([m / m.sum() for m in masses])
    return 1 - linprog((1 - cosines).ravel(), A_eq=np.vstack(sums), b_eq=totals).fun


def pairwise(formula, x, z):
    return np.array([[formula(a.astype(float), b.astype(float)) for b in z] for a in x])


def maps(seed, *shape):
    return np.random.default_rng(seed).normal(0.3, 1, shape).clip(0).astype(np.float32)


@pytest.mark.parametrize("primitives", [3, 12])
@pytest.mark.parametrize(
    ("score", "formula"),
    [
        (sets.pooled_match, lambda x, z: cosine(x.mean(axis=0), z.mean(axis=0))),
        (sets.all_match, lambda x, z: np.mean([cosine(a, b) for a in x for b in z])),
        (sets.max_match, lambda x, z: np.mean([max(cosine(a, b) for b in z) for a in x])),
        (sets.frn, ridge_residual),
    ],
)
def test_a_set_score_is_its_formula(score, formula, primitives, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_ELEMENTS", 150)
    x, z = maps(0, 5, 6, 10), maps(1, 4, primitives, 10)
    np.testing.assert_allclose(score(x, z), pairwise(formula, x, z), rtol=1e-4)


def test_sinkhorn_is_close_to_the_exact_transport():
    x, z = maps(2, 4, 16, 32), maps(3, 5, 12, 32)
    z[0] = x[0, :12]
    exact = pairwise(exact_transport, x, z)
    assert np.ptp(exact) > 0.3
    np.testing.assert_allclose(sets.deep_emd(x, z), exact, atol=0.02)
    # The planted pair's costs are too far apart for so little smoothing in float32.
    np.testing.assert_allclose(sets.deep_emd(x[1:], z, 0.01, 2000), exact[1:], atol=0.003)


@pytest.mark.parametrize("score", [sets.all_match, sets.max_match, sets.frn, sets.deep_emd])
def test_blank_maps_score_finitely(score):
    x, z = maps(4, 2, 4, 8), maps(5, 2, 4, 8)
    x[0] = z[1] = 0
    assert np.isfinite(score(x, z)).all()


def test_composition_terms_are_the_papers_cf_cam():
    x, z = maps(6, 1, 5, 8), maps(7, 1, 3, 8)
    a, b = (rows - rows.mean(axis=1, keepdims=True) for rows in (x[0] ** 0.7, z[0]))
    expected = (a @ b.T) ** 2 / np.linalg.norm(a @ a.T) / np.linalg.norm(b @ b.T)
    np.testing.assert_allclose(attribution.composition_terms(x, z, 0.7)[0, 0], expected, atol=1e-6)


def test_the_nearest_primitive_ignores_length_offset_and_sign(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_ELEMENTS", 40)
    sources = maps(8, 20, 16)
    disguised = sources[[7, 2, 19]] * np.float32([[100], [-0.01], [1]]) + 0.5
    found, cosines = attribution.nearest_primitives(disguised, sources)
    assert found.tolist() == [7, 2, 19]
    np.testing.assert_allclose(cosines, [1, -1, 1], atol=1e-4)
