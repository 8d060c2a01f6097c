"""One self-contained page about some runs."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jinja2
from markupsafe import Markup

from fscil_jax.analysis import exporting
from fscil_jax.analysis.figures import plot
from fscil_jax.analysis.paper import building
from fscil_jax.analysis.paper.grouping import grouped
from fscil_jax.analysis.run import Run, RunLike, runs_in
from fscil_jax.analysis.studies import accuracy, patches, reuse, set_scores, spaces
from fscil_jax.analysis.tables import Gallery, Table
from fscil_jax.core import paths, text
from fscil_jax.core.console import muted, progress, warn
from fscil_jax.core.errors import UserError
from fscil_jax.storage import files
from fscil_jax.storage.run_folder import RunFolder

Finding = Table | Gallery
PathLike = str | os.PathLike[str]

_TITLE = b": fscil-jax report</title>"  # As every release has ended it.
_CLASSES_A_GALLERY = 20
_ROWS_A_SWEEP = 8
_LARGEST_TABLE_SHOWN = 600  # Cells, beside a figure of the same numbers.


@dataclass(frozen=True)
class _Study:
    """`name` is that of its exported files. `folded` ones open on a click."""

    name: str
    make: Callable[[], Finding]
    folded: str | None = None


def report(
    *runs: RunLike,
    out: PathLike | None = None,
    export: PathLike | None = None,
    studies: bool = False,
    session: int | None = None,
    data: PathLike | None = None,
) -> str:
    """Write one self-contained HTML page about some runs, and return its path.

    Args:
        runs: They all share the curves and activation maps. The rest is of the first. A sweep
            gives its mean curves, and then stands for the first run of each of its first rows.
        out: An HTML file, or a folder for `report.html`. By default it is the first one named.
        export: A folder for each figure as PDF and PNG, and each table as CSV and LaTeX.
        studies: Whether to add the slow ones: top patches, replaced primitives and set scores.
        session: Folders are opened as they were after this session, by default the last.
        data: Where their data is now, if it has moved.
    """
    if not runs:
        raise UserError("A report needs at least one run.")
    found = [runs_in([given], session=session, data=data) for given in runs]
    opened = runs_in(run for some in found for run in _one_a_row(some))
    every = [run for some in found for run in some]
    first = runs[0].folder if isinstance(runs[0], Run) else RunFolder(runs[0])
    page = paths.locate(out or ("." if first.shipped else first.path))
    if page.suffix.lower() in (".pdf", ".png", ".svg", ".csv", ".tex") and not page.is_dir():
        raise UserError(f"The report is HTML, not {page.suffix}. For other formats, use --export.")
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        page /= "report.html"
    if page.exists() and _TITLE not in page.read_bytes():
        raise UserError(f"{page} exists, and is no earlier report. Choose another with --out.")
    for folder in filter(None, (page.parent, export and paths.locate(export))):
        paths.check_writable(folder)  # A bad path should not wait for the studies.
        files.make_folder(folder)

    sections: list[dict[str, Any]] = []
    left_out = defaultdict(list)
    planned = list(_studies(opened, every, studies))
    with progress("Reporting", len(planned), unit="section") as bar:
        for study in planned:
            try:
                finding = study.make()
            except UserError as reason:
                left_out[str(reason)].append(study.name.rstrip("_0123456789").replace("_", " "))
            else:
                sections.append(_section(study, finding, export))
            bar.update()
    omissions = [(", ".join(dict.fromkeys(names)), why) for why, names in left_out.items()]
    for names, why in omissions:
        warn(f"Left out: {names}. {why}")
    html = _template().render(runs=opened, sections=sections, left_out=omissions)
    files.write(page, html.encode())
    return os.fspath(page)


def _one_a_row(runs: Sequence[Run]) -> list[Run]:
    with muted():  # The mean curves give these warnings.
        return [group.first for group in grouped(runs)[:_ROWS_A_SWEEP]]


def _studies(runs: Sequence[Run], every: Sequence[Run], slow: bool) -> Iterator[_Study]:
    first = runs[0]
    confusions = cache(partial(accuracy.confusion, first))
    yield _Study("runs", partial(accuracy.overview, *runs))
    if len(every) > len(runs):
        yield _Study("mean_accuracy", lambda: building.table(*every).curves())
    yield _Study("accuracy", partial(accuracy.accuracy_by_session, *runs))
    yield _Study("base_and_novel", partial(accuracy.base_and_novel, *runs))
    for number, run in enumerate(runs, start=1):
        yield _Study(f"forgetting_{number}", partial(accuracy.forgetting, run))
    yield _Study("confusion", confusions)
    yield _Study("mistakes", lambda: accuracy.commonest_mistakes(confusions()))
    if first.manifest.config["head"] == "fsc":
        for study in (spaces.current_session, spaces.lifelong_share):
            yield _Study(study.__name__, partial(study, first))
    yield _Study("space_view", partial(spaces.space_view, first))
    yield _Study("activation_maps", lambda: patches.activation_maps(*_with_maps(runs)))
    yield _Study("reused_classes", partial(reuse.reused_classes, first))
    yield _Study("primitive_grid", partial(reuse.primitive_grid, first))
    if slow:
        yield _Study("top_patches", partial(patches.top_patches, first))
        yield _Study("replaced_primitives", partial(reuse.replaced_primitives, first))
        yield _Study("set_scores", partial(set_scores.compare_set_scores, first))
    for number, start in enumerate(range(0, len(first.class_names), _CLASSES_A_GALLERY), start=1):
        names = first.class_names[start : start + _CLASSES_A_GALLERY]
        folded = f"Patches of the classes from {names[0]} to {names[-1]}" if start else None
        make = partial(patches.important_patches, first, names)
        yield _Study(f"important_patches_{number}", make, folded)


def _with_maps(runs: Sequence[Run]) -> list[Run]:
    """Those whose maps can be set side by side, or the first, to say why there are none."""
    usable: list[Run] = []
    for run in runs:
        try:
            patches.activation_maps(*usable[:1], run, classes=run.class_names[:1])
        except UserError:
            continue
        usable.append(run)
    return usable or [runs[0]]


def _section(study: _Study, finding: Finding, export: PathLike | None) -> dict[str, Any]:
    table = finding if isinstance(finding, Table) else None
    figure = None if table and not table.chart else plot(finding)
    if export:
        exporting.export(finding, figure, paths.locate(export) / study.name)
    large = table and figure and len(table.rows) * len(table.columns) > _LARGEST_TABLE_SHOWN
    return {
        "study": study,
        "finding": finding,
        "svg": figure and Markup(exporting.as_inline_svg(figure, study.name)),
        "table": None if large else table,
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else text.shown(value),
    )
    return environment.get_template("report.html.jinja")
