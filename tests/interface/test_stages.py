"""What a stage may own, each against plain arithmetic on one step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.backbones.convnets import ConvNet5
from fscil_jax.backbones.summary import Summary
from fscil_jax.interface.optimisers import descend
from fscil_jax.learner import contract
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.plugins import Features, Network, Stage, Training, augmentations, register
from fscil_jax.training.features import POOLED
from tests.support import FIXTURES, assert_identical, run
from tests.training.steps import (
    EXAMPLES,
    IMAGES,
    PIXELS,
    PLAIN,
    half_square,
    model_of,
    start_params,
    trained,
    trainer_of,
)


@pytest.fixture
def params():
    return start_params()


def in_order(rng, step):
    return np.arange(8)


def test_an_optimiser_of_its_own_follows_the_schedule_and_the_clip(params):
    seen = []

    def sgd(schedule):
        seen.append(float(schedule(0)))
        return optax.sgd(2.0)

    clipped = PLAIN.model_copy(update={"clip_norm": 1.0})
    after = trained(params, optimiser=sgd, training=clipped)
    np.testing.assert_allclose(after["method"]["w"], [3 - 2 * 0.6, 4 - 2 * 0.8], rtol=1e-6)
    assert seen == [pytest.approx(0.1)]


def test_carry_sees_the_updated_parameters_and_the_forward_pass(params):
    def forward(params, net, batch):
        hidden = net(params, batch.images, until="stem")
        return batch.replace(features=net(params, hidden, after="stem"), extras={"two": 2.0})

    def kept(params, batch):
        return batch.gather(batch.features.pooled) * batch.extras["two"] + params["method"]["w"][0]

    fields = {"trainable": ("method",), "carry": {"method/kept": kept}, "order": in_order}
    after, model = trained(params, forward=forward, **fields), model_of()
    net = Network(model.backbone, model.summary, training=True)  # One whole pass, on one device.
    expected = 2 * net(params, IMAGES).pooled + 0.9 * 3
    np.testing.assert_allclose(after["method"]["kept"], expected, atol=1e-4)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        after["batch_stats"],
        net.statistics,
    )


def test_a_loss_may_make_passes_of_its_own(params):
    def loss(params, batch):
        batch.net(params, batch.images)
        return batch.features_under(params["method"]["adapter"]).pooled.mean(), {}

    adapter = {"stem": params["backbone"]["stem"]}
    start = params | {"method": {"adapter": adapter}}
    after = trained(start, loss=loss, trainable=("backbone", "method"))
    assert_identical(after["backbone"], params["backbone"])
    assert (after["method"]["adapter"]["stem"]["bias"] != adapter["stem"]["bias"]).any()
    once = trained(params)["batch_stats"]["stem"]["mean"]
    np.testing.assert_allclose(after["batch_stats"]["stem"]["mean"], 1.9 * once, atol=1e-6)


def test_only_the_last_blocks_train_and_the_others_keep_their_statistics(params):
    def loss(params, batch):
        return batch.features.pooled.mean(), {}

    model = model_of(**{"backbone.trained_blocks": 1})
    after = trained(params, model, loss=loss, trainable=("backbone",))
    for branch in ("backbone", "batch_stats"):
        same = jax.tree.map(np.array_equal, after[branch], params[branch])
        assert [name for name in sorted(same) if not jax.tree.all(same[name])] == ["stage2_block1"]


def test_each_view_has_its_own_augmentation_and_a_row_its_own_key(params):
    def black(image, rng):
        return np.zeros((16, 16, 3), np.uint8)

    trainer = trainer_of(
        params,
        views=2,
        augment=(lambda image, rng: image, black),
        order=lambda rng, step: np.arange(8)[::-1],
        steps_per_epoch=3,
    )
    ((group, _),) = trainer.groups(range(1))
    pixels = group.inputs.seen.pixels.reshape(8, 2, 16, 16, 3)
    assert (pixels[:, 0] == PIXELS[::-1]).all() and not pixels[:, 1].any()
    assert trainer.order.steps_per_epoch == 3

    noise = {
        "method/kept": lambda _, batch: batch.gather(
            jax.vmap(lambda key: jax.random.normal(key, (8,)))(batch.row_keys)
        )
    }
    trainer = trainer_of(params, carry=noise)
    one, two = (replace(trainer, device_count=n).run(params)["method"]["kept"] for n in (1, 2))
    assert (one == two).all() and len(np.unique(one)) == 64


def test_stochastic_depth_skips_whole_branches_and_keeps_their_mean():
    backbone = model_of().backbone.clone(stochastic_depth=0.5)

    def dropped(train, depth):
        drop = backbone.apply(
            {}, train, depth, method="residual_drop", rngs={"rows": jax.random.key(0)}
        )
        return np.asarray(drop(jnp.ones((4000, 3))))

    half_way = dropped(True, 0.5)
    assert (half_way == half_way[:, :1]).all() and (dropped(False, 1) == 1).all()
    assert np.mean(half_way == 0) == pytest.approx(0.25, abs=0.03)
    assert half_way.mean() == pytest.approx(1, abs=0.04)


def test_stochastic_depth_reaches_a_stage_on_any_devices(params):
    carry = {"method/kept": lambda _, batch: batch.gather(batch.features.pooled)}
    trainer = trainer_of(
        params, carry=carry, training=PLAIN.model_copy(update={"stochastic_depth": 0.5})
    )
    one, two = (replace(trainer, device_count=n).run(params)["method"]["kept"] for n in (1, 2))
    np.testing.assert_allclose(one, two, atol=1e-4)
    assert abs(one - trained(params, carry=carry)["method"]["kept"]).max() > 0.05


def test_label_smoothing_reaches_the_loss(params):
    def loss(params, batch):
        return batch.cross_entropy(params["method"]["w"][None], jnp.array([0])), {}

    after = trained(params, loss=loss, training=PLAIN.model_copy(update={"label_smoothing": 0.2}))
    gradient = np.exp([3, 4]) / np.exp([3, 4]).sum() - [0.9, 0.1]
    np.testing.assert_allclose(after["method"]["w"], [3, 4] - 0.1 * gradient, rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"trainable": ("method/ww",)},
            "Unknown trainable path 'method/ww'. Did you mean 'method/w'",
        ),
        ({"trainable": ("backbon",)}, "Did you mean 'backbone'"),
        ({"trainable": "method"}, "is a tuple of paths"),
        ({"carry": {"method/queue": None}}, "Unknown carried path"),
        ({"carry": {"method/kept": lambda *_: jnp.zeros(3)}}, r"goes from \(8, 8\) to \(3,\)"),
        ({"loss": lambda *_: jnp.zeros(())}, "a number and a dict"),
        ({"loss": lambda _, batch: (batch.labels * 1.0, {})}, "single numbers"),
        ({"forward": lambda p, net, batch: net(p, batch.images)}, "must return the batch"),
        (
            {"forward": lambda p, net, batch: net(p, batch.images, until="stm")},
            "Did you mean 'stem'",
        ),
        ({"augment": "cutout"}, "takes functions"),
        ({"trainable": ("stem",)}, "backbone/stem"),
        ({"order": lambda rng, step: [0, 1]}, "its batch_size of 8"),
        ({"augment": lambda image, rng: image.resize((3, 3))}, r"shape \[16, 16, 3\]"),
    ],
)
def test_a_mistake_is_named(params, fields, message):
    with pytest.raises(UserError, match=message):
        trained(params, **fields)


@pytest.mark.slow
def test_an_adapter_in_embed_trains_on_a_frozen_backbone_and_every_head_sees_it(
    photos, tmp_path, registry
):
    class Adapted(CosineTraining):
        embeds_with = ("method/gain",)

        def initial(self, session):
            return super().initial(session) | {
                "gain": np.ones(session.feature_shape[1], np.float32)
            }

        def embed(self, params, net, images):
            patches = net(params, images).patches * params["method"]["gain"][None, None]
            return Features(patches, patches.mean(axis=1))

    register("adapted", Adapted)
    fields = {
        "backbone__weights": str(FIXTURES / "pretrained/resnet"),
        "view__size": 16,
        "train__epochs": 2,
    }
    run(
        photos,
        tmp_path / "plain",
        "backbone=resnet18_imagenet,method=prototype",
        **fields | {"train__epochs": 0},
    )
    run(photos, tmp_path / "own", "backbone=resnet18_imagenet,method=adapted", **fields)
    plain, own = (fscil_jax.load(tmp_path / name) for name in ("plain", "own"))
    gain = own.params["method"]["gain"]
    assert abs(gain - 1).max() > 1e-3
    for branch in ("backbone", "batch_stats"):
        assert_identical(own.params[branch], plain.params[branch])
    np.testing.assert_allclose(own.patches(PIXELS), plain.patches(PIXELS) * gain, atol=1e-5)
    np.testing.assert_allclose(
        own.params["head"]["prototypes"], plain.params["head"]["prototypes"] * gain, atol=1e-5
    )


def test_patches_are_cached_only_for_those_who_read_them(params):
    extractor = model_of().extractor
    lean = extractor.cached(params, EXAMPLES, POOLED)
    whole = extractor.cached(params, EXAMPLES)
    assert (lean.rows.memory_bytes, whole.rows.memory_bytes) == (8 * 8 * 4, 8 * 65 * 8 * 4)
    assert (lean[np.arange(8)].pooled == whole[np.arange(8)].pooled).all()
    assert extractor.cached(params, EXAMPLES, POOLED) is whole


@pytest.mark.parametrize(
    ("fields", "name", "options"),
    [
        ({"algorithm": "adamw"}, "AdamW", {}),
        ({"algorithm": "adam"}, "Adam", {}),
        ({"nesterov": False}, "SGD", {"momentum": 0.9}),
        ({}, "SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_optimisers_are_pytorchs(fields, name, options):
    torch = pytest.importorskip("torch")
    theirs = torch.tensor([3.0, -4.0], requires_grad=True)
    optimiser = getattr(torch.optim, name)([theirs], lr=0.1, weight_decay=0.3, **options)
    for _ in range(5):
        optimiser.zero_grad()
        theirs.sin().sum().backward()
        optimiser.step()
    ours = Training(schedule="milestones", weight_decay=0.3, **fields).optimiser(1)
    end = descend(lambda x, _: jnp.sin(x).sum(), jnp.array([3.0, -4.0]), ours, 5)
    np.testing.assert_allclose(end, theirs.detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("view.transforms", "cutout"),
        ("train.views", 4),
        ("train.stochastic_depth", 0.1),
        ("train.zero_residuals", True),
    ],
)
def test_a_field_that_a_stage_would_ignore_is_refused(field, value):
    model, own = model_of(**{field: value}), {"views": 2, "augment": augmentations("greyscale")}
    plain = Stage(loss=half_square, trainable=(), examples=EXAMPLES, training=model.settings.train)
    contract.check_fields_apply(plain, model.settings, model.summary)
    with pytest.raises(UserError, match=f"{field} would have no effect"):
        contract.check_fields_apply(replace(plain, **own), model.settings, Summary(ConvNet5(), 16))
