"""Run folders whose figures are known, made by editing a real run's JSON files."""

import json

from fscil_jax import analysis
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings


def write_run(source, folder, method, seed, draw, last, **fields):
    manifest, results = (json.loads((source / f"{n}.json").read_text()) for n in ("run", "results"))
    manifest["config"] |= {"method": method, "head": method, "seed": seed}
    for section, values in fields.items():
        manifest["config"][section] = manifest["config"].get(section, {}) | values
    results["sessions"][-1]["accuracy"] = last
    results["summary"] |= {"last_accuracy": last, "performance_drop": 90 - last}
    results["summary"]["split_hash"] = manifest["split_hash"] = f"{seed}-{draw}"
    folder.mkdir(parents=True)
    for name, contents in (("run", manifest), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def restamped(folder, **fields):
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | fields))


def posing_as(spec, fields, finished, folder, shot=5):
    """A run whose run.json is that of a benchmark's run."""
    folder.mkdir()
    manifest, results = (
        json.loads((finished / f"{n}.json").read_text()) for n in ("run", "results")
    )
    settings = Settings.of(read_config(spec, fields))
    rules = settings.protocol
    later = {"class_names": ["novel"] * rules.way, "shots": ["x"] * rules.way * shot}
    manifest["config"] = settings.to_json()
    del manifest["config"]["protocol"]["class_seed"]  # As in the oldest run folders.
    manifest["sessions"] = [{"class_names": ["a"] * rules.base_classes}, *[later] * rules.sessions]
    results["sessions"] += results["sessions"][-1:] * (rules.sessions - 2)
    for name, contents in (("run", manifest), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return analysis.Run(folder)
