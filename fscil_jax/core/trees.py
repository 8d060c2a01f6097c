"""Parameters are nested dicts of arrays."""

from typing import Any

Tree = dict[str, Any]
