"""A sweep's grid: its axes, the ready-made ones, and the config of each cell."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

import yaml

from fscil_jax.config import Recipe, read_config
from fscil_jax.config.idle import without_effect
from fscil_jax.config.reading import split_spec
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.data.sources.benchmarks import WITH_LISTS

Fields = dict[str, Any]
Axis = dict[str, Fields]  # A label for each step, and the fields or recipe keys that it sets.

MAX_RUNS = 10_000
_RECIPE_KEYS = {field.name for field in fields(Recipe)}
_SEEDS = {"seed": "--seeds", "protocol.seed": "--draws"}


def _over(values: Sequence[Any], *names: str) -> Axis:
    return {str(value): dict.fromkeys(names, value) for value in values}


_NO_REUSE = {"comp.reuse_weight": 0, "comp.session_reuse_weight": 0}
READY: dict[str, Axis] = {
    "ablation": {
        "baseline": {"method": "prototype"},
        "with composition": {"method": "comp"} | _NO_REUSE,
        "with reuse": {"method": "comp"},
    },
    "primitives": _over([side**2 for side in range(1, 11)], "comp.primitives"),
    "power": _over((0.2, 0.4, 0.6, 0.8, 1.0), "comp.power"),
    "loss_weights": _over((0.1, 0.5, 1, 2, 4), "comp.composition_weight", "comp.reuse_weight"),
    "shots": _over((1, 2, 5, 10, 20), "protocol.shot"),
}
READY_DRAWS = 20  # The ready sweep `draws` is no axis, but a number of repeats.


@dataclass(frozen=True)
class Cell:
    """One run. `steps` are its label on each axis, and `name` its folder's."""

    steps: tuple[str, ...]
    swept: tuple[str, ...]
    seed: int
    name: str
    settings: Settings
    caveats: list[str]


def parse_axes(specs: Sequence[str]) -> dict[str, Axis]:
    """Each is `FIELD=A,B,...`, with any tuple in brackets, or the name of a ready sweep."""
    axes: dict[str, Axis] = {}
    for spec in (spec for spec in specs if spec != "draws"):
        name, equals, listed = (part.strip() for part in spec.partition("="))
        values = parse_values(listed)
        if not equals and name not in READY:
            advice = "An axis of your own is written FIELD=A,B."
            raise UserError(f"{unknown('ready sweep', name, [*READY, 'draws'])} {advice}")
        if name in _SEEDS:
            raise UserError(f"Sweep {name} with {_SEEDS[name]}=N, which also gives intervals.")
        if name == "init_from":
            raise UserError(
                "A sweep has one init_from. Sweep each apart, and give fscil table all."
            )
        if equals and not values:
            raise UserError(f"{spec!r} lists no values. Write {name}=A,B.")
        axis = _over(values, name) if equals else READY[name]
        if twice := [field for other in axes.values() for field in _set_by(other) & _set_by(axis)]:
            raise UserError(f"Two axes set {twice[0]}. Leave one out.")
        axes[name] = axis
    return axes


def parse_values(listed: str) -> list[str]:
    """The items of a YAML list. A tuple stays as it was typed, since that names its folder."""
    typed = text = f"[{listed}]"
    if ",(" in f",{listed}".replace(" ", ""):
        text = typed.replace("(", "[").replace(")", "]")
    try:
        (document,) = yaml.compose_all(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{listed!r} is not a list, such as a,b or (1,2),(3,4).") from error
    return [
        item.value
        if isinstance(item, yaml.ScalarNode)
        else typed[item.start_mark.index : item.end_mark.index]
        for item in document.value
    ]


def make_cells(
    config: str, axes: Mapping[str, Axis], common: Fields, seeds: int, draws: int
) -> list[Cell]:
    """Seeds count up from the config's, and draws from its seed of the shots."""
    if not 1 <= min(seeds, draws) <= seeds * draws * math.prod(map(len, axes.values())) <= MAX_RUNS:
        raise UserError(
            f"A sweep has from 1 to {MAX_RUNS:,} runs. Change its seeds, draws or axes."
        )
    if fixed := [field for axis in axes.values() for field in _set_by(axis) & common.keys()]:
        raise UserError(f"{fixed[0]} is both swept and set with --config.{fixed[0]}.")
    cells = []
    for steps in product(*axes.values()):
        chosen = {
            k: v for axis, at in zip(axes.values(), steps, strict=True) for k, v in axis[at].items()
        }
        settings = read_settings(config, common | chosen)
        if draws > 1 and settings.protocol.shot == "all":
            raise UserError("protocol.shot=all takes every image, so --draws has none to draw.")
        sources = settings.data, settings.novel_data
        if draws > 1 and any(each.shot_lists and each.name not in WITH_LISTS for each in sources):
            raise UserError("--draws draws the shots that data.shot_lists names. Leave one out.")
        caveats = without_effect(settings, [name for name in settings.flags if name in chosen])
        for seed, draw in product(range(settings.seed, settings.seed + seeds), range(draws)):
            # A seed's first draw is the one that `fscil run` makes, and no two seeds share one.
            first = seed if settings.protocol.seed is None else settings.protocol.seed
            shots = {"seed": (first + draw * 1_000_003) % 2**32, "shots": "seeded"}
            protocol = settings.protocol.model_copy(update=shots if draws > 1 else {})
            repeat = settings.model_copy(update={"seed": seed, "protocol": protocol})
            labels = [*zip(axes, steps, strict=True), ("seed", seed)]
            if draws > 1:
                labels.append(("draw", draw))
            cells.append(Cell(steps, tuple(chosen), seed, _folder_name(labels), repeat, caveats))
    return cells


def read_settings(config: str, chosen: Fields) -> Settings:
    return Settings.of(read_config(*with_recipe_keys(config, chosen)))


def with_recipe_keys(config: str, chosen: Fields) -> tuple[str, Fields]:
    """What `--config` takes, and the fields that are left for flags."""
    name, given = split_spec(config)
    keys = [given, *(f"{key}={value}" for key, value in chosen.items() if key in _RECIPE_KEYS)]
    overrides = {field: value for field, value in chosen.items() if field not in _RECIPE_KEYS}
    return f"{name}:{','.join(filter(None, keys))}".removesuffix(":"), overrides


def _set_by(axis: Axis) -> set[str]:
    return {field for step in axis.values() for field in step}


def _folder_name(labels: Sequence[tuple[str, Any]]) -> str:
    """Readable, and where that loses anything, told apart by a hash."""
    exact = ",".join(f"{name}={value}".replace(" ", "_") for name, value in labels)
    safe = re.sub(r"[^a-z0-9_.,=+-]", "-", exact.lower())[:120]
    return safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
