"""Choosing fields' values with Optuna, on the validation protocol.

The run folders are a search's only record. Its sampler is seeded, so a repeated search asks for
the same trials, and finds their results.
"""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from fscil_jax.config.idle import refuse_idle_flags, without_effect
from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.experiment.sweeps import engines, grids, running
from fscil_jax.experiment.sweeps.engines import Failures, Setup
from fscil_jax.experiment.sweeps.grids import Cell, Fields
from fscil_jax.experiment.sweeps.jobs import Job, plan_jobs
from fscil_jax.scores.metrics import estimate

METRICS = {"last": "last_accuracy", "average": "average_accuracy", "harmonic": "harmonic_mean"}
DRAWS = 5
_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})(:log)?")


@dataclass(frozen=True)
class Trial:
    """One setting, and how it did on the validation protocol.

    Attributes:
        values: Those of the searched fields.
        mean: The metric, in per cent.
        interval: Half of its 95 % interval over the seeds or, with one seed, over the draws. It is
            None for a single run.
    """

    values: dict[str, Any]
    mean: float
    interval: float | None

    def __str__(self) -> str:
        spread = "" if self.interval is None else f" ± {self.interval:.2f}"
        return f"{self.mean:.2f}{spread}  " + " ".join(f"{k}={v}" for k, v in self.values.items())


@dataclass(frozen=True)
class Search:
    """What a search found.

    Attributes:
        trials: Each setting that finished, best first.
        failures: Why each of the other runs failed.
        command: The command that runs the winner on the test images.
    """

    trials: list[Trial]
    failures: dict[str, str]
    command: str

    @property
    def winner(self) -> Trial:
        """The trial with the highest mean, or the earliest of those that tie."""
        return self.trials[0]


def search(
    config: str,
    ranges: Sequence[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    trials: int = 20,
    metric: str = "last",
    seeds: int = 1,
    draws: int | None = None,
    fields: Mapping[str, Any] | None = None,
    jobs: int = 1,
    setup: Setup = None,
) -> Search:
    """Search for the best values of some fields, or resume doing so. No test image is used.

    Args:
        config: What `--config` takes.
        ranges: Each is `FIELD=LOW..HIGH`, `FIELD=LOW..HIGH:log` or `FIELD=A,B,...`. A field that
            holds whole numbers gets whole numbers.
        workdir: The search's folder. By default it is named after the config and the fields.
        trials: How many settings to ask Optuna for.
        metric: What to maximise: the `last` or `average` accuracy, or the last `harmonic` mean.
        seeds: How many times to train each setting.
        draws: How many draws of the shots each of those gets. By default 5, or 1 with more seeds.
        fields: Those that all trials share, such as `{"train.epochs": 5}`.
        jobs: How many trials run side by side.
        setup: A function that each of their processes calls first.

    Returns:
        The trials, the winner, and the command that tests it.
    """
    key, given = look_up("metric", metric, METRICS), dict(fields or {})
    if draws is None:
        draws = DRAWS if seeds == 1 else 1
    if not 1 <= trials <= trials * seeds * draws <= grids.MAX_RUNS:
        raise UserError(f"A search has from 1 to {grids.MAX_RUNS:,} runs. Change its trials.")
    common = given | {"protocol.validation": True}
    unswept, reused = grids.read_settings(config, common), LastUsed()
    if "protocol.validation" in given:
        raise UserError("A search always runs the validation protocol. Leave out that field.")
    if metric == "harmonic" and unswept.protocol.sessions == 0:
        raise UserError("Without later sessions there is no harmonic mean. Choose another metric.")
    space, corners = read_space(config, ranges, common)
    root = running.root_folder(workdir, [unswept.name or "run", "search", *space])
    plan = partial(plan_jobs, unswept=unswept, root=root, reused=reused)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=unswept.seed, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    done, failures = list[Job](), Failures()
    tried: dict[tuple[str, ...], Trial | None] = {}
    with engines.on_this_machine(jobs, corners, reused, setup) as engine:
        for first in range(0, trials, jobs):
            asked = [study.ask(space) for _ in range(min(jobs, trials - first))]
            chosen = [_rounded(trial.params, space) for trial in asked]
            new = {_steps(values): values for values in chosen if _steps(values) not in tried}
            planned = list[Job]()
            for steps, values in new.items():
                axes = {name: {str(value): {name: value}} for name, value in values.items()}
                try:
                    cells = grids.make_cells(config, axes, common, seeds, draws)
                except UserError as error:  # These values do not go together.
                    failures[",".join(map("{}={}".format, values, steps))] = str(error)
                else:
                    planned += plan(cells, earlier=done + planned)
            finished, failed = running.finish(planned, engine, plan, done)
            done, failures = done + finished, failures | failed
            for steps, values in new.items():
                runs = [job for job in finished if job.cell.steps == steps]
                tried[steps] = _scored(values, runs, key) if len(runs) == seeds * draws else None
            for trial, values in zip(asked, chosen, strict=True):
                if found := tried[_steps(values)]:
                    study.tell(trial, found.mean)
                else:  # As the worst result, so that the sampler keeps away.
                    study.tell(trial, -math.inf)
                console.say(f"Trial {trial.number + 1} of {trials}: {found or 'failed'}")
    ranked = sorted(filter(None, tried.values()), key=lambda trial: -trial.mean)
    if not ranked:
        raise UserError(f"Every trial failed.\n{running.listed(failures)}")
    command = _test_command(config, given | ranked[0].values, seeds, f"{root}-test")
    return Search(ranked, failures, command)


def read_space(
    config: str, ranges: Sequence[str], common: Fields
) -> tuple[dict[str, Any], list[Cell]]:
    """Each field's distribution, and cells at the ranges' ends, which meet mistakes early."""
    bounds, choices, names = {}, [], []
    for spec in ranges:
        name, equals, text = (part.strip() for part in spec.partition("="))
        if match := _RANGE.fullmatch(text):
            bounds[name] = match.groups()
        elif equals and (".." not in text or "," in text):
            choices.append(spec)
        else:
            raise UserError(f"Write {spec!r} as FIELD=0.1..0.9, FIELD=1e-4..1:log or FIELD=A,B.")
        if name.partition(".")[0] in ("protocol", "data", "seed"):
            raise UserError(f"{name} changes the problem, and not its solution. Sweep it instead.")
        if name in names:
            raise UserError(f"{name} has two ranges. Leave one out.")
        names.append(name)
    if not names:
        raise UserError("Name a field to search, as in comp.power=0.2..1.")
    axes = grids.parse_axes(choices)
    space: dict[str, Any] = {name: CategoricalDistribution(list(axes[name])) for name in axes}
    axes["ends"] = {str(end): {name: bounds[name][end] for name in bounds} for end in (0, 1)}
    corners = grids.make_cells(config, axes, common, seeds=1, draws=1)
    refuse_idle_flags(*(cell.settings for cell in corners))
    for name, (low, high, log) in bounds.items():
        if float(low) >= float(high) or (log and float(low) <= 0):
            raise UserError(f"The range of {name} must rise, and a log range must start above 0.")
        value = next(c.settings.fields[name] for c in corners if name in c.settings.fields)
        if type(value) is int:
            space[name] = IntDistribution(int(float(low)), int(float(high)), log=bool(log))
        elif type(value) is float:
            space[name] = FloatDistribution(float(low), float(high), log=bool(log))
        else:
            raise UserError(f"{name} is not a number. List its choices, as {name}=A,B.")
    return {name: space[name] for name in sorted(names)}, corners


def _rounded(values: Fields, space: Fields) -> Fields:
    """To three digits, as a paper would give them, or more where a range is narrow."""

    def short(value: float, within: FloatDistribution) -> float:
        narrowness = max(abs(within.low), abs(within.high)) / (within.high - within.low)
        digits = 3 + max(0, int(math.log10(narrowness)))
        return min(max(float(f"{value:.{digits}g}"), within.low), within.high)

    return {
        name: short(values[name], kind) if isinstance(kind, FloatDistribution) else values[name]
        for name, kind in space.items()
    }


def _steps(values: Fields) -> tuple[str, ...]:
    return tuple(map(str, values.values()))


def _scored(values: Fields, runs: Sequence[Job], key: str) -> Trial | None:
    figures = {}
    for job in runs:
        results: Any = job.folder.read_results()
        figures[job.cell.seed, job.cell.name] = results["summary"][key]
    found = estimate(figures)
    return Trial(values, *found) if found else None


def _test_command(config: str, chosen: Fields, seeds: int, workdir: str) -> str:
    """A base session of the validation protocol cannot serve it, so `init_from` is left out."""
    spec, overrides = grids.with_recipe_keys(config, chosen)
    overrides.pop("init_from", None)
    settings = grids.read_settings(spec, overrides)
    overrides = {name: v for name, v in overrides.items() if not without_effect(settings, [name])}
    if settings.protocol.validation:
        overrides["protocol.validation"] = False
    if settings.init_from:
        overrides["init_from"] = None
    command = ["run"] if seeds == 1 else ["sweep", f"--seeds={seeds}"]
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return shlex.join(["fscil", *command, f"--config={spec}", *flags, f"--workdir={workdir}"])
