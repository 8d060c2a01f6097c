"""What users have done to other libraries. Each works, or ends in one message."""

import csv
import errno
import gc
import json
import os
import shutil
import signal
import tempfile
import time

import numpy as np
import pytest
from PIL import Image

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.analysis.tables import Table
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.cache import RowCache
from fscil_jax.experiment.identity import folder_for
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import signals
from tests.support import TINY, picture, run, save


@pytest.fixture
def untidy(photos, tmp_path):
    """With a copy of a training image among the test ones, and a session that has none."""
    root = shutil.copytree(photos, tmp_path / "photos")
    shutil.copy(root / "train/class 0/0.png", root / "test/class 0/copy.png")
    for label in (3, 4, 5):
        shutil.rmtree(root / f"test/class {label}")
    return root


def test_the_data_command(fscil, untidy, tmp_path):
    (untidy / "train/class 1/empty.png").touch()
    (untidy / "train/class 2/text.png").write_text("not a picture")
    out = fscil(
        "data", untidy, f"--config={TINY}", f"--sheet={tmp_path / 'sheet.png'}", status=1
    ).out
    assert out.splitlines()[1].split() == ["0", "class", "0", "7", "4"]
    for said in (
        "class folders, testing on test; 8 classes; 66 training and 16 test",
        "2 x 2-way 3-shot",
        "empty.png",
        "test/class 0/copy.png is train/class 0/0.png",
    ):
        assert said in out
    assert "text.png" not in out and "text.png" in fscil("data", untidy, "--open", status=1).out
    corner = Image.open(tmp_path / "sheet.png").crop((0, 14, 78, 92))
    np.testing.assert_array_equal(corner, Image.fromarray(picture(0, 1)).resize((78, 78)))


@pytest.mark.slow
def test_a_run_leaves_out_copies_and_learns_classes_without_test_images(untidy, tmp_path, capsys):
    results = run(untidy, tmp_path / "run", "head=prototype", train__epochs=0)
    err = capsys.readouterr().err
    assert "left out of training: 1." in err and "no test image: 3 (class 3" in err
    assert "Data: class folders" in err and len(fscil_jax.load(tmp_path / "run").class_names) == 8
    assert [session["test_images"] for session in results["sessions"]] == [10, 10, 16]
    first, _, last = results["summary"]["accuracy_matrix"]
    assert last[1] is None and results["summary"]["forgetting"] >= first[0] - last[0]
    assert analysis.report(tmp_path / "run").endswith("report.html")


def test_a_bad_image_costs_only_itself_and_names_stay_intact_and_inert(fscil, finished, tmp_path):
    good = [save(picture(0, 0), tmp_path / name) for name in ("a\u200cb.png", "c\u3000d.png")]
    for name in ("b.png", "\x1b[31me.jpg"):
        (tmp_path / name).touch()
    out, err = fscil(
        "predict", finished, tmp_path, tmp_path / "gone.png", "--csv", "--top=1", status=1
    )
    assert [row["image"] for row in csv.DictReader(out.splitlines())] == list(map(str, good))
    assert all(name in err for name in ("b.png", r"\x1b[31me.jpg", "gone.png", "3 of 5"))
    assert "\x1b" not in err


def test_latex_says_when_it_needs_another_engine():
    plain, polish = (
        Table(title="", note="", columns=[name], rows=[]).to_latex() for name in ("gull", "gęś")
    )
    assert plain.startswith(r"\begin") and polish.startswith("% These names need XeLaTeX")


def test_add_learns_a_folder_with_a_folder_inside_and_survives_a_kill(
    fscil, finished, tmp_path, monkeypatch
):
    for name in ("1.png", "more/2.png"):
        save(picture(20, 0), tmp_path / "new/finch" / name)
    killed = tmp_path / "killed"

    def copy_and_go_on(self, manifest, write=RunFolder.write_manifest):
        shutil.copytree(self.path, killed)  # What kill -9 would leave.
        write(self, manifest)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_manifest", copy_and_go_on)
        assert (
            "finch (2)"
            in fscil("add", finished, tmp_path / "new/finch", "--out", tmp_path / "one").err
        )
    assert "finch (2)" in fscil("add", finished, tmp_path / "new", "--out", killed).err
    assert fscil_jax.load(killed).class_names[8:] == ["finch"]
    assert "not empty" in fscil("add", finished, tmp_path / "new", "--out", killed, status=1).err


def test_sigterm_inside_a_callback_of_the_collector_still_stops(monkeypatch):
    def terminate(phase, _):
        gc.callbacks.remove(terminate)
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(signals.Stopped), signals.immediate():
        gc.callbacks.append(terminate)
        gc.collect()
        for _ in range(1000):  # Another thread may take the signal, which ends no sleep here.
            time.sleep(0.01)


@pytest.mark.parametrize(
    "typed", ["autoaugment,cutout", "('autoaugment', 'cutout')", '["autoaugment", "cutout",]']
)
def test_a_list_of_names_may_be_typed_with_or_without_quotes(typed):
    settings = Settings.of(read_config("demo", {"view.transforms": typed}))
    assert settings.view.transforms == ("autoaugment", "cutout")


def test_a_config_may_be_a_run_json_or_yaml(finished, tmp_path):
    assert fscil_jax.run(finished / "run.json", finished) == json.loads(
        (finished / "results.json").read_text()
    )
    (tmp_path / "mine.yaml").write_text(
        "method: prototype\ntrain:\n  learning_rate: 1e-3\n  milestones: [0.5]"
    )
    settings = Settings.of(read_config(tmp_path / "mine.yaml"))
    assert (settings.name, settings.train.learning_rate, settings.train.milestones) == (
        "mine",
        0.001,
        (0.5,),
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "\ndef get_config(:", "a.py, line 2: SyntaxError"),
        ("a.py", "def get_config():\n    return confg", "a.py, line 2: NameError"),
        ("a.yaml", "train:\n  epocs: 3", "Did you mean 'train.epochs'"),
        ("a.yaml", "a: !!python/name:os.system", "could not determine a constructor"),
        ("a.json", "[]", "must hold sections"),
        ("a.json", "{", "JSONDecodeError"),
    ],
)
def test_a_broken_config(fscil, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in fscil("run", f"--config={tmp_path / name}", status=1).err


@pytest.mark.parametrize("wrong", [[], {}, None, "text"])
@pytest.mark.parametrize(
    ("file", "key"),
    [("run.json", key) for key in (None, "config", "architecture", "sessions")]
    + [("results.json", key) for key in (None, "summary", "sessions")]
    + [("checkpoints/session_02/checksums.json", None)],
)
def test_json_of_the_wrong_shape(fscil, finished, photos, tmp_path, file, key, wrong):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | {key: wrong} if key else wrong)
    )
    command = (
        ["compare", folder] if file == "results.json" else ["predict", folder, photos / "test"]
    )
    assert "damaged" in fscil(*command, status=1).err


def test_wrong_types_in_python(finished):
    with pytest.raises(UserError, match="not NoneType"):
        fscil_jax.load(finished).scores(None)
    with pytest.raises(UserError, match="not NoneType"):
        fscil_jax.run(None)


def no_room(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_tmpdir_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b", buffering=0))  # noqa: PTH123, SIM115
    with pytest.raises(UserError, match=f"{tempfile.gettempdir()}: No space .* set TMPDIR"):
        RowCache(0).store([np.zeros((2, 2))], 2)


def test_a_place_that_cannot_be_written_is_named_before_the_work(
    fscil, finished, photos, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setattr("fscil_jax.learner.model.Model.__init__", None)
    image, out = photos / "test/class 0/0.png", f"--out={tmp_path}/file/new.png"
    for command in (
        ["add", finished, image.parent],
        ["explain", finished, image],
        ["prepare", photos],
    ):
        assert f"Cannot write {tmp_path}/file/new.png" in fscil(*command, out, status=1).err


def test_preparing_on_a_full_disk_and_a_truncated_shard(fscil, photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("array_record.python.array_record_module.ArrayRecordWriter", no_room)
        assert (
            "If the disk is full"
            in fscil("prepare", photos, f"--out={tmp_path / 'a'}", status=1).err
        )
    fscil("prepare", photos, f"--out={tmp_path / 'a'}")
    shard = next(tmp_path.glob("a/*train*"))
    os.truncate(shard, shard.stat().st_size // 2)
    assert "damaged or incomplete" in fscil("data", tmp_path / "a", status=1).err


def test_a_head_and_a_method_of_one_name_get_two_folders(
    photos, finished, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    fields = {"protocol__sessions": 0}
    run(photos, None, "head=prototype", init_from=f"{finished}/", **fields)
    run(photos, None, "head=prototype", init_from=os.path.relpath(finished), **fields)
    assert "This run is finished" in capsys.readouterr().err
    assert os.listdir("runs") == ["tiny-prototype"]
    other = folder_for(Settings.of(read_config(f"{TINY}:method=prototype")))
    assert other.path.name == "tiny-prototype-method-prototype-head-prototype"


def test_the_method_as_a_flag_trains_as_the_recipe_key_does():
    by_flag, by_key = (
        read_config("folder", {"method": "finetune"}),
        read_config("folder:method=finetune"),
    )
    assert (
        Settings.of(by_flag).differences(Settings.of(by_key)) == {} and by_flag.train.epochs == 20
    )
