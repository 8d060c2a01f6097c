"""Process-wide speed settings. Commands apply them; importing the library never does.

Each yields to the user's own environment.
"""

import ctypes
import os
import platform
import re
import resource
from importlib.metadata import version
from importlib.util import find_spec

from fscil_jax.core.machine import cache_folder

# XLA otherwise times many kernels for each product, for about 6 s a program on an H100.
QUICK_GPU_TUNING = (
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_experimental_enable_fusion_autotuner=false",
)
# XLA aborts on a flag that it does not know. Every jaxlib from 0.10.0 to this one knows both.
_LAST_CHECKED_JAXLIB = (0, 12, 2)
_OPEN_FILES = 4096
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.


def tune(*, several_hosts: bool = False) -> None:
    """Call before importing JAX."""
    if not several_hosts:  # JAX lets only host 0 write, so the hosts' caches would differ.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    _shorten_gpu_tuning()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES
    if 0 <= soft < most:  # Input workers take many.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (tuned_by_user or _accelerator_installed()):
        # Otherwise each step's scratch memory goes back to the kernel, to be faulted in again.
        options = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_ARENA_MAX: 1}
        options[_M_MXFAST] = 0  # Small chunks held beside a freed block would prevent its reuse.
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def _shorten_gpu_tuning() -> None:
    own = os.environ.get("XLA_FLAGS", "").strip()
    in_a_file = own and not own.startswith("-")  # XLA then reads the whole value as a path.
    jaxlib = tuple(map(int, re.findall(r"\d+", version("jaxlib"))[:3]))
    cuda = any(map(find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin")))
    if cuda and jaxlib <= _LAST_CHECKED_JAXLIB and not in_a_file:
        unset = [flag for flag in QUICK_GPU_TUNING if flag.partition("=")[0] not in own]
        os.environ["XLA_FLAGS"] = " ".join([*unset, own]).strip()


def _accelerator_installed() -> bool:
    """Its scratch memory is its own, and one arena would make the input's threads queue."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(
        map(find_spec, ("jax_plugins", "libtpu"))
    )
