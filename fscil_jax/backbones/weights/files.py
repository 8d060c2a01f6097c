"""Reading a file's tensors, without running any code in it."""

import argparse
import hashlib
import pickle
import tarfile
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fscil_jax.core.errors import UserError
from fscil_jax.core.paths import expanded

Tensors = dict[str, np.ndarray]

_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")
_CONTAINERS = ("params", "state_dict", "model_state_dict", "model")  # Keys that hold the tensors.
_SAFE_TORCH = "2.10"  # Before it, a crafted file gets past weights_only (CVE-2026-24747).


class Contents(NamedTuple):
    """`flags` are those of the script that trained it, which timm's checkpoints keep as `args`."""

    tensors: Tensors
    flags: Mapping[str, Any] = {}


class _Inert:
    """Stands in for every class and function that a checkpoint names and PyTorch does not allow."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def members(source: str) -> list[str]:
    """The sources that `A+B` joins. No name on the hub has a plus, but a path may."""
    parts = [part.strip() for part in source.split("+")]
    return parts if all(parts) and not expanded(source).exists() else [source]


def names_a_file(source: str) -> bool:
    """Whether it does, or any that it joins."""
    return any(
        path.is_file() or (not path.is_dir() and path.suffix.lower() in _SUFFIXES)
        for path in map(expanded, members(source))
    )


def local_hash(source: str | None) -> str | None:
    """Of the weights in this file or folder. None if there is none, as for a name on the hub."""
    paths = [path for path in map(expanded, members(source) if source else []) if path.exists()]
    files = (file for path in paths for file in _weights_in(path))
    digests = (_digest(file, file.stat().st_mtime_ns) for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if paths else None


def _weights_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(filter(_holds_weights, path.iterdir()))


def _holds_weights(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in _SUFFIXES


@cache
def _digest(file: Path, modified: int) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()


def read(file: Path, prefixes: tuple[str, ...] = ("",)) -> Contents:
    """The tensors whose names start with one of `prefixes`."""
    if not file.is_file():
        raise UserError(f"There is no {file}. Check backbone.weights.")
    if file.suffix.lower() != ".safetensors":
        return _read_pytorch(file, prefixes)
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            names = [name for name in stored.offset_keys() if name.startswith(prefixes)]
            return Contents({name: stored.get_tensor(name) for name in names})
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}.") from error


def _read_pytorch(file: Path, prefixes: tuple[str, ...]) -> Contents:
    advice = (
        'Install the extra named torch, with pip install ".[torch]" in a checkout, or '
        f"pip install 'torch>={_SAFE_TORCH}'."
    )
    try:
        import torch
    except ImportError:
        raise UserError(f"Reading {file} needs PyTorch. {advice}") from None
    if torch.__version__ < _SAFE_TORCH:  # It compares as a version, not as text.
        raise UserError(f"PyTorch {torch.__version__} could run code from {file}. {advice}")
    stored = _unpickle(file)
    if isinstance(stored, Mapping):
        inner = (stored[key] for key in _CONTAINERS if isinstance(stored.get(key), Mapping))
        items = ((k, v) for k, v in next(inner, stored).items() if str(k).startswith(prefixes))
        if tensors := {str(k): v.detach().float().numpy() for k, v in items if torch.is_tensor(v)}:
            flags = stored.get("args")
            return Contents(tensors, vars(flags) if isinstance(flags, argparse.Namespace) else {})
    raise UserError(
        f"{file} holds no state_dict, by itself or under one of: {', '.join(_CONTAINERS)}. "
        "Save the network's state_dict alone."
    )


def _unpickle(file: Path) -> Any:
    from torch import serialization

    if tarfile.is_tarfile(file):
        raise UserError(
            f"{file} is a tar archive. If it holds a checkpoint, unpack it. Otherwise it is in "
            "PyTorch's oldest format, which cannot be read without running code from it. Get a "
            "newer copy (torchvision has one of each of its models) or, if you trust the file, "
            "convert it: torch.save(torch.load(OLD, weights_only=False), NEW)"
        )
    try:
        # PyTorch cannot list the names in its earlier format.
        listed = zipfile.is_zipfile(file)
        names = serialization.get_unsafe_globals_in_checkpoint(file) if listed else []
        allowed = dict.fromkeys(names, _Inert) | {"argparse.Namespace": argparse.Namespace}
        with serialization.safe_globals([(kind, name) for name, kind in allowed.items()]):
            return serialization.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is damaged, or holds Python objects besides tensors, and loading those could "
            "run code. If you trust it, load it yourself and save its state_dict alone."
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{file} is damaged, or is no PyTorch file.") from error
