import colorsys

import numpy as np
import pytest
from PIL import Image

from fscil_jax.data.augment import Chain, policies
from fscil_jax.data.augment.simple import ColourJitter, Cutout, Greyscale
from fscil_jax.data.dataset import Decoded, Examples
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View

PIXELS = np.random.default_rng(0).integers(0, 100, (32, 32, 3), np.uint8)


def draws(augmentation, count=200, pixels=PIXELS):
    rngs = map(np.random.default_rng, range(count))
    return np.stack([np.asarray(augmentation(Image.fromarray(pixels), rng), int) for rng in rngs])


def test_cutout_is_one_grey_square_that_may_overhang():
    covered = (draws(Cutout()) == 128).all(axis=3)
    heights, widths = covered.any(axis=2).sum(axis=1), covered.any(axis=1).sum(axis=1)
    assert (covered.sum(axis=(1, 2)) == heights * widths).all()
    assert (heights.min(), heights.max()) == (8, 16) and covered.any(axis=0).all()


def test_greyscale_is_luma_at_its_chance():
    images = draws(Greyscale(), 500)
    grey = images[(images != PIXELS).any(axis=(1, 2, 3))]
    assert len(grey) == pytest.approx(100, abs=30)
    np.testing.assert_allclose(grey[0, ..., 1], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


def test_colour_jitter_keeps_to_its_ranges():
    none = {"chance": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
    colour = np.array([[[20, 160, 20]]], np.uint8)
    factors = draws(ColourJitter(**none | {"brightness": 0.4}), pixels=colour)[:, 0, 0, 1] / 160
    assert (factors.min(), factors.max()) == pytest.approx((0.6, 1.4), abs=0.04)
    hues = [
        colorsys.rgb_to_hsv(*rgb)[0]
        for rgb in draws(ColourJitter(**none | {"hue": 0.1}), pixels=colour)[:, 0, 0]
    ]
    assert (min(hues), max(hues)) == pytest.approx((1 / 3 - 0.1, 1 / 3 + 0.1), abs=0.01)


def test_the_operations_at_full_strength():
    def at(name, strength=1):
        return np.asarray(policies.OPERATIONS[name](Image.fromarray(PIXELS), strength))

    assert (at("shift_x")[:, :18] == PIXELS[:, 14:]).all() and (at("shift_x")[:, 18:] == 128).all()
    assert (at("shift_y", -1)[14:] == PIXELS[:18]).all()
    assert (at("shear_x")[30, :20] == PIXELS[30, 9:29]).all()
    assert (at("posterise") == PIXELS & 0xF0).all() and (at("solarise") == 255 - PIXELS).all()
    np.testing.assert_allclose(at("brightness"), 1.9 * PIXELS, atol=1)
    graded = set(policies.OPERATIONS) - {"autocontrast", "equalise", "invert"}
    assert all((at(name, 0) == PIXELS).all() for name in graded)


@pytest.mark.parametrize("policy", policies.POLICIES)
def test_autoaugment_applies_each_operation_at_its_chance(policy, monkeypatch):
    applied = []
    for name in policies.OPERATIONS:
        monkeypatch.setitem(
            policies.OPERATIONS, name, lambda x, s, name=name: applied.append(name) or x
        )
    draws(policies.AutoAugment(policy=policy), 2000)
    names, chances, _ = np.reshape(policies.POLICIES[policy].split(), (50, 3)).T
    for name in set(names):
        expected = chances[names == name].astype(float).sum() / 25
        assert applied.count(name) / 2000 == pytest.approx(expected, abs=0.04)


def test_hosts_together_make_the_batch_that_one_makes():
    examples = Examples.of(Decoded(np.stack([PIXELS] * 4), 32), range(4), [""] * 4)
    transforms = (Chain((policies.RandAugment(), Cutout())),)

    def batch(share):
        ((raw, _),) = Loader(View()).training_batches(
            examples, Order(4, 4, 0, views=2), range(1), share, transforms
        )
        return raw.pixels

    whole = batch(slice(None))
    assert (whole == np.concatenate([batch(slice(0, 4)), batch(slice(4, 8))])).all()
    assert len({image.tobytes() for image in whole}) == 8
