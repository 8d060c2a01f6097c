"""Running reference rows, and holding each to its figure."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from fscil_jax.analysis.references import Reference
from fscil_jax.analysis.tables import Table
from fscil_jax.backbones.weights.files import names_a_file
from fscil_jax.config.settings import Settings
from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.experiment import running
from fscil_jax.experiment.resolving import resolve
from fscil_jax.experiment.sweeps import engines, grids
from fscil_jax.experiment.sweeps.engines import Failures
from fscil_jax.experiment.sweeps.grids import Cell
from fscil_jax.experiment.sweeps.jobs import plan_jobs
from fscil_jax.experiment.sweeps.running import finish, listed, root_folder
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices


@dataclass(frozen=True)
class _Placed:
    """A row with the user's paths. `inputs` are the names under which `--data` takes them."""

    row: Reference
    inputs: list[str]
    settings: Settings
    cells: list[Cell]


def listing(rows: Sequence[Reference]) -> Table:
    return Table(
        title="Reference rows, with the last session's accuracy (%)",
        note='A time with "about" is an estimate that nobody has timed. The others were measured.',
        columns=["row", "data", "ran on", "time", "stored", "published", "held to", "after"],
        rows=[
            [
                *(row.name, ", ".join(_inputs(row)), row.hardware or "never run", row.time),
                *(row.stored, row.published, _held_to(row), row.earlier),
            ]
            for row in rows
        ],
    )


def reproduce(
    rows: Sequence[Reference], workdir: str | os.PathLike[str], places: Mapping[str, str]
) -> tuple[Table, Failures]:
    """Run what is left of these rows. Also gives why each one failed or is out of bounds."""
    root, reused = root_folder(workdir, []), LastUsed()
    placed = [_place(row, root, places) for row in rows]
    inputs = {name for one in placed for name in one.inputs}
    if unused := sorted(places.keys() - inputs):
        raise unknown("name for --data", unused[0], inputs)
    devices.use_cpu_cores(engines.batch_divisor([one.cells[0] for one in placed]))
    for one in placed:
        _check(one, root, reused)

    lines, failures = [], Failures()
    for number, one in enumerate(placed, start=1):
        row, ours, verdict = one.row, None, "ok" if one.row.bounds else "not checked"
        console.say(f"\nRow {number} of {len(placed)}: {row.name} ({row.time})")
        try:
            ours = round(_last_accuracy(one, root, reused), 2)
        except UserError as error:
            verdict, failures[row.name] = "FAILED", str(error)
        if ours is not None and row.bounds and not row.bounds[0] <= ours <= row.bounds[1]:
            verdict = "OUTSIDE"
            failures[row.name] = f"It ends at {ours:.2f}, and is held to {_held_to(row)}."
            if row.needs and not row.earlier:
                failures[row.name] += f" It needs {row.needs}."
            if row.note:
                failures[row.name] += f" {row.note}"
        lines.append([row.name, ours, row.stored, row.published, _held_to(row), verdict])
    table = Table(
        title="Accuracy in the last session (%)",
        note=f"The runs are in {root}. A row without a stored figure is held to the published one.",
        columns=["row", "ours", "stored", "published", "held to", "outcome"],
        rows=lines,
    )
    return table, failures


def _held_to(row: Reference) -> str | None:
    if not row.bounds:
        return None
    low, high = row.bounds
    return f"{low:.2f} or more" if high >= 100 else f"{low:.2f} to {high:.2f}"


def _inputs(row: Reference) -> dict[str, str]:
    """The name of each data set or file that it reads, with the field that says where that is."""
    settings, weights = grids.read_settings(row.config, row.fields), "backbone.weights"
    data, novel = settings.data, settings.novel_data
    inputs = {} if data.generated else {data.path or data.name: "data.path"}
    if novel.given:
        inputs[novel.path or novel.name] = "novel_data.path"
    if weights in row.fields and names_a_file(row.fields[weights]):
        inputs[row.fields[weights]] = weights
    return inputs


def _place(row: Reference, root: RunFolder, places: Mapping[str, str]) -> _Placed:
    inputs = _inputs(row)
    fields = row.fields | {inputs[name]: places[name] for name in inputs.keys() & places.keys()}
    if row.earlier:
        fields["init_from"] = str(root.path / row.earlier)
    cells = [
        replace(cell, name=f"{row.name}/{cell.name}" if row.draws > 1 else row.name)
        for cell in grids.make_cells(row.config, {}, fields, seeds=1, draws=row.draws)
    ]
    return _Placed(row, list(inputs), grids.read_settings(row.config, fields), cells)


def _check(one: _Placed, root: RunFolder, reused: LastUsed) -> None:
    """Meet missing data, missing weights and a folder that holds another run."""
    folder = RunFolder(root.path / one.cells[0].name)
    try:
        with console.muted():  # The run will give its own warnings.
            if one.row.earlier:  # Its base session may not exist yet.
                one.settings.plan(reused)
            else:
                running.check(resolve(one.cells[0].settings, folder, reused), folder)
    except UserError as error:
        advice = [f"The row {one.row.name} cannot run, so nothing was started.", str(error)]
        if one.row.needs:
            advice.append(f"It needs {one.row.needs}.")
        if flags := " ".join(f"--data={name}=PATH" for name in one.inputs):
            advice.append(f"This command takes its paths as {flags}.")
        raise UserError("\n".join(advice)) from error


def _last_accuracy(one: _Placed, root: RunFolder, reused: LastUsed) -> float:
    plan = partial(plan_jobs, unswept=one.settings, root=root, reused=reused)
    finished, failures = finish(plan(one.cells), engines.InTurn(reused), plan)
    if failures:
        raise UserError(failures.get(one.row.name) or listed(failures))
    results: list[Any] = [job.folder.read_results() for job in finished]
    return fmean(found["summary"]["last_accuracy"] for found in results)
