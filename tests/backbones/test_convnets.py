import jax
import numpy as np
import pytest

from fscil_jax import backbones


@pytest.mark.parametrize(
    ("name", "size", "patches", "parameters"),
    [
        ("resnet20", 32, (64, 64), 271_824),
        ("resnet12", 32, (64, 640), 12_424_320),
        ("resnet12", 84, (25, 640), 12_424_320),
        ("resnet18", 224, (49, 512), 11_689_512 - 513_000),  # torchvision's, less its classifier.
    ],
)
def test_sizes(name, size, patches, parameters):
    network = backbones.build(backbones.from_scratch(name, size))
    images = jax.ShapeDtypeStruct((2, size, size, 3), np.float32)
    features, variables = jax.eval_shape(
        lambda x: network.init_with_output(jax.random.key(0), x, train=False), images
    )
    assert features.patches.shape == (2, *patches)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameters
