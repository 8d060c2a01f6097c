"""What this machine offers."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("FSCIL_CACHE") or platformdirs.user_cache_dir("fscil-jax"))


def cores() -> int:
    """Those that this process may use, which on a cluster are not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
