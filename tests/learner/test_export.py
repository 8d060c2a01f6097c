"""Exported models, under runtimes that know nothing of this package."""

import json
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import fscil_jax
from fscil_jax import UserError
from fscil_jax.core.registry import REGISTRY
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.plugins import register
from tests.support import FIXTURES, picture, run

IMAGES = [picture(label, 700) for label in range(8)]
UNTRAINED = {"train__epochs": 0, "protocol__sessions": 0}

ELSEWHERE = """
import sys
sys.modules["fscil_jax"] = None
import jax, numpy as np, onnxruntime
images, session = np.load("images.npy"), onnxruntime.InferenceSession("model.onnx")
by_jax = jax.export.deserialize(bytearray(open("model.jaxexport", "rb").read())).call
models = by_jax, lambda x: session.run(["scores"], {"images": x})[0]
np.save("scores.npy", [np.vstack([model(images[:1]), model(images[1:])]) for model in models])
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["comp", "comp_plus", "prototype"])
def test_an_export_runs_without_the_package(photos, finished, name, tmp_path):
    run(photos, tmp_path / "run", f"head={name}", init_from=str(finished), comp_plus__axes=4)
    learner = fscil_jax.load(tmp_path / "run")
    tmp_path /= "not yet made"
    for kind in ("onnx", "jaxexport"):
        learner.export(tmp_path / f"model.{kind}")
    np.save(tmp_path / "images.npy", IMAGES)
    subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], cwd=tmp_path, check=True)
    for scores in np.load(tmp_path / "scores.npy"):
        np.testing.assert_allclose(scores, learner.scores(IMAGES), atol=1e-4)
    assert json.loads((tmp_path / "model.json").read_text())["class_names"] == learner.class_names
    with pytest.raises(UserError, match="exists"):
        learner.remove_classes("class 1").export(tmp_path / "model.ONNX")


def test_a_jaxexport_records_its_jax_beside_an_earlier_description(finished, tmp_path):
    learner = fscil_jax.load(finished)
    learner.export(tmp_path / "model.jaxexport")
    described = json.loads((tmp_path / "model.json").read_text())
    assert described["jaxexport"]["jax"] == jax.__version__
    assert "six months newer, or three weeks older" in described["jaxexport"]["lifetime"]
    (tmp_path / "model.jaxexport").unlink()
    (tmp_path / "model.json").write_text(json.dumps(described | {"jaxexport": {"jax": "0.9.0"}}))
    learner.export(tmp_path / "model.jaxexport")
    assert json.loads((tmp_path / "model.json").read_text()) == described


@pytest.mark.parametrize(
    ("package", "version", "allowed"),
    [
        ("jax", "0.10.2", True),
        ("jax", "0.11.0", False),
        ("jax2onnx", "0.13.0", True),
        ("jax2onnx", "0.13.1", False),  # It needs an Orbax before 0.11.37.
        ("orbax-checkpoint", "0.12.13", True),
        ("orbax-checkpoint", "1.0.0", False),
    ],
)
def test_the_export_extra_admits_only_versions_that_work_together(package, version, allowed):
    project = tomllib.loads((FIXTURES.parents[1] / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["export"])
    assert all(version in need.specifier for need in needs if need.name == package) == allowed


def test_a_broken_install_does_not_blame_the_model(finished, tmp_path, monkeypatch):
    def fails(*arguments, **options):
        raise AttributeError("module 'jax.core' has no attribute 'Var'")

    learner = fscil_jax.load(finished)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r"converter cannot be loaded.*\[export\]"):
        learner.export(tmp_path / "model.onnx")
    pytest.importorskip("onnxruntime")
    monkeypatch.setitem(sys.modules, "jax2onnx", SimpleNamespace(to_onnx=fails))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 0))
    with pytest.raises(UserError, match=r"^jax2onnx 0\.13 does not work with JAX.*\[export\]"):
        learner.export(tmp_path / "model.onnx")


def pretrained(folder):
    return {"backbone__weights": str(FIXTURES / "pretrained" / folder), "view__size": 32}


def assert_exports_to_onnx(photos, folder, keys, **fields):
    import onnxruntime

    run(photos, folder / "run", keys, **UNTRAINED | fields)
    learner = fscil_jax.load(folder / "run")
    learner.export(folder / "model.onnx")
    size = json.loads((folder / "model.json").read_text())["preprocessing"]["size"]
    images = np.stack([picture(label, 700, size) for label in range(3)])
    (scores,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(scores, learner.scores(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("backbone", "fields"),
    [
        pytest.param("resnet18_imagenet", pretrained("resnet"), marks=pytest.mark.slow),
        pytest.param("dinov2_small", pretrained("dinov2"), marks=pytest.mark.slow),
        pytest.param("resnet12", {}, marks=pytest.mark.long),
        pytest.param("resnet20", {}, marks=pytest.mark.long),
        pytest.param("swin_tiny", pretrained("swin"), marks=pytest.mark.long),
        pytest.param("vit_base", pretrained("vit"), marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_every_kind_of_backbone_exports_to_onnx(photos, tmp_path, backbone, fields):
    fields = fields | {"view__fit": "stretch"}
    assert_exports_to_onnx(photos, tmp_path, f"backbone={backbone},method=prototype", **fields)


@pytest.mark.long
@pytest.mark.parametrize("name", REGISTRY.parts("method") | REGISTRY.parts("head"))
def test_every_method_and_head_exports_to_onnx(photos, tmp_path, name):
    keys = f"method={name}" if name in REGISTRY.parts("method") else f"method=prototype,head={name}"
    fields = {"ranpac__width": 50, "comp_plus__axes": 4, "alice__width": 16}
    if name in ("aper", "asp", "casp", "sec_prompt"):
        keys, fields = f"{keys},backbone=vit_base", pretrained("vit") | {"view__fit": "stretch"}
    if name in ("zero_shot", "bimc"):
        readable = {f"class {label}": letter for label, letter in enumerate("abcdefgh")}
        keys = f"{keys},backbone=siglip_base"
        fields = pretrained("siglip") | {"names__readable": readable}
    assert_exports_to_onnx(photos, tmp_path, keys, **fields)


@pytest.mark.slow
def test_a_head_that_onnx_cannot_hold_gets_a_message(photos, finished, tmp_path, registry):
    class ByCallback(PrototypeHead):
        def scores(self, head, features):
            return {
                name: jax.pure_callback(np.negative, x, x, vmap_method="expand_dims")
                for name, x in super().scores(head, features).items()
            }

    register("by_callback", ByCallback)
    run(photos, tmp_path / "run", "head=by_callback", init_from=str(finished))
    with pytest.raises(UserError, match=r"no ONNX form.*callback"):
        fscil_jax.load(tmp_path / "run").export(tmp_path / "model.onnx")
    assert not list(tmp_path.glob("model.*"))
