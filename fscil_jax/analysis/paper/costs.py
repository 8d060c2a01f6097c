"""What a method costs: its size and arithmetic, from a checkpoint, and its recorded times."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from fscil_jax.analysis.paper.grouping import Group, Measure
from fscil_jax.analysis.run import Run
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.interface import Tree
from fscil_jax.learner.exporting import scoring_one

CAPTION = (
    "Params are the numbers that scoring reads after the last session, apart from batch "
    "statistics. FLOPs are those of the convolutions and matrix products for one image, with two "
    "to a multiply-add. A class is how much the checkpoint grew for each class of the last "
    "session. Training is the base session's time, and Session the median time to learn a "
    "later one."
)


class Size(NamedTuple):
    parameters: int | None = None
    flops: int | None = None
    bytes_a_class: float | None = None
    needs_old_images: bool = False


def measured(groups: Sequence[Group]) -> tuple[dict[str, Measure], list[str]]:
    """The columns, and their footnotes. A row's runs are all of one size, so one is opened."""
    sizes, rehearsing = dict[Run, Size](), []
    for group in groups:
        try:
            size = size_of(Run(str(group.first.folder), session=group.first.session))
        except UserError as reason:
            warn(f"{group.name} has no size. {reason}")
            size = Size()
        sizes |= dict.fromkeys(group.runs.values(), size)
        if size.needs_old_images:
            rehearsing.append(group.name)
    times = {run: run.folder.read_times() or {} for group in groups for run in group.runs.values()}

    def session_seconds(run: Run) -> float | None:
        later = times[run].get("sessions", [])[1 : run.session + 1]
        recorded = [each["learning"] for each in later if each and each["learning"] is not None]
        return median(recorded) if recorded else None

    columns: dict[str, Measure] = {
        "Params (M)": lambda run: _in_units(sizes[run].parameters, 1e6),
        "FLOPs (G)": lambda run: _in_units(sizes[run].flops, 1e9),
        "A class (kB)": lambda run: _in_units(sizes[run].bytes_a_class, 1e3),
        "Training (min)": lambda run: _in_units(times[run].get("base_training"), 60),
        "Session (s)": session_seconds,
    }
    notes = []
    if devices := sorted({recorded["devices"] for recorded in times.values() if recorded}):
        notes.append(f"Times are of {' or '.join(devices)}, and include compiling.")
    if len(devices) > 1:
        notes.append("These devices differ, so the times cannot be compared.")
    if rehearsing:
        notes.append(f"Old images, which are not counted, are needed by {', '.join(rehearsing)}.")
    return columns, notes


def size_of(run: Run) -> Size:
    """Traced with the layers' plain definitions, so that it is the same on every machine."""
    model, side = run.model, run.model.settings.view.size

    def traced(images: int) -> tuple[Jaxpr, list[bool]]:
        def scores(params: Tree, pixels: Any) -> Any:
            return jax.vmap(scoring_one(model, params, platform="plain"))(pixels)

        pixels = jax.ShapeDtypeStruct((images, side, side, 3), np.uint8)
        return dce_jaxpr(jax.make_jaxpr(scores)(run.params, pixels).jaxpr, [True])

    (one, is_read), (two, _) = traced(1), traced(2)
    leaves = zip(jax.tree.leaves_with_path(run.params), is_read, strict=False)
    return Size(
        parameters=sum(x.size for (at, x), read in leaves if read and at[0].key != "batch_stats"),
        flops=_flops(two) - _flops(one),  # Without what all images share, such as a class's norm.
        bytes_a_class=_growth(run),
        needs_old_images=model.method.needs_old_data,
    )


def _flops(program: Jaxpr) -> int:
    """XLA's own count takes a loop's body once, and leaves out a convolution's padding."""
    total = 0
    for step in program.eqns:
        shapes = [getattr(each.aval, "shape", ()) for each in (*step.invars, *step.outvars)]
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            total += 2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in summed)
        elif step.primitive.name == "conv_general_dilated":
            filters = shapes[1][step.params["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[2]) * math.prod(shapes[1]) // filters
        else:
            inner = sum(map(_flops, jaxprs_in_params(step.params)))
            total += step.params["length"] * inner if step.primitive.name == "scan" else inner
    return total


def _growth(run: Run) -> float | None:
    if run.session - 1 not in run.folder.saved_sessions():
        return None
    before, after = (
        sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(params))
        for params in (run.folder.load_session(run.session - 1), run.params)
    )
    return max(0, after - before) / len(run.manifest.sessions[run.session].class_names)


def _in_units(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit
