"""Pretrained weights in safetensors files, from the Hugging Face hub or a folder."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.errors import UserError
from fscil_jax.storage import files
from fscil_jax.weights import transformers


def load(source: str, image_size: int) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and the `backbone` and `batch_stats` branches, for images of this size."""
    config = files.read_json(epath.Path(_locate(source, "config.json")))
    try:
        architecture = transformers.architecture(config, image_size)
    except KeyError as error:
        raise UserError(
            f"The config.json of {source} has no {error}. It must be a `transformers` model's."
        ) from error
    weights = _locate(source, "model.safetensors")
    try:
        tensors = dict(
            transformers.convert(*item) for item in safetensors.numpy.load_file(weights).items()
        )
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"Cannot read {weights}: {error}.") from error

    params = {}
    for path, shape in _shapes(architecture, image_size).items():
        if path[-1] == "positions" and path in tensors:
            tensors[path] = transformers.resize_positions(tensors[path], shape[1])
        if path not in tensors or tensors[path].shape != shape:
            raise UserError(
                f"{weights} does not fit its config.json: "
                f"it has no {'/'.join(path)} of shape {shape}."
            )
        params[path] = tensors[path]
    return architecture, unflatten_dict(params)


def _shapes(architecture: Architecture, image_size: int) -> dict[tuple[str, ...], tuple[int, ...]]:
    blank = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    variables = jax.eval_shape(
        lambda x: backbones.build(architecture).init(jax.random.key(0), x, train=False), blank
    )
    branches = {"backbone": variables["params"], "batch_stats": variables.get("batch_stats", {})}
    return {path: leaf.shape for path, leaf in flatten_dict(branches).items()}


def _locate(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}. It needs config.json and model.safetensors.")
        return folder / name
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub's errors share no base class with its HTTP library's.
        raise UserError(
            f"{source} is not a folder, and its {name} could not be fetched from the Hugging Face "
            "hub "
            f"({type(error).__name__}). Check the name, or put config.json and model.safetensors "
            "in "
            "a folder and set backbone.weights to it."
        ) from error
