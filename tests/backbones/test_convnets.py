import jax
import numpy as np
import pytest

from fscil_jax import backbones
from fscil_jax.backbones.convolution import convolve


@pytest.mark.parametrize(
    ("side", "size", "stride", "inputs", "outputs"),
    [
        (8, 3, 1, 3, 16),
        (7, 3, 1, 16, 8),
        (8, 3, 1, 8, 40),
        (9, 3, 2, 4, 8),
        (8, 1, 2, 4, 8),
        (19, 3, 1, 64, 72),
        (7, 3, 1, 256, 264),
    ],  # The last two take Winograd's route.
)
def test_the_cpu_convolution_is_a_convolution(side, size, stride, inputs, outputs):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6, side, side, inputs), np.float32)
    kernel = rng.standard_normal((size, size, inputs, outputs), np.float32)

    def stock(x, kernel, stride):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, [(size // 2,) * 2] * 2, dimension_numbers=layout
        )

    def with_gradients(function):
        y, pull_back = jax.vjp(lambda x, kernel: function(x, kernel, stride), x, kernel)
        return y, *pull_back(np.random.default_rng(1).standard_normal(y.shape, np.float32))

    for ours, expected in zip(with_gradients(convolve), with_gradients(stock), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())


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
