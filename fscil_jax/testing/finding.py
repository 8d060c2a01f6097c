"""The outcome of one check."""

from typing import NamedTuple


class Finding(NamedTuple):
    """The outcome of one check.

    Attributes:
        check: What should hold.
        passed: Whether it does. It is None where the check does not apply.
        detail: What was measured.
    """

    check: str
    passed: bool | None
    detail: str = ""

    def __str__(self) -> str:
        mark = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        line = f"{mark:8}{self.check}"
        return f"{line}: {self.detail}" if self.detail else line
