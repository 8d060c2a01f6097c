"""The one exception that means "the input is wrong", as opposed to "the program is"."""

import difflib
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """A mistake the user can fix. The message names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with a guess at the typo."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    choices = f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
    advice = f"Did you mean {close[0]!r}?" if close else choices
    return UserError(f"Unknown {kind} {name!r}. {advice}")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


@contextmanager
def users_code(file: os.PathLike[str]) -> Iterator[None]:
    """Turn what goes wrong in a config or a plug-in into a message that names its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        cause = error.msg if isinstance(error, SyntaxError) else error
        place = f"{file}, line {line}" if line else file
        raise UserError(f"{place}: {type(error).__name__}: {cause}") from error
