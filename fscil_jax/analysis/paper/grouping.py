"""Telling which runs are repeats of one experiment, and averaging over them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from fscil_jax.analysis.paper.comparing import split_keys
from fscil_jax.analysis.run import Run
from fscil_jax.core.console import warn

Repeat = tuple[int, str]  # The base session's seed, and what tells its draw from the others.
Estimate = tuple[float, float | None]
Measure = Callable[[Run], float | None]

_OF_A_REPEAT = {"seed", "init_from", "name", "protocol.seed", "protocol.shots"}


@dataclass(frozen=True)
class Group:
    name: str
    runs: dict[Repeat, Run]

    def values(self, measure: Measure) -> dict[Repeat, float]:
        found = ((repeat, measure(run)) for repeat, run in self.runs.items())
        return {repeat: value for repeat, value in found if value is not None}


def estimate(values: Mapping[Repeat, float]) -> Estimate | None:
    """Draws on one base session are not independent, so with several seeds they are averaged."""
    by_seed = defaultdict(list)
    for (seed, _), value in values.items():
        by_seed[seed].append(value)
    samples = list(map(fmean, by_seed.values()) if len(by_seed) > 1 else values.values())
    return mean_and_interval(samples) if samples else None


def mean_and_interval(values: Sequence[float]) -> Estimate:
    """The half-width is that of Student's 95 % interval, which one value does not have."""
    if len(values) < 2:
        return values[0], None
    error = stdev(values) / len(values) ** 0.5
    return fmean(values), float(stdtrit(len(values) - 1, 0.975)) * error


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ only in their seeds. A group is named by what sets it apart."""
    experiments: list[tuple[dict[str, Any], dict[Repeat, Run]]] = []
    base_images, images = split_keys(runs, base=True), split_keys(runs)
    for run in runs:
        fields = {name: run.fields[name] for name in sorted(run.fields.keys() - _OF_A_REPEAT)}
        fields |= {"shots": run.summary["shots"], "base images": base_images[run]}
        repeats = next((found for other, found in experiments if other == fields), None)
        if repeats is None:
            experiments.append((fields, repeats := {}))
        repeat = (run.manifest.base_config or run.manifest.config)["seed"], images[run]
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
