"""Against float64 numbers recorded from the authors' PyTorch release (see reference/README.md)."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax import backbones, composition_score
from fscil_jax.backbones import Features
from fscil_jax.backbones.summary import Summary
from fscil_jax.data.pipeline import RawImages
from fscil_jax.data.views import View
from fscil_jax.interface import Batch, Network, Session, Stage
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.scores import composition
from fscil_jax.training import devices, partition, pixels
from fscil_jax.training.step import Inputs, State, make_step

BASE_FIELDS = ("power", "pooled_power", "composition_weight", "reuse_weight", "sharpness")


@pytest.fixture(params=["cross", "gram"])
def contraction(request, monkeypatch):
    monkeypatch.setattr(composition, "cheaper_contraction", lambda *shapes: request.param)
    for compiled in (Comp()._rivals, Comp()._descend):
        compiled.clear_cache()


def recorded(file, case=None):
    arrays = np.load(Path(__file__).parents[1] / "reference" / f"{file}.npz")
    prefix = f"{case}/" if case else ""
    chosen = {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}
    return {k: v.astype(jnp.float32) if v.dtype.kind == "f" else v for k, v in chosen.items()}


def assert_within(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def features_of(patches):
    return Features(patches, patches.mean(axis=1))


def table_of(case, prefix=""):
    weights, primitives = case[f"{prefix}class_weights"], case[f"{prefix}primitives"]
    return {"weights": weights, "primitives": primitives, "scale": case["scale"]}


@pytest.mark.parametrize("name", ["wide", "narrow", "plain", "one_primitive"])
def test_score(name, contraction):
    case = recorded("score", name)
    score = jax.jit(composition_score)(case["patches"], case["primitives"], case["power"])
    assert_within(score, case["score"], 1e-5)


@pytest.mark.parametrize("head", ["distance", "cosine"])
def test_base_loss_gradients_and_predictions(head, contraction):
    case = recorded("base_loss", head)
    comp = Comp(pooled_head=head, **{k: float(case[k]) for k in (*BASE_FIELDS, "pooled_scale")})

    def loss(table, patches):
        return comp.loss({"method": table}, Batch(features_of(patches), case["labels"]))[0]

    value, (to_table, to_patches) = jax.jit(jax.value_and_grad(loss, (0, 1)))(
        table_of(case), case["patches"]
    )
    assert_within(value, case["loss"], 1e-4)
    assert_within(to_patches, case["grad_patches"], 1e-4)
    assert_within(to_table["weights"], case["grad_class_weights"], 1e-4)
    assert_within(to_table["primitives"], case["grad_primitives"], 1e-4)
    assert_within(to_table["scale"], case["grad_scale"], 1e-4)

    scores = jax.jit(comp.scores)(table_of(case), features_of(case["patches"]))
    assert_within(scores["pooled"], case["test_pooled_logits"], 1e-4)
    assert_within(case["scale"] * scores["composition"], case["test_composition_logits"], 1e-4)
    assert_within(
        scores["combined"], case["test_pooled_logits"] + case["test_composition_logits"], 1e-4
    )


@pytest.mark.parametrize("name", ["distance", "distance_reuse", "cosine"])
def test_whole_incremental_session(name, contraction):
    case = recorded("session", name)
    comp = Comp(
        pooled_head=name.removesuffix("_reuse"),
        session_reuse_weight=float(case["reuse_weight"]),
        session_sharpness=float(case["sharpness"]),
        session_steps=int(case["steps"]),
        session_rate=float(case["learning_rate"]),
        **{k: float(case[k]) for k in ("pooled_scale", "power", "composition_weight")},
    )
    order = np.argsort(case["labels"], kind="stable")
    shots = features_of(case["patches"][order]), case["labels"][order]
    session = Session(
        class_counts=(int(case["base_classes"]), 3, 3),
        features=lambda params, augment: iter([shots]),
        feature_shape=case["patches"].shape[1:],
        **dict.fromkeys(
            (
                "examples",
                "earlier",
                "squared_gradients",
                "backbone",
                "layers",
                "loader",
                "training",
                "key",
            )
        ),
    )
    head = comp.enrol({"head": table_of(case, "old_")}, session)
    assert_within(head["weights"][9:], case["new_class_weights"], 1e-4)
    assert_within(head["primitives"][9:], case["new_primitives"], 1e-4)


def our_name(pytorch_name):
    name = re.sub(
        r"layer(\d)\.(\d)\.", lambda m: f"stage{m[1]}_block{int(m[2]) + 1}/", pytorch_name
    )
    name = re.sub(r"^layer(\d)\.", r"block\1/", name)
    name = re.sub(r"^(conv|bn)1\.", "stem/", name)
    name = re.sub(r"(?:conv|bn)(\d)\.", r"layer\1/", name)
    name = re.sub(r"downsample\.\d\.", "shortcut/", name)
    return name.replace(
        "weight", "kernel" if re.search(r"conv|downsample\.0", pytorch_name) else "scale"
    )


ARCHITECTURES = {
    "resnet12": {"family": "resnet12", "widths": [8, 12, 16, 24], "small_images": True},
    "resnet20": backbones.from_scratch("resnet20", 32),
}


@pytest.mark.slow
@pytest.mark.slow
def test_resnet12_for_three_steps():
    check_backbone_and_steps("resnet12", (1e-5, 1e-3, 1e-2))


@pytest.mark.slow
def test_resnet20_for_two_steps():
    """Rounding decides the sign of a few ReLU inputs, so the first gradient varies by processor.

    The next test holds the second loss to 1e-6, where rounding cannot do that.
    """
    check_backbone_and_steps("resnet20", (1e-5, 1e-2))


@pytest.mark.long
def test_resnet20_for_three_steps_in_double_precision(monkeypatch):
    """In float32, changing the weights by a rounding error moves the third loss by up to 2 %."""
    monkeypatch.setattr(jnp, "float32", jnp.float64)
    with jax.enable_x64():
        check_backbone_and_steps("resnet20", (1e-6, 1e-6, 1e-5))


def check_backbone_and_steps(file, tolerances):
    case, view = recorded(file), View(augment="none", normalisation="cifar")
    weights = {
        our_name(k): v.transpose(2, 3, 1, 0) if v.ndim == 4 else v
        for k, v in recorded(file, "weights").items()
    }
    statistics = {}
    for name, bias in flatten_dict(unflatten_dict(weights, sep="/")).items():
        if name[-1] == "bias":
            statistics |= {
                (*name[:-1], "mean"): np.zeros_like(bias),
                (*name[:-1], "variance"): np.ones_like(bias),
            }
    params = {
        "backbone": unflatten_dict(weights, sep="/"),
        "batch_stats": unflatten_dict(statistics),
        "method": table_of(case),
    }
    pictures = RawImages(case["images"].astype(jnp.float32), np.zeros((16, 3), np.int32))

    backbone = backbones.build(ARCHITECTURES[file], dtype=jnp.float32)
    apply = jax.jit(
        lambda v, x, train: backbone.apply(v, x, train, mutable=True)[0], static_argnums=2
    )
    for key, train in (("test_patches", False), ("train_patches", True)):
        features = apply(
            {"params": params["backbone"], "batch_stats": params["batch_stats"]},
            pixels.prepare(pictures, view),
            train,
        )
        assert_within(features.patches[:2], case[key], 1e-4)

    comp = Comp(**{k: float(case[k]) for k in BASE_FIELDS})
    training = Training(learning_rate=float(case["learning_rate"]), schedule="milestones")
    stage = Stage(
        loss=comp.loss, trainable=("backbone", "method"), examples=None, training=training
    )
    optimiser = training.optimiser(steps_per_epoch=1)
    network = Network(backbone.clone(axis_name=devices.AXIS), Summary(backbone, view.size))
    step = devices.parallel(make_step(stage, optimiser, network, comp.embed, view))
    trainable, statistics = partition.split(params, stage.trainable)
    state = devices.replicate(State(trainable, statistics, optimiser.init(trainable)))
    inputs = devices.shard(
        Inputs(pictures, case["labels"], case["labels"], np.zeros((2, 2), np.uint32), np.zeros(2))
    )
    for expected, tolerance in zip(case["losses"], tolerances, strict=False):
        state, terms = step(state, {}, inputs)
        assert_within(terms["loss"][0], expected, tolerance)
