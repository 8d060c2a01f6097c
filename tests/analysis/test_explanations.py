import json

import numpy as np
import pytest
from PIL import Image

import fscil_jax
from fscil_jax import UserError
from fscil_jax.analysis.figures import overlay
from fscil_jax.cli import main
from fscil_jax.data.sources import digits
from tests.support import picture, run, save


@pytest.mark.long
def test_cf_cam_favours_the_digits(demo):
    learner, shares = fscil_jax.load(demo), []
    numbers = np.array([list(map(int, name)) for name in learner.class_names])
    for name, image, corners in zip(
        learner.class_names, *digits.draw(numbers, "test", 1), strict=True
    ):
        heat = learner.explain(image, name).heat_map.clip(0)
        heat = np.kron(heat, np.ones((32 // len(heat),) * 2))
        shares.append(sum(heat[y : y + 8, x : x + 8].sum() for y, x in corners) / heat.sum())
    assert np.mean(shares) > 1.5 * 3 * 8**2 / 32**2  # The three digits' share of the area.


@pytest.mark.parametrize("label", [1, 6])
def test_contributions_sum_to_the_score(finished, label):
    learner, image = fscil_jax.load(finished), picture(6, 500)
    why = learner.explain(image, f"class {label}")
    score = learner.scores(image)[0, label]
    for parts in (why.score, why.contributions, why.heat_map, why.primitives):
        assert np.sum(parts) == pytest.approx(score, rel=1e-4)
    assert sum(why.reused.values()) == pytest.approx(score * (label >= 4), rel=1e-4)
    assert set(why.reused) <= set(learner.class_names[:4])
    assert learner.explain(image).class_name == learner.predict(image)[0]
    np.testing.assert_array_equal(why.picture, image)


def test_a_planted_primitive_is_traced_to_its_base_class(finished):
    learner = fscil_jax.load(finished)
    primitives = learner.params["head"]["primitives"]
    primitives[7, 2] = 3 * primitives[1, 5]
    source = learner.explain(picture(7, 0), "class 7").sources[2]
    assert source == ("class 1", 5, pytest.approx(1, abs=1e-5))


@pytest.mark.parametrize("method", ["prototype", "finetune", "lucir", "icarl"])
def test_a_baselines_cam_sums_to_its_score(photos, tmp_path, method):
    run(photos, tmp_path, f"method={method}", train__epochs=1, protocol__sessions=0)
    learner, image = fscil_jax.load(tmp_path), picture(2, 500)
    why = learner.explain(image)
    assert why.heat_map.sum() == pytest.approx(learner.scores(image).max(), rel=1e-3)
    assert why.heat_map.std() > 0


def test_the_command_prints_and_draws(finished, tmp_path, capsys):
    image, out = str(save(picture(6, 500), tmp_path / "a.png")), tmp_path / "why.png"
    assert main(["explain", str(finished), image, "--class=class 6", f"--out={out}"]) == 0
    assert "reused base class" in capsys.readouterr().out
    assert Image.open(out).width > 500
    assert main(["explain", str(finished), image, "--json"]) == 0
    why = json.loads(capsys.readouterr().out)
    for terms in ("heat_map", "contributions"):
        assert np.sum(why[terms]) == pytest.approx(why["score"], rel=1e-4)

    assert main(["explain", str(finished), image, f"--out={image}"]) == 1
    assert "must name a new" in capsys.readouterr().err


def test_a_picture_leaves_out_what_all_patches_share():
    black, heat = np.zeros((2, 2, 3), np.uint8), np.array([[0.0, 1], [2, 4]])
    assert (np.diff(overlay(black, heat).sum(axis=2, dtype=int).ravel()) > 50).all()
    np.testing.assert_array_equal(overlay(black, heat + 100), overlay(black, heat))


def test_mistakes_are_named(finished):
    learner = fscil_jax.load(finished)
    with pytest.raises(UserError, match="Did you mean 'class 3'"):
        learner.explain(picture(0, 0), "class3")
    with pytest.raises(UserError, match="one image, not 2"):
        learner.explain([picture(0, 0)] * 2)
