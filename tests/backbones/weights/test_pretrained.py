import hashlib
import json
import re
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.backbones.weights import loading
from fscil_jax.training import partition
from tests.fixtures.record_pytorch import HUB
from tests.support import FIXTURES, assert_identical, assert_same_to_rounding, flax_variables, run

MODELS = FIXTURES / "pretrained"
RECORDED = dict(np.load(MODELS / "expected.npz"))
TINY = ["resnet", "swin", "dinov2", "vit", "bottleneck", "swiglu", "siglip", "clip"]


def assert_matches_transformers(name, loaded, size):
    architecture, params = loaded.architecture, loaded.params
    photo = Image.open(MODELS / "photo.png").resize((size, size), Image.Resampling.BILINEAR)
    images = np.asarray(photo, np.float32)[None] / 127.5 - 1
    apply = jax.jit(backbones.build(architecture).apply, static_argnames="train")
    (patches,), pooled = apply(flax_variables(partition.complete(params)), images, train=False)
    pooled = np.pad(pooled, [(0, 0), (0, patches.shape[1] - pooled.shape[1])])
    sample = np.concatenate([pooled, patches[np.array([0, 5, len(patches) // 2, -1])]])
    assert_same_to_rounding(sample, RECORDED[name], params["backbone"])


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers(name):
    assert_matches_transformers(name, loading.load(str(MODELS / name), 32), 32)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("dinov2", {"heads": 1}),
        ("vit", {"epsilon": 1e-4}),
        ("swin", {"epsilon": 1e-3}),
        ("siglip", {"activation": "gelu"}),
    ],
)
def test_that_tolerance_catches_a_slightly_wrong_layer(name, change):
    loaded = loading.load(str(MODELS / name), 32)
    with pytest.raises(AssertionError):
        assert_matches_transformers(
            name, replace(loaded, architecture=loaded.architecture | change), 32
        )


@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name in RECORDED if re.fullmatch(r"\S+/\S+", name)])
def test_real_models_match_transformers(name):
    assert_matches_transformers(name, loading.load(name, 224), 224)


def tiny_run(photos, folder, name, **fields):
    run(
        photos,
        folder,
        "backbone=dinov2_small",
        backbone__weights=str(MODELS / name),
        view__size=32,
        **fields,
    )
    return fscil_jax.load(folder).params


@pytest.mark.parametrize(("epochs", "keys"), [(0, {}), (2, {}), (0, {"head": "prototype"})])
def test_a_frozen_backbone_is_unchanged_and_sees_each_image_once(
    photos, tmp_path, monkeypatch, epochs, keys
):
    from fscil_jax.training.features import Extractor

    seen, stream = [], Extractor.stream
    monkeypatch.setattr(
        Extractor,
        "stream",
        lambda self, params, examples, *a: (
            seen.extend(examples.ids) or stream(self, params, examples, *a)
        ),
    )
    # Calibration reads its own sample again.
    fields = {"train.epochs": epochs, "data.cache_mb": 0, "data.calibration_images": 0}
    params = tiny_run(photos, tmp_path / "run", "resnet", **fields, **keys)
    assert_identical(
        {key: params[key] for key in ("backbone", "batch_stats")},
        loading.load(str(MODELS / "resnet"), 32).params,
    )
    assert len(seen) == len(set(seen)) == 4 * 8 + 4 * 3 + 8 * 3


@pytest.mark.parametrize("name", ["swin", "dinov2"])
@pytest.mark.long
def test_fine_tuning_moves_the_backbone_at_the_reduced_rate(photos, tmp_path, name):
    start = loading.load(str(MODELS / name), 32).params["backbone"]["embed"]["kernel"]
    one_step = {
        "backbone__frozen": False,
        "train__epochs": 1,
        "train__batch_size": 32,
        "protocol__sessions": 0,
    }
    full, tenth = (
        tiny_run(photos, tmp_path / str(rate), name, backbone__rate_factor=rate, **one_step)[
            "backbone"
        ]["embed"]["kernel"]
        - start
        for rate in (1.0, 0.1)
    )
    assert abs(full).max() > 1e-4
    np.testing.assert_allclose(tenth, full / 10, atol=2e-7)


def test_a_run_loads_without_its_pretrained_weights(photos, tmp_path):
    shutil.copytree(MODELS / "vit", tmp_path / "vit")
    tiny_run(photos, tmp_path / "run", tmp_path / "vit")
    shutil.rmtree(tmp_path / "vit")
    assert fscil_jax.load(tmp_path / "run").patches(photos / "test/class 0/0.png").shape == (
        1,
        16,
        16,
    )


def test_weights_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(UserError, match="multiple of 8, not 30"):
        loading.load(str(MODELS / "vit"), 30)
    with pytest.raises(UserError, match=r"has no config\.json"):
        loading.load(str(tmp_path), 32)
    shutil.copytree(MODELS / "vit", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match="has no backbone/block3"):
        loading.load(str(tmp_path), 32)
    (tmp_path / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(UserError, match="Cannot read"):
        loading.load(str(tmp_path), 32)


def sharded(model, name, save):
    """Split as `save_pretrained` does it."""
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    shards = {
        key: name.replace(".", f"-0000{1 + number % 2}-of-00002.")
        for number, key in enumerate(tensors)
    }
    for shard in set(shards.values()):
        save({key: value for key, value in tensors.items() if shards[key] == shard}, model / shard)
    (model / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def save_by_pytorch(tensors, file):
    torch = pytest.importorskip("torch")
    torch.save({key: torch.tensor(value) for key, value in tensors.items()}, file)


@pytest.mark.parametrize(
    ("name", "save"),
    [("model.safetensors", safetensors.numpy.save_file), ("pytorch_model.bin", save_by_pytorch)],
)
def test_shards_give_the_whole_model(tmp_path, name, save):
    sharded(model := shutil.copytree(MODELS / "vit", tmp_path / "vit"), name, save)
    whole = loading.load(str(MODELS / "vit"), 32)
    assert_identical(loading.load(str(model), 32).params, whole.params)
    next(model.glob("*-00002-of-*")).unlink()
    with pytest.raises(UserError, match=r"has no \w+-00002-of-00002"):
        loading.load(str(model), 32)


def test_a_vit_folder_that_states_no_statistics_asks_for_them(tmp_path):
    model = shutil.copytree(MODELS / "vit", tmp_path / "vit")
    assert loading.load(str(model), 32, normalisation="auto").view["normalisation"] == "half"
    (model / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match=r"Set view\.normalisation"):
        loading.load(str(model), 32, normalisation="auto")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine. It has the files in `tmp_path / "model"`, but for its `refusals`."""
    refusals = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / "model" / self.path.rpartition("/")[2]
            ordinary = (200, "") if file.exists() else (404, "EntryNotFound")
            status, code = refusals.get(file.name, ordinary)
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *arguments):
            pass

    shutil.copytree(MODELS / "vit", tmp_path / "model")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's retries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield refusals
        server.shutdown()


@pytest.mark.parametrize(
    ("file", "answer", "message"),
    [
        ("config.json", (401, "GatedRepo"), "gated. Accept its terms.*HF_TOKEN"),
        ("config.json", (429, ""), "limiting your requests"),
        ("config.json", (404, "RepoNotFound"), "No file, folder or public model has that name"),
        ("config.json", (404, "RevisionNotFound"), "Check backbone.revision"),
        ("model.safetensors", (403, "GatedRepo"), "gated"),
        ("preprocessor_config.json", (503, ""), "preprocessor_config.json.*503.*Try again"),
    ],
)
def test_each_refusal_by_the_hub_is_named(hub, file, answer, message):
    hub[file] = answer
    with pytest.raises(UserError, match=message):
        loading.load("owner/tiny", 32)


def test_shards_come_from_the_hub_and_then_from_its_cache(hub, tmp_path, monkeypatch):
    sharded(tmp_path / "model", "model.safetensors", safetensors.numpy.save_file)
    whole = loading.load(str(MODELS / "vit"), 32)
    assert_identical(loading.load("owner/tiny", 32).params, whole.params)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_identical(loading.load("owner/tiny", 32).params, whole.params)


def view_of(folder):
    return json.loads((folder / "run.json").read_text())["config"]["view"]


@pytest.mark.slow
def test_a_new_run_takes_the_models_preprocessing_and_keeps_it(photos, tmp_path):
    model = shutil.copytree(MODELS / "resnet", tmp_path / "model")
    described = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    described |= {"do_center_crop": True, "resample": 3}
    described |= {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (model / "preprocessor_config.json").write_text(json.dumps(described))
    tiny_run(photos, tmp_path / "own", model, protocol__sessions=0)
    view = view_of(tmp_path / "own")
    assert (view["fit"], view["resize"], view["interpolation"]) == ("crop", 40, "bicubic")

    learner, file = fscil_jax.load(tmp_path / "own"), photos / "test/class 0/0.png"
    seen = Image.open(file).resize((40, 40), Image.Resampling.BICUBIC).crop((4, 4, 36, 36))
    images = (np.asarray(seen)[None] / 255 - described["image_mean"]) / described["image_std"]
    network = backbones.build(loading.load(str(model), 32).architecture)
    expected = jax.jit(network.apply, static_argnums=2)(
        flax_variables(learner.params), images, False
    )
    np.testing.assert_allclose(learner.patches(file), expected.patches, atol=1e-4)

    tiny_run(photos, tmp_path / "set", model, protocol__sessions=0, view__normalisation="unit")
    assert view_of(tmp_path / "set") == view | {"normalisation": "unit"}
    (model / "preprocessor_config.json").unlink()
    shutil.rmtree(tmp_path / "own/checkpoints")
    (tmp_path / "own/results.json").unlink()
    tiny_run(photos, tmp_path / "own", model, protocol__sessions=0)
    assert_identical(fscil_jax.load(tmp_path / "own").patches(file), learner.patches(file))


@pytest.mark.hub
@pytest.mark.long
def test_a_run_records_the_hubs_revision_and_timms_preprocessing(photos, tmp_path):
    fields = {"backbone__weights": HUB, "protocol__sessions": 0, "data__train_per_class": 1}
    run(photos, tmp_path, "backbone=resnet18_imagenet,method=prototype", **fields)
    config = json.loads((tmp_path / "run.json").read_text())["config"]
    assert re.fullmatch("[0-9a-f]{40}", config["backbone"]["revision"])
    learner = fscil_jax.load(tmp_path)
    expected = json.loads((MODELS / "pytorch.json").read_text())[HUB]["pooled"]
    pooled = learner.patches(MODELS / "photo.png")[0].mean(axis=0)
    assert_same_to_rounding(pooled, expected, learner.params["backbone"])


@pytest.mark.parametrize("revision", [None, "main", "as format 1"])
def test_a_stopped_run_resumes_offline_from_the_hubs_cache(photos, tmp_path, monkeypatch, revision):
    cached, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    shutil.copytree(FIXTURES / "pretrained/resnet", cached / "snapshots" / commit)
    (cached / "snapshots" / commit / "preprocessor_config.json").write_text('{"resample": 2}')
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    fields = {"backbone__weights": "owner/tiny", "view__size": 16, "protocol__sessions": 0}
    fields["backbone__revision"] = "main" if revision == "main" else None
    results = run(photos, folder := tmp_path / "run", "backbone=resnet18_imagenet", **fields)
    manifest = json.loads((folder / "run.json").read_text())
    assert manifest["weights_commit"] == commit
    if revision == "as format 1":
        del manifest["weights_commit"], manifest["config"]["backbone"]["revision"]
        (folder / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(folder / "checkpoints")
    assert run(photos, folder, "backbone=resnet18_imagenet", **fields) == results
