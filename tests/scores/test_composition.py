import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from fscil_jax import composition_score
from fscil_jax.scores import chunking
from fscil_jax.scores.composition import cheaper_contraction
from fscil_jax.scores.reuse import reuse_among, reuse_from

both = pytest.mark.parametrize("contraction", ["cross", "gram"])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def slow_score(patches, primitives, power):
    def one(x, z):
        x = np.where(x > 0, abs(x) ** power, x).astype(float)
        x, z = x - x.mean(1, keepdims=True), z - z.mean(1, keepdims=True)
        return np.linalg.norm(x @ z.T) ** 2 / np.linalg.norm(x @ x.T) / np.linalg.norm(z @ z.T)

    return np.array([[one(x, z) for z in primitives] for x in patches])


def with_gradients(function, *arguments):
    def weighted(*arguments):
        result = function(*arguments)
        return (result * normal(9, *result.shape)).sum(), result

    return jax.jit(jax.grad(weighted, range(len(arguments)), has_aux=True))(*arguments)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * abs(b).max())


@both
@pytest.mark.parametrize("shape", [(3, 5, 4, 2, 7), (2, 9, 3, 11, 4), (2, 3, 2, 4, 300)])
def test_against_the_slow_formula_and_finite_differences(shape, contraction):
    images, n, classes, per_class, d = shape
    x, z = normal(0, images, n, d), normal(1, classes, per_class, d)
    score = jax.jit(lambda x, z: composition_score(x, z, 0.7, contraction=contraction))
    np.testing.assert_allclose(score(x, z), slow_score(x, z, 0.7), rtol=2e-5)
    with jax.enable_x64():
        check_grads(score, (x.astype(float), z.astype(float)), order=1, eps=1e-7)


@both
@pytest.mark.parametrize("value", [0, 0.3])
def test_a_constant_set_scores_zero_with_finite_gradients(value, contraction):
    x, z = normal(0, 2, 4, 6).clip(0), normal(1, 2, 3, 6)
    x[0] = z[0] = value
    gradients, score = with_gradients(
        lambda x, z: composition_score(x, z, 0.5, contraction=contraction), x, z
    )
    assert not score[0].any() and not score[:, 0].any() and score[1, 1] > 0
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_set_matches_itself_in_any_order_and_at_any_scale():
    x = normal(0, 3, 5, 8)
    np.testing.assert_allclose(np.diag(composition_score(x, 40 * x[:, ::-1])), 1, rtol=1e-5)


def test_vmap_and_bfloat16():
    x, z = jnp.asarray(normal(0, 2, 3, 5, 8), jnp.bfloat16), normal(1, 4, 2, 8)
    scores = jax.jit(jax.vmap(composition_score, (0, None)))(x, z)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores[1], slow_score(np.float32(x[1]), z, 1), rtol=1e-5)


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) and \(2, 3, 5\)"):
        composition_score(normal(0, 2, 3, 4), normal(0, 2, 3, 5))


def test_the_contraction_follows_the_shapes():
    assert cheaper_contraction((128, 64, 64), (60, 64, 64)) == "gram"
    assert cheaper_contraction((128, 25, 640), (60, 25, 640)) == "cross"


def test_reuse_against_a_loop():
    z = normal(0, 3, 2, 5)
    centred = z - z.mean(-1, keepdims=True)

    def attend(query, keys):
        weights = np.exp(-0.5 * ((keys - query) ** 2).sum(1))
        return weights @ keys / weights.sum()

    among = [
        [attend(q, np.delete(centred, c, 0).reshape(-1, 5)) for q in centred[c]] for c in range(3)
    ]
    np.testing.assert_allclose(reuse_among(z, 0.5), among, atol=1e-5)
    np.testing.assert_allclose(
        reuse_from(z[:1], z[1:], 0.5)[0], [attend(q, z[1:].reshape(-1, 5)) for q in z[0]], atol=1e-5
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, z: composition_score(x, z, 0.8, contraction="cross"),
        lambda x, z: composition_score(x, z, 0.8, contraction="gram"),
        lambda x, z: reuse_among(z, 2.0) + x.sum(),
        lambda x, z: reuse_from(x, z, 2.0),
    ],
    ids=["cross", "gram", "reuse_among", "reuse_from"],
)
def test_chunking_changes_no_value_or_gradient(function, monkeypatch):
    x, z = normal(0, 7, 3, 6), normal(1, 5, 4, 6)
    monkeypatch.setattr("fscil_jax.scores.composition._GRAM_BLOCK", 4)
    whole = with_gradients(function, x, z)
    monkeypatch.setattr(chunking, "MAX_ELEMENTS", 130)
    assert "scan" in str(jax.make_jaxpr(function)(x, z))
    assert_close(with_gradients(function, x, z), whole)
