import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.cli import main
from fscil_jax.core.caching import LastUsed
from fscil_jax.experiment.sweeps import grids
from fscil_jax.experiment.sweeps.jobs import plan_jobs
from fscil_jax.storage.run_folder import RunFolder
from tests.support import TINY, assert_same_checkpoints, contents, run


def read(folder, name="results.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.long
def test_draws_from_a_base_session_are_the_runs_one_would_make(finished, photos, tmp_path):
    fields = {"data.path": photos, "init_from": finished}
    table = analysis.sweep(TINY, ["protocol.shot=1,3"], tmp_path / "sweep", draws=2, fields=fields)
    folders = sorted((tmp_path / "sweep").glob("protocol.shot=3*"))
    assert read(folders[0]) == read(finished)
    alone = run(photos, tmp_path / "alone", init_from=finished, protocol__seed=1_000_003)
    assert read(folders[1]) == alone != read(finished)
    assert_same_checkpoints(folders[1], tmp_path / "alone")

    last = [read(folder)["summary"]["last_accuracy"] for folder in folders]
    assert table["last"][1] == pytest.approx(np.mean(last))
    assert table["last ±"][1] == pytest.approx(12.706 * np.ptp(last) / 2, rel=1e-3)


@pytest.mark.long
def test_shards_resume_and_gather(photos, tmp_path, capsys):
    def command(folder, *more):
        fields = {"data.path": photos, "train.epochs": 1, "protocol.sessions": 1}
        flags = [f"--config.{name}={value}" for name, value in fields.items()]
        own = ["comp.session_steps=0,5", "--seeds=2", f"--workdir={folder}", *more]
        assert main(["sweep", f"--config={TINY}", *flags, *own]) == 0
        return capsys.readouterr()

    first = tmp_path / "first"
    assert "Other shards have 2 runs left" in command(first, "--shard=1/2").err
    assert [folder.name[-6:] for folder in first.iterdir()] == ["seed=1"] * 2
    moved = shutil.move(first, tmp_path / "moved")
    before = contents(moved)
    out, err = command(moved)
    assert "2 runs, of which 1 train a base session" in err
    assert "95 % interval over 2 seeds" in out
    assert before.items() <= contents(moved).items()
    with (moved / "sweep.csv").open(encoding="utf-8-sig") as file:
        assert [row["comp.session_steps"] for row in csv.DictReader(file)] == ["0", "5"]
    stems = [
        fscil_jax.load(moved / f"comp.session_steps={steps},seed={seed}").params["backbone"]
        for steps, seed in ((0, 0), (5, 0), (5, 1))
    ]
    same, other = (
        np.array_equal(stems[0]["layer1"]["bias"], s["layer1"]["bias"]) for s in stems[1:]
    )
    assert (same, other) == (True, False)
    assert "To do here: 0 runs" in command(moved).err


@pytest.mark.parametrize(
    ("keys", "axes", "borrowed", "trains"),
    [
        ("", ["ablation"], False, [1, 1, 1]),
        ("", ["head=comp,prototype", "protocol.shot=1,2"], False, [1, 0, 0, 0]),
        ("", ["comp.power=0.5,0.8"], True, [1, 0]),
        ("method=comp_plus", ["comp_plus.shrinkage=1,2"], False, [1, 0]),
        ("", ["train.epochs=1,2"], False, [1, 1]),
        ("", ["protocol.base_classes=3,4"], False, [1, 1]),
        ("", ["protocol.base_classes=3,4"], True, [1, 0]),
        ("", ["method=finetune,icarl,fsc,comp"], False, [1, 0, 0, 1]),
        ("method=fsc", ["fsc.a=0.2,0.8", "fsc.margin=0,1"], False, [1, 1, 0, 0]),
    ],
)
def test_a_base_session_is_shared_only_where_it_would_be_the_same(
    photos, tmp_path, keys, axes, borrowed, trains, finished
):
    config = f"{TINY}:{keys}"
    common = {"data.path": photos, "init_from": finished if borrowed else None}
    cells = grids.make_cells(config, grids.parse_axes(axes), common, 1, 1)
    jobs = plan_jobs(cells, grids.read_settings(config, common), RunFolder(tmp_path), LastUsed())
    assert [int(job.settings.init_from is None) for job in jobs] == trains


def test_each_head_enrols_the_base_classes_once(finished, photos, tmp_path):
    common = {"data.path": photos, "init_from": finished}
    cells = grids.make_cells(TINY, grids.parse_axes(["head=teen,comp"]), common, 1, 2)
    jobs = plan_jobs(cells, grids.read_settings(TINY, common), RunFolder(tmp_path), LastUsed())
    sources = [finished, jobs[0].folder, finished, finished]
    assert [job.settings.init_from for job in jobs] == list(map(str, sources))
    assert all(job.from_given for job in jobs)


def test_a_run_of_another_method_lends_its_first_stage(finished, photos, tmp_path):
    manifest = read(finished, "run.json")
    manifest["config"] |= {"method": "finetune", "head": "finetune"}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    common, root = {"data.path": photos, "init_from": tmp_path}, RunFolder(tmp_path / "sweep")
    axes = grids.parse_axes(["method=fsc,icarl,comp", "fsc.margin=0,1"])
    cells = grids.make_cells(TINY, axes, common, 1, 1)
    jobs = plan_jobs(cells, grids.read_settings(TINY, common), root, LastUsed())
    sources = [tmp_path] * 3 + [jobs[2].folder, None, jobs[4].folder]
    assert [str(job.settings.init_from) for job in jobs] == list(map(str, sources))
    assert jobs[4].cell.caveats == [
        "fsc.margin has no effect unless the method or the head is fsc."
    ]
    assert [job.from_given for job in jobs] == [True] * 4 + [False] * 2
    with pytest.raises(UserError, match="typo"):
        analysis.sweep(TINY, ["power"], root.path, fields=common | {"init_from": "typo"})


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        (["ablaton"], {}, "Did you mean 'ablation'"),
        (["comp.powr=1,2"], {}, "Did you mean 'comp.power'"),
        (["comp.power=1,-1"], {}, "cannot be '-1'"),
        (["comp.power="], {}, "lists no values"),
        (["train.milestones=(1,2"], {}, "is not a list"),
        (["fsc.a=0,1"], {}, "no effect unless the method"),
        (["power", "comp.power=1"], {}, "Two axes set"),
        (["data.path=a,b"], {}, "both swept and set"),
        (["seed=1,2"], {}, "--seeds"),
        (["protocol.shot=2,99"], {}, "fewer than protocol.shot"),
        (["shots"], {"seeds": 10**6}, "10,000 runs"),
        (["shots"], {"shard": (2, 2)}, "no shard 2"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(photos, tmp_path, axes, options, message):
    with pytest.raises(UserError, match=message):
        analysis.sweep(TINY, axes, tmp_path, fields={"data.path": photos}, **options)
    assert not list(tmp_path.iterdir())


def test_a_repeated_sweep_mends_a_checkpoint_and_loses_no_file(finished, photos, tmp_path):
    sweep = partial(analysis.sweep, TINY, [], tmp_path, fields={"data.path": photos})
    cell = shutil.copytree(finished, tmp_path / "seed=0")
    (tmp_path / "sweep.tex").write_text("my paper")
    (cell / "checkpoints/session_02/_METADATA").write_text("{}")
    sweep()
    assert_same_checkpoints(cell, finished)
    assert "tabular" in (tmp_path / "sweep.tex").read_text()
    sweep()
    assert {file.name: file.read_text() for file in tmp_path.glob("sweep.*.*")} == {
        "sweep.1.tex": "my paper"
    }

    (cell / "checkpoints/session_01/_METADATA").write_text("{}")
    with pytest.raises(UserError, match=r"seed=0: .*session_01 is damaged"):
        sweep()
