"""Process-wide speed settings. Commands apply them; importing the library never does.

Each yields to the user's own environment.
"""

import ctypes
import os
import platform
import resource
from importlib.util import find_spec

from fscil_jax.machine import cache_folder

_OPEN_FILES = 4096
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.


def tune(*, several_hosts: bool = False) -> None:
    """Call before importing JAX."""
    if not several_hosts:  # JAX lets only host 0 write, so the hosts' caches would differ.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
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


def _accelerator_installed() -> bool:
    """Its scratch memory is its own, and one arena would make the input's threads queue."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(
        map(find_spec, ("jax_plugins", "libtpu"))
    )
