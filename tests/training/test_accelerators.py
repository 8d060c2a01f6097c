"""The branches that only a user's GPU or TPU machine takes, on CPUs."""

import json
import resource
import threading
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError, backbones
from fscil_jax.backbones.weights import loading
from fscil_jax.cli import tuning
from fscil_jax.core import machine, paths
from fscil_jax.data import pipeline
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View
from fscil_jax.experiment import preflight
from fscil_jax.experiment.writer import RunWriter
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices, trainer
from fscil_jax.training.readings import Readings
from tests.support import FIXTURES, TINY, flax_variables, picture, run
from tests.training.steps import EXAMPLES, PLAIN, start_params, trained, trainer_of


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "accelerated", lambda: True)


def test_an_accelerator_scores_any_number_of_images_and_pads_one_to_eight(finished, request):
    images = [picture(index % 8, index) for index in range(300)]
    expected = fscil_jax.load(finished).scores(images)
    request.getfixturevalue("accelerator")
    learner = fscil_jax.load(finished)
    for count in (1, 300):
        np.testing.assert_allclose(learner.scores(images[:count]), expected[:count], atol=1e-5)
    rows_on_a_device = devices.data_parallel(lambda _, x: x + len(x), 128)
    assert [rows_on_a_device((), np.zeros(rows))[0] for rows in (1, 17, 65)] == [8, 32, 128]


@pytest.mark.slow
def test_an_accelerator_trains_in_bfloat16_and_learns(photos, tmp_path, accelerator):
    assert trainer_of(start_params()).network.backbone.dtype == jnp.bfloat16
    assert run(photos, tmp_path, "method=prototype")["summary"]["first_accuracy"] > 75


@pytest.mark.parametrize(
    ("capability", "precision"), [("7.5", "float32"), ("9.0", "bfloat16"), ("10.0", "bfloat16")]
)
def test_an_old_gpu_keeps_float32(accelerator, monkeypatch, capability, precision):
    monkeypatch.setattr(
        jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)]
    )
    assert devices.precision("auto") == precision


def test_a_transformer_adds_its_branches_in_float32():
    weights = loading.load(str(FIXTURES / "pretrained/dinov2"), 32)
    backbone, images = (
        backbones.build(weights.architecture, dtype=jnp.bfloat16),
        jnp.zeros((1, 32, 32, 3)),
    )
    traced = jax.make_jaxpr(
        lambda: backbone.apply(flax_variables(weights.params), images, False, until="block1")
    )()
    assert traced.out_avals[0].dtype == jnp.float32 and "bf16" in str(traced)


def mean_feature(params, batch):
    return jnp.square(batch.features.pooled - batch.labels[:, None]).mean(), {}


def with_training(**fields):
    return {
        "loss": mean_feature,
        "trainable": ("backbone",),
        "training": PLAIN.model_copy(update=fields),
    }


def lowered(made, params):
    step, state, frozen = made.start(params)
    ((inputs, _),) = made.groups(range(1))
    return jax.export.export(jax.jit(step), platforms=["tpu"])(
        *devices.replicate((state, frozen)), inputs
    ).mlir_module()


def test_float32_asks_for_it_in_every_convolution():
    text = lowered(
        trainer_of(params := start_params(), **with_training(precision="float32")), params
    )
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions and all("HIGHEST" in line for line in convolutions)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


@pytest.mark.long
def test_rematerialising_computes_layers_twice_and_changes_nothing():
    params = start_params()
    plain, again = (
        trainer_of(params, **with_training(rematerialise=r, stochastic_depth=0.3))
        for r in (False, True)
    )
    assert_close(again.run(params), plain.run(params))
    assert "optimization_barrier" in lowered(again, params)


@pytest.mark.slow
def test_accumulation_is_the_whole_batch_but_for_batch_statistics():
    params = start_params()
    whole, in_two = (
        trained(params, update_statistics=False, **with_training(accumulation=n)) for n in (1, 2)
    )
    assert_close(in_two, whole)
    parts = trainer_of(params, **with_training(accumulation=2))
    assert_close(replace(parts, device_count=1).run(params), parts.run(params))
    with pytest.raises(UserError, match="does not divide into"):
        trained(params, **with_training(accumulation=3))


@pytest.mark.slow
def test_out_of_memory_names_the_remedies_and_the_run_continues(photos, tmp_path, monkeypatch):
    def too_large(*arguments):
        with jax.ensure_compile_time_eval():
            return jax.block_until_ready(jnp.zeros(2**50, jnp.uint8))

    fields = {"train__epochs": 1, "protocol__sessions": 0}
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match=r"rematerialise.*accumulation"),
    ):
        patch.setattr(trainer, "make_step", lambda *_: too_large)
        run(photos, tmp_path, "method=prototype", **fields)
    run(
        photos,
        tmp_path,
        "method=prototype",
        train__accumulation=2,
        train__rematerialise=True,
        **fields,
    )
    assert json.loads((tmp_path / "run.json").read_text())["config"]["train"]["accumulation"] == 2


@pytest.mark.parametrize(
    ("shared_mb", "files", "started"),
    [(64, 10_000, 0), (400, 10_000, 2), (10_000, 256, 3), (10_000, 10_000, 6)],
)
def test_workers_keep_within_shared_memory_and_open_files(
    monkeypatch, capsys, shared_mb, files, started
):
    monkeypatch.setattr(machine, "shared_memory", lambda: shared_mb * 2**20)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    monkeypatch.setattr(pipeline, "prefetched", lambda *_, threads, workers: workers)
    loader = Loader(View(size=224), workers=6)
    assert loader.training_batches(EXAMPLES, Order(8, 128, 0), range(100), slice(None)) == started
    assert ("--shm-size" in capsys.readouterr().err) == (started < 6)


@pytest.mark.parametrize(
    ("coordinator", "bound"), [("127.0.0.1:1", "127.0.0.1:1"), ("node0:1", None)]
)
def test_the_coordinator_binds_to_no_name(monkeypatch, coordinator, bound):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: given.update(options))
    devices.join_hosts(coordinator, 2, 0)
    assert given["coordinator_bind_address"] == bound


def test_a_bucket_folder_that_lists_itself_is_empty_and_a_read_only_one_is_named(
    bucket, monkeypatch
):
    folder = RunFolder(bucket / "run")
    monkeypatch.setattr(type(bucket), "exists", lambda self: True)
    monkeypatch.setattr(type(bucket), "is_dir", lambda self: True)
    monkeypatch.setattr(type(bucket), "iterdir", lambda self: iter([type(self)(f"{self}/")]))
    folder.check_vacant()

    def forbidden(*_):
        raise PermissionError("403")

    monkeypatch.setattr(type(bucket), "write_bytes", forbidden)
    with pytest.raises(UserError, match=r"403.*may write.*application-default login"):
        paths.check_writable(folder.path)


@pytest.mark.slow
def test_the_check_command_notices_a_wrong_step_and_writes_nothing(
    fscil, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(preflight, "TIMED_SECONDS", 0.05)
    command = (
        "check",
        f"--config={TINY}:method=prototype",
        f"--config.data.path={photos}",
        f"--workdir={tmp_path / 'run'}",
    )
    out = fscil(*command).out
    assert (
        "cosine of 1.000" in out
        and "the base session's 48 steps" in out
        and not list(tmp_path.iterdir())
    )
    monkeypatch.setattr(
        devices,
        "on_one_cpu",
        lambda step, real=devices.on_one_cpu: (
            lambda state, frozen, group: real(step)(
                state,
                frozen,
                group._replace(inputs=group.inputs._replace(labels=(group.inputs.labels + 1) % 4)),
            )
        ),
    )
    assert "One step differs too much" in fscil(*command, status=1).err


def test_the_check_command_times_a_frozen_backbone(fscil, photos):
    weights = f"--config.backbone.weights={FIXTURES / 'pretrained/resnet'}"
    out = fscil(
        "check",
        f"--config={TINY}:backbone=resnet18_imagenet",
        weights,
        "--config.view.size=16",
        f"--config.data.path={photos}",
    ).out
    assert "to extract those of 68 images" in out


@pytest.mark.long
def test_check_steps_a_method_that_trains_through_a_frozen_backbone(fscil, photos, monkeypatch):
    monkeypatch.setattr(preflight, "TIMED_SECONDS", 0.05)
    weights = f"--config.backbone.weights={FIXTURES / 'pretrained/vit'}"
    fields = weights, "--config.view.size=32", f"--config.data.path={photos}"
    assert (
        "One step" in fscil("check", f"--config={TINY}:backbone=vit_base,method=aper", *fields).out
    )


@pytest.mark.parametrize(("hard", "raised"), [(2048, 2048), (9000, 4096), (-1, 4096)])
def test_the_command_raises_its_open_files_and_shares_no_cache_among_hosts(
    monkeypatch, hard, raised
):
    limits = []
    monkeypatch.setattr(tuning.resource, "getrlimit", lambda _: (256, hard))
    monkeypatch.setattr(tuning.resource, "setrlimit", lambda _, pair: limits.append(pair))
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    tuning.tune(several_hosts=True)
    assert limits == [(raised, hard)] and "JAX_COMPILATION_CACHE_DIR" not in tuning.os.environ


@pytest.mark.slow
def test_ten_steps_a_dispatch_are_the_steps_one_by_one(request, monkeypatch):
    params, logged = start_params(), []
    fields = with_training(epochs=13, momentum=0.9, learning_rate=0.01, precision="float32")
    monkeypatch.setattr(Readings, "LOG_EVERY", 1)
    monkeypatch.setattr(
        trainer.Observer, "log", lambda _, name, step, terms: logged.append((step, terms["loss"]))
    )
    expected = trained(params, **fields)
    request.getfixturevalue("accelerator")
    made = trainer_of(params, **fields)
    assert [count for _, count in made.groups(range(13))] == [10, 3]
    assert_close(made.run(params), expected)
    np.testing.assert_allclose(logged[13:], logged[:13], rtol=1e-4)


def test_training_goes_on_while_a_snapshot_is_written_and_hears_if_that_fails(
    photos, tmp_path, monkeypatch
):
    logged = threading.Event()

    def slow_and_failing(*_):
        assert logged.wait(
            60
        )  # The first log comes after step 5, and the first snapshot at step 4.
        raise UserError("The disk is full.")

    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Readings, "LOG_EVERY", 5)
    monkeypatch.setattr(RunFolder, "save_snapshot", slow_and_failing)
    monkeypatch.setattr(RunWriter, "log", lambda *_: logged.set())
    with pytest.raises(UserError, match="The disk is full"):
        run(photos, tmp_path, "method=prototype")
