"""Finding and running a config file, and applying `--config.FIELD=VALUE`."""

import json
import os
import re
import runpy
from collections.abc import Mapping
from typing import Any

import yaml
from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fscil_jax.config.recipes import defaults, ensure_training, unfreeze_for_lora
from fscil_jax.config.settings import default_fields, field_names
from fscil_jax.core import paths
from fscil_jax.core.errors import UserError, unknown, users_code
from fscil_jax.core.resources import CONFIGS
from fscil_jax.storage.schemas import parse_manifest

_DATA_SUFFIXES = (".json", ".yaml", ".yml")


def read_config(
    spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Build a config as `--config` does, and then set single fields of it.

    Args:
        spec: A shipped config's name or the path of a Python file, with any recipe keys after a
            colon, as in `"cifar:method=cec"`. It may also be the path of a YAML or JSON file of
            fields, or of a run's `run.json`. A Python file is run.
        overrides: Values under names such as `"train.epochs"`. Text becomes the field's type when
            the run starts.

    Raises:
        UserError: The file, a recipe key or a field is unknown, or the file gives no config.
    """
    name, keys = split_spec(os.fspath(spec))
    file = _find(name)
    with users_code(file):
        config = (
            _from_data(file, keys)
            if file.suffix.lower() in _DATA_SUFFIXES
            else _from_code(file, keys)
        )
    for section, default in default_fields().items():
        if section not in config:
            config[section] = default
    config.name = config.name or "-".join([file.stem, *re.findall(r"=\s*([\w+]+)", keys)])
    overrides = overrides or {}
    if "backbone.name" in overrides and "backbone.weights" not in overrides:
        preset = overrides["backbone.name"]
        raise UserError(
            "A backbone brings other fields along, so choose it with "
            f"--config={name}:backbone={preset}."
        )
    if "method" in overrides and "train.epochs" not in overrides:
        ensure_training(config, overrides["method"])
    if overrides.get("backbone.lora_rank") not in (None, "None"):
        unfreeze_for_lora(config)
    for field, value in overrides.items():
        override(config, field, value)
    config.flags = (*config.get("flags", ()), *overrides)
    return config


def split_spec(spec: str) -> tuple[str, str]:
    """The config's name or path, which may have colons of its own, and its recipe keys."""
    name, colon, keys = spec.rpartition(":")
    is_file = spec.lower().endswith((".py", *_DATA_SUFFIXES))
    return (name, keys) if colon and not is_file else (spec, "")


def _from_code(file: epath.Path, keys: str) -> ConfigDict:
    namespace = runpy.run_path(str(file))
    if "get_config" not in namespace:
        raise UserError(f"{file} has no get_config function. configs/demo.py is a short example.")
    config = namespace["get_config"](*filter(None, [keys]))
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config in {file} must return a ConfigDict, not {config!r}.")
    return config


def _from_data(file: epath.Path, keys: str) -> ConfigDict:
    """Fields over the defaults, or the config of a run.json."""
    if keys:
        raise UserError(f"{file} takes no recipe keys. Set fields with --config.FIELD=VALUE.")
    parse = json.loads if file.suffix.lower() == ".json" else yaml.safe_load
    if not isinstance(fields := parse(file.read_bytes()), dict):
        raise UserError(f"{file} must hold sections of fields, as the config in a run.json does.")
    if "format" in fields:
        fields = parse_manifest(fields, file).config
    config = defaults()
    for field, value in flatten_dict(fields.get("config", fields), sep=".").items():
        override(config, field, tuple(value) if isinstance(value, list) else value)
    return config


def _find(name: str) -> epath.Path:
    if (file := paths.locate(name)).is_file():
        return file
    shipped = {file.stem: epath.Path(file) for file in CONFIGS.glob("*.py")}
    stem = name.removeprefix("configs/").removesuffix(".py")
    if stem not in shipped:
        raise UserError(f"There is no file {name}. {unknown('config', stem, shipped)}")
    return shipped[stem]


def override(config: ConfigDict, field: str, value: Any) -> None:
    known = field_names()
    if inside := [name for name in known if name.startswith(f"{field}.")]:
        message = f"{field!r} is a section. Set one of: {', '.join(inside)}."
        if field == "backbone":
            message += " For a preset, write --config=NAME:backbone=PRESET."
        raise UserError(message)
    if field not in known:
        raise unknown("config field", field, known)
    section, _, leaf = field.rpartition(".")
    holder = config[section] if section else config
    if value == "None":
        value = None
    elif isinstance(value, str) and isinstance(holder.get(leaf), tuple):
        value = parse_list(value)
    with holder.ignore_type():  # Text becomes the field's type when the config is validated.
        holder[leaf] = value


def parse_list(text: str) -> tuple[Any, ...]:
    """Items between commas, as text. Brackets and quotes are optional."""
    items = text.strip()
    if items[:1] + items[-1:] in ("()", "[]"):
        items = items[1:-1]
    try:
        return tuple(yaml.load(f"[{items}]", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise UserError(f"{text!r} is not a list, such as a,b or ['a, b', c].") from error
