"""Finding and running a config file, and applying `--config.FIELD=VALUE`."""

import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fscil_jax.config.settings import default_fields, field_names
from fscil_jax.errors import UserError, unknown
from fscil_jax.resources import CONFIGS


def read_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Build the config `NAME_OR_PATH[:key=value,...]`, then set fields such as `"train.epochs"`."""
    name, _, keys = spec.partition(":")
    file = _find(name)
    namespace = runpy.run_path(str(file))
    if "get_config" not in namespace:
        raise UserError(f"{file} has no get_config function. configs/demo.py is a short example.")
    config = namespace["get_config"](*filter(None, [keys]))
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config in {file} must return a ConfigDict, not {config!r}.")
    for section, default in default_fields().items():
        if section not in config:
            config[section] = default
    config.name = config.name or "-".join([file.stem, *re.findall(r"=\s*(\w+)", keys)])
    overrides = overrides or {}
    if "backbone.name" in overrides and "backbone.weights" not in overrides:
        preset = overrides["backbone.name"]
        raise UserError(
            "A backbone brings other fields along, so choose it with "
            f"--config={name}:backbone={preset}."
        )
    for field, value in overrides.items():
        override(config, field, value)
    return config


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = {file.stem: file for file in CONFIGS.glob("*.py")}
    stem = name.removeprefix("configs/").removesuffix(".py")
    if stem not in shipped:
        raise UserError(f"There is no file {name}. {unknown('config', stem, shipped)}")
    return shipped[stem]


def override(config: ConfigDict, field: str, value: Any) -> None:
    known = field_names()
    if inside := [name for name in known if name.startswith(f"{field}.")]:
        preset = " For a preset, write --config=NAME:backbone=PRESET." * (field == "backbone")
        raise UserError(f"{field!r} is a section. Set one of: {', '.join(inside)}.{preset}")
    if field not in known:
        raise unknown("config field", field, known)
    section, _, leaf = field.rpartition(".")
    holder = config[section] if section else config
    if value == "None":
        value = None
    elif isinstance(value, str) and isinstance(holder.get(leaf), tuple):
        value = tuple(re.findall(r"[^\s,()\[\]]+", value))
    with holder.ignore_type():  # Text becomes the field's type when the config is validated.
        holder[leaf] = value
