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
from tests.analysis.support import posing_as, restamped, write_run
from tests.support import TINY

LASTS = {"comp": [[60, 62], [65, 65], [70, 66]], "my_own & 100%": [[59, 59], [61, 63], [66, 64]]}


def markdown_rows(table):
    return [" ".join(line.split()) for line in table.to_markdown().splitlines()]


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
    assert "view.size is 16" in capsys.readouterr().err and "rests on 1 of 6 pairs" in found.note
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


def test_seeds_of_a_plug_in_before_and_after_an_edit_are_never_pooled(finished, tmp_path):
    for seed, code in enumerate(("old", "new", "new")):
        folder = write_run(finished, tmp_path / str(seed), "mine", seed, 0, 50.0)
        restamped(folder, plugins={"method mine": code})
    assert [row[:2] for row in analysis.table(tmp_path).rows] == [
        ("mine (code of the method mine=old)", 1),
        ("mine (code of the method mine=new)", 2),
    ]


def test_without_a_base_session_draws_are_pooled_and_data_sets_are_not(finished, tmp_path):
    for draw, place in enumerate(("birds", "birds", "cars")):
        fields = {"data": {"path": None, "train_path": place}, "protocol": {"base_classes": 0}}
        folder = write_run(finished, tmp_path / str(draw), "comp", draw, draw, 50.0, **fields)
        restamped(folder, base_hash=str(draw))
    assert [row[:2] for row in analysis.table(tmp_path).rows] == [
        ("comp (base images=birds)", 2),
        ("comp (base images=cars)", 1),
    ]


def test_a_run_from_before_novel_data_is_pooled_with_later_ones(finished, tmp_path):
    for seed in range(2):
        folder = write_run(finished, tmp_path / str(seed), "comp", seed, 0, 50.0)
    config = json.loads((folder / "run.json").read_text())["config"]
    del config["novel_data"]
    restamped(folder, config=config)
    assert [row[:2] for row in analysis.table(tmp_path).rows] == [("comp", 2)]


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


def test_the_standard_deviation_is_over_seeds(fscil, sweep):
    comp, _ = csv.DictReader(io.StringIO(fscil("table", sweep, "--csv", "--spread=std").out))
    assert float(comp["2 std"]) == pytest.approx(np.std([61, 65, 68], ddof=1))
    assert "the standard deviation over 3 seeds" in analysis.table(sweep, spread="std").note
    assert "±" not in fscil("table", sweep, "--spread=none").out


def test_any_metric_by_session(finished):
    results = json.loads((finished / "results.json").read_text())
    for metric, key in {"novel": "novel_accuracy", "harmonic": "harmonic_mean"}.items():
        found = analysis.table(finished, metric=metric)
        curve = [session[key] for session in results["sessions"][1:]]
        assert found.columns == ["1", "2", "Average"]
        assert [mean for mean, _ in found.rows[0].cells] == pytest.approx([*curve, np.mean(curve)])
    (row,) = analysis.table(finished, metric="forgetting").rows
    (first,), (second, _), _ = results["summary"]["accuracy_matrix"]
    assert [mean for mean, _ in row.cells[:2]] == [first - second, results["summary"]["forgetting"]]


def test_an_earlier_session_is_never_pooled_with_whole_runs(finished):
    early, whole = analysis.table(analysis.Run(finished, session=1), finished).rows
    (first, _), (second, _), missing, (average, _), (drop, _), _ = early.cells
    assert (missing, average, drop) == (None, pytest.approx((first + second) / 2), first - second)
    assert (early.name, whole.name) == ("comp (last session=1)", "comp (last session=2)")


@pytest.fixture
def ablated(finished, tmp_path):
    write_run(finished, tmp_path / "ablated/0", "prototype", 0, 0, 50.0)
    manifest = json.loads((tmp_path / "ablated/0/run.json").read_text())
    del manifest["config"]["comp"]
    restamped(tmp_path / "ablated/0", **manifest)
    for number, (reuse, power) in enumerate([(0.0, 0.5), (2.0, 0.5), (2.0, 0.8)], start=1):
        fields = {"reuse_weight": reuse, "session_reuse_weight": 3 * reuse, "power": power}
        write_run(
            finished, tmp_path / f"ablated/{number}", "comp", 0, 0, 50.0 + number, comp=fields
        )
    return tmp_path / "ablated"


def test_an_ablation_ticks_what_is_on_and_gives_other_values(fscil, ablated):
    names = "--name=comp.reuse_weight=Reuse", "--name=comp.session_reuse_weight=Reuse"
    lines = fscil("table", ablated, "--ablation", "--markdown", *names, "--name=comp=Ours").out
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:6]] for line in lines.split("\n"))
    assert head == ["Method", "power", "Reuse", "First", "Last"]
    assert [row[:3] + row[4:] for row in rows[:4]] == [
        ["prototype", "", "", "50.00"],
        ["Ours", "0.5", "", "51.00"],
        ["Ours", "0.5", "✓", "52.00"],
        ["Ours", "0.8", "✓", "**53.00**"],
    ]
    found = analysis.table(ablated, ablation="comp.composition_weight")
    assert [labels["composition_weight"] for labels in found.labels] == ["", "✓", "✓", "✓"]
    with pytest.raises(UserError, match="both named 'x'"):
        analysis.table(ablated, ablation=True, names={"comp.power": "x", "comp.reuse_weight": "x"})


def test_an_ablations_fields_may_have_commas_and_precede_a_path(fscil, ablated):
    spaced = fscil("table", ablated, "--ablation", "comp.power", "comp.reuse_weight").out
    assert fscil("table", "--ablation", "comp.power,comp.reuse_weight", ablated).out == spaced


def test_rows_follow_their_numbers_and_then_the_given_names(finished, tmp_path):
    for epochs in (10, 2, 1):
        folder = tmp_path / f"method=comp,train.epochs={epochs}"
        write_run(finished, folder, "comp", 0, 0, 50.0, train={"epochs": epochs})
    for method in ("clom", "mine"):
        write_run(finished, tmp_path / f"method={method}", method, 0, 0, 50.0)
    comps = [f"comp (train.epochs={epochs})" for epochs in (1, 2, 10)]
    assert [row.name for row in analysis.table(tmp_path).rows] == ["clom", *comps, "mine"]
    named = analysis.table(tmp_path, names={"mine": "A", "clom": "B"})
    assert [row.name for row in named.rows] == [*comps, "A", "B"]


def test_a_display_name_hides_no_difference(fscil, ablated):
    row = "comp (comp.power=0.5, comp.reuse_weight=0.0, comp.session_reuse_weight=0.0)"
    printed = fscil("table", ablated, f"--name={row}=No reuse, x=1", "--baseline=No reuse, x=1")
    assert "trained differently" not in analysis.table(ablated).note
    assert "comp.reuse_weight is 2.0 for" in printed.out and "0.0 for No reuse, x=1" in printed.out
    assert "over No reuse, x=1 with the same seed" in printed.out


def test_a_methods_name_stands_for_its_only_head_too(finished, tmp_path):
    folder = write_run(finished, tmp_path / "run", "mine", 0, 0, 50.0)
    config = json.loads((folder / "run.json").read_text())["config"]
    restamped(folder, config=config | {"head": "prototype"})
    assert analysis.table(folder).rows[0].name == "mine+prototype"
    assert analysis.table(folder, names={"mine": "Ours"}).rows[0].name == "Ours"


def test_a_backbone_stands_for_its_recipes_fields(finished, tmp_path):
    runs = [
        posing_as(f"cifar:backbone={name}", {}, finished, tmp_path / name)
        for name in ("resnet12", "resnet20")
    ]
    found = analysis.table(*runs)
    assert found.rows[1].name == "comp (backbone.name=resnet20)"
    assert "comp.power is 0.6 for comp (backbone.name=resnet12) and 0.8" in found.note


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric=novle"], "Did you mean 'novel'"),
        (["--name=cmop=x"], "Did you mean 'comp'"),
        (["--name=comp=x", "--name=my_own & 100%=x"], "2 rows would be named 'x'"),
        (["--ablation"], "nothing to tick"),
        (["--ablation", "comp.powr"], "Did you mean 'comp.power'"),
        (["--ablation", "reuse_weight"], "'comp.reuse_weight'"),
        (["--cost", "--baseline=comp"], "costs has no"),
        (["--metric=base", "--published"], "accuracy alone"),
    ],
)
def test_mistakes_are_named(fscil, sweep, flags, message):
    assert message in fscil("table", sweep, *flags, status=1).err


def test_latex_shows_its_caveats_outside_comments(finished, sweep, tmp_path):
    other = write_run(finished, tmp_path / "other", "clom", 0, 0, 50.0, train={"epochs": 1})
    lines = analysis.table(sweep, other).to_latex().splitlines()
    printed = " ".join(line for line in lines if not line.startswith("%"))
    assert "The splits differ" in printed and "and 1 for clom" in printed and printed.isascii()


@pytest.mark.slow
def test_the_latex_compiles_and_fits_two_columns(fscil, finished, sweep, ablated, tmp_path):
    assert shutil.which("pdflatex"), "Install LaTeX with booktabs, as .ci/run does."
    cub = posing_as("cub", {}, finished, tmp_path / "cub").folder
    tables = {
        "wide": [cub, "--published"],
        "main": [sweep, "--baseline=comp", "--name=comp=\N{GREEK SMALL LETTER LAMDA}_1 [#]"],
        "ablation": [ablated, "--ablation"],
        "cost": [finished, "--cost"],
    }
    for name, arguments in tables.items():
        (tmp_path / f"{name}.tex").write_text(fscil("table", *arguments, "--latex").out)
    (tmp_path / "study.tex").write_text(analysis.forgetting(finished).to_latex())
    floats = r"\begin{table*}\input{wide}\end{table*}\begin{table}\input{main}\end{table}"
    plain = r"\input{ablation}\par\input{cost}\par\input{study}"
    scaled = r"\par\noindent\resizebox{\linewidth}{!}{\input{main}}"
    for packages, body in (
        ("booktabs", floats + plain),
        ("booktabs,graphicx", floats + plain + scaled),
    ):
        (tmp_path / "page.tex").write_text(
            rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}"
            rf"\begin{{document}}{body}\end{{document}}"
        )
        command = ["pdflatex", "-halt-on-error", "page"]
        log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
        assert (b"Overfull \\hbox" in log) == ("graphicx" not in packages)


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
