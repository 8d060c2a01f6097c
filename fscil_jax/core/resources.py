"""Shipped files. Those at the top of a checkout are inside the package in a wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
THIRD_PARTY = _ROOT / "third_party"
ZOO = _PACKAGE / "zoo"
