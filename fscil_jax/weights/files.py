"""Finding weights, on the Hugging Face hub or on disk, and reading their tensors."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fscil_jax.errors import UserError
from fscil_jax.paths import expanded

Tensors = dict[str, np.ndarray]

_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")
_CONTAINERS = ("params", "state_dict", "model_state_dict", "model")  # Keys that hold the tensors.


@dataclass(frozen=True)
class Repository:
    """A model's folder, or its name on the hub at some `revision`."""

    source: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return expanded(self.source).is_dir()

    def pinned(self) -> "Repository":
        """At the commit that it stands for now. The hub's cache names its folders by commit."""
        commit = None if self.is_local else self.file("config.json").parent.name
        return Repository(self.source, commit)

    def file(self, name: str) -> Path:
        if found := self.optional_file(name):
            return found
        raise UserError(f"{self.source} has no {name}. It needs config.json and model.safetensors.")

    def optional_file(self, name: str) -> Path | None:
        if self.is_local:
            file = expanded(self.source) / name
            return file if file.is_file() else None
        from huggingface_hub import errors, hf_hub_download  # Slow to import.

        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors share no base class with its HTTP library's.
            raise UserError(
                f"{self.source} is no file or folder, and its {name} could not be fetched from the "
                f"Hugging Face hub ({type(error).__name__}). Check the name, or put its files in a "
                "folder and set backbone.weights to that."
            ) from error


def names_a_file(source: str) -> bool:
    path = expanded(source)
    return path.is_file() or (not path.is_dir() and path.suffix.lower() in _SUFFIXES)


def read_tensors(file: Path) -> Tensors:
    if not file.is_file():
        raise UserError(f"There is no {file}. Check backbone.weights.")
    if file.suffix.lower() != ".safetensors":
        return _read_pytorch(file)
    try:
        return safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}.") from error


def _read_pytorch(file: Path) -> Tensors:
    advice = 'Install the extra named torch, with pip install ".[torch]" in a checkout'
    try:
        import torch
    except ImportError:
        raise UserError(
            f"Reading {file} needs PyTorch. {advice}, or pip install 'torch>=2.6'."
        ) from None
    if torch.__version__ < "2.6":  # Before that, a crafted file could get past weights_only.
        raise UserError(f"Reading {file} safely needs PyTorch 2.6 or later. {advice}.")
    try:
        stored: Any = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is damaged, or holds Python objects besides tensors, and loading those could "
            "run code. If you trust it, load it yourself and save its state_dict alone."
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{file} is damaged, or is no PyTorch file.") from error
    if isinstance(stored, Mapping):
        inner = (stored[key] for key in _CONTAINERS if isinstance(stored.get(key), Mapping))
        items = next(inner, stored).items()
        if tensors := {str(k): v.detach().float().numpy() for k, v in items if torch.is_tensor(v)}:
            return tensors
    raise UserError(
        f"{file} holds no state_dict, by itself or under one of: {', '.join(_CONTAINERS)}."
    )
