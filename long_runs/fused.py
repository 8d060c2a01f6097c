"""Runs `fscil` with ResNet-20's bfloat16 passes in C++, on one processor with AVX512-BF16.

    python fused.py run --config=cifar:backbone=resnet20 --config.train.precision=bfloat16

It needs `g++`. Passes in float32, and so all scoring, stay the library's own.
"""

import ctypes
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fscil_jax.backbones import convnets
from fscil_jax.backbones.forms.plain import Kernel, Maps
from fscil_jax.cli import main

Rows = Float[Array, "layers 4 channels"]  # Scale, bias, mean and variance.
FLAGS = "-O2 -march=native -std=c++17 -fopenmp -fno-strict-aliasing -shared -fPIC -w"


def _call(results: list[Any], *arrays: Array, **attributes: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return jax.ffi.ffi_call("fscil_fused", shapes)(*arrays, **attributes)


def _forward(train: bool, x: Maps, rows: Rows, kernels: list[Kernel]) -> tuple[Any, Any]:
    width, side = rows.shape[2], x.shape[1] // (2 if len(kernels) == 3 else 1)
    maps = jax.ShapeDtypeStruct((len(x), side, side, width), x.dtype)
    results = [maps, rows, *[maps] * len(kernels)]
    y, rows, *inner = _call(
        results, x, rows, *kernels, width=np.int64(width), train=train, back=False
    )
    return (y, rows), (y, x, rows, kernels, inner)


def _backward(train: bool, kept: Any, slopes: tuple[Maps, Rows]) -> tuple[Any, ...]:
    y, x, rows, kernels, inner = kept
    arrays = slopes[0], y, x, rows, *kernels, *inner
    to_x, to_rows, *to_kernels, _ = _call(
        [x, rows, *kernels, y], *arrays, width=np.int64(rows.shape[2]), train=train, back=True
    )
    return to_x if len(kernels) > 1 else None, to_rows, to_kernels


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(train: bool, x: Maps, rows: Rows, kernels: list[Kernel]) -> tuple[Maps, Rows]:
    return _forward(train, x, rows, kernels)[0]


_fused.defvjp(_forward, _backward)


def _through(layers: list[convnets.ConvNorm], x: Maps) -> Maps:
    names = ("params", "scale"), ("params", "bias"), *[("batch_stats", n) for n in _STATISTICS]
    rows = jnp.array([[layer.get_variable(*name) for name in names] for layer in layers])
    kernels = [layer.get_variable("params", "kernel") for layer in layers]
    if x.shape[3] == 3:  # Channels go in pairs.
        x = jnp.pad(x, [(0, 0)] * 3 + [(0, 1)])
        kernels = [jnp.pad(kernels[0], [(0, 0), (0, 0), (0, 1), (0, 0)])]
    y, measured = _fused(layers[0].train, x, rows, kernels)
    for layer, statistics in zip(layers, 0.9 * rows + 0.1 * measured, strict=True):
        for name, value in zip(_STATISTICS, statistics[2:], strict=True) if layer.train else ():
            layer.put_variable("batch_stats", name, value)
    return y


_STATISTICS = "mean", "variance"
_rectified = convnets._rectified


def _suits(module: nn.Module, x: Maps) -> bool:
    return x.dtype == jnp.bfloat16 and len(x) % 2 == 0 and not module.is_initializing()


class _Block(convnets.BasicBlock):
    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        if not _suits(self, x):
            return super().__call__(x)
        names = ("layer1", "layer2", "shortcut")[: 1 + self.stride]
        return _through([self.layer(self.width, name=name) for name in names], x)


def _stem(layer: convnets.ConvNorm, x: Maps) -> Maps:
    return _through([layer], x) if _suits(layer, x) else _rectified(layer, x)


def install() -> None:
    source = Path(__file__).with_suffix(".cc")
    if not (built := source.with_name("libfused.so")).exists():
        command = "g++", *FLAGS.split(), "-I", jax.ffi.include_dir(), source, "-o", built
        subprocess.run(command, check=True)
    jax.ffi.register_ffi_target("fscil_fused", jax.ffi.pycapsule(ctypes.CDLL(built).fscil_fused))
    convnets.BasicBlock, convnets._rectified = _Block, _stem


if __name__ == "__main__":
    install()
    sys.exit(main())
