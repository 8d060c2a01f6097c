"""Names for values, which are the same on any machine and with any version of a library."""

import hashlib
import json
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from fscil_jax.core.trees import Tree


def of_json(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def of_arrays(tree: Tree) -> str:
    """Of their paths, types, shapes and values."""
    total = hashlib.sha256()
    for path, leaf in sorted(flatten_dict(tree).items()):
        array = np.asarray(leaf)
        total.update(json.dumps([path, array.dtype.name, array.shape]).encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()[:32]
