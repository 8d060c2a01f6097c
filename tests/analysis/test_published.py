"""Other people's figures: the shipped ones, and a user's own file."""

import csv
import io

import pytest

from fscil_jax import UserError, analysis
from fscil_jax.core.registry import REGISTRY
from fscil_jax.core.resources import THIRD_PARTY
from tests.analysis.support import posing_as


@pytest.mark.parametrize(
    ("spec", "last"),
    [("cifar_cpu", 51.61), ("cifar", 59.05), ("mini", 60.61), ("cub:backbone=swin_tiny", 72.8)],
)
def test_published_curves_follow_the_benchmark_and_backbone(finished, tmp_path, spec, last):
    table = analysis.accuracy_by_session(posing_as(spec, {}, finished, tmp_path / "run"))
    assert table["published: Comp-FSCIL"][-1] == last
    assert "not measured here" in table.note


@pytest.mark.parametrize(
    ("spec", "fields", "shot", "cause"),
    [
        ("demo", {}, 5, "data"),
        ("cifar:backbone=resnet18_imagenet", {}, 5, "backbone"),
        ("cub", {"backbone.frozen": True}, 5, "backbone"),
        ("cifar", {"protocol.sessions": 4}, 5, "protocol"),
        ("cifar", {}, 1, "protocol"),
        ("cifar", {"data.test_per_class": 30}, 5, "data is reduced"),
    ],
)
def test_no_published_curve_where_none_is_comparable(finished, tmp_path, spec, fields, shot, cause):
    table = analysis.accuracy_by_session(posing_as(spec, fields, finished, tmp_path / "run", shot))
    assert table.columns == ["session", "run"]
    assert f"its {cause}" in table.note


def test_shipped_rows_are_marked_and_never_bold(finished, tmp_path):
    run = posing_as("cifar_cpu", {}, finished, tmp_path / "run")
    found = analysis.table(run, published=["comp-fscil", "fact", "MoTiC"])
    whole, ends, last = (" ".join(line.split()) for line in found.to_markdown().splitlines()[3:6])
    assert whole.startswith("| Comp-FSCIL (published) | - | 76.00 |")
    assert whole.endswith("| 51.61 | 62.20 | 24.39 | - |")
    assert ends == "| FACT (published)† | - | 74.60 |" + " - |" * 7 + " 52.10 | - | 22.50 | - |"
    assert last == "| MoTiC (published) |" + " - |" * 9 + " 54.55 | - | - | - |"
    assert "Comp-FSCIL: Zou et al. 2024" in found.note and "† marks second-hand" in found.note
    assert "three epochs" not in str(analysis.table(run, published=True))


def test_a_pretrained_transformer_has_its_own_rows(finished, tmp_path):
    run = posing_as("cifar:method=asp", {}, finished, tmp_path / "run")
    assert analysis.table(run, published="sec_prompt").rows[1].cells[8] == (87.02, None)


def test_every_method_has_a_shipped_row_with_its_source():
    with (THIRD_PARTY / "published.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len({(row["data"], row["backbone"], row["method"]) for row in rows}) == len(rows)
    assert all(
        row["source"] and bool(row["last"]) != bool(row["accuracy_by_session"]) for row in rows
    )
    # The first is this library's own, and we have no figure that we could check for the others.
    without = {"comp_plus", "teen", "fecam", "ranpac"}
    assert REGISTRY.parts("method").keys() - {row["ours"] for row in rows} <= without


def own_rows(run, folder, contents, encoding="utf-8", **options):
    (file := folder / "rivals.csv").write_bytes(contents.encode(encoding))
    rows = analysis.table(run, published_from=file, **options).rows[1:]
    return {row.name: [cell and cell[0] for cell in row.cells[:3]] for row in rows}


@pytest.mark.parametrize(
    ("contents", "encoding"),
    [
        ("method,0,1,2\nÉté,70.5,,50\n", "utf-8"),
        ("Method;Session 1;Session 2;Session 3;Avg\r\nÉté;70,5;n/a;50;60,25\r\n;;;;\r\n", "cp1252"),
        ("Table 2\n\nModel\tS2\tS0\tS1\nÉté\t50.0 ± 0.3\t70.5%\t-\nFrom a paper.\n", "utf-16"),
        ("Method,Accuracy by session,,,PD\n,0,1,2,\nÉté,70.5,,50†,20.5\n", "utf-8-sig"),
        (",0,1,2\nÉté,70.5,,50.0\n", "utf-8"),
        ("Method,Base,1,2\nÉté,70.5,,50\n", "utf-8"),
        ("name, first, last (%)\nÉté, 70.5, 50\n", "utf-8"),
        ("method,metric,0,1,2\nÉté,,70.5,,50\nÉté,harmonic mean,,30,20\n", "utf-8"),
    ],
)
def test_a_users_file_as_people_save_it(finished, tmp_path, contents, encoding):
    assert own_rows(finished, tmp_path, contents, encoding) == {"Été": [70.5, None, 50]}


def test_a_users_file_may_be_an_earlier_table_or_of_another_metric(finished, tmp_path):
    ours = analysis.table(finished)
    assert own_rows(finished, tmp_path, ours.to_csv())["comp"] == ours.rows[0].numbers[:6:2]
    contents = "method,metric,0,1,2\nA,,70,60,50\nA,harmonic,,30,20\n"
    assert own_rows(finished, tmp_path, contents, metric="harmonic") == {"A": [30, 20, None]}


def test_a_users_rows_are_of_the_runs_benchmark_and_replace_shipped_ones(fscil, finished, tmp_path):
    run = posing_as("cifar_cpu", {}, finished, tmp_path / "run")
    (file := tmp_path / "rivals.csv").write_text(
        "Dataset,Method,Last,Source\nCIFAR-100,CEC,49,=mine\nminiImageNet,CEC,47,\nCIFAR-10,B,9,\n"
    )
    printed = fscil("table", run.folder, "--csv", f"--published-from={file}", "--published", "cec")
    _, row = csv.DictReader(io.StringIO(printed.out))
    assert (row["Method"], row["8"], row["Reference"]) == ("CEC", "49.0", "'=mine")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("A,70,60,50\n", "needs a header"),
        ("method,1,2\nA,60,50\n", "has 2 sessions, and the runs have 3"),
        ("method,0,1,2\nA,0.7,0.6,0.5\n", "Write percentages"),
        ("method,0,1,2\nA,70,6O,50\n", "Line 2 .* '6O', which is not a percentage"),
        ("method,0,1,2\nA,70,5,60,5,50,5\n", "more cells than the header"),
        ("method,0,1,2\nA,70,60,50\nA,71,61,51\n", "Line 3 .* no other line has"),
        ("method,0,1,2\n", "no row with figures"),
    ],
)
def test_an_ambiguous_file_is_refused(finished, tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        own_rows(finished, tmp_path, contents)
