"""LoRA (Hu et al., ICLR 2022): a kernel `W` is held, and `W + down @ up` trains in its place.

The factors exist only within a stage, as two more leaves beside their kernel. Every hook of a
method gets the sum, and so does whatever follows the stage. Only a snapshot keeps them apart.
"""

from collections.abc import Sequence

import numpy as np

from fscil_jax.core.seeds import generator
from fscil_jax.core.trees import Tree
from fscil_jax.training import partition
from fscil_jax.training.partition import Leaves

_DOWN, _UP = "_lora_down", "_lora_up"


def linear_layers(leaves: Leaves) -> dict[str, str]:
    """By the path of its kernel, the name of each linear layer in the backbone."""
    return {
        path: path.split("/")[-2]
        for path, leaf in leaves.items()
        if path.startswith("backbone/") and path.endswith("/kernel") and leaf.ndim == 2
    }


def factored(
    trainable: Leaves, frozen: Leaves, rank: int, layers: Sequence[str], seed: int
) -> tuple[Leaves, Leaves]:
    """The same two parts, where nothing of the backbone trains but the factors of `layers`.

    `up` starts at zero, so the first step sees the weights as they were. A snapshot's factors stay.
    """
    leaves = frozen | trainable
    moving = {path: leaf for path, leaf in trainable.items() if not path.startswith("backbone/")}
    for path, name in linear_layers(trainable).items():
        if name in layers:
            inputs, outputs = leaves[path].shape
            down = generator(seed, "lora", path).uniform(-1, 1, (inputs, rank)) / inputs**0.5
            for suffix, start in ((_DOWN, down), (_UP, np.zeros((rank, outputs)))):
                moving[path + suffix] = leaves.get(path + suffix, start.astype(np.float32))
    return moving, {path: leaf for path, leaf in leaves.items() if path not in moving}


def folded(params: Tree) -> Tree:
    """With any factors multiplied, and added to their kernels."""
    leaves = partition.flat(params)
    for path in [path.removesuffix(_DOWN) for path in leaves if path.endswith(_DOWN)]:
        leaves[path] = leaves[path] + leaves.pop(path + _DOWN) @ leaves.pop(path + _UP)
    return partition.merge(leaves)
