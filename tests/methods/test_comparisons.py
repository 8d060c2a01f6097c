"""The scripts that compare methods report what ordinary runs give."""

import importlib

import numpy as np
import pytest

import fscil_jax
from benchmarks import equal_time, fsc_spaces
from fscil_jax import testing
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.registry import REGISTRY
from fscil_jax.storage.run_folder import RunFolder
from tests.support import TINY, picture, run


def table_rows(printed):
    lines = (line.split("|")[1:-1] for line in printed.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line] for line in lines]


@pytest.fixture
def ingredients(registry):
    module = importlib.import_module("benchmarks.ingredients")
    module.register("ingredients", module.Ingredients)


def test_the_equal_time_table_has_every_resnet_method_and_head():
    transformers_only = {"aper", "asp", "sec_prompt"}
    parts = REGISTRY.parts("method") | REGISTRY.parts("head")
    assert equal_time.ROWS.keys() == parts.keys() - transformers_only
    board = equal_time.Board(equal_time.CONFIG, {}, None)
    for name in equal_time.ROWS:
        settings = Settings.of(read_config(*board.recipe(name)))
        assert name in (settings.method, settings.head) and not settings.mirrors


@pytest.mark.slow
def test_an_equal_time_row_is_that_of_a_run_from_scratch(photos, tmp_path, capsys):
    fields = {"data.path": str(photos), "train.epochs": 12}
    equal_time.Board(TINY, fields, tmp_path, base_images=32).print_table(["teen"], draws=2)
    row = dict(zip(*table_rows(capsys.readouterr().out), strict=True))
    keys = "method=prototype,head=teen"
    first, second = (
        run(photos, tmp_path / f"alone-{seed}", keys, protocol__seed=seed)["summary"]
        for seed in (0, 1_000_003)
    )
    assert row["Last"] == f"{first['last_accuracy']:.2f}"
    mean = (first["last_accuracy"] + second["last_accuracy"]) / 2
    assert row["Last, 2 draws"].startswith(f"{mean:.2f} ±")


@pytest.mark.long
def test_the_comparison_of_spaces_chooses_before_it_tests(photos, tmp_path, capsys):
    fields = {"data.path": str(photos), "protocol.base_classes": 6, "protocol.sessions": 1}
    comparison = fsc_spaces.Comparison(TINY, fields | {"fsc.margin": 1.2}, tmp_path)
    chosen = comparison.choose(rates=(1e-9, 1e-2), weights=(0.0,))
    _, still, moving = table_rows(capsys.readouterr().out)
    assert not (tmp_path / "test").exists()
    assert still[2] == still[3] == still[4] == moving[2]  # One frozen space serves both.
    assert float(still[-1]) == 0 < float(moving[-1])

    comparison.test({"one": chosen["without LwF"]}, draws=1)
    row = dict(zip(*table_rows(capsys.readouterr().out), strict=True))
    own = {"fsc.session_rate": 1e-2, "fsc.session_weight": 0, "protocol.seed": 0}
    config = read_config(f"{TINY}:method=fsc", fsc_spaces.TRIPLETS | comparison.fields | own)
    alone = fscil_jax.run(config, tmp_path / "alone")["summary"]
    assert row["FSC"] == f"{alone['last_accuracy']:.2f}"


@pytest.mark.long
def test_with_no_ingredient_the_plug_in_is_comp_plus(photos, tmp_path, ingredients):
    images, scores = np.stack([picture(label, 500) for label in range(8)]), []
    for name in ("comp_plus", "ingredients"):
        run(photos, tmp_path / name, f"method={name}", train__epochs=1, train__batch_size=32)
        scores.append(fscil_jax.load(tmp_path / name).scores(images))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.long
def test_each_turn_has_its_own_head(photos, tmp_path, ingredients):
    run(photos, tmp_path, "method=ingredients", ingredients__turns=2, train__epochs=2)
    images = np.stack([picture(label, 500) for label in range(8)])
    embed = fscil_jax.load(tmp_path).embed
    upright, turned = np.split(embed(images), 2, axis=1)
    np.testing.assert_allclose(embed(images[:, ::-1, ::-1]), np.c_[turned, upright], atol=1e-4)
    heads = RunFolder(tmp_path).load_session(2)["head"]
    assert not np.allclose(heads["turn_0"]["weights"], heads["turn_1"]["weights"])


@pytest.mark.long
def test_all_ingredients_together_conform(ingredients):
    fields = {"turns": 2, "pair_weight": 0.5, "contrast_weight": 0.2, "queue": 128}
    testing.check("ingredients", {f"ingredients.{name}": value for name, value in fields.items()})
