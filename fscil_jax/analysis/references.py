"""The reference rows of the results data. results/README.md describes its columns."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fscil_jax.core.errors import unknown
from fscil_jax.core.resources import RESULTS, published_figures, read_table

WORKDIR = "runs/reproduce"  # A command takes another row's base session from its folder here.


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A command, and the accuracy at which it should end.

    Attributes:
        fields: the command's `--config.FIELD` flags.
        stored: our own last accuracy, or None if the row has never run.
        published: the first of the published rows that it is compared with.
        hardware: where it ran.
        time: what to expect, with the hardware that it is for.
        needs: any file or copy of the data that it needs, in words.
        note: what else to know of it, such as how it departs from its paper.
    """

    name: str
    config: str
    fields: dict[str, str]
    draws: int
    stored: float | None
    published: float | None
    tolerance: float | None
    hardware: str
    time: str
    needs: str
    note: str

    @property
    def earlier(self) -> str | None:
        """The name of the row whose base session it takes."""
        folder, _, name = self.fields.get("init_from", "").rpartition("/")
        return name if folder == WORKDIR else None

    @property
    def bounds(self) -> tuple[float, float] | None:
        """To end above a paper is no failure, whereas our own figure is to be repeated."""
        if self.tolerance and self.stored is not None:
            return round(self.stored - self.tolerance, 2), round(self.stored + self.tolerance, 2)
        if self.tolerance and self.published is not None:
            return round(self.published - self.tolerance, 2), 100
        return None


def references() -> dict[str, Reference]:
    """By name. Those never run come first, in the file's order."""
    rows = [
        row for row in read_table(RESULTS / "accuracy.csv") if row["tolerance"] or not row["last"]
    ]
    times = {row["name"]: row for row in read_table(RESULTS / "times.csv")}
    published = published_figures()
    found = {}
    for row in sorted(rows, key=lambda row: bool(row["last"])):
        _, _, *words = shlex.split(row["command"])
        flags = dict(word.removeprefix("--").split("=", 1) for word in words)
        config, draws = flags.pop("config"), int(flags.pop("draws", 1))
        time = f"about {row['estimated_minutes']} min on H100"
        if not row["estimated_minutes"]:
            timed = times[row["name"]]
            time = f"{int(timed['seconds']) / 60:.0f} min on {timed['hardware']}"
        paper = row["published"].partition(";")[0]
        found[row["name"]] = Reference(
            name=row["name"],
            config=config,
            fields={flag.removeprefix("config."): value for flag, value in flags.items()},
            draws=draws,
            stored=float(row["last"]) if row["last"] else None,
            published=float(published[paper]["last"]) if paper else None,
            tolerance=float(row["tolerance"]) if row["tolerance"] else None,
            hardware=row["hardware"],
            time=time,
            needs=row["needs"],
            note=row["note"],
        )
    return found


def chosen(patterns: Sequence[str]) -> list[Reference]:
    """The rows with these names, or all, each after the row that it needs."""
    known, rows = references(), dict[str, Reference]()

    def add(row: Reference) -> None:
        if row.earlier:
            add(known[row.earlier])
        rows.setdefault(row.name, row)

    for pattern in patterns or ["*"]:
        if not (matches := [row for name, row in known.items() if fnmatchcase(name, pattern)]):
            raise unknown("row", pattern, known)
        for row in matches:
            add(row)
    return list(rows.values())
