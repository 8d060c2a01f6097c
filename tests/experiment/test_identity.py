"""A folder holds one run: one config, one code and one set of images."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.code_identity import code_hash
from fscil_jax.experiment.resolving import resolve
from fscil_jax.experiment.sweeps import grids
from fscil_jax.experiment.sweeps.jobs import plan_jobs
from fscil_jax.storage.run_folder import RunFolder
from tests.support import FIXTURES, TINY, contents, picture, run, save

HEAD = """
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.plugins import register

class Mine(PrototypeHead):
    def scores(self, head, features):
        from beside import FACTOR
        return {name: FACTOR * x for name, x in super().scores(head, features).items()}

register("mine", Mine)
"""


def resolved(photos, folder, keys="", **fields):
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    config = read_config(f"{TINY}:{keys}", {"data.path": str(photos)} | fields)
    return resolve(Settings.of(config), RunFolder(folder), LastUsed())


@pytest.fixture
def stopped(finished, tmp_path):
    """As a kill after the base session leaves it."""
    folder = shutil.copytree(finished, tmp_path / "it's: stopped")
    (folder / "results.json").unlink()
    for session in (1, 2):
        shutil.rmtree(folder / f"checkpoints/session_0{session}")
    return folder


def test_a_change_to_any_image_in_use_is_refused(photos, finished, stopped, tmp_path):
    shots = json.loads((finished / "run.json").read_text())["sessions"][2]["shots"]
    others = [*photos.glob("test/*/*"), *photos.glob("train/class [0-3]/*")]
    rng = np.random.default_rng(0)
    names = [shots[-1], *(file.relative_to(photos) for file in rng.choice(sorted(others), 6))]
    hashes = {json.loads((finished / "run.json").read_text())["split_hash"]}
    for number, name in enumerate(names):
        data = shutil.copytree(photos, tmp_path / str(number))
        save(picture(30, number), data / name)
        with pytest.raises(UserError, match=r"same names .* other contents"):
            run(data, stopped)
        hashes.add(resolved(data, tmp_path / "new").new_manifest(LastUsed()).split_hash)
    assert len(hashes) == 1 + len(names)


def test_a_refusal_gives_the_command_that_resumes(fscil, photos, finished, stopped):
    with pytest.raises(UserError, match="seed was 0 and is now 1") as refusal:
        run(photos, stopped, seed=1)
    fscil(*shlex.split(str(refusal.value).splitlines()[-1])[1:])
    assert (stopped / "results.json").read_text() == (finished / "results.json").read_text()


def test_a_flag_that_restates_a_default_is_not_ignored(photos, finished, tmp_path):
    fields = {"init_from": str(finished), "protocol__sessions": 0}
    run(photos, tmp_path, "head=comp_plus", comp_plus__blend=False, **fields)
    for flags in ({"comp_plus__blend": True}, {}):
        with pytest.raises(UserError, match=r"comp_plus\.blend was False and is now True"):
            run(photos, tmp_path, "head=comp_plus", **flags, **fields)


def test_auto_follows_a_run_only_where_that_left_it_open(photos, finished):
    assert resolved(photos, finished).settings.view.fit == "stretch"
    with pytest.raises(UserError, match=r"train\.epochs was 12 and is now 'auto'"):
        resolved(photos, finished, train__epochs="auto")


def test_a_run_that_saved_nothing_gives_way_to_a_corrected_command(photos, finished, tmp_path):
    shutil.copy(finished / "run.json", tmp_path)
    run(photos, tmp_path, init_from=str(finished), protocol__sessions=0)
    assert len(RunFolder(tmp_path).read_manifest().sessions) == 1


def test_init_from_takes_its_donors_training_and_refuses_a_flag_for_another(
    photos, finished, tmp_path
):
    config = read_config(TINY, {"data.path": str(photos), "init_from": str(finished)})
    config.train.epochs, config.protocol.sessions = 99, 0
    for _ in range(2):
        fscil_jax.run(config, tmp_path)
    assert RunFolder(tmp_path).read_manifest().config["train"]["epochs"] == 12
    for field in ("train__epochs", "comp__primitives"):
        with pytest.raises(UserError, match="= 3 cannot act"):
            resolved(photos, tmp_path / "other", init_from=str(finished), **{field: 3})


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ("", ["fsc.a=0.5"]),
        ("method=comp_plus", ["comp.power=0.5"]),
        ("head=prototype", ["comp.session_steps=1"]),
        ("", ["cutout.side=0.5"]),
        ("", ["train.milestones=0.5"]),
        ("", ["train.learning_rate=0.5", "train.epochs=0"]),
        ("", ["view.crop_from=32"]),
    ],
)
@pytest.mark.parametrize("command", ["run", "check", "sweep"])
def test_a_flag_that_nothing_reads_is_refused(fscil, tmp_path, command, keys, flags):
    given = [f"--config.{flag}" for flag in flags]
    err = fscil(command, f"--config={TINY}:{keys}", *given, f"--workdir={tmp_path}", status=1).err
    assert f"{flags[0].partition('=')[0]} has no effect" in err


def test_more_seeds_on_one_base_session_point_to_draws(photos, finished, tmp_path):
    with pytest.raises(UserError, match="use --draws"):
        analysis.sweep(
            TINY, [], tmp_path, seeds=2, fields={"data.path": photos, "init_from": finished}
        )
    assert not contents(tmp_path)


def test_a_sweep_is_refused_once_a_file_that_its_plug_in_imports_is_edited(
    fscil, registry, photos, finished, tmp_path
):
    (tmp_path / "mine.py").write_text(HEAD)
    (tmp_path / "beside.py").write_text("FACTOR = 1")
    command = [
        "sweep",
        f"--plugin={tmp_path / 'mine.py'}",
        f"--config={TINY}",
        "head=mine,prototype",
    ]
    command += [f"--config.data.path={photos}", f"--config.init_from={finished}"]
    command += ["--config.protocol.sessions=0", f"--workdir={tmp_path / 'sweep'}"]
    fscil(*command)
    (tmp_path / "beside.py").write_text("FACTOR = 2")
    err = fscil(*command, status=1).err
    assert "The code of the head mine has changed" in err
    (stale,) = shlex.split(err.splitlines()[-1])[2:]
    again = "run", command[1], f"--config={stale}/run.json", f"--workdir={stale}"
    assert "has changed" in fscil(*again, status=1).err
    shutil.rmtree(stale)
    assert "To do here: 1 runs" in fscil(*command).err


def test_a_part_in_a_notebook_is_known_by_the_code_that_it_reaches():
    cell = (
        "A = 1\nB = 1\ndef helper(x):\n return A * x\nclass P:\n def f(self):\n  return helper(3)"
    )

    def hashed(old="", new=""):
        exec(cell.replace(old, new), namespace := {"__name__": "__main__"})
        return code_hash(namespace["P"])

    assert hashed() == hashed("B = 1", "B = 2")
    assert len({hashed(), hashed("A = 1", "A = 2"), hashed("*", "+"), hashed("3", "4")}) == 4


@pytest.fixture
def donors(finished, tmp_path):
    """The second claims another training."""
    first, second = (shutil.copytree(finished, tmp_path / name) for name in ("first", "second"))
    manifest = json.loads((second / "run.json").read_text())
    manifest["config"]["train"]["epochs"] = 13
    (second / "run.json").write_text(json.dumps(manifest))
    return first, second


def test_a_sweep_is_refused_once_its_donor_is_another(photos, donors, tmp_path):
    def sweep(donor, *axes):
        fields = {"data.path": photos, "protocol.sessions": 0} | (
            {} if axes else {"init_from": donor}
        )
        return analysis.sweep(TINY, axes, tmp_path / "sweep", fields=fields)

    sweep(donors[0])
    for other in (donors[1], None):
        with pytest.raises(UserError, match="init_from was"):
            sweep(other)
    shutil.copy(donors[1] / "run.json", donors[0])
    with pytest.raises(UserError, match=r"train\.epochs was 12|now holds another"):
        sweep(donors[0])
    cell = tmp_path / "sweep/seed=0"
    with pytest.raises(UserError, match="now holds another"):
        fscil_jax.run(cell / "run.json", cell)
    with pytest.raises(UserError, match="one init_from"):
        sweep(None, "init_from=a,b")


def test_cells_share_a_base_session_only_if_their_images_are_the_same(photos, tmp_path):
    save(picture(9, 0), shutil.copytree(photos, tmp_path / "other") / "train/class 0/0.png")
    axes = grids.parse_axes([f"data.path={photos},{tmp_path / 'other'}"])
    cells, unswept = grids.make_cells(TINY, axes, {}, 1, 1), grids.read_settings(TINY, {})
    jobs = plan_jobs(cells, unswept, RunFolder(tmp_path / "sweep"), LastUsed())
    assert [job.settings.init_from for job in jobs] == [None, None]


def test_asking_to_train_is_another_run_than_one_that_skipped_training(photos, tmp_path):
    def config(**flags):
        fields = {"data.path": str(photos), "view.size": 16, "protocol.sessions": 0}
        return read_config("folder:backbone=convnet5,method=prototype", fields | flags)

    for _ in range(2):
        fscil_jax.run(config(), tmp_path)
    for flags in ({"train.epochs": "auto"}, {"view.transforms": "cutout"}):
        with pytest.raises(UserError, match=r"train\.epochs was 0"):
            fscil_jax.run(config(**flags), tmp_path)


def test_a_plug_in_under_a_built_in_name_is_other_code(registry, photos, finished, tmp_path):
    class Patched(registry.get("method", "comp")): ...

    registry.register("comp", Patched)
    with pytest.raises(UserError, match="code of the method comp and the head comp has changed"):
        resolved(photos, finished)
    manifest = json.loads((finished / "run.json").read_text())
    manifest["plugins"] = {"method comp": "", "head comp": ""}
    (shutil.copytree(finished, tmp_path / "run") / "run.json").write_text(json.dumps(manifest))
    assert resolved(photos, tmp_path / "run").saved == 2


def test_a_plug_ins_helper_counts_wherever_it_is_imported_from(registry, tmp_path):
    for name in ("plugins/mine.py", "project/helpers/factors.py"):
        (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / "plugins/mine.py").write_text(HEAD.replace("beside", "project.helpers.factors"))
    sys.path.append(str(tmp_path))
    hashes = set()
    for factor in (1, 2):
        (tmp_path / "project/helpers/factors.py").write_text(f"FACTOR = {factor}")
        registry.load(str(tmp_path / "plugins/mine.py"))
        hashes.add(registry.code_hash("head", "mine"))
    assert len(hashes) == 2


def test_a_sweep_inside_the_data_is_no_part_of_it(photos, tmp_path):
    data = shutil.copytree(photos / "train", tmp_path / "data")
    save(picture(0, 0), data / "runs/sweep/sweep.png")
    for name in ("sweep.csv", "sweep.tex"):
        (data / "runs/sweep" / name).write_text("test accuracy")
    assert resolved(data, tmp_path / "run").plan.classes == 8


@pytest.mark.parametrize(
    ("prelude", "first", "second"),
    [
        ("import numpy as np\nA = np.array([X])", "1", "2"),
        ("import argparse\nA = argparse.Namespace(t=X)", "1", "2"),
        ("A = {X}", "1", "2"),
        ("import jax.numpy as jnp\nA = jnp.X", "add", "multiply"),
        ("import jax\n@jax.jit\ndef A(x):\n return X * x", "1", "2"),
        ("class A:\n def __init__(self):\n  self.x = X", "1", "2"),
        (
            "import functools\nclass A:\n @functools.cached_property\n def x(s):\n  return X",
            "1",
            "2",
        ),
        ("open(FILE, 'w').write('def A(): return X')\nfrom edited_losses import A", "1", "2"),
    ],
)
def test_whatever_a_scripts_part_reaches_counts(tmp_path, monkeypatch, prelude, first, second):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_losses", raising=False)

    def hashed(value):
        namespace = {"__name__": "__main__", "FILE": tmp_path / "edited_losses.py"}
        exec(prelude.replace("X", value) + "\nclass P:\n def f(self):\n  return A", namespace)
        return code_hash(namespace["P"])

    assert hashed(first) == hashed(first) != hashed(second)


def test_a_sweep_that_cannot_use_its_donor_is_refused(photos, finished, tmp_path):
    fields = {"data.path": photos, "init_from": finished}
    with pytest.raises(UserError, match=r"No run of this sweep .* backbone\.name is 'convnet5'"):
        analysis.sweep(f"{TINY}:backbone=resnet20", [], tmp_path, seeds=2, fields=fields)


def test_a_new_run_from_an_old_runs_config_reads_its_data_by_todays_rules(photos, tmp_path):
    config = read_config(TINY, {"data.path": str(photos)})
    config.data.as_released = True
    assert not resolve(
        Settings.of(config), RunFolder(tmp_path), LastUsed()
    ).settings.data.as_released


def test_another_programs_run_json_is_never_replaced(photos, tmp_path):
    (tmp_path / "run.json").write_text('{"status": "COMPLETED"}')
    save(picture(0, 0), tmp_path / "tensorboard/mine.png")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not from fscil-jax"):
        run(photos, tmp_path)
    assert contents(tmp_path) == before


def test_local_weights_are_known_by_their_bytes(photos, tmp_path):
    weights = shutil.copytree(FIXTURES / "pretrained/resnet", tmp_path / "weights")
    fields = {"backbone__weights": str(weights), "view__size": 16, "protocol__sessions": 0}
    keys = "backbone=resnet18_imagenet,method=prototype"
    for name in ("first", "second"):
        run(photos, tmp_path / name, keys, seed=int(name == "second"), **fields)
        tensors = load_file(weights / "model.safetensors")
        save_file({k: np.asarray(v + 1) for k, v in tensors.items()}, weights / "model.safetensors")
    with pytest.raises(UserError, match="began from other weights"):
        run(photos, tmp_path / "first", keys, **fields)
    assert len(analysis.table(tmp_path / "first", tmp_path / "second").rows) == 2
