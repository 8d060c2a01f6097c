"""Speed and memory. Run each as `python -m benchmarks.NAME` on an otherwise idle machine."""

import os

from fscil_jax.cli import tuning

# Our side gets what the command gets. A process that times PyTorch says which allocator it wants.
if not os.environ.get("BENCHMARK_STOCK_ALLOCATOR"):
    tuning.tune()
