"""From `backbone.weights` to parameters."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from fscil_jax.backbones import Architecture
from fscil_jax.console import warn
from fscil_jax.errors import UserError
from fscil_jax.paths import expanded
from fscil_jax.storage.files import read_json
from fscil_jax.trees import Tree
from fscil_jax.weights import files, preprocessing, pytorch, transformers

# Other timm models have these tensors too, and compute something else with them.
_TIMM_MODELS = r"resnet\d+|vit_(tiny|small|base|large)_patch\d+_\d+"
_NO_WEIGHTS = r"num_batches_tracked|relative_position_index|mask_token"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A pretrained network.

    Attributes:
        params: the `backbone` and `batch_stats` branches.
        view: the `view` fields that its makers use.
        spare: the names of the tensors that are not the backbone's.
        tables: of those, an FSCIL model's class tables, each with its name in the file.
        from_fscil: whether FSCIL code trained it, on base classes alone.
        revision: its commit on the hub.
    """

    architecture: Architecture
    params: Tree
    view: dict[str, Any]
    spare: list[str]
    tables: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)
    from_fscil: bool = False
    revision: str | None = None


def load(
    source: str, image_size: int, revision: str | None = None, *, needs_view: bool = True
) -> Weights:
    """`source` is a file, a folder or a name on the Hugging Face hub."""
    if files.names_a_file(source):
        return _from_file(source, image_size)
    repository = files.Repository(source, revision).pinned()
    config = read_json(epath.Path(repository.file("config.json")))
    tensors = files.read_tensors(repository.file("model.safetensors"))
    if "pretrained_cfg" in config:
        _check_timm(config, source)
        architecture, params, _, unused = pytorch.convert(tensors, image_size, source)
        view, spare = preprocessing.of_timm(config["pretrained_cfg"], image_size), list(unused)
    else:
        architecture, params, spare = transformers.convert(config, tensors, image_size, source)
        if needs_view and (processor := _processor(repository)):
            view = preprocessing.of_processor(read_json(epath.Path(processor)), image_size)
        else:
            view = preprocessing.usual(config["model_type"], image_size)
    return Weights(
        architecture=architecture,
        params=params,
        view=view,
        spare=[name for name in spare if not re.search(_NO_WEIGHTS, name)],
        revision=repository.revision,
    )


def _processor(repository: files.Repository) -> Path | None:
    try:
        return repository.optional_file("preprocessor_config.json")
    except UserError:  # Offline, with only the weights in the hub's cache.
        warn(f"The preprocessing of {repository.source} cannot be fetched. Using the usual one.")
        return None


def _from_file(source: str, image_size: int) -> Weights:
    tensors = files.read_tensors(expanded(source))
    architecture, params, maker, spare = pytorch.convert(tensors, image_size, source)
    return Weights(
        architecture=architecture,
        params=params,
        view=preprocessing.usual(maker, image_size),
        spare=list(spare),
        tables=pytorch.class_tables(spare) if maker == "fscil" else {},
        from_fscil=maker == "fscil",
    )


def _check_timm(config: Tree, source: str) -> None:
    name, pooling = config.get("architecture", ""), config.get("global_pool")
    if not re.fullmatch(_TIMM_MODELS, name) or (name.startswith("vit") and pooling == "avg"):
        raise UserError(
            f"{source} is timm's {name}. Of timm's models, plain ResNets and ViTs with a class "
            "token are supported."
        )
