"""Few-shot class-incremental learning in JAX.

These names, `fscil_jax.plugins`, `fscil_jax.testing`, `fscil_jax.analysis`, `fscil_jax.config`, the
commands and the config fields are the public surface, and what is written against them keeps
working in later releases. Everything else in the package may change.

```python
import fscil_jax

results = fscil_jax.run("demo", "runs/demo")
learner = fscil_jax.load("runs/demo", session=3)
learner.add_classes({"heron": ["a.jpg", "b.jpg"]}).save("runs/birds")
```
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fscil_jax.core.errors import UserError
    from fscil_jax.experiment.running import run
    from fscil_jax.experiment.sweeps.searching import search
    from fscil_jax.learner.learner import Learner, load
    from fscil_jax.scores.composition import composition_score

__all__ = ["Learner", "UserError", "composition_score", "load", "run", "search"]

_HOMES = {
    "Learner": "learner.learner",
    "UserError": "core.errors",
    "composition_score": "scores.composition",
    "load": "learner.learner",
    "run": "experiment.running",
    "search": "experiment.sweeps.searching",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `fscil --help` and data workers do not wait for JAX.
    if name not in _HOMES:
        raise AttributeError(f"module 'fscil_jax' has no attribute {name!r}")
    return getattr(import_module(f"fscil_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
