"""The ResNets' convolutions and batch norm in C++, for long trials on a CPU.

    python -m benchmarks.kernels MODULE [ARGUMENT ...]

This runs a module, such as `fscil_jax` or `benchmarks.equal_time`, with kernels.cc in place of
XLA's kernels. The results are the same up to rounding. It needs `g++`, and cannot export a model.
`train.precision=bfloat16` is faster again on a processor with AVX512-BF16.
"""

import ctypes
import runpy
import subprocess
import sys
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fscil_jax.backbones import channels, convnets, convolution
from fscil_jax.backbones.channels import Channels, Maps
from fscil_jax.backbones.channels import sums as library_sums
from fscil_jax.backbones.convolution import Kernel

WIDTHS = (16, 32, 64)
FLAGS = "-O2", "-march=native", "-std=c++17", "-ffp-contract=fast", "-shared", "-fPIC", "-w"


@cache
def _build(*flags: str) -> dict[str, str]:
    """The name under which XLA knows each kernel."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cc"), f"{folder}/kernels.so"
        subprocess.run(
            ["g++", *flags, "-I", jax.ffi.include_dir(), source, "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    names = "convolve", "to_inputs", "to_kernel", "sums"
    targets = {name: f"fscil_{name}_{zlib.crc32(str(flags).encode())}" for name in names}
    for name, target in targets.items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[f"fscil_{name}"]))
    return targets


def _call(name: str, shape: tuple[int, ...], a: Array, b: Array, stride: int = 1) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    call = jax.ffi.ffi_call(_build(*FLAGS)[name], result, vmap_method="sequential")
    return call(a, b, stride=np.int64(stride))


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Layers for which there is no kernel here take the library's. The others give float32."""
    size, _, inputs, outputs = kernel.shape
    if outputs in WIDTHS and (size, inputs, stride) == (3, 3, 1):  # Three channels do not pair.
        return _direct(x.astype(jnp.float32), kernel.astype(jnp.float32), stride)
    # In float32 the library's Winograd convolution has the wide layers.
    widths = {"float32": WIDTHS, "bfloat16": (16, *range(32, 1025, 32))}.get(x.dtype.name, ())
    suits = outputs in widths and inputs in widths and size in (1, 3) and stride in (1, 2)
    return (_direct if suits else convolution.convolve)(x, kernel, stride)


def _in_pairs(kernel: Kernel) -> Kernel:
    """Of the same shape, but in bfloat16 each two inputs' weights lie side by side in memory."""
    if kernel.dtype == jnp.float32:
        return kernel
    return kernel.reshape(-1, 2, kernel.shape[3]).swapaxes(1, 2).reshape(kernel.shape)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _direct(x: Maps, kernel: Kernel, stride: int) -> Maps:
    sides = (-(-side // stride) for side in x.shape[1:3])
    return _call("convolve", (len(x), *sides, kernel.shape[3]), x, _in_pairs(kernel), stride)


def _backward(stride: int, kept: tuple[Maps, Kernel], cotangent: Maps) -> tuple[Maps, Kernel]:
    x, kernel = kept
    cotangent, backward = cotangent.astype(x.dtype), kernel.swapaxes(2, 3)
    if stride == 1:
        to_x = convolve(cotangent, backward[::-1, ::-1], stride)
    else:
        to_x = _call("to_inputs", x.shape, cotangent, _in_pairs(backward), stride)
    to_kernel = _call("to_kernel", kernel.shape, x, cotangent, stride)
    return to_x.astype(x.dtype), to_kernel.astype(x.dtype)


_direct.defvjp(lambda x, kernel, stride: (_direct(x, kernel, stride), (x, kernel)), _backward)


def sums(x: Maps, factor: Maps) -> tuple[Channels, Channels]:
    if x.shape[3] % 16:
        return library_sums(x, factor)
    plain, products = _call("sums", (2, x.shape[3]), x, factor)
    return plain, products


def install() -> None:
    """For every convolutional backbone that this process compiles from now on."""
    convnets.convolve, channels.sums = convolve, sums


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
