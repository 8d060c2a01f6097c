"""Drawing findings. Figures are made without pyplot, so they need no screen and leave no state."""

import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from fscil_jax.analysis.paper.building import table as paper_table
from fscil_jax.analysis.paper.layouts import PaperTable
from fscil_jax.analysis.run import RunLike
from fscil_jax.analysis.tables import Gallery, Table
from fscil_jax.core.errors import UserError
from fscil_jax.core.text import for_matplotlib
from fscil_jax.learner.explanation import Explanation

_COLUMN, _WIDE = 3.3, 5.4  # Inches: a paper's column, and what is still legible on a phone.
_CELL = 72  # Pixels on the side of a gallery's picture.
_LONGEST_LABEL = 36
# Okabe and Ito's colours, which colour-blind readers tell apart. In greyscale the markers do that.
_COLOURS = "#0072B2", "#E69F00", "#000000", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"
_MARKERS = "os^DvP*X<>ph"


class _Figure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        """With TrueType fonts: publishers refuse matplotlib's default, Type 3."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)


def plot(finding: PaperTable | Table | Gallery | Explanation | RunLike) -> Figure:
    """Draw a paper's table as curves, a study's table or gallery, or an explanation.

    A paper's table gives each row's mean by session, with its spread as a band. Published rows
    are dashed. A run or a sweep stands for its `table`.

    Returns:
        A matplotlib figure, whose `savefig` writes PDF, PNG or SVG, with no Type 3 fonts.
    """
    if isinstance(finding, Explanation):
        return _explanation(finding)
    if isinstance(finding, Gallery):
        return _gallery(finding)
    if not isinstance(finding, Table | PaperTable):
        finding = paper_table(finding)
    if isinstance(finding, PaperTable):
        finding = finding.curves()
    if finding.chart is None:
        raise UserError(f"{finding.title!r} is a table only. Print it, or use to_csv or to_latex.")
    return _CHARTS[finding.chart](finding)


def overlay(
    picture: UInt8[np.ndarray, "H W 3"], heat_map: Float[np.ndarray, "h w"]
) -> UInt8[np.ndarray, "H W 3"]:
    # What every patch has, such as its share of a class token, would hide their differences.
    excess = (heat_map - max(heat_map.min(), 0)).clip(0)
    heat = excess / (excess.max() or 1)
    smooth = Image.fromarray(heat.astype(np.float32)).resize(
        picture.shape[1::-1], Image.Resampling.BILINEAR
    )
    colours = colormaps["inferno"](np.asarray(smooth), bytes=True)[..., :3]
    return np.rint(0.45 * picture + 0.55 * colours).astype(np.uint8)


def _lines(table: Table) -> Figure:
    figure, axes = _canvas(2.2)
    x, *curves = np.array(table.rows, float).T
    colours, markers, open_markers = cycle(_COLOURS), cycle(_MARKERS), cycle(_MARKERS)
    style: dict[str, Any] = {}
    for name, curve in zip(table.columns[1:], curves, strict=True):
        if table.styles.get(name) == "published":
            style = {"color": "0.4", "marker": next(open_markers), "fillstyle": "none"}
            style |= {"linestyle": "--", "linewidth": 0.7, "zorder": 2}
        elif table.styles.get(name) == "companion":
            style |= {"linestyle": ":", "fillstyle": "none"}
        else:
            style = {"color": next(colours), "marker": next(markers), "linewidth": 1.1, "zorder": 3}
        axes.plot(x, curve, markersize=3.5, markeredgewidth=0.6, **style)
        if any(table.bands.get(name, ())):
            half = np.array(table.bands[name], float)
            # With few seeds an interval can pass what a percentage can be.
            low, high = np.maximum(curve - half, curve.clip(max=0)), np.minimum(curve + half, 100)
            axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    if all(isinstance(row[0], int) for row in table.rows):
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.set(xlabel=_capitalised(table.columns[0]), ylabel=_capitalised(table.unit))
    _legend(figure, axes.lines, table.columns[1:])
    return figure


def _bars(table: Table) -> Figure:
    figure = _Figure((_WIDE, 1 + 0.35 * len(table.rows)), layout="constrained")
    names, *measures = zip(*table.rows, strict=True)
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, label, values in zip(panels, table.columns[1:], measures, strict=True):
        axes.bar_label(axes.barh(range(len(names)), values), fmt="%.1f", padding=2, fontsize=8)
        axes.set(xlabel=label, xscale="log" if max(values) > 100 * min(values) > 0 else "linear")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), _labels(names))
    panels[0].invert_yaxis()
    return figure


def _matrix(table: Table) -> Figure:
    figure, axes = _canvas(_COLUMN * 0.85, grid=False)
    values = np.array([row[1:] for row in table.rows], float)
    cells = axes.imshow(values, cmap="Blues", vmin=0, interpolation="none")
    scale = figure.colorbar(cells, shrink=0.7)
    scale.set_label(table.unit, size=8)
    scale.ax.tick_params(labelsize=7)
    ticks = range(0, len(values), -(-len(values) // 15))
    columns = _labels([table.columns[i + 1] for i in ticks], longest=16)
    axes.set_xticks(ticks, columns, rotation=90 if max(map(len, columns)) > 2 else 0)
    axes.set_yticks(ticks, _labels([table.rows[i][0] for i in ticks], longest=16))
    axes.set(xlabel=table.across, ylabel=table.columns[0])
    if len(values) <= 12:
        for y, x in np.argwhere(~np.isnan(values)):
            colour = "white" if values[y, x] > 0.6 * np.nanmax(values) else "black"
            axes.text(x, y, f"{values[y, x]:.0f}", ha="center", va="center", color=colour, size=6)
    return figure


def _points(table: Table) -> Figure:
    spaces, classes = (list(dict.fromkeys(table[name])) for name in ("space", "class"))
    width = _COLUMN if len(spaces) == 1 else _WIDE
    figure = _Figure((width, 0.2 + width / len(spaces)), layout="constrained")
    for axes, space in zip(figure.subplots(1, len(spaces), squeeze=False)[0], spaces, strict=True):
        for name, colour, marker in zip(classes, cycle(_COLOURS), cycle(_MARKERS)):
            places = [row[2:] for row in table.rows if tuple(row[:2]) == (space, name)]
            axes.plot(
                *np.transpose(places), marker, color=colour, markersize=3.5, markeredgewidth=0
            )
        axes.set(xticks=[], yticks=[], box_aspect=1)
        axes.set_title(space, size=8)
    _legend(figure, axes.lines, classes, markerscale=1.4)
    return figure


def _intervals(table: Table) -> Figure:
    settings = table.columns.index("runs")
    names = [", ".join(map(str, row[:settings])) or "all runs" for row in table.rows]
    figure, axes = _canvas(0.9 + 0.3 * len(names))
    measures = table.columns[settings + 1 :: 2]
    marks = [
        axes.errorbar(
            np.array(table[name], float),
            np.arange(len(names)) + 0.17 * (number - (len(measures) - 1) / 2),
            xerr=np.array(table[f"{name} ±"], float),
            fmt=_MARKERS[number],
            color=_COLOURS[number],
            markersize=3,
            linewidth=0.8,
        )
        for number, name in enumerate(measures)
    ]
    axes.set_yticks(range(len(names)), _labels(names, longest=26))
    axes.set(xlabel=table.unit, ylabel="\n".join(table.columns[:settings]))
    axes.set_ylim(len(names) - 0.5, -0.5)
    _legend(figure, marks, measures)
    return figure


def _gallery(gallery: Gallery) -> Figure:
    rows, columns, pitch = len(gallery.rows), len(gallery.columns), _CELL + 4
    sheet = np.full((rows * pitch, columns * pitch, 3), 255, np.uint8)
    for row, column in np.ndindex(rows, columns):
        picture = Image.fromarray(gallery.pictures[row, column])
        blocky = Image.Resampling.NEAREST if picture.width < _CELL else Image.Resampling.LANCZOS
        cell = np.asarray(picture.resize((_CELL, _CELL), blocky))
        if gallery.heat_maps and (heat := gallery.heat_maps[row][column]) is not None:
            cell = overlay(cell, heat)
        sheet[2 + row * pitch :, 2 + column * pitch :][:_CELL, :_CELL] = cell
    inches = min(0.75, _WIDE / columns)
    left, top = (
        0.2 + 0.075 * max(map(len, _labels(names))) for names in (gallery.rows, gallery.columns)
    )
    width, height = left + columns * inches, top + rows * inches
    figure = _Figure((width, height))  # Laid out by hand: a solver takes seconds on so many labels.
    axes = figure.add_axes((left / width, 0, 1 - left / width, 1 - top / height))
    axes.imshow(sheet, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), interpolation="none")
    axes.set_xticks(range(columns), _labels(gallery.columns), rotation=90)
    axes.set_yticks(range(rows), _labels(gallery.rows))
    axes.tick_params(length=0, labelsize=9, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate([] if gallery.values is None else gallery.values):
        plate = {"facecolor": "white", "linewidth": 0, "pad": 0.6, "alpha": 0.85}
        axes.text(column - 0.44, row + 0.43, f"{value:.2f}", size=6, bbox=plate)
    return figure


def _explanation(why: Explanation) -> Figure:
    figure = _Figure((8, 3), layout="constrained")
    plain, heated, bars = figure.subplots(1, 3)
    figure.suptitle(f"{_labels([why.class_name])[0]}: {why.score_name} score {why.score:.4f}")
    large = np.asarray(Image.fromarray(why.picture).resize((448, 448), Image.Resampling.NEAREST))
    for axes, picture in ((plain, large), (heated, overlay(large, why.heat_map))):
        axes.imshow(picture)
        axes.set_axis_off()
    top = np.argsort(-why.primitives, kind="stable")[:8]
    like = ["" if source.weak else f", like {source.class_name}" for source in why.sources]
    like = like or [""] * len(why.primitives)
    if why.linear_primitive is not None:
        like[why.linear_primitive] = " (linear)" + like[why.linear_primitive]
    bars.barh(
        range(len(top)), why.primitives[top], tick_label=_labels([f"#{k}{like[k]}" for k in top])
    )
    bars.set(xlabel="a primitive's contribution", ylim=(7.5, -0.5))
    bars.spines[["top", "right"]].set_visible(False)
    return figure


def _canvas(height: float, *, grid: bool = True) -> tuple[Figure, Axes]:
    figure = _Figure((_COLUMN, height), layout="constrained")
    axes = figure.subplots()
    axes.tick_params(labelsize=7, length=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(8)
    if grid:
        axes.grid(color="0.92", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(figure: Figure, marks: Sequence[Any], names: Sequence[str], **style: Any) -> None:
    """Below the axes, in as many columns as fit. The figure grows to hold it."""
    labels = [textwrap.fill(for_matplotlib(name), 46) for name in names]
    style |= {"loc": "outside lower center", "frameon": False, "fontsize": 7}
    style |= {"columnspacing": 0.8, "handlelength": 1.8, "handletextpad": 0.4, "borderpad": 0.1}
    for columns in range(min(len(labels), 5), 0, -1):
        legend = figure.legend(marks, labels, ncols=columns, **style)
        with warnings.catch_warnings(action="ignore"):  # Saving names any letters that are missing.
            box = legend.get_window_extent()
        if box.width < figure.bbox.width or columns == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)


def _labels(names: Sequence[str], longest: int = _LONGEST_LABEL) -> list[str]:
    half = longest // 2
    short = (n if len(n) <= longest else f"{n[: half - 1]}…{n[-half:]}" for n in names)
    return list(map(for_matplotlib, short))


def _capitalised(label: str) -> str:
    """A symbol, such as `a`, stays as it is."""
    return label[0].upper() + label[1:] if len(label) > 1 else label


_CHARTS = {
    "lines": _lines,
    "bars": _bars,
    "matrix": _matrix,
    "points": _points,
    "intervals": _intervals,
}
