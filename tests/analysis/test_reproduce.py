import csv
import json

import pytest

from fscil_jax.analysis import references
from fscil_jax.config.checks import check_trains
from fscil_jax.config.settings import Settings
from fscil_jax.core.registry import REGISTRY
from fscil_jax.core.resources import RESULTS, read_table
from fscil_jax.experiment import sharing
from fscil_jax.experiment.sweeps.grids import read_settings
from tests.support import TINY, contents

ROWS = references.references()
BENCHMARKS = "cifar100", "cub200", "mini_imagenet"
FACT = "cifar100/resnet20/FACT"  # It ends at 52.10.


@pytest.fixture(scope="module")
def settings() -> dict[str, Settings]:
    return {name: read_settings(row.config, row.fields) for name, row in ROWS.items()}


@pytest.fixture
def stored(monkeypatch, tmp_path, finished):
    """Stores rows in place of the shipped ones. They take the base session of `finished`."""
    columns = read_table(RESULTS / "accuracy.csv")[0].keys()
    (folder := tmp_path / "results").mkdir()
    (folder / "times.csv").touch()
    monkeypatch.setattr(references, "RESULTS", folder)
    monkeypatch.chdir(tmp_path)

    def store(**rows):
        with (folder / "accuracy.csv").open("w", newline="") as file:
            (writer := csv.DictWriter(file, columns)).writeheader()
            for name, row in rows.items():
                command = f"fscil run --config={TINY} --config.data.path=stripes"
                command += f" --config.init_from={finished} {row.pop('flags', '')}"
                writer.writerow({"name": name, "command": command, "estimated_minutes": 1} | row)

    return store


def last(folder):
    return json.loads((folder / "results.json").read_text())["summary"]["last_accuracy"]


def lines(printed):
    return {line.split()[0]: line.split()[1:] for line in printed.out.splitlines()}


def test_every_row_could_train_or_take_its_base_session(settings):
    for name, row in ROWS.items():
        if row.earlier:
            donor = settings[row.earlier]
            assert not sharing.compare(settings[name], donor).refusal, name
            assert ROWS[row.earlier].draws == 1
        elif not settings[name].init_from:
            check_trains(settings[name])


def test_the_rows_cover_every_method_and_both_of_ours_on_each_benchmark(settings):
    assert REGISTRY.parts("method").keys() == {one.method for one in settings.values()}
    pairs = {(one.method, one.data.name) for one in settings.values()}
    assert {(method, data) for method in ("comp", "comp_plus") for data in BENCHMARKS} <= pairs


def test_every_row_with_a_figure_would_fail_by_guessing():
    for row in ROWS.values():
        if row.stored or row.published:
            assert row.tolerance <= 3 and row.bounds[0] > 1, row.name


def test_the_list_marks_what_never_ran_and_puts_it_first(fscil, stored):
    stored(
        old={"last": 40, "tolerance": 1, "hardware": "CPU", "published": FACT},
        other={"last": 40},
        new={"tolerance": 2, "published": FACT, "flags": "--config.backbone.weights=a.pth"},
        next={"flags": "--config.init_from=runs/reproduce/new"},
    )
    _, _, *listed, _ = fscil("reproduce", "--list").out.splitlines()
    assert [" ".join(line.split()) for line in listed] == [
        "new stripes, a.pth never run about 1 min on H100 - 52.10 50.10 or more -",
        "next stripes never run about 1 min on H100 - - - new",
        "old stripes CPU about 1 min on H100 40.00 52.10 39.00 to 41.00 -",
    ]


@pytest.mark.slow
def test_rows_run_after_those_they_need_resume_and_are_held_to_their_figures(
    fscil, stored, finished, photos, tmp_path, monkeypatch
):
    figure, data, root = round(last(finished), 2), f"--data=stripes={photos}", tmp_path / "rows"
    later = {"flags": "--config.init_from=runs/reproduce/base --draws=2 --config.name=$(touch~x);"}
    stored(base={"last": figure - 0.5, "tolerance": 0.5}, later=later)
    found = lines(fscil("reproduce", "l*", data, f"--workdir={root}"))
    draws = [last(folder) for folder in (root / "later").iterdir()]
    assert (found["base"][0], found["base"][-1]) == (f"{figure:.2f}", "ok")
    assert found["later"] == [f"{sum(draws) / 2:.2f}", "-", "-", "-", "not", "checked"]
    manifest = json.loads((root / "later/seed=0,draw=0/run.json").read_text())
    assert manifest["config"]["init_from"] == str(root / "base")
    assert manifest["config"]["name"] == "$(touch~x);"

    before = contents(root)
    papers = {"low": {"last": figure - 9}, "high": {"last": figure + 0.6}}
    monkeypatch.setattr(references, "published_figures", lambda: papers)
    for row, status in (
        ({"last": figure - 0.6}, 1),
        ({"last": figure + 0.6}, 1),
        ({"published": "low;high"}, 0),
        ({"published": "high"}, 1),
    ):
        stored(base=row | {"tolerance": 0.5, "note": "It lacks mixup."})
        printed = fscil("reproduce", data, f"--workdir={root}", status=status)
        assert lines(printed)["base"][-1] == ("OUTSIDE" if status else "ok")
        assert ("It lacks mixup." in printed.err) == bool(status)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ("--config.data.path=absent", [], "--data=absent=PATH"),
        ("--config.init_from=None --config.backbone.weights=a.pth", [], "--data=a.pth=PATH"),
        (
            "--config.init_from=runs/reproduce/first --config.novel_data.path=more",
            [],
            "--data=more=PATH",
        ),
        ("", ["--data=stripe=x"], "Did you mean 'stripes'"),
        ("", ["secnod"], "Did you mean 'second'"),
    ],
)
def test_what_is_missing_is_refused_before_any_row_runs(
    fscil, stored, photos, tmp_path, flags, arguments, message
):
    stored(first={}, second={"flags": flags})
    assert message in fscil("reproduce", f"--data=stripes={photos}", *arguments, status=1).err
    assert not (tmp_path / "runs").exists()
