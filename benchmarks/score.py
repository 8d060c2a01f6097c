"""The composition score with its gradient, beside a plain einsum and broadcasting PyTorch."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.measuring import isolated, milliseconds, print_header, print_row

SHAPES = {  # B, n, C, N, d
    "CIFAR ResNet-20": (128, 64, 60, 64, 64),
    "miniImageNet ResNet-12": (128, 25, 60, 25, 640),
    "CUB ResNet-18": (128, 49, 100, 49, 512),
    "CIFAR ResNet-12": (128, 64, 60, 64, 640),
}
POWER = 0.8


def operands(shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    images, patches, classes, primitives, d = shape
    rng = np.random.default_rng(0)
    x = rng.standard_normal((images, patches, d), np.float32).clip(0)  # As after a ReLU.
    return x, rng.standard_normal((classes, primitives, d), np.float32)


def time_jax(shape: list[int], form: str | None) -> tuple[float, float]:
    """Milliseconds, and the sum of the scores, by which the versions are checked to agree."""
    import jax
    import jax.numpy as jnp

    from fscil_jax import composition_score

    def plain(x: jax.Array, z: jax.Array) -> jax.Array:
        x = jnp.where(x > 0, jnp.where(x > 0, x, 1) ** POWER, x)
        x, z = (sets - sets.mean(axis=-1, keepdims=True) for sets in (x, z))
        x_norm, z_norm = (jnp.linalg.norm(sets @ sets.mT, axis=(1, 2)) for sets in (x, z))
        return jnp.square(jnp.einsum("bnd,ckd->bcnk", x, z)).sum(axis=(2, 3)) / jnp.outer(
            x_norm, z_norm
        )

    def total(x: jax.Array, z: jax.Array) -> jax.Array:
        contraction: Any = form
        return (
            plain(x, z)
            if form == "einsum"
            else composition_score(x, z, POWER, contraction=contraction)
        ).sum()

    compiled, arrays = jax.jit(jax.value_and_grad(total, (0, 1))), jax.device_put(operands(shape))
    return milliseconds(lambda: jax.block_until_ready(compiled(*arrays))), float(
        compiled(*arrays)[0]
    )


def time_torch(shape: list[int]) -> tuple[float, float]:
    import torch

    from benchmarks.torch_baseline import DEVICE, score

    x, z = (torch.tensor(array, device=DEVICE, requires_grad=True) for array in operands(shape))

    def call() -> float:
        total = score(x, z, POWER, "broadcast").sum()
        torch.autograd.grad(total, (x, z))
        return total.item()

    return milliseconds(call), call()


def main() -> None:
    print_header(
        "Shape",
        "B, n, C, N, d",
        "Ours (ms)",
        "cross",
        "Gram",
        "Plain einsum",
        "PyTorch",
        "Speed-up",
    )
    for name, shape in SHAPES.items():
        readings = [isolated(time_jax, shape, form) for form in (None, "cross", "gram", "einsum")]
        if find_spec("torch"):
            readings.append(isolated(time_torch, shape, stock_allocator=True))
        times, totals = zip(*readings, strict=True)
        np.testing.assert_allclose(totals, totals[0], rtol=2e-3)
        against = [f"{times[4] / times[0]:.1f}x"] if times[4:] else ["not installed", ""]
        print_row([name, ", ".join(map(str, shape)), *times, *against])


if __name__ == "__main__":
    main()
