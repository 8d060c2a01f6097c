"""The conformance test holds a registered part to the contract of its role."""

from collections.abc import Mapping
from typing import Any

from fscil_jax.core import console
from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY, Role
from fscil_jax.testing import learning, parts
from fscil_jax.testing.finding import Finding
from fscil_jax.training import devices

__all__ = ["Finding", "check", "examine"]

_ROLES: tuple[Role, ...] = "method", "head", "backbone", "augmentation", "data source"


def examine(name: str, fields: Mapping[str, Any] | None = None) -> list[Finding]:
    """Give one `Finding` for each check of a part, as `fscil conform` prints them.

    Args:
        name: The name of a method, head, backbone, augmentation or data source.
        fields: Changes to the small config that the checks run under, such as `{"train.epochs":
            30}`.
    """
    devices.use_cpu_cores(2)
    role = next((role for role in _ROLES if name in REGISTRY.parts(role)), None)
    if role is None:
        raise UserError(f"Nothing is registered as {name!r}. Pass its file with --plugin.")
    settings = learning.small_settings(role, name, fields or {})
    with console.muted():
        if role == "augmentation":
            return list(parts.augmentation(settings))
        if role == "data source":
            return list(parts.data_source(settings))
        return [
            *(parts.backbone(settings) if role == "backbone" else ()),
            *learning.findings(settings, of_training=role != "head"),
        ]


def check(name: str, fields: Mapping[str, Any] | None = None) -> None:
    """Call `examine` from a test suite, and raise an `AssertionError` that lists what fails."""
    if failed := [finding for finding in examine(name, fields) if finding.passed is False]:
        raise AssertionError("\n".join([f"{name} does not conform:", *map(str, failed)]))
