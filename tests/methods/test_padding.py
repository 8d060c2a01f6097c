"""Padded class tables change no score, and spare every later compilation."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core.registry import REGISTRY
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.learner import scoring
from fscil_jax.learner.model import Model
from fscil_jax.plugins import Features, register
from fscil_jax.training import memory
from tests.support import TINY, picture, run

CLASSES, PATCHES, D = 3, 4, 6
RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def space():
    projection = {"weights": random(8, D), "bias": random(8)}
    return {"projection": projection, "centres": random(CLASSES, 8), "axes": random(8, 2)}


FEATURES = Features(abs(random(2, PATCHES, D)), abs(random(2, D)))
PROTOTYPES = {"prototypes": random(CLASSES, D)}
LINEAR = {"weights": random(CLASSES, D), "bias": random(CLASSES)}
ATTENTION = {name: random(D, D) for name in "QKVO"} | {
    name: random(D) for name in ("bias", "gain", "shift")
}
BRANCHES = {
    "comp": {"weights": random(CLASSES, D), "primitives": random(CLASSES, 2, D), "scale": 2.0},
    "cec": PROTOTYPES | {"attention": ATTENTION},
    "fact": PROTOTYPES | {"shared": {"virtual": random(CLASSES, D)}},
    "ranpac": {"projection": random(D, CLASSES), "weights": random(CLASSES, CLASSES)},
    "fecam": {"means": random(CLASSES, D), "precisions": random(CLASSES, D, D)},
    "frn": {"errors": random(CLASSES, D, D)},
    "icarl": LINEAR | {"means": random(CLASSES, D)},
    "savc": PROTOTYPES,
    "fsc": {"base": space(), "lifelong": space()},
}


def model_of(keys):
    architecture = {"family": "convnet5", "widths": [D], "strides": [8]}
    return Model(Settings.of(read_config(f"{TINY}:{keys}")).settled(), architecture)


@contextmanager
def compilations():
    """The names of the programs that are compiled, or fetched from the cache on disk."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("name", BRANCHES)
def test_padding_changes_no_score(name):
    model = model_of(f"method={name}" if name in REGISTRY.parts("method") else f"head={name}")
    others = {"base": FEATURES} if name == "fsc" else {}
    expected = jax.jit(model.head.scores)(BRANCHES[name], FEATURES, **others)
    params = {"head": BRANCHES[name], "method": {"base": {}}, "backbone": {}}
    for score, values in scoring.scorer(model, params)(FEATURES).items():
        np.testing.assert_allclose(values, expected[score], rtol=1e-4, atol=1e-5)


def test_every_built_in_head_names_its_class_tables(registry):
    assert [name for name, head in registry.parts("head").items() if not head.class_tables] == []


def test_a_head_with_scores_of_its_own_is_not_padded_unasked(registry):
    class Shares(PrototypeHead):
        def scores(self, head, features):
            return {"prototype": jax.nn.softmax(super().scores(head, features)["prototype"])}

    register("shares", Shares)
    scores = scoring.scorer(model_of("head=shares"), {"head": PROTOTYPES})(FEATURES)["prototype"]
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)


def test_weighing_a_step_against_memory_does_not_compile_it_twice():
    step = memory.checked("This", jax.pmap(lambda x: 2 * x))
    with compilations() as names:
        step(np.ones((2, 3), np.float32))
    assert len(names) == 1


def test_a_program_is_compiled_once_for_all_reserved_classes():
    model = model_of("head=prototype")
    model.classes = 40
    with compilations() as names:
        for classes in (2, 9, 40):
            scores = scoring.scorer(model, {"head": {"prototypes": random(classes, D)}})(FEATURES)
            assert scores["prototype"].shape == (2, classes)
    assert len(names) == 1


@pytest.mark.parametrize("head", ["comp", pytest.param("comp_plus", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_four_sessions_compile_as_many_programs_as_one(photos, finished, tmp_path, head):
    def compiled(name, sessions):
        fields = {"protocol__sessions": sessions, "protocol__way": 1, "comp_plus__axes": 4}
        with compilations() as names:
            run(photos, tmp_path / name, f"head={head}", init_from=finished, **fields)
        return sorted(names)

    compiled("first", 1)  # Some programs stay compiled from run to run.
    assert compiled("four", 4) == compiled("one", 1) != []


@pytest.mark.parametrize("head", ["comp", "comp_plus"])
def test_adding_classes_compiles_nothing_more(photos, finished, tmp_path, head):
    if head != "comp":
        run(photos, tmp_path, f"head={head}", init_from=finished, comp_plus__axes=4)

    def with_class(learner, label):
        shots = [picture(label, index) for index in range(1 + label % 8)]
        return learner.add_classes({f"added {label}": shots})

    learner = with_class(fscil_jax.load(finished if head == "comp" else tmp_path), 8)
    with compilations() as names:
        for label in range(9, 70):
            learner = with_class(learner, label)
    assert names == [] and len(learner.class_names) == 70
