"""Adds a run's base session to those that ship with the package.

python -m tools.zoo RUN NAME --command=TEXT --hardware=TEXT [--data=PATH] [FIELD=VALUE ...]

Where the run is too large, set fields that make it smaller and train nothing, with `head=prototype`
among them. `init_from` then fits the rest again.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import yaml
from flax.traverse_util import flatten_dict, unflatten_dict

import fscil_jax
from fscil_jax.core.resources import ZOO
from fscil_jax.core.trees import Tree
from fscil_jax.storage import files
from fscil_jax.storage.run_folder import RunFolder

MOST_BYTES = 5_000_000


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def ship(
    run: str,
    name: str,
    command: str,
    hardware: str,
    data: str | None,
    zoo: Path = ZOO,
    fields: Iterable[str] = (),
) -> None:
    """An entry is a run of the base session alone, without this machine's paths."""
    trained = RunFolder(run).read_manifest()
    config: Tree = trained.config | {"name": name, "init_from": run}
    changed = {field: yaml.safe_load(value) for field, value in (f.split("=") for f in fields)}
    config = unflatten_dict(flatten_dict(config, sep=".") | changed, sep=".")
    config["data"] = config["data"] | ({"path": data} if data else {})
    config["protocol"] = config["protocol"] | {"sessions": 0}
    with tempfile.TemporaryDirectory() as scratch:
        fscil_jax.run(config, scratch)
        folder = RunFolder(scratch)
        manifest = folder.read_manifest()
        nowhere = {"path": None, "shot_lists": None, "official_split": "auto"}
        public = manifest.config | {"init_from": None, "data": manifest.config["data"] | nowhere}
        changes = {
            "config": public,
            "base_config": None,
            "versions": trained.versions,
            "code": trained.code,
            "devices": trained.devices,
        }
        folder.write_manifest(manifest.model_copy(update=changes))
        made_by = {"command": command, "seed": trained.config["seed"], "hardware": hardware}
        files.write_json(folder.path / "provenance.json", made_by)
        shutil.rmtree(folder.path / "tensorboard")
        if (size := size_of(Path(scratch))) > MOST_BYTES:
            raise SystemExit(f"It has {size:,} bytes, and may have {MOST_BYTES:,}.")
        shutil.copytree(scratch, zoo / name, ignore=shutil.ignore_patterns(".*"))
        shutil.copymode(zoo, zoo / name)  # A temporary folder is its owner's alone.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("name")
    parser.add_argument("--command", required=True)
    parser.add_argument("--hardware", required=True)
    parser.add_argument("--data")
    parser.add_argument("fields", nargs="*")
    ship(**vars(parser.parse_intermixed_args()))
