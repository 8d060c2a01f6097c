import gc
import json
import signal
import socket
import weakref

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax.backbones import convnets
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Decoded, Examples
from fscil_jax.experiment import initialisation
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.training import devices
from tests.support import finish, has_snapshot, run, start, wait_for

# The batch is the whole base session. Three shots and 3 test images divide among no devices.
ONE_STEP = {"train.epochs": 1, "train.batch_size": 32, "protocol.way": 1, "protocol.sessions": 1}
FLAGS = [f"--config.{name}={value}" for name, value in ONE_STEP.items()]


def on_devices(count, **more):
    return {"JAX_NUM_CPU_DEVICES": str(count), **more}


def start_two_hosts(data, workdir, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--hosts=2", *arguments]
    return [
        start(data, workdir, *flags, f"--host-id={i}", environment=on_devices(1, **environment))
        for i in (0, 1)
    ]


def distance(folder, other):
    leaves = (jax.tree.leaves(fscil_jax.load(path).params) for path in (folder, other))
    return max(abs(a - b).max() / abs(b).max() for a, b in zip(*leaves, strict=True))


@pytest.fixture(scope="module")
def on_two(photos, tmp_path_factory):
    run(photos, folder := tmp_path_factory.mktemp("runs") / "two", **ONE_STEP)
    return folder


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.long
def test_the_first_step_is_the_same_on_any_devices(photos, on_two, tmp_path, count):
    _, err = finish(start(photos, tmp_path, *FLAGS, environment=on_devices(count)))
    assert f"Running on {count} x cpu" in err
    assert distance(tmp_path, on_two) < 1e-4
    assert (tmp_path / "results.json").read_text() == (on_two / "results.json").read_text()


@pytest.mark.long
def test_that_fails_without_synchronised_batch_norm(photos, on_two, tmp_path):
    finish(
        start(
            photos, tmp_path, *FLAGS, environment=on_devices(2, TEST_UNSYNCHRONISED_BATCH_NORM="1")
        )
    )
    assert distance(tmp_path, on_two) > 1e-2


@pytest.mark.slow
def test_two_processes_do_what_one_does(photos, on_two, tmp_path):
    (table, err), (silence, _) = map(finish, start_two_hosts(photos, tmp_path, *FLAGS))
    assert "on 2 hosts" in err and "accuracy*" in table and "accuracy*" not in silence
    assert distance(tmp_path, on_two) < 1e-4
    results = json.loads((tmp_path / "results.json").read_text())
    assert [session["test_images"] for session in results["sessions"]] == [12, 15]
    assert results == json.loads((on_two / "results.json").read_text())
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1


@pytest.mark.long
def test_sigterm_to_one_host_stops_both_and_another_layout_resumes(photos, tmp_path, capsys):
    hosts = start_two_hosts(photos, tmp_path, "--config.train.epochs=60", TEST_SAVE_EVERY_EPOCH="1")
    try:
        wait_for(lambda: has_snapshot(tmp_path), hosts[0])
        hosts[1].send_signal(signal.SIGTERM)
        for host in hosts:
            finish(host, status=143)
    finally:
        for host in hosts:
            host.kill()
    assert run(photos, tmp_path, train__epochs=60)["summary"]["first_accuracy"] > 75
    assert "Resuming session 0 at step" in capsys.readouterr().err


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.slow
def test_the_real_step_lowers_for_accelerators(platform, monkeypatch):
    forms = convnets.for_platform("gpu" if platform == "cuda" else platform)
    monkeypatch.setattr(convnets, "for_platform", lambda _: forms)
    settings = Settings.of(read_config("cifar:backbone=resnet20", {"train.precision": "bfloat16"}))
    initial = initialisation.untrained(settings)
    model = Model(initial.settings, initial.architecture)
    examples = Examples.of(
        Decoded(np.zeros((128, 32, 32, 3), np.uint8), 32), np.arange(128) % 60, [""] * 128
    )
    params, session = model.random_params(), learning.make_session(model, [range(60)], examples)
    params["method"] = model.method.begin(params, session)
    trainer = learning.make_trainer(model, params, model.method.stages(params, session)[0])
    step, state, frozen = trainer.start(params)
    ((inputs, _),) = trainer.groups(range(1))
    exported = jax.export.export(jax.jit(step), platforms=[platform])(
        *devices.replicate((state, frozen)), inputs
    )
    text = exported.mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert exported.nr_devices == 2 and "all_reduce" in text and "all_gather" in text
    assert convolutions and all("xf32>" not in line for line in convolutions)
    assert "stablehlo.while" not in text and "callback" not in text  # Nothing meant for CPUs.
    assert {str(value.dtype) for value in exported.out_avals} <= {"float32", "int32"}


def test_a_long_series_of_stages_frees_the_earlier_ones_programs():
    alive = weakref.WeakSet()
    for _ in range(40):

        def step(x):
            return x + 1

        alive.add(step)
        devices.parallel(step)(np.zeros(devices.local_count()))
    gc.collect()
    assert len(alive) <= 32
