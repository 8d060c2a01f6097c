"""Methods and heads by name. Each name is also a section of the config, holding its fields."""

from fscil_jax.methods.comp import Comp
from fscil_jax.methods.interface import Batch, Head, Method, Session, Stage
from fscil_jax.methods.prototype import Prototype

__all__ = ["Batch", "Head", "Method", "Session", "Stage", "register"]

REGISTRY: dict[str, type[Method] | type[Head]] = {
    "comp": Comp,
    "prototype": Prototype,
}


def register(name: str, kind: type[Method] | type[Head]) -> None:
    """Make a method or a head available as `method=name` or `head=name`."""
    REGISTRY[name] = kind
