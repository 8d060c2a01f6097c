"""Each platform's forms equal the plain ones, in values and gradients. All of them run on a CPU."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fscil_jax.backbones import Backbone
from fscil_jax.backbones.convnets import ResNet, ResNet12
from fscil_jax.backbones.forms import cpu, for_platform, gpu, plain
from fscil_jax.backbones.forms.plain import Scaled


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_same(fast, definition, *arguments, tolerance=1e-5):
    """The gradients are those of a random weighting of the outputs."""
    shape = jax.eval_shape(definition, *arguments)
    cotangent = np.random.default_rng(1).standard_normal(shape.shape).astype(shape.dtype)

    def with_gradients(function, arguments, cotangent):
        y, pull_back = jax.vjp(function, *arguments)
        return jax.tree.map(jnp.float32, jax.tree.leaves((y, pull_back(cotangent))))

    found, expected = (
        jax.jit(partial(with_gradients, f))(arguments, cotangent) for f in (fast, definition)
    )
    for ours, right in zip(found, expected, strict=True):
        assert ours.shape == right.shape and np.isfinite(right).all()
        np.testing.assert_allclose(ours, right, rtol=0, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize(
    ("height", "width", "size", "stride", "inputs", "outputs"),
    [
        (8, 6, 3, 1, 3, 16),
        (7, 7, 3, 1, 16, 8),
        (8, 8, 3, 1, 8, 40),
        (9, 8, 3, 2, 4, 8),
        (8, 7, 1, 2, 4, 8),
        (5, 4, 1, 1, 4, 8),
        (12, 10, 7, 2, 3, 8),
        (11, 9, 7, 2, 3, 8),
        (19, 18, 3, 1, 64, 72),  # This and the next take Winograd's route.
        (7, 7, 3, 1, 256, 264),
    ],
)
def test_the_cpu_convolution(height, width, size, stride, inputs, outputs):
    arguments = normal((6, height, width, inputs), (size, size, inputs, outputs))
    assert_same(*(partial(f, stride=stride) for f in (cpu.convolve, plain.convolve)), *arguments)


@pytest.mark.parametrize(
    ("form", "size", "stride", "inputs", "outputs"),
    [(gpu.packed, 3, 1, 3, 16), (gpu.packed, 3, 1, 32, 32), (gpu.stem, 7, 2, 3, 8)],
)
def test_the_gpu_convolutions(form, size, stride, inputs, outputs):
    arguments = normal((2, 10, 12, inputs), (size, size, inputs, outputs))
    assert_same(form, partial(plain.convolve, stride=stride), *arguments)


@pytest.mark.parametrize(
    ("dtype", "side", "kernel", "stride", "convolved"),
    [
        ("bfloat16", 8, (3, 3, 16, 16), 1, (3, 3, 64, 64)),
        ("bfloat16", 6, (3, 3, 16, 32), 1, (3, 3, 32, 64)),
        ("bfloat16", 8, (7, 7, 3, 64), 2, (4, 4, 16, 64)),
        ("bfloat16", 6, (3, 3, 16, 16), 1, None),
        ("bfloat16", 8, (3, 3, 16, 32), 2, None),
        ("bfloat16", 9, (7, 7, 3, 64), 2, None),
        ("float32", 8, (3, 3, 16, 16), 1, None),
    ],
)
def test_a_gpu_rewrites_the_layers_that_it_can(dtype, side, kernel, stride, convolved):
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((2, side, side, kernel[2]), kernel))
    traced = jax.make_jaxpr(partial(for_platform("gpu").convolve, stride=stride))(*shapes)
    (call,) = (step for step in traced.eqns if step.primitive is jax.lax.conv_general_dilated_p)
    assert call.invars[1].aval.shape == (convolved or kernel)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_batch_norms_sums(platform):
    forms, (y, gain, shift) = for_platform(platform), normal((4, 3, 2, 5), (5,), (5,))
    assert_same(forms.moments, plain.moments, y)
    assert_same(forms.affine, plain.affine, y, gain, shift)


def pooling(platform, size):
    return lambda terms: for_platform(platform).pooled_sum(terms, size, jnp.float32)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("size", "count"), [(2, 2), (3, 1)])
def test_pooling_with_an_odd_side_and_gains_of_both_signs(platform, size, count):
    parts = normal(*[(2, 7, 6, 8), (8,), (8,)] * count)
    terms = [Scaled(*parts[start : start + 3]) for start in range(0, len(parts), 3)]
    assert terms[0].gain.min() < 0 < terms[0].gain.max()
    assert_same(pooling(platform, size), pooling("plain", size), terms)
    exported, expected = (jax.jit(pooling(name, size))(terms) for name in ("export", "plain"))
    np.testing.assert_allclose(exported, expected, atol=1e-5)  # An export has no gradients.


@pytest.mark.parametrize("size", [2, 3])
def test_pooling_gives_a_tie_to_the_first_pixel(size):
    """A flat background makes ties. A gain of zero makes nothing else."""
    maps, shift = normal((2, 6, 7, 3), (3,))
    terms = [Scaled(np.sign(maps), np.float32([1, -2, 0]), shift)]
    assert_same(pooling("cpu", size), pooling("plain", size), terms)


@pytest.mark.parametrize("size", [2, 3])
def test_pooling_in_bfloat16(size):
    maps, gain, shift = normal((2, 7, 6, 8), (8,), (8,))
    terms = [Scaled(maps.astype(jnp.bfloat16).astype(np.float32), gain, shift)]
    found, expected = (
        jax.jit(for_platform(name).pooled_sum, static_argnums=(1, 2))(terms, size, jnp.bfloat16)
        for name in ("gpu", "plain")
    )
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), np.float32(expected), rtol=2**-7, atol=1e-6)


def test_the_machine_chooses_and_an_unknown_one_gets_the_definitions(monkeypatch):
    assert for_platform(None) is cpu.FORMS
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert for_platform(None) is gpu.FORMS
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert for_platform(None) == plain.Forms()


def test_a_plug_in_around_a_built_in_network_exports_with_ordinary_operations():
    class Around(Backbone):
        def build_layers(self, train):
            yield "all", partial(ResNet(widths=(4,), blocks=1), train=train, until="stage1_block1")

    def traced(platform):
        start = partial(Around(platform=platform).init_with_output, train=False)
        return str(jax.make_jaxpr(start)(jax.random.key(0), np.zeros((1, 8, 8, 3), np.float32)))

    assert "custom_vjp" in traced("cpu") and "custom_vjp" not in traced("export")


def training_pass(network, images):
    """It gives the patches as a function of the parameters, and random parameters."""
    shapes = jax.eval_shape(partial(network.init, train=False), jax.random.key(0), images)
    leaves, structure = jax.tree.flatten(shapes)
    variables = jax.tree.unflatten(structure, normal(*(leaf.shape for leaf in leaves)))

    def patches(params):
        keys = {"rows": jax.random.key(2)}
        given = variables | {"params": params}
        return network.apply(given, images, True, mutable="batch_stats", rngs=keys)[0].patches

    return patches, variables["params"]


@pytest.mark.parametrize(
    ("platform", "network"),
    [
        ("gpu", ResNet(widths=(16,), blocks=1)),
        ("cpu", ResNet12(widths=(4,))),
        ("gpu", ResNet12(widths=(4,), stochastic_depth=0.5)),
    ],
)
def test_a_network_trains_alike(platform, network):
    (images,) = normal((4, 16, 16, 3))
    (fast, params), (definition, _) = (
        training_pass(network.clone(platform=name), images) for name in (platform, "plain")
    )
    assert_same(fast, definition, params, tolerance=1e-3)


def test_a_wrapper_can_change_a_layer_whose_scaling_would_follow_the_pooling():
    def negating(call, arguments, keywords, context):
        y = call(*arguments, **keywords)
        return -y if (context.module.name, context.method_name) == ("layer3", "__call__") else y

    patches, params = training_pass(ResNet12(widths=(4,)), *normal((2, 4, 4, 3)))
    with nn.intercept_methods(negating):
        wrapped = jax.jit(partial(patches))(params)
    last = params["block1"]["layer3"]
    last |= {"scale": -last["scale"], "bias": -last["bias"]}
    np.testing.assert_allclose(wrapped, jax.jit(patches)(params), atol=1e-4)
