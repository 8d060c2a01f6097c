"""PyTorch files, against what torchvision, timm and Comp-FSCIL's release compute."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.training import partition
from fscil_jax.weights import loading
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
    case = np.load(Path(__file__).parent.parent / f"reference/{name}.npz")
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

    torch.save({"params": Payload()}, file := tmp_path / "model.pth")
    with pytest.raises(UserError, match="could run code"):
        loading.load(str(file), 32)
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="is damaged"):
        loading.load(str(file), 32)
    with pytest.raises(UserError, match=r"There is no .*typo\.pth"):
        loading.load(str(tmp_path / "typo.pth"), 32)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"needs PyTorch\. Install the extra named torch"):
        loading.load(str(file), 32)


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
