"""Compile each recipe's training step for an H100, on a machine that has none. Nothing is run.

pip install ".[h100]" && python -m benchmarks.h100
"""

import argparse
import math
import os
import re
from collections import Counter
from importlib.util import find_spec
from typing import Any
from unittest import mock

from benchmarks import step
from benchmarks.measuring import isolated, print_header, print_row
from fscil_jax.cli.tuning import QUICK_GPU_TUNING

# An H100 SXM, as XLA's GpuTargetConfigProto describes a card.
_CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def compiled(recipe: str) -> dict[str, Any]:
    import jax
    from jax.experimental import topologies

    from fscil_jax.training import devices, dispatch

    _, params, trainer = step.base_trainer(recipe, 128, 1, precision="bfloat16")
    program, state, frozen = trainer.start(params)
    ((single, _),) = trainer.groups(range(1))
    group = jax.tree.map(lambda x: x.repeat(dispatch.STEPS_TOGETHER, axis=1), single)
    arguments = *devices.replicate((state, frozen)), group
    with mock.patch("jax.default_backend", return_value="gpu"):  # So that a GPU's forms are traced.
        exported = jax.export.export(jax.jit(program), platforms=["cuda"])(*arguments)
    card = topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(card.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
    )
    binary: Any = jax.jit(exported.call, donate_argnums=0).lower(*shapes).compile()
    memory = binary.memory_analysis()
    return launches(binary.as_text()) | {
        "scratch": memory.temp_size_in_bytes,
        "arguments": memory.argument_size_in_bytes,
    }


def launches(hlo: str) -> dict[str, float]:
    """Count a step's kernels, and the bytes that its fusions read and write.

    A loop's body counts once a turn, and the program holds several steps. An operand counts in
    full even if only a slice of it is read.
    """
    from fscil_jax.training.dispatch import STEPS_TOGETHER

    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    signatures = dict(re.findall(r"^%(\S+) (\([^\n]*) \{$", hlo, re.M))

    def count(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for line in bodies[name].splitlines():
            if loop := re.search(
                r' while\(.*body=%([\w.-]+).*"known_trip_count":\{"n":"(\d+)"', line
            ):
                found.update({kind: n * int(loop[2]) for kind, n in count(loop[1]).items()})
            elif " while(" in line:
                raise SystemExit("A loop of unknown length would make the host wait at each turn.")
            elif called := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                found.update(count(called[1]))
            elif fused := re.search(r" fusion\(.*calls=%([\w.-]+)", line):
                found.update(fusions=1, bytes=_bytes(signatures[fused[1]]))
            elif " custom-call(" in line:
                found["cudnn" if "__cudnn" in line else "others"] += 1
            elif " copy(" in line:
                found["others"] += 1
        return found

    total = count(re.findall(r"^ENTRY %(\S+)", hlo, re.M)[0])
    return {kind: total[kind] / STEPS_TOGETHER for kind in ("fusions", "cudnn", "others", "bytes")}


def _bytes(signature: str) -> int:
    """Add up the sizes of arrays written like `bf16[128,32,32,16]` or `pred[]`."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", signature)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", action="append", choices=step.RECIPES, help="default: all")
    recipes = parser.parse_args().recipe or list(step.RECIPES)
    if not (find_spec("jax_cuda12_plugin") and (nvcc := find_spec("nvidia.cuda_nvcc"))):
        parser.error('this needs the CUDA compiler: pip install ".[h100]"')
    folder = next(iter(nvcc.submodule_search_locations or []))
    os.environ |= {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2"}  # It would miss the driver.
    flags = (
        "--xla_gpu_autotune_level=0",
        f"--xla_gpu_cuda_data_dir={folder}",
    )  # Tuning needs a card.
    os.environ["XLA_FLAGS"] = " ".join((*flags, *QUICK_GPU_TUNING))
    sizes = "Fusions move (GB)", "Scratch (GB)", "Arguments (GB)"
    print_header("Recipe", "Fusions", "cuDNN calls", "Others", *sizes)
    for recipe in recipes:
        found = isolated(compiled, recipe)
        kernels = (round(found[kind]) for kind in ("fusions", "cudnn", "others"))
        gigabytes = (f"{found[kind] / 1e9:.2f}" for kind in ("bytes", "scratch", "arguments"))
        print_row([f"`{recipe}`", *kernels, *gigabytes])


if __name__ == "__main__":
    main()
