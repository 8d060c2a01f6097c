"""The C++ kernels of long trials give what XLA's plain operations do."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import kernels
from fscil_jax.backbones import channels

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]

# Height, width, inputs, outputs, size and stride: every tile, and two layers that have no kernel.
LAYERS = [
    (5, 32, 3, 16, 3, 1),
    (4, 7, 3, 32, 3, 1),
    (18, 18, 16, 16, 3, 1),
    (6, 32, 16, 32, 3, 2),
    (9, 9, 32, 64, 1, 2),
    (9, 9, 64, 16, 1, 1),
    (11, 8, 64, 64, 3, 1),
    (7, 26, 64, 32, 3, 2),
    (4, 4, 8, 16, 3, 1),
    (4, 4, 16, 24, 3, 2),
]
PAIRED = [*LAYERS[:-2], (7, 14, 128, 160, 3, 2), (7, 7, 160, 160, 3, 1)]


@pytest.fixture(autouse=True, params=[8, 16])
def lanes(request, monkeypatch):
    """The tiles of AVX2 and those of AVX-512, whichever this processor has."""
    monkeypatch.setattr(kernels, "FLAGS", (*kernels.FLAGS, f"-DLANES={request.param}"))


def normalised(y, gain, shift):
    mean, mean_square = channels.moments(y)
    return channels.affine(y - mean, gain / jnp.sqrt(mean_square - mean**2), shift)


@pytest.mark.parametrize(("height", "width", "inputs", "outputs", "size", "stride"), LAYERS)
def test_a_layer_and_its_gradients(monkeypatch, height, width, inputs, outputs, size, stride):
    monkeypatch.setattr(channels, "sums", kernels.sums)

    def ours(x, kernel, *norm):
        y = kernels.convolve(x, kernel, stride)
        return y + normalised(y, *norm)

    def plain(x, kernel, gain, shift):
        padding, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)
        return y + (y - y.mean(axis=(0, 1, 2))) / y.std(axis=(0, 1, 2)) * gain + shift

    rng = np.random.default_rng(0)
    shapes = (3, height, width, inputs), (size, size, inputs, outputs), (outputs,), (outputs,)
    arguments = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    cotangent = rng.normal(size=jax.eval_shape(plain, *arguments).shape).astype(np.float32)

    def with_gradients(layer):
        y, backward = jax.vjp(layer, *arguments)
        return y, *backward(cotangent)

    found, expected = (jax.jit(with_gradients, static_argnums=0)(layer) for layer in (ours, plain))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.parametrize(("height", "width", "inputs", "outputs", "size", "stride"), PAIRED)
def test_bfloat16_operands_are_summed_in_float32(height, width, inputs, outputs, size, stride):
    def plain(x, kernel):
        padding, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)

    # Small whole numbers, so that the only rounding is that of the two gradients to bfloat16.
    rng = np.random.default_rng(0)
    shapes = (3, height, width, inputs), (size, size, inputs, outputs)
    arguments = [rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes]
    expected, plain_backward = jax.vjp(plain, *arguments)
    cotangent = rng.integers(-9, 10, expected.shape).astype(np.float32)

    halves = [each.astype(jnp.bfloat16) for each in arguments]
    found, backward = jax.vjp(lambda x, kernel: kernels.convolve(x, kernel, stride), *halves)
    np.testing.assert_array_equal(found, expected)
    for ours, exact in zip(backward(cotangent), plain_backward(cotangent), strict=True):
        np.testing.assert_array_equal(ours, exact.astype(jnp.bfloat16))
