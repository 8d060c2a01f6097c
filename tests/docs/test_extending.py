"""The plug-ins of docs/extending.md, saved as files and used from the shell."""

import ast
import csv
import json
import re
import signal
from typing import get_origin

import numpy as np
import pytest
from scipy.io import savemat

import fscil_jax
from fscil_jax import plugins, testing
from fscil_jax.backbones.convnets import ConvNet5
from fscil_jax.cli import main
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import signals, trainer
from tests.support import (
    FIXTURES,
    ROOT,
    TINY,
    assert_same_checkpoints,
    picture,
    run,
    save,
)

BLOCKS = re.findall(
    r'```python\n("""(\w+)\.py""".*?)```', (ROOT / "docs/extending.md").read_text(), re.S
)
FILES = {name: code for code, name in BLOCKS}
CHOSEN_BY = {
    "mixup": "method",
    "nearest": "head",
    "separable": "backbone",
    "noise": "view.transforms",
    "svhn": "data.name",
}


def saved(name, folder):
    (file := folder / f"{name}.py").write_text(FILES[name])
    return f"--plugin={file}"


def write_svhn(folder):
    for split, indices in (("train", range(8)), ("test", range(100, 103))):
        images = np.stack([picture(label, i) for label in range(8) for i in indices], axis=3)
        labels = np.repeat(np.arange(8, dtype=np.uint8), len(indices))[:, None]
        savemat(folder / f"{split}_32x32.mat", {"X": images, "y": labels})
    return folder


def test_they_import_only_public_names():
    assert FILES.keys() == CHOSEN_BY.keys()
    for code in FILES.values():
        (ours,) = (n for n in ast.walk(ast.parse(code)) if "fscil_jax" in getattr(n, "module", ""))
        assert ours.module == "fscil_jax.plugins"


def test_each_public_name_has_a_docstring_for_the_reference():
    # An annotation is a type alias, whose docstring Python does not keep.
    annotations = {name for name in plugins.__all__ if get_origin(getattr(plugins, name))}
    assert all(f"`{name}`" in plugins.__doc__ for name in annotations)
    others = set(plugins.__all__) - annotations
    assert sorted(name for name in others if not getattr(plugins, name).__doc__) == []


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("mixup", "nearest")),
        *(pytest.param(n, marks=pytest.mark.long) for n in ("separable", "noise", "svhn")),
    ],
)
def test_it_sweeps_resumes_predicts_and_adds_a_class(
    name, photos, tmp_path, registry, monkeypatch, capsys
):
    plugin, field = saved(name, tmp_path), CHOSEN_BY[name]
    data = write_svhn(tmp_path) if name == "svhn" else photos
    common = [plugin, f"--config.data.path={data}", "--config.train.epochs=8"]

    def fscil(*arguments, status=0):
        registry.forget()  # As in a new process.
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    table = fscil(
        "sweep", f"--config={TINY}", *common, f"{field}={name}", f"--workdir={tmp_path / 'sweep'}"
    ).out
    assert name in table
    (unbroken,) = (file.parent for file in tmp_path.glob("sweep/*/results.json"))
    assert json.loads((unbroken / "results.json").read_text())["summary"]["first_accuracy"] > 75

    choice = (
        [f"--config={TINY}", f"--config.{field}={name}"]
        if "." in field
        else [f"--config={TINY}:{field}={name}"]
    )
    command, keep = (
        ["run", *choice, *common, f"--workdir={tmp_path / 'run'}"],
        RunFolder.save_snapshot,
    )

    def keep_and_stop(*arguments):
        keep(*arguments)
        raise signals.Stopped(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(RunFolder, "save_snapshot", keep_and_stop)
        fscil(*command, status=143)
    assert "Resuming session 0 at step 4" in fscil(*command).err
    assert_same_checkpoints(tmp_path / "run", unbroken)

    heron = save(picture(20, 0), tmp_path / "heron/0.png")
    fscil("add", plugin, tmp_path / "run", heron.parent, f"--out={tmp_path / 'more'}")
    listing = fscil("predict", plugin, tmp_path / "more", heron, "--csv").out
    assert next(csv.DictReader(listing.splitlines()))["class"] == "heron"
    if name == "svhn":
        assert "heron" in fscil("predict", tmp_path / "more", heron).out
    else:
        refusal = fscil("predict", tmp_path / "more", heron, status=1).err
        assert f"{name!r}, which is not built in" in refusal and "--plugin" in refusal
        (tmp_path / f"{name}.py").write_text(FILES[name] + "# Edited.")
        refusal = fscil("predict", plugin, tmp_path / "more", heron, status=1).err
        assert "has changed since" in refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.long] * (n in ("mixup", "separable"))) for n in CHOSEN_BY],
)
def test_it_conforms(name, tmp_path, registry, monkeypatch):
    monkeypatch.setattr(ConvNet5, "fields_for", lambda size: {})  # All five layers, as users have.
    registry.load(saved(name, tmp_path).removeprefix("--plugin="))
    testing.check(name, {"view.size": 16, "data.path": str(write_svhn(tmp_path))})


@pytest.mark.long
def test_input_workers_can_run_an_augmentation(photos, tmp_path, registry):
    registry.load(saved("noise", tmp_path).removeprefix("--plugin="))
    for workers in (0, 1):
        run(
            photos,
            tmp_path / str(workers),
            view__transforms="noise",
            train__epochs=2,
            protocol__sessions=0,
            data__workers=workers,
        )
    assert_same_checkpoints(tmp_path / "0", tmp_path / "1", sessions=1)


def test_the_released_manuals_config_file_runs_once_upgraded(photos, finished, tmp_path, registry):
    released = (FIXTURES / "format_1/nearest.txt").read_text()
    upgraded = released.replace("from fscil_jax.methods import", "from fscil_jax.plugins import")
    (file := tmp_path / "nearest.py").write_text(upgraded)
    assert fscil_jax.config.read_config(str(file)).head == "nearest"
    results = fscil_jax.run(
        fscil_jax.config.read_config(
            f"{TINY}:head=nearest", {"data.path": photos, "init_from": finished}
        ),
        tmp_path / "run",
    )
    assert results["summary"]["headline"] == "distance" and results["summary"]["last_accuracy"] > 50
    registry.forget()
    with pytest.raises(fscil_jax.UserError, match="'nearest', which is not built in"):
        fscil_jax.load(tmp_path / "run")
