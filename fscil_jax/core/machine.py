"""What this machine offers."""

import os
import resource
import shutil
import sys
from pathlib import Path

import platformdirs
import psutil

_BATCHES_A_WORKER = 8  # It holds about six.
_FILES_A_WORKER = 50  # 23 descriptors, and 26 semaphores, which macOS counts too.
_OTHER_FILES = 100
_MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # Of cgroups v2 and v1.


def cache_folder() -> Path:
    return Path(os.environ.get("FSCIL_CACHE") or platformdirs.user_cache_dir("fscil-jax"))


def cores() -> int:
    """Those that this process may use, which on a cluster are not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory(root: Path = Path("/")) -> int:
    """The bytes that this process may use: the machine's, or its container's or job's limit."""
    limits, groups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _MEMORY_LIMITS:
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                file = root / "sys/fs/cgroup" / controller / folder / _MEMORY_LIMITS[controller]
                if file.exists() and (limit := file.read_text().strip()) != "max":
                    limits.append(int(limit))
    return min(limits)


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
