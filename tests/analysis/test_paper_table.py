"""`fscil table`, on run folders whose figures are known."""

import csv
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from fscil_jax import UserError, analysis
from fscil_jax.experiment.sweeps import grids
from tests.support import TINY

LASTS = {"comp": [[60, 62], [65, 65], [70, 66]], "my_own & 100%": [[59, 59], [61, 63], [66, 64]]}


def markdown_rows(table):
    return [" ".join(line.split()) for line in table.to_markdown().splitlines()]


def write_run(source, folder, method, seed, draw, last, **fields):
    manifest, results = (json.loads((source / f"{n}.json").read_text()) for n in ("run", "results"))
    manifest["config"] |= {"method": method, "head": method, "seed": seed}
    for section, values in fields.items():
        manifest["config"][section] |= values
    results["sessions"][-1]["accuracy"] = last
    results["summary"] |= {"last_accuracy": last, "performance_drop": 90 - last}
    results["summary"]["split_hash"] = manifest["split_hash"] = f"{seed}-{draw}"
    folder.mkdir(parents=True)
    for name, contents in (("run", manifest), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


@pytest.fixture
def sweep(finished, tmp_path):
    for number, (method, lasts) in enumerate(LASTS.items()):
        for (seed, draw), last in np.ndenumerate(lasts):
            write_run(
                finished,
                tmp_path / f"sweep/{number}{seed}{draw}",
                method,
                seed,
                draw,
                float(last),
                data={"workers": seed},
            )
    return tmp_path / "sweep"


def test_intervals_are_over_seeds_and_gains_are_paired(fscil, sweep):
    printed = fscil("table", sweep, "--csv", "--baseline=my_own & 100%")
    comp, own = csv.DictReader(io.StringIO(printed.out))
    ours, theirs = (np.mean(lasts, axis=1) for lasts in LASTS.values())
    for column, test in (
        ("2", stats.ttest_1samp(ours, 0)),
        ("Gain", stats.ttest_rel(ours, theirs)),
    ):
        mean, half = float(comp[column]), float(comp[f"{column} interval"])
        assert (mean - half, mean + half) == pytest.approx(tuple(test.confidence_interval()))
    assert (own["Runs"], own["Gain"], printed.err) == ("6", "", "")


def test_the_best_is_bold_and_the_least_drop_is_best(sweep):
    comp, own = markdown_rows(analysis.table(sweep))[2:4]
    assert "**64.67**" in comp and "**25.33**" in comp and "| 62.00 ±" in own and "| 28.00 ±" in own


def test_unlike_rows_are_named_apart_and_warned_of(finished, sweep, tmp_path, capsys):
    other = write_run(finished, tmp_path / "other", "comp", 0, 0, 50.0, view={"size": 32})
    found = analysis.table(sweep, other, baseline="my_own & 100%")
    assert [row.name for row in found.rows[::2]] == ["comp (view.size=16)", "comp (view.size=32)"]
    assert "view.size is 16" in capsys.readouterr().err and "1 of the 1 runs" in found.note
    with pytest.raises(UserError, match="No published curve"):
        analysis.table(sweep, published=True)
    with pytest.raises(UserError, match="neither a run folder nor a sweep"):
        analysis.table(tmp_path / "nothing")


def test_a_difference_in_training_between_methods_is_in_every_layout(fscil, finished, tmp_path):
    for method, epochs in {"clom": 1, "comp": 6, "closer": 6}.items():
        write_run(finished, tmp_path / method, method, 0, 0, 50.0, train={"epochs": epochs})
    said = "train.epochs is 1 for clom and 6 for closer, comp."
    for layout in ([], ["--latex"], ["--markdown"]):
        assert said in fscil("table", tmp_path, *layout).out
    rows = csv.DictReader(io.StringIO(fscil("table", tmp_path, "--csv").out))
    assert [row["Training"] for row in rows] == [f"train.epochs={n}" for n in (1, 6, 6)]
    assert "train.epochs is 1" in fscil("compare", tmp_path / "clom", tmp_path / "comp").out


def restamped(folder, **fields):
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | fields))


def test_seeds_of_a_plug_in_before_and_after_an_edit_are_never_pooled(finished, tmp_path):
    for seed, code in enumerate(("old", "new", "new")):
        folder = write_run(finished, tmp_path / str(seed), "mine", seed, 0, 50.0)
        restamped(folder, plugins={"method mine": code})
    assert [row[:2] for row in analysis.table(tmp_path).rows] == [
        ("mine (code of the method mine=old)", 1),
        ("mine (code of the method mine=new)", 2),
    ]


def test_runs_are_compared_by_their_images_bytes_or_else_by_names(fscil, finished, tmp_path):
    other, old = (shutil.copytree(finished, tmp_path / name) for name in ("other", "old"))
    restamped(other, split_hash="other bytes")
    manifest = json.loads((old / "run.json").read_text())
    by_names = {"split_hash": manifest["names_hash"], "base_hash": manifest["base_names_hash"]}
    restamped(old, format=2, **by_names)
    assert "The splits differ" in fscil("compare", finished, other).out
    assert "The splits differ" not in fscil("compare", finished, old).out


def test_a_table_names_the_small_copy_of_mini_imagenet(finished, tmp_path):
    restamped(shutil.copytree(finished, tmp_path / "run"), image_copy="84 px")
    assert "used the 84 px copy" in analysis.table(tmp_path).note


def test_published_rows_are_marked_and_never_bold(finished, tmp_path):
    folder = write_run(
        finished,
        tmp_path / "run",
        "comp",
        0,
        0,
        50.0,
        data={"name": "cifar100"},
        backbone={"name": "resnet20"},
    )
    manifest, results = (json.loads((folder / f"{n}.json").read_text()) for n in ("run", "results"))
    manifest["sessions"] = [{"class_names": ["a"] * 60}] + [
        {"class_names": ["b"] * 5, "shots": ["x"] * 25}
    ] * 8
    results["sessions"] *= 3
    for name, contents in (("run", manifest), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    row = markdown_rows(analysis.table(folder, published=["comp-fscil"]))[3]
    assert (
        row.startswith("| Comp-FSCIL (published) | - | 76.00 |")
        and "| 51.61 | 62.20 | 24.39 |" in row
    )


@pytest.mark.slow
def test_the_latex_compiles(fscil, sweep, tmp_path):
    assert shutil.which("pdflatex"), "Install LaTeX with booktabs, as .ci/run does."
    (tmp_path / "table.tex").write_text(fscil("table", sweep, "--latex", "--baseline=comp").out)
    page = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    (tmp_path / "page.tex").write_text(page)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, check=True, capture_output=True
    )
    assert (tmp_path / "page.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("train.milestones=(0.4, 0.7),[0.5],()", [(0.4, 0.7), (0.5,), ()]),
        ("protocol.ways=(3,1),(2,2)", [(3, 1), (2, 2)]),
    ],
)
def test_an_axis_takes_tuples(axis, expected):
    cells = grids.make_cells(
        TINY, grids.parse_axes([axis]), {"protocol.way": None, "train.schedule": "milestones"}, 1, 1
    )
    section, field = axis.partition("=")[0].split(".")
    assert [getattr(getattr(cell.settings, section), field) for cell in cells] == expected
