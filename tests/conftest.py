import gc
import os
import socket
import sys
import tempfile
import uuid
from importlib.metadata import version
from pathlib import Path

import pytest

# Before JAX is imported. Commands that the tests start inherit these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Tiny runs are mostly compiling.
if os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1" and version("jax").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each core has a worker already.
gc.set_threshold(100_000)  # Tracing makes many small objects.
if "FSCIL_TEST_SCRATCH" not in os.environ:
    _scratch = tempfile.TemporaryDirectory(prefix="fscil-tests-")
    os.environ["FSCIL_TEST_SCRATCH"] = _scratch.name
os.environ["FSCIL_CACHE"] = os.environ["FSCIL_TEST_SCRATCH"]
os.environ["FSCIL_FEATURES"] = os.environ["FSCIL_FEATURES_MB"] = ""
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(os.environ["FSCIL_CACHE"]) / "compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"


@pytest.fixture(autouse=True)
def _only_loopback(request, monkeypatch):
    """Nothing may go to the network unasked."""
    if request.node.get_closest_marker("hub"):
        return
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr("fscil_jax.data.sources.downloads.FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True)
def feature_cache(tmp_path_factory, monkeypatch):
    """Each test has its own, so that none depends on what another has extracted."""
    folder = tmp_path_factory.getbasetemp() / "features" / uuid.uuid4().hex
    monkeypatch.setenv("FSCIL_FEATURES", str(folder))
    return folder


@pytest.fixture
def fscil(capsys):
    """Runs a command in this process, and gives what it printed."""
    from fscil_jax.cli import main

    def call(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return call


@pytest.fixture
def registry(monkeypatch):
    """Forgets afterwards what the test registers."""
    import fscil_jax.config  # noqa: F401
    from fscil_jax.core.registry import REGISTRY

    built_in = {role: dict(parts) for role, parts in REGISTRY._parts.items()}

    code = dict(REGISTRY._code)

    def forget():
        REGISTRY._code = dict(code)
        for role, parts in built_in.items():
            REGISTRY._parts[role] = dict(parts)

    monkeypatch.setattr(REGISTRY, "forget", forget, raising=False)
    monkeypatch.setattr("sys.path", list(sys.path))
    yield REGISTRY
    forget()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Eight classes with a train/test split. Tests must not change it."""
    from tests.support import write_classes

    return write_classes(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def finished(photos, tmp_path_factory):
    """A finished run of tests/tiny.py. Tests must not change it."""
    from tests.support import run

    run(photos, folder := tmp_path_factory.mktemp("runs") / "finished")
    return folder


@pytest.fixture
def bucket(monkeypatch):
    """`gs://bucket`, held in memory. Like a real one it has objects, and no folders or renames."""
    from etils import epath
    from etils.epath import backend
    from fsspec.implementations.memory import MemoryFileSystem

    from fscil_jax.storage import lock

    class Bucket(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def mkdir(self, path, **options):
            pass

        def makedirs(self, path, **options):
            pass

        def mv(self, *arguments, **options):
            raise NotImplementedError

    real = backend.fsspec_backend.fs
    stand_in = Bucket()
    monkeypatch.setattr(
        backend.fsspec_backend,
        "fs",
        lambda path: stand_in if str(path).startswith("gs://") else real(path),
    )
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.4)
    return epath.Path("gs://bucket")
