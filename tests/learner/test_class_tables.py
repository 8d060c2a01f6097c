"""Heads that do not name their class tables, and what a run compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fscil_jax
from fscil_jax.learner import padding
from fscil_jax.plugins import Features, Head, appended, cosine, pooled_means, register
from fscil_jax.training import devices
from tests.methods.test_padding import compilations
from tests.support import picture, run

RNG = np.random.default_rng(0)
FEATURES = Features(RNG.random((2, 3, 4), np.float32), RNG.random((2, 4), np.float32))
BRANCH = {"w": RNG.random((5, 4), np.float32), "parts": RNG.random((5, 2, 4), np.float32)}


def padded(score, branch=BRANCH):
    return padding.if_harmless(lambda h, f: {"s": score(h, f)}, branch, FEATURES, lambda _: 8)


def linear(head, features):
    return features.pooled @ head["w"].T


@pytest.mark.parametrize(
    "score",
    [
        lambda h, f: cosine(f.pooled, h["w"]),
        lambda h, f: -jnp.linalg.norm(f.pooled[:, None] - h["w"], axis=2),
        lambda h, f: jax.nn.relu(jnp.einsum("bnd,ckd->bcnk", f.patches, h["parts"])).max((2, 3)),
        lambda h, f: f.patches[:, :2].reshape(2, -1) @ h["parts"].reshape(len(h["w"]), -1).T,
        lambda h, f: jnp.where(jnp.arange(len(h["w"])) < 3, linear(h, f), 0.5),
    ],
)
def test_scores_of_each_class_by_itself_are_padded(score):
    branch, classes = padded(score)
    assert (classes, len(branch["w"])) == (5, 8)
    found, expected = (jax.jit(score)(each, FEATURES) for each in (branch, BRANCH))
    np.testing.assert_allclose(found[:, :5], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "score",
    [
        lambda h, f: jax.nn.softmax(linear(h, f)),
        lambda h, f: linear(h, f) - jax.lax.top_k(linear(h, f), 2)[0][:, 1:],
        lambda h, f: linear(h, f) / len(h["w"]),
        lambda h, f: linear(h, f) ** len(h["w"]),
        lambda h, f: linear(h, f) * (2.0 if len(h["w"]) == 5 else 1.0),
        lambda h, f: linear(h, f) * np.linspace(0, 1, len(h["w"])),
        lambda h, f: linear(h, f) + h["w"][-2].sum(),
        lambda h, f: linear(h, f) @ (h["w"] @ h["w"].T),
        lambda h, f: f.pooled @ h["w"].reshape(4, -1),
        lambda h, f: jnp.sort(linear(h, f)),
        lambda h, f: jnp.roll(linear(h, f), 1, axis=1),
        lambda h, f: linear(h, f)[:, ::-1],
    ],
)
def test_scores_that_involve_other_classes_are_not(score):
    jax.eval_shape(score, BRANCH, FEATURES)
    branch, classes = padded(score)
    assert branch is BRANCH and classes is None


class Mixing(Head):
    """`gain` is shared, and as long as the 8 classes of the last session."""

    @property
    def headline(self):
        return "mixed"

    def enrol(self, params, session):
        shared = {"gain": np.arange(1, 9, dtype=np.float32)}
        return appended(params["head"], {"means": pooled_means(session.features(params))}) | shared

    def scores(self, head, features):
        return {"mixed": head["gain"].mean() * cosine(features.pooled, head["means"])}


def test_removing_a_class_spares_a_shared_array_of_that_length(
    registry, photos, finished, tmp_path
):
    register("mixing", Mixing)
    run(photos, tmp_path, "head=mixing", init_from=str(finished))
    learner, images = fscil_jax.load(tmp_path), [picture(0, 700)]
    fewer = learner.remove_classes("class 7")
    np.testing.assert_allclose(fewer.scores(images), learner.scores(images)[:, :7], rtol=1e-5)


def test_copying_parameters_to_the_devices_compiles_nothing():
    with compilations() as names:
        copies = devices.replicate({"new shape": np.arange(37, dtype=np.float32)})
    assert names == [] and devices.first_copy(copies)["new shape"].tolist() == [*range(37)]


def test_five_sessions_compile_as_many_programs_as_two(registry, photos, tmp_path):
    class Nearest(Mixing):
        def scores(self, head, features):
            return {"mixed": cosine(features.pooled, head["means"])}

    def compiled(sessions):
        fields = {"protocol__base_classes": 3, "protocol__way": 1, "train__epochs": 0}
        with compilations() as names:
            folder, keys = tmp_path / str(sessions), "method=prototype,head=nearest"
            run(photos, folder, keys, protocol__sessions=sessions, **fields)
        return sorted(names)

    register("nearest", Nearest)
    compiled(0)  # Some programs stay compiled from run to run.
    assert compiled(5) == compiled(2) != []
