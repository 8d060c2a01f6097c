"""Independent random streams, each named by a purpose and a position."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int | str) -> np.random.Generator:
    """The same arguments give the same stream; any others give an unrelated one."""
    path = [
        zlib.crc32(p.encode(errors="replace")) if isinstance(p, str) else p
        for p in (purpose, *position)
    ]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=path))
