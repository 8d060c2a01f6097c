"""What the shipped configs choose. Nothing here trains."""

import csv
import re

import pytest

from fscil_jax.config import Recipe, read_config, with_published_recipe
from fscil_jax.config.idle import without_effect
from fscil_jax.config.settings import Settings
from fscil_jax.core.registry import REGISTRY
from fscil_jax.core.resources import CONFIGS


@pytest.mark.parametrize(
    "spec",
    [
        "cifar:backbone=resnet12",
        "cifar:backbone=resnet18",
        "mini:backbone=resnet12",
        "mini:backbone=resnet18",
        "cub:backbone=resnet18",
        "cub:backbone=swin_tiny",
    ],
)
def test_comp_plus_has_its_recipe_on_every_backbone_that_trains(spec):
    config, comp = read_config(f"{spec},method=comp_plus"), read_config(spec).comp
    assert config.comp_plus.half_turn and config.train.schedule == "cosine"
    assert config.comp_plus.power == comp.power and config.comp_plus.reuse_weight == 0
    assert config.comp_plus.composition_weight == comp.composition_weight + comp.reuse_weight


def test_a_recipe_applies_only_on_its_own_kind_of_backbone():
    frozen = read_config("cifar:backbone=dinov2_small,method=comp_plus")
    assert (frozen.train.epochs, frozen.comp_plus.half_turn) == (0, False)
    assert [read_config(f"{c}:method=aper").aper.ssf_noise for c in ("cub", "demo")] == [0.02, 0]


@pytest.mark.parametrize(("data", "epochs"), [("cifar100", 600), ("cub200", 400), ("digits", 20)])
def test_a_users_own_config_gets_the_recipe_for_its_data(data, epochs):
    config = Recipe.parse("method=fact", backbone="resnet20").config({"data": {"name": data}})
    assert with_published_recipe(config).train.epochs == epochs


@pytest.mark.parametrize(
    ("keys", "method"),
    [("head=bimc", "prototype"), ("head=bimc,method=casp", "casp"), ("head=comp_plus", "comp")],
)
def test_a_head_that_reads_names_goes_on_the_plainest_method(keys, method):
    assert read_config(f"folder:backbone=siglip_base,{keys}").method == method


def test_a_row_names_the_result_of_its_own_command():
    with (CONFIGS.parent / "results/accuracy.csv").open() as file:
        commands = {row["name"]: row["command"].split() for row in csv.DictReader(file)}
    text = "".join(file.read_text() for file in CONFIGS.glob("*.py"))
    named = re.findall(r"# (--config=\S+) is ([\w-]+)\.", text)
    assert named
    assert [(flag, name) for flag, name in named if flag not in commands[name]] == []


@pytest.mark.parametrize(
    ("spec", "field", "idle"),
    [
        ("demo:method=icarl,head=prototype", "icarl.session_rate", False),
        ("demo:method=comp,head=prototype", "comp.session_rate", True),
        ("demo:method=comp,head=prototype", "comp.power", False),
        ("demo:method=comp,head=prototype", "prototype.scale", True),
        ("demo:backbone=dinov2_small", "comp.reuse_weight", True),
        ("demo:backbone=dinov2_small", "comp.composition_weight", True),
        ("demo:backbone=dinov2_small", "comp.power", False),
        ("demo:backbone=dinov2_small,head=teen", "comp.power", True),
        ("demo:backbone=dinov2_small,method=prototype", "prototype.scale", True),
        ("demo:backbone=dinov2_small,method=comp_plus", "comp_plus.closeness_weight", True),
        ("demo:backbone=dinov2_small,method=comp_plus", "comp_plus.half_turn", False),
        ("demo:method=comp_plus", "comp_plus.closeness_weight", False),
        ("cub:method=fsc", "backbone.rate_factor", False),
        ("cub_many:method=fsc", "backbone.rate_factor", True),
        ("cub_many:method=icarl", "backbone.rate_factor", False),
    ],
)
def test_a_field_is_idle_only_where_nothing_reads_it(spec, field, idle):
    assert bool(without_effect(Settings.of(read_config(spec)), [field])) == idle


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        ("method=prototype", True),
        ("method=comp_plus,backbone=dinov2_small", True),
        ("method=comp_plus", False),
        ("method=prototype,head=comp", False),
    ],
)
def test_the_papers_recipe_is_refused_where_comp_has_no_part(keys, idle):
    settings = Settings.of(read_config(f"demo:recipe=paper,{keys}"))
    assert bool(without_effect(settings, settings.flags)) == idle


def test_the_fields_that_serve_one_role_exist():
    for kind in REGISTRY.parts("method").values():
        named = {*getattr(kind, "head_only", ()), *getattr(kind, "training_only", ())}
        assert named <= kind.model_fields.keys()
