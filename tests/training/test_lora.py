"""LoRA on a tiny ViT: the plain formula, what moves, and what a method is shown."""

from dataclasses import dataclass, field, replace
from functools import cache

import jax
import numpy as np
import optax
import pytest

import fscil_jax
from fscil_jax import UserError, testing
from fscil_jax.config import read_config
from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.experiment import initialisation
from fscil_jax.interface import Batch, Network
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.training import partition
from fscil_jax.training.trainer import Observer
from tests.support import FIXTURES, assert_identical, picture, run

VIT = {"backbone.weights": str(FIXTURES / "pretrained" / "vit"), "view.size": 32}
LORA = VIT | {"backbone.lora_rank": 2}
PICTURES, LABELS = [picture(index // 4, index, 32) for index in range(8)], np.arange(8) // 4
RATE, DECAY, STEPS = 0.5, 0.1, 3
KERNELS = [f"backbone/block{n}/{name}/kernel" for n in (1, 2) for name in ("query", "value")]


@dataclass
class Keeper(Observer):
    saves_every_epoch = True
    snapshots: list = field(default_factory=list)

    def save(self, snapshot):
        self.snapshots.append(snapshot)


@cache
def trained():
    """Whole batches of plain SGD. The method keeps a copy of the backbone, as a teacher is kept."""
    train = {"epochs": STEPS, "batch_size": 8, "weight_decay": DECAY, "learning_rate": RATE}
    train |= {"algorithm": "sgd", "momentum": 0, "warmup_steps": 0, "schedule": "milestones"}
    fields = LORA | {f"train.{k}": v for k, v in train.items()} | {"view.normalisation": "unit"}
    initial = initialisation.untrained(
        Settings.of(read_config("demo:backbone=vit_base,method=prototype", fields))
    )
    model = Model(initial.settings, initial.architecture)
    examples = Examples.of(Listed(PICTURES), LABELS, list(map(str, range(8))))
    session = learning.make_session(model, [("a", "b")], examples)
    start = learning.begin(model, initial.params, session)
    start["method"]["copy"] = start["backbone"]
    stage = replace(model.method.stage(session), carry={"method/copy": lambda p, _: p["backbone"]})
    trainer = learning.make_trainer(model, start, stage, observer=Keeper())
    return model, trainer, start, trainer.run(start)


def changed(before, after):
    before, after = (partition.split(params, ["backbone"])[0] for params in (before, after))
    assert before.keys() == after.keys()
    return sorted(path for path in before if not np.array_equal(before[path], after[path]))


def test_steps_follow_the_plain_formula():
    model, trainer, start, end = trained()
    first, images = trainer.start(start)[1].trainable, np.float32(PICTURES) / 255
    downs = {path: first[f"{path}_lora_down"] for path in KERNELS}
    ups = {path: np.zeros((2, 16), np.float32) for path in KERNELS}

    def weights(factors):
        leaves = partition.flat(start)
        return partition.merge(
            leaves, {path: leaves[path] + factors[0][path] @ factors[1][path] for path in KERNELS}
        )

    def loss(factors, rows):
        features = Network(model.backbone, model.summary)(weights(factors), images)
        return model.method.loss({"method": {"weights": rows}}, Batch(features, LABELS))[0]

    @jax.jit
    def step(factors, rows):
        slopes = optax.tree.add_scale(jax.grad(loss, (0, 1))(factors, rows), DECAY, (factors, rows))
        return optax.tree.add_scale(factors, -RATE * 0.1, slopes[0]), rows - RATE * slopes[1]

    state = (downs, ups), start["method"]["weights"]
    for _ in range(STEPS):
        state = step(*state)
    for path in KERNELS:
        old, found, expected = (partition.flat(p)[path] for p in (start, end, weights(state[0])))
        moved = np.abs(expected - old).max()
        assert moved > 1e-6
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=0.01 * moved)


def test_only_the_named_kernels_move_and_a_method_sees_them_whole():
    _, _, start, end = trained()
    assert changed(start, end) == KERNELS
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        *(end["method"]["copy"], end["backbone"]),
    )


def test_a_snapshot_resumes_exactly():
    _, trainer, _, end = trained()
    snapshot = trainer.observer.snapshots[0]
    assert_identical(replace(trainer, observer=Observer()).run(snapshot.params, snapshot), end)


@pytest.mark.parametrize(
    ("keys", "fields", "message"),
    [
        ("", {"backbone.lora_rank": 2}, "needs a transformer, and convnet5 is none"),
        ("backbone=vit_base", LORA | {"backbone.lora_layers": "qery"}, "Did you mean 'query'"),
        ("backbone=vit_base", LORA | {"backbone.frozen": True}, "lora_rank needs frozen=False"),
    ],
)
def test_a_place_without_factors_is_refused_at_once(photos, tmp_path, keys, fields, message):
    with pytest.raises(UserError, match=message):
        run(photos, tmp_path / "run", keys, **fields)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "fields", [{"backbone.lora_layers": "key"}, {"backbone.lora_rank": 2, "train.epochs": 0}]
)
def test_flags_that_would_train_no_factor_are_refused(fields):
    with pytest.raises(UserError, match="has no effect"):
        refuse_idle_flags(Settings.of(read_config("folder", fields)))


@pytest.mark.long
def test_later_sessions_add_factors_to_their_own_layers(photos, tmp_path):
    fields = LORA | {"train.epochs": 2, "protocol.sessions": 1, "backbone.lora_layers": "expand"}
    run(photos, tmp_path, "backbone=vit_base,method=lucir", **fields)
    base, later = (fscil_jax.load(tmp_path, session).params for session in (0, 1))
    assert changed(base, later) == ["backbone/block2/expand/kernel"]


@pytest.mark.long
@pytest.mark.parametrize("method", ["casp", "sdc"])
def test_a_method_conforms_under_it(method):
    found = testing.examine(method, LORA | {"backbone.lora_layers": "embed,query,value"})
    kept = "only trainable leaves move", "a stopped run resumes", "one device equals several"
    assert [finding.passed for finding in found if finding.check in kept] == [True] * 3, found
