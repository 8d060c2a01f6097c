"""Which plug-ins a run used. Its folder names them, and never says where to find them."""

import hashlib
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from fscil_jax.backbones import Architecture
from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import ADVICE, REGISTRY, Role
from fscil_jax.core.trees import Tree
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Manifest

IF_HARMLESS = 'If the edit changes no result, set that entry of plugins in its run.json to "".'


def code_hashes(config: Tree, architecture: Architecture) -> dict[str, str]:
    hashes = {
        f"{role} {name}": REGISTRY.code_hash(role, name)
        for role, name in _parts(config, architecture)
    }
    return {part: code for part, code in hashes.items() if code}


def check(manifest: Manifest, folder: RunFolder, *, needs_data: bool = False) -> None:
    """Refuse a run whose parts are not all registered."""
    missing = [
        f"the {role} {name!r}"
        for role, name in _parts(manifest.config, manifest.architecture)
        if name not in REGISTRY.parts(role) and (needs_data or role != "data source")
    ]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise UserError(
            f"{folder} uses {' and '.join(missing)}, which {verb} not built in. {ADVICE}"
        )


def edited_parts(manifest: Manifest) -> list[str]:
    """Such as "method mine", for each of its plug-ins whose code is now another."""
    edited = []
    for role, name in _parts(manifest.config, manifest.architecture):
        recorded = manifest.plugins.get(f"{role} {name}")
        if recorded == "" or name not in REGISTRY.parts(role):  # The user has vouched for an edit.
            continue
        now = REGISTRY.code_hash(role, name)
        if not manifest.by_content:  # It has no hash of imported files, nor of a notebook's part.
            now = recorded and (now or "").partition("+")[0]
        if recorded != now:
            edited.append(f"{role} {name}")
    return edited


def describe_edits(parts: Sequence[str], folder: RunFolder) -> str:
    return f"The code of the {' and the '.join(parts)} has changed since {folder} began."


def _parts(config: Tree, architecture: Architecture) -> Iterator[tuple[Role, str]]:
    yield "method", config["method"]
    yield "head", config["head"]
    if "registered" in architecture:
        yield "backbone", architecture["registered"]
    yield from (("augmentation", name) for name in config["view"].get("transforms", ()))
    yield "data source", config["data"].get("name", "folder")


@cache
def library_code() -> dict[str, str]:
    """A hash of this package's source, and its commit if it runs from a git checkout."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        if file.parent != package / "configs":  # A wheel has them, and a checkout has not.
            digest.update(file.read_bytes())
    found = {"source_hash": digest.hexdigest()[:16]}
    if (package.parent / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        described = subprocess.run(command, cwd=package, capture_output=True, text=True)
        found |= {"commit": described.stdout.strip()} if described.returncode == 0 else {}
    return found
