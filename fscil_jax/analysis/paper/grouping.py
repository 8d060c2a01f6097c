"""Finding runs, and telling which are repeats of one experiment."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from flax.traverse_util import flatten_dict

from fscil_jax.analysis.run import Run
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.config.settings import Common
from fscil_jax.console import warn
from fscil_jax.errors import UserError
from fscil_jax.options import Affects, Options, affects
from fscil_jax.storage.run_folder import RunFolder

Repeat = tuple[int, str]  # The base session's seed, and the split's hash.
Estimate = tuple[float, float | None]

_OF_A_REPEAT = {"seed", "init_from", "name", "protocol.seed", "protocol.shots"}
_TRAINED = ("train", "backbone", "view")


@dataclass(frozen=True)
class Group:
    name: str
    runs: dict[Repeat, Run]

    def values(self, measure: Callable[[Run], float | None]) -> dict[Repeat, float]:
        found = ((repeat, measure(run)) for repeat, run in self.runs.items())
        return {repeat: value for repeat, value in found if value is not None}


def estimate(values: Mapping[Repeat, float]) -> Estimate | None:
    """Draws on one base session are not independent, so with several seeds they are averaged."""
    by_seed = defaultdict(list)
    for (seed, _), value in values.items():
        by_seed[seed].append(value)
    samples = list(map(fmean, by_seed.values()) if len(by_seed) > 1 else values.values())
    return mean_and_interval(samples) if samples else None


def finished_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    runs = []
    for path in paths:
        folder = RunFolder(path)
        # The second level holds the cells of any sweeps among the runs.
        cells = sorted(
            file.parent for depth in (1, 2) for file in folder.path.glob("*/" * depth + "run.json")
        )
        if not (folder.holds_run or cells):
            raise UserError(f"{folder} is neither a run folder nor a sweep's.")
        for cell in [folder] if folder.holds_run else map(RunFolder, cells):
            results = cell.read_results()
            if results and len(results["sessions"]) == len(cell.read_manifest().sessions):
                runs.append(Run(str(cell)))
            elif folder.holds_run:
                raise UserError(f"{cell} has not been tested on every session, so it has no row.")
            else:
                warn(f"{cell} has not been tested on every session, and is left out.")
    if not runs:
        raise UserError("A table needs at least one finished run.")
    return runs


def grouped(runs: Iterable[Run]) -> list[Group]:
    """Runs that differ only in their seeds. A group is named by what sets it apart."""
    experiments: list[tuple[dict[str, Any], dict[Repeat, Run]]] = []
    for run in runs:
        fields = _fields(run)
        repeats = next((found for other, found in experiments if other == fields), None)
        if repeats is None:
            experiments.append((fields, repeats := {}))
        repeat = (
            (run.manifest.base_config or run.manifest.config)["seed"],
            run.summary["split_hash"],
        )
        if repeats.setdefault(repeat, run).folder.path != run.folder.path:
            warn(
                f"{run.folder} has the seed and shots of {repeats[repeat].folder}, and is left out."
            )
    every = [fields for fields, _ in experiments]
    return [Group(_name(fields, every), repeats) for fields, repeats in experiments]


def _fields(run: Run) -> dict[str, Any]:
    """Those that decide a result. No part's code is needed, so a plug-in's runs have rows too."""
    config, trained = run.manifest.config, run.manifest.base_config or run.manifest.config
    config = config | {section: trained[section] for section in _TRAINED}
    common = Common.model_validate({k: v for k, v in config.items() if k in Common.model_fields})
    incidental = {
        f"{name}.{field}"
        for name, section in common
        if isinstance(section, Options)
        for field, _ in section
        if affects(type(section), field) is Affects.NOTHING
    }
    fields = flatten_dict(config | common.model_dump(mode="json"), sep=".")
    kept = {name: fields[name] for name in sorted(fields.keys() - incidental - _OF_A_REPEAT)}
    return kept | {
        "shots": run.summary["shots"],
        "base images": run.manifest.base_pixel_hash or run.manifest.base_hash,
    }


def _name(fields: dict[str, Any], every: list[dict[str, Any]]) -> str:
    parts = fields["method"], fields["head"]
    alike = [other for other in every if (other["method"], other["head"]) == parts]
    differing = [name for name in fields if any(o.get(name) != fields[name] for o in alike)]
    if len(differing) > 1:  # Other fields account for a hash.
        differing = [name for name in differing if name != "base images"]
    apart = ", ".join(f"{name}={fields[name]}" for name in differing)
    return "+".join(dict.fromkeys(parts)) + f" ({apart})" * bool(apart)
