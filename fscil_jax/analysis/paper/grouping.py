"""Finding runs, and telling which are repeats of one experiment."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fscil_jax.analysis.paper.comparing import deciding_fields, split_keys
from fscil_jax.analysis.run import Run
from fscil_jax.analysis.sweeping import mean_and_interval
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.storage.run_folder import Manifest, RunFolder

Repeat = tuple[int, str]  # The base session's seed, and the split's hash.
Estimate = tuple[float, float | None]

_OF_A_REPEAT = {"seed", "init_from", "name", "protocol.seed", "protocol.shots"}


@dataclass(frozen=True)
class Group:
    name: str
    runs: dict[Repeat, Run]

    @property
    def manifest(self) -> Manifest:
        """Of one of its runs, which were all trained alike."""
        return next(iter(self.runs.values())).manifest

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
        cells = folder.runs_within(depth=2)
        if not (folder.holds_run or cells):
            raise UserError(f"{folder} is neither a run folder nor a sweep's.")
        for cell in [folder] if folder.holds_run else cells:
            if cell.finished_results():
                runs.append(Run(str(cell)))
            elif folder.holds_run:
                raise UserError(f"{cell} has not been tested on every session, so it has no row.")
            else:
                warn(f"{cell} has not been tested on every session, and is left out.")
    if not runs:
        raise UserError("A table needs at least one finished run.")
    return runs


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ only in their seeds. A group is named by what sets it apart."""
    experiments: list[tuple[dict[str, Any], dict[Repeat, Run]]] = []
    manifests = [run.manifest for run in runs]
    keys = zip(runs, split_keys(manifests, base=True), split_keys(manifests), strict=True)
    for run, base_images, split in keys:
        fields = deciding_fields(run.manifest)
        fields = {name: fields[name] for name in sorted(fields.keys() - _OF_A_REPEAT)}
        fields |= {"shots": run.summary["shots"], "base images": base_images}
        repeats = next((found for other, found in experiments if other == fields), None)
        if repeats is None:
            experiments.append((fields, repeats := {}))
        repeat = (run.manifest.base_config or run.manifest.config)["seed"], split
        if repeats.setdefault(repeat, run).folder.path != run.folder.path:
            warn(
                f"{run.folder} has the seed and shots of {repeats[repeat].folder}, and is left out."
            )
    every = [fields for fields, _ in experiments]
    return [Group(_name(fields, every), repeats) for fields, repeats in experiments]


def _name(fields: dict[str, Any], every: list[dict[str, Any]]) -> str:
    parts = fields["method"], fields["head"]
    alike = [other for other in every if (other["method"], other["head"]) == parts]
    differing = [name for name in fields if any(o.get(name) != fields[name] for o in alike)]
    if len(differing) > 1:  # Other fields account for a hash.
        differing = [name for name in differing if name != "base images"]
    apart = ", ".join(f"{name}={fields[name]}" for name in differing)
    name = "+".join(dict.fromkeys(parts))
    return f"{name} ({apart})" if apart else name
