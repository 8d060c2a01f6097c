"""PyTorch files, against what torchvision, timm and Comp-FSCIL's release compute."""

import argparse
import io
import json
import pickle
import sys
import tarfile
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from packaging.requirements import Requirement

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.backbones.weights import files, loading
from fscil_jax.training import partition
from tests.fixtures.record_pytorch import photo, tensor
from tests.support import FIXTURES, assert_identical, assert_same_to_rounding, flax_variables, run

RECORDED = json.loads((FIXTURES / "pretrained/pytorch.json").read_text())


@pytest.fixture
def save(tmp_path):
    torch = pytest.importorskip("torch")

    def saved(tensors, container="params", prefix="", **options):
        state = {prefix + name: torch.as_tensor(value) for name, value in tensors.items()}
        torch.save({container: state} if container else state, tmp_path / "model.pth", **options)
        return str(tmp_path / "model.pth")

    return saved


def apply(weights, images):
    network = jax.jit(backbones.build(weights.architecture).apply, static_argnums=2)
    return network(flax_variables(partition.complete(weights.params)), images, False)


def release(name="resnet12"):
    """A recorded case, and its network as the release saves it."""
    case = np.load(Path(__file__).parents[2] / f"reference/{name}.npz")
    tensors = {k.removeprefix("weights/"): case[k].astype(np.float32) for k in case if "/" in k}
    for key in [key for key in tensors if key.endswith("bias")]:
        tensors[key.replace("bias", "running_mean")] = np.zeros_like(tensors[key])
        tensors[key.replace("bias", "running_var")] = np.ones_like(tensors[key])
        tensors[key.replace("bias", "num_batches_tracked")] = np.array(7)
    return case, {f"encoder.{key}": value for key, value in tensors.items()}


@pytest.mark.parametrize("name", [name for name in RECORDED if "/" not in name])
def test_torchvision_and_timm(name, tmp_path):
    tensors = {key: tensor(key, shape) for key, shape in RECORDED[name]["shapes"].items()}
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({key: np.asarray(x) for key, x in tensors.items()}, file)
    weights = loading.load(str(file), 64)
    pooled = apply(weights, photo(64)).pooled[0, :64]
    assert_same_to_rounding(pooled, RECORDED[name]["pooled"], weights.params["backbone"])
    assert len(weights.spare) == 2 and not weights.tables  # ImageNet's classifier.


@pytest.mark.parametrize("name", ["resnet12", "resnet20"])
def test_the_releases_networks(save, name):
    case, tensors = release(name)
    weights = loading.load(save(tensors, prefix="module."), 32)
    images = (case["images"][:2] / 255 - [0.507, 0.487, 0.441]) / [0.267, 0.256, 0.276]
    patches = apply(weights, images).patches
    assert_same_to_rounding(patches, case["test_patches"], weights.params["backbone"])
    assert weights.view == {}


def test_each_way_of_saving_gives_the_same_network(save):
    _, cec = release("resnet20")
    expected = loading.load(save(cec), 32).params
    savc = {key.replace("encoder", "encoder_q"): value for key, value in cec.items()}
    savc |= {key.replace("encoder", "encoder_k"): value + 1 for key, value in cec.items()}
    savc |= {"encoder_q.fc.0.weight": np.ones((64, 64)), "queue": np.ones((32, 8))}
    savc |= {"fc.weight": np.ones((200, 64))}
    bare = {key.removeprefix("encoder."): value for key, value in cec.items()}
    for tensors, options in (
        (cec | {"slf_attn.w_qs.weight": np.ones((64, 64))}, {"prefix": "module."}),
        (cec, {"container": "state_dict", "_use_new_zipfile_serialization": False}),
        (bare, {"container": None, "prefix": "_orig_mod."}),
        (savc, {}),
    ):
        weights = loading.load(save(tensors, **options), 32)
        assert_identical(weights.params, expected)
        assert not weights.tables


def test_tensors_that_do_not_fit_are_named(save):
    _, tensors = release("resnet20")
    del tensors["encoder.layer2.1.bn1.running_var"]
    tensors["encoder.layer3.0.conv1.weight"] = np.ones((48, 32, 3, 3))
    tensors["encoder.layer1.0.se.weight"] = np.ones(16)
    with pytest.raises(UserError) as refusal:
        loading.load(save(tensors), 32)
    for part in (
        "has no encoder.layer2.1.bn1.running_var",
        "encoder.layer3.0.conv1.weight is [48, 32, 3, 3], not [64, 32, 3, 3]",
        "left over: encoder.layer1.0.se.weight",
    ):
        assert part in str(refusal.value)
    with pytest.raises(UserError, match=r"holds no ResNet or ViT.*features\.0\.weight"):
        loading.load(save({"features.0.weight": np.ones(3)}), 32)


def test_a_file_runs_no_code_and_a_bad_one_is_a_message(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    file = tmp_path / "model.pth"
    for zipped, message in ((False, "could run code"), (True, "holds no state_dict")):
        torch.save({"params": Payload()}, file, _use_new_zipfile_serialization=zipped)
        with pytest.raises(UserError, match=message):
            loading.load(str(file), 32)
    torch.save({"model": {"weight": torch.ones(2)}, "hook": Payload()}, file)
    assert files.read(file).tensors["weight"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="is damaged"):
        loading.load(str(file), 32)
    with pytest.raises(UserError, match=r"There is no .*typo\.pth"):
        loading.load(str(tmp_path / "typo.pth"), 32)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"needs PyTorch\. Install the extra named torch"):
        loading.load(str(file), 32)


@pytest.mark.parametrize(
    ("version", "safe"), [("2.6.0", False), ("2.9.1+cpu", False), ("2.10.0", True)]
)
def test_only_a_pytorch_without_cve_2026_24747_reads_a_file(save, monkeypatch, version, safe):
    file, torch = Path(save({"weight": np.ones(2)})), sys.modules["torch"]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    project = tomllib.loads((FIXTURES.parents[1] / "pyproject.toml").read_text())["project"]
    assert (version in Requirement(project["optional-dependencies"]["torch"][0]).specifier) == safe
    if safe:
        assert list(files.read(file).tensors) == ["weight"]
    else:
        with pytest.raises(UserError, match=r"could run code.*torch>=2\.10"):
            files.read(file)


def test_pytorchs_tar_format_is_named_and_its_conversion_works(tmp_path):
    torch = pytest.importorskip("torch")
    members = {"storages": [0, []], "tensors": [0], "pickle": [{"epoch": 3}]}
    with tarfile.open(file := tmp_path / "resnet18-5c106cde.pth", "w") as archive:
        for name, values in members.items():
            member, data = tarfile.TarInfo(name), b"".join(pickle.dumps(v, 2) for v in values)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert torch.load(file, weights_only=False) == {"epoch": 3}
    with pytest.raises(UserError, match=r"oldest format.*weights_only=False") as refusal:
        loading.load(str(file), 32)
    assert "damaged" not in str(refusal.value)


def timm_vit():
    return {key: tensor(key, shape) for key, shape in RECORDED["timm_vit"]["shapes"].items()}


@pytest.mark.parametrize(
    ("flags", "zipped", "normalisation"),
    [
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, True, "imagenet"),
        ({"mean": [0.25], "std": [0.5]}, False, (0.25, 0.25, 0.25, 0.5, 0.5, 0.5)),
        ({"mean": None, "std": None, "output": Path("out"), "lr": np.float64(0.1)}, True, "auto"),
    ],
)
def test_a_timm_checkpoint_with_args_gives_its_statistics(tmp_path, flags, zipped, normalisation):
    torch = pytest.importorskip("torch")
    state = {name: torch.as_tensor(value) for name, value in timm_vit().items()}
    checkpoint = {"epoch": 3, "state_dict": state, "args": argparse.Namespace(**flags)}
    file = tmp_path / "model_best.pth.tar"
    torch.save(checkpoint, file, _use_new_zipfile_serialization=zipped)
    weights = loading.load(str(file), 64)
    assert_identical(weights.params["backbone"]["class_token"], state["cls_token"].numpy())
    assert weights.view["normalisation"] == normalisation


@pytest.mark.parametrize("prefix", ["", "module.backbone.", "encoder."])
def test_a_vit_file_that_states_no_statistics_asks_for_them(save, prefix):
    file = save(timm_vit(), "model", prefix)  # As MAE and DeiT are saved.
    with pytest.raises(UserError, match=r"view\.normalisation: imagenet for DINO, MAE and DeiT"):
        loading.load(file, 64, normalisation="auto")


def test_a_run_on_such_a_file_is_refused_until_it_gives_them(save, photos, tmp_path):
    keys = "backbone=vit_base,method=prototype"
    fields = {"backbone__weights": save(timm_vit()), "view__size": 32, "protocol__sessions": 0}
    with pytest.raises(UserError, match=r"Set view\.normalisation"):
        run(photos, tmp_path / "run", keys, **fields)
    run(photos, tmp_path / "run", keys, **fields, view__normalisation="imagenet")
    view = json.loads((tmp_path / "run/run.json").read_text())["config"]["view"]
    assert (view["normalisation"], view["interpolation"]) == ("imagenet", "bicubic")


@pytest.mark.slow
def test_without_epochs_a_run_enrols_and_tests(save, photos, tmp_path, capsys):
    _, tensors = release()
    rng = np.random.default_rng(0)
    maps, rows = rng.random((8, 24, 4, 4), np.float32), rng.random((8, 24), np.float32)
    tables = {"fc_map_base": maps, "fc_map": -maps, "fc_base.weight": rows, "fc.weight": -rows}
    file = save(tensors | tables | {"fc_map_temperature": np.float32(3)})

    def head(name, keys, **fields):
        fields |= {"train__epochs": 0, "view__size": 16, "protocol__sessions": 0}
        run(photos, tmp_path / name, keys, backbone__weights=file, **fields)
        return fscil_jax.load(tmp_path / name).params["head"]

    stored = head("comp", "")
    assert "not used: fc_map, fc.weight" in capsys.readouterr().err
    assert_identical(stored["primitives"][3, 4 * 1 + 2], maps[3, :, 1, 2])
    assert_identical(stored["weights"], rows[:4])
    assert stored["scale"] == 3
    kept = head("kept", "method=prototype", prototype__keep_classifier=True)
    assert_identical(kept["prototypes"], rows[:4])

    # Without stored primitives, the base classes are enrolled as novel ones are.
    save(tensors)
    from_data = head("plain", "")["primitives"][2]
    patches = fscil_jax.load(tmp_path / "plain").patches(photos / "train/class 2")
    np.testing.assert_allclose(from_data, patches.mean(axis=0), atol=1e-5)
    with pytest.raises(UserError, match="needs a classifier that was trained"):
        head("none", "method=prototype", prototype__keep_classifier=True)
