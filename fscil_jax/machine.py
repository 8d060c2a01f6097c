"""What this machine offers."""

import os
import resource
import shutil
import sys
from pathlib import Path

import platformdirs

_BATCHES_A_WORKER = 8  # It holds about six.
_FILES_A_WORKER = 50  # 23 descriptors, and 26 semaphores, which macOS counts too.
_OTHER_FILES = 100


def cache_folder() -> Path:
    return Path(os.environ.get("FSCIL_CACHE") or platformdirs.user_cache_dir("fscil-jax"))


def cores() -> int:
    """Those that this process may use, which on a cluster are not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shared_memory() -> int | None:
    """Free bytes, where it is a file system of limited size."""
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None


def most_workers(batch_bytes: int) -> int:
    """How many input workers the shared memory and the limit on open files leave room for."""
    files, free = resource.getrlimit(resource.RLIMIT_NOFILE)[0], shared_memory()
    by_files = (
        sys.maxsize
        if files == resource.RLIM_INFINITY
        else (files - _OTHER_FILES) // _FILES_A_WORKER
    )
    return max(
        0, min(by_files, sys.maxsize if free is None else free // (_BATCHES_A_WORKER * batch_bytes))
    )
