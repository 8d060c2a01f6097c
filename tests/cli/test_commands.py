import csv
import io
import json
import subprocess
import sys
from importlib.metadata import version

import pytest

import fscil_jax
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from tests.support import TINY, contents, picture, run, save


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fscil_jax", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--workdir" in done.stdout and "fscil_jax.cli" in imported
    assert not {"jax", "numpy"} & imported


def test_the_version(fscil):
    assert fscil("--version").out == f"fscil-jax {version('fscil-jax')}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["run", "--conf=demo"],
        ["predict", "run", "a.png", "--top=0"],
        ["predict", "run", "a.png", "--config.seed=1"],
        ["table", "run", "--csv", "--latex"],
        ["sweep", "--config=demo", "--shard=2/2"],
    ],
)
def test_a_wrong_flag_exits_with_2(fscil, arguments):
    assert "Usage: fscil" in fscil(*arguments, status=2).err


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [([], []), (["--published"], True), (["--published", "a", "b", "--baseline", "c"], ["a", "b"])],
)
def test_published_takes_any_number_of_names(fscil, monkeypatch, flags, wanted):
    monkeypatch.setattr("fscil_jax.analysis.table", lambda *runs, published, **_: (runs, published))
    assert fscil("table", "run", *flags).out == f"{(('run',), wanted)}\n"


def test_a_finished_run_prints_one_table_with_its_headline_marked(fscil, photos, finished):
    out, err = fscil("run", "--config", TINY, "--config.data.path", photos, f"--workdir={finished}")
    last = json.loads((finished / "results.json").read_text())["summary"]["last_accuracy"]
    assert out.splitlines()[0].split()[:3] == ["session", "classes", "accuracy*"]
    assert out.splitlines()[3].split()[:3] == ["2", "8", f"{last:.2f}"]
    assert "* The headline" in out and "This run is finished" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=dmeo"], "Did you mean 'demo'"),
        (["--config=demo:backbone=resnet21"], "Did you mean 'resnet2"),
        (["--config=demo:epochs=3"], "Unknown recipe key 'epochs'"),
        (["--config=demo", "--config.train=3"], "is a section"),
        (["--config=folder", "--config.backbone.name=resnet20"], "folder:backbone=resnet20"),
        (["--config=demo", "--hosts=2"], "go together"),
        (["--config=mini"], "miniimagenet is missing. It comes from"),
        (["--config=mini", "--config.data.path=absent"], "correct its path"),
    ],
)
def test_a_mistake_is_one_line(fscil, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSCIL_DATA", raising=False)
    out, err = fscil("run", *arguments, status=1)
    assert message in err and len(err.splitlines()) == 1 and not out
    assert not list(tmp_path.iterdir())


def test_add_then_predict(fscil, finished, tmp_path):
    for index in range(4):
        save(picture(11, index, 40), tmp_path / "new" / "=1+1" / f"{index}.PNG")
    query, before = save(picture(11, 50, 40), tmp_path / "query.png"), contents(finished)
    fscil("add", finished, tmp_path / "new", "--out", tmp_path / "more", "--session=0")
    fscil("add", finished, tmp_path / "new" / "=1+1", "--out", tmp_path / "one", "--session=0")
    assert contents(finished) == before

    (entry,) = json.loads(fscil("predict", tmp_path / "more", query, "--json", "--top=3").out)
    scores = sorted(fscil_jax.load(tmp_path / "one").scores(query)[0], reverse=True)
    assert entry["image"] == str(query) and entry["predictions"][0]["class"] == "=1+1"
    assert [guess["score"] for guess in entry["predictions"]] == scores[:3]
    rows = list(
        csv.DictReader(
            io.StringIO(fscil("predict", tmp_path / "more", tmp_path / "new", "--csv").out)
        )
    )
    assert len(rows) == 4 * 5 and rows[0]["class"] == "'=1+1"
    assert fscil("predict", tmp_path / "more", query).out.splitlines()[1].split() == [
        f"{scores[0]:.4f}",
        "=1+1",
    ]
    assert (
        "not empty"
        in fscil("add", finished, tmp_path / "new", "--out", tmp_path / "more", status=1).err
    )


def test_a_comparison_of_unlike_splits_says_so(fscil, photos, finished, tmp_path):
    run(photos, tmp_path / "head", "head=prototype", init_from=str(finished))
    run(photos, tmp_path / "draw", init_from=str(finished), protocol__seed=5)
    assert "splits differ" not in fscil("compare", finished, tmp_path / "head").out
    assert "splits differ" in fscil("compare", finished, tmp_path / "draw").out


@pytest.mark.parametrize(
    ("spec", "size", "drops", "comp"),
    [  # The release's commands: the two loss weights, the two powers, sharpness and scale.
        ("mini", 84, (150, 170, 200), (2, 4, 0.8, 1.1, 64, 16)),
        ("mini:backbone=resnet18", 224, (90, 120, 150), (4, 4, 0.7, 1.2, 16, 16)),
        ("cifar", 32, (70, 80, 150), (2, 4, 0.6, 1.1, 64, 16)),
        ("cifar:backbone=resnet20", 32, (60, 70, 100, 150), (0.5, 1, 0.8, 1.2, 1024, 1)),
        ("cub", 224, (15, 40, 60, 80), (0.01, 0.001, 0.5, 1.2, 4096, 16)),
    ],
)
def test_the_configs_are_the_release_s_recipes(spec, size, drops, comp):
    settings = Settings.of(read_config(spec))
    train, fields = (
        settings.train,
        ("composition_weight", "reuse_weight", "power", "pooled_power", "sharpness", "scale"),
    )
    assert (settings.view.size, train.schedule, train.batch_size) == (size, "milestones", 128)
    assert tuple(round(share * train.epochs) for share in (*train.milestones, 1)) == drops
    assert tuple(getattr(settings.chosen_method, name) for name in fields) == comp
    assert settings.chosen_method.session_reuse_weight == (16 if spec == "cifar" else 0)
