"""Telling which runs are repeats of one experiment, and averaging over them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fscil_jax.analysis.paper.comparing import split_keys
from fscil_jax.analysis.run import Run
from fscil_jax.core import digests
from fscil_jax.core.console import warn
from fscil_jax.scores.metrics import Repeat

Measure = Callable[[Run], float | None]

_OF_A_REPEAT = {"seed", "init_from", "name", "protocol.seed", "protocol.shots"}
_OF_A_RECIPE = "data.name", "backbone.name"


@dataclass(frozen=True)
class Group:
    """An experiment's runs. `apart` has the fields in which it differs from others of its parts."""

    name: str
    runs: dict[Repeat, Run]
    apart: Mapping[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def kind(self) -> str:
        """Its method and head, as its name begins."""
        return _joined(self.first.parts)

    def values(self, measure: Measure) -> dict[Repeat, float]:
        found = ((repeat, measure(run)) for repeat, run in self.runs.items())
        return {repeat: value for repeat, value in found if value is not None}

    def label(self, names: Mapping[str, str], without: Collection[str] = ()) -> str:
        """Its name, with the `names` given to it, to its method and head, or to its fields."""
        apart = [(names.get(k, k), value) for k, value in self.apart.items() if k not in without]
        parts = [names.get(part, part) for part in self.first.parts]
        return names.get(self.name) or _name(names.get(self.kind) or _joined(parts), apart)


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ only in their seeds. A group is named by what sets it apart."""
    base_images, images = split_keys(runs, base=True), split_keys(runs)
    experiments: dict[Hashable, tuple[dict[str, Any], dict[Repeat, Run]]] = {}
    for run in runs:
        fields = {name: run.fields[name] for name in sorted(run.fields.keys() - _OF_A_REPEAT)}
        fields |= {"shots": run.summary["shots"]}
        fields |= {"base images": base_images[run], "last session": run.session}
        fields["novel_data.path"] = _place(run, "novel_data")
        # Without a base session, a draw changes the first session's images too.
        if fields["protocol.base_classes"] == 0:
            fields["base images"] = _place(run, "data") or digests.of_json(run.class_names)
        key = tuple((name, _hashable(value)) for name, value in fields.items())
        _, repeats = experiments.setdefault(key, (fields, {}))
        repeat = (run.manifest.base_config or run.manifest.config)["seed"], images[run]
        if repeats.setdefault(repeat, run).folder.path != run.folder.path:
            warn(
                f"{run.folder} has the seed and shots of {repeats[repeat].folder}, and is left out."
            )
    by_parts = defaultdict(list)
    for fields, _ in experiments.values():
        by_parts[fields["method"], fields["head"]].append(fields)
    differing = {parts: _differing(alike) for parts, alike in by_parts.items()}
    groups = []
    for fields, repeats in experiments.values():
        parts = fields["method"], fields["head"]
        apart = {name: fields[name] for name in differing[parts] if name in fields}
        groups.append(Group(_name(_joined(parts), apart.items()), repeats, apart))
    return groups


def _place(run: Run, section: str) -> str | None:
    fields = run.manifest.config.get(section, {})
    return fields.get("path") or fields.get("train_path")


def _differing(alike: Sequence[Mapping[str, Any]]) -> list[str]:
    """The fields that name these rows. The caveats state any others in which they differ."""

    def kinds(*names: str) -> int:
        return len({tuple(_hashable(fields.get(name)) for name in names) for fields in alike})

    differing = [n for n in dict.fromkeys(n for fields in alike for n in fields) if kinds(n) > 1]
    # A recipe sets a dozen fields by the data and the backbone, so those two stand for them.
    recipe = [name for name in _OF_A_RECIPE if name in differing]
    named = recipe + [name for name in differing if kinds(*recipe, name) > kinds(*recipe)]
    # A field that differs, such as the number of sessions, mostly accounts for these.
    plain = [name for name in named if name not in ("base images", "last session")]
    return plain if kinds(*plain) == len(alike) else named


def _joined(parts: Sequence[str]) -> str:
    return "+".join(dict.fromkeys(parts))


def _name(name: str, apart: Iterable[tuple[str, Any]]) -> str:
    listed = ", ".join(f"{field}={value}" for field, value in apart)
    return f"{name} ({listed})" if listed else name


def _hashable(value: Any) -> Hashable:
    return repr(value) if isinstance(value, list) else value
