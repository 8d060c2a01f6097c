"""The convolutional backbones' operations: defined in `plain`, and rewritten for each platform.

Every form is ordinary JAX and equals the definition up to rounding, so the choice changes only the
speed.
"""

import jax

from fscil_jax.backbones.forms import cpu, export, gpu
from fscil_jax.backbones.forms.plain import Forms

_BY_PLATFORM = {"cpu": cpu.FORMS, "gpu": gpu.FORMS, "export": export.FORMS}


def for_platform(platform: str | None) -> Forms:
    """Give a platform's forms, by default this machine's. Any other gets the plain ones."""
    return _BY_PLATFORM.get(platform or jax.default_backend(), Forms())
