"""`fscil plot`."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fscil_jax import analysis
from tests.analysis.support import write_run

LASTS = [60.0, 63.0, 64.0]


@pytest.fixture
def sweep(finished, tmp_path):
    for seed, last in enumerate(LASTS):
        write_run(finished, tmp_path / f"sweep/a{seed}", "comp", seed, 0, last)
        write_run(finished, tmp_path / f"sweep/b{seed}", "_$x^$", seed, 0, last - 20)
    return tmp_path / "sweep"


def test_a_row_is_a_mean_in_its_interval_and_a_published_one_is_dashed(sweep, tmp_path):
    (file := tmp_path / "rivals.csv").write_text("method,0,1,2\nRival,70,60,50\n")
    figure = analysis.plot(analysis.table(sweep, published_from=file, names={"comp": "Ours"}))
    (axes,), (legend,) = figure.axes, figure.legends
    other, ours, rival = axes.lines
    assert ours.get_ydata()[-1] == pytest.approx(np.mean(LASTS))
    x, y = axes.collections[-1].get_paths()[0].vertices.T
    interval = stats.ttest_1samp(LASTS, 0).confidence_interval()
    assert (y[x == 2].min(), y[x == 2].max()) == pytest.approx(tuple(interval))
    assert [line.get_linestyle() for line in axes.lines] == ["-", "-", "--"]
    assert list(rival.get_ydata()) == [70, 60, 50] and ours.get_marker() != other.get_marker()
    assert [text.get_text() for text in legend.texts] == [r"_\$x^\$", "Ours", "Rival (published)"]
    figure.savefig(tmp_path / "own.pdf")
    assert b"/Type3" not in (pdf := (tmp_path / "own.pdf").read_bytes()) and b"/FontFile2" in pdf


def test_many_long_names_stay_inside_a_column(finished, tmp_path, capsys):
    for number in range(14):
        write_run(
            finished, tmp_path / f"{number:02}", f"{number} " + "long " * 15, 0, 0, 50.0 + number
        )
    figure = analysis.plot(tmp_path)
    figure.draw_without_rendering()
    (axes,), legend = figure.axes, figure.legends[0].get_window_extent()
    assert [line.get_ydata()[-1] for line in axes.lines] == list(range(52, 64))
    assert "Of 14 rows, the figure has the 12" in capsys.readouterr().err
    assert figure.get_figwidth() == 3.3 and 0 <= legend.x0 < legend.x1 <= figure.bbox.x1
    assert 0 <= legend.y0 < legend.y1 < axes.bbox.y0 and axes.bbox.height > 1.5 * figure.dpi


def test_the_command_replaces_its_own_figure_and_nothing_else(fscil, sweep, tmp_path):
    for kind, start in (("pdf", b"%PDF"), ("svg", b"<?xml"), ("PNG", b"\x89PNG")):
        file = tmp_path / "new" / f"curves.{kind}"
        for metric in ("novel", "harmonic"):
            fscil("plot", sweep, f"--out={file}", f"--metric={metric}")
        assert file.read_bytes().startswith(start)
    assert "Harmonic mean" in (tmp_path / "new/curves.svg").read_text()
    Image.new("RGB", (4, 4)).save(photo := tmp_path / "photo.png")
    assert "no earlier figure" in fscil("plot", sweep, f"--out={photo}", status=1).err
    assert "ends in .pdf" in fscil("plot", sweep, f"--out={tmp_path / 'a.jpg'}", status=1).err


@pytest.mark.parametrize(("kind", "word"), [("confusion", "predicted class"), ("tsne", "pooled")])
def test_one_runs_figures(fscil, finished, tmp_path, kind, word):
    arguments = "plot", finished, f"--kind={kind}", f"--out={tmp_path / 'figure.svg'}"
    fscil(*arguments)
    assert word in (tmp_path / "figure.svg").read_text()
    assert "none of the flags" in fscil(*arguments, "--metric=base", status=1).err
