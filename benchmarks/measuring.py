"""Clocks, memory readings and tables."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def milliseconds(call: Callable[[], object], *, seconds: float = 2) -> float:
    """The fastest of at least five calls, as other load only adds. `call` must await its result."""
    times: list[float] = []
    while len(times) < 5 or sum(times[1:]) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * min(times)


def peak_megabytes() -> float:
    """The most memory that this process has held, on Linux."""
    # Not `getrusage`, whose figure starts from the parent's.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def isolated(function: Callable[..., Any], *arguments: Any, stock_allocator: bool = False) -> Any:
    """`function(*arguments)` in a new process, which has its own peak memory and thread pools."""
    module = sys.modules[function.__module__].__spec__
    assert module is not None
    code = (
        f"import json, sys; from {module.name} import {function.__name__} as f; "
        "print(json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    environment = os.environ | {"BENCHMARK_STOCK_ALLOCATOR": "1" if stock_allocator else ""}
    output = subprocess.check_output(
        [sys.executable, "-c", code, json.dumps(arguments)], env=environment
    )
    return json.loads(output.splitlines()[-1])


def plus_minus(mean: float, interval: float | None) -> str:
    return f"{mean:.2f}" + ("" if interval is None else f" ± {interval:.2f}")


def print_header(*names: str) -> None:
    print_row(names)
    print("|" + "---|" * len(names))


def print_row(cells: Sequence[Any]) -> None:
    texts = (f"{x:,.{0 if x >= 100 else 2}f}" if isinstance(x, float) else str(x) for x in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
