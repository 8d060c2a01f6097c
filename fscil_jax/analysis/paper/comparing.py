"""How runs that stand side by side differ, other than in their method and head."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from fscil_jax.analysis.run import Run
from fscil_jax.storage.schemas import Manifest

Rows = Mapping[str, Collection[Run]]  # By a row's name, runs that were all trained alike.


def caveats(rows: Rows, known: Collection[str] = ()) -> list[str]:
    """A sentence for each thing that a reader must know. The rows' labels state `known` fields."""
    manifests = [run.manifest for runs in rows.values() for run in runs]
    return _of_splits(rows) + _of_training(rows, known) + _of_data(manifests)


def split_keys(runs: Sequence[Run], *, base: bool = False) -> dict[Run, str]:
    """Equal for runs with the same images. One that knows only their names goes by those."""

    def hashes(run: Manifest) -> tuple[str, str]:
        return (run.base_names_hash, run.base_hash) if base else (run.names_hash, run.split_hash)

    contents = dict(hashes(run.manifest) for run in reversed(runs) if run.manifest.by_content)

    def key(run: Manifest) -> str:
        if base and run.base_pixel_hash:
            return run.base_pixel_hash
        names, own = hashes(run)
        return own if run.by_content else contents.get(names, own)

    return {run: key(run.manifest) for run in runs}


def training_differences(rows: Rows) -> dict[str, dict[str, str]]:
    """For each field of the training that is not the same in all rows, each row's value."""
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for row, (run, *_) in rows.items():
        for name, value in run.training.items():
            values[name][row] = str(value)
    return {name: by_row for name, by_row in values.items() if len(set(by_row.values())) > 1}


def _of_splits(rows: Rows) -> list[str]:
    every = [run for runs in rows.values() for run in runs]
    base_images, images = split_keys(every, base=True), split_keys(every)
    causes: dict[str, Callable[[Run], object]] = {
        "classes": lambda run: [session.class_names for session in run.manifest.sessions],
        "base session's images": base_images.get,
        "kind of shots, which are official in some and not in others": (
            lambda run: run.manifest.shots == "official"
        ),
        "shots": lambda run: [session.shots for session in run.manifest.sessions],
        "images": images.get,
    }
    for cause, describe in causes.items():
        if len({frozenset(str(describe(run)) for run in runs) for runs in rows.values()}) > 1:
            return [f"The splits differ in their {cause}."]
    return []


def _of_training(rows: Rows, known: Collection[str]) -> list[str]:
    clauses = []
    for name, by_row in training_differences(rows).items():
        sharing = defaultdict(list)
        for row, value in by_row.items():
            sharing[value].append(row)
        if name not in known:
            listed = (f"{value} for {', '.join(names)}" for value, names in sharing.items())
            clauses.append(f"{name} is {' and '.join(listed)}")
    return [f"The rows were trained differently: {'; '.join(clauses)}."] if clauses else []


def _of_data(manifests: Sequence[Manifest]) -> list[str]:
    """What keeps these runs' figures from standing beside published ones."""
    notes = [
        f"Runs here used the {copy} copy of the images, and published figures the full-size files."
        for copy in sorted({run.image_copy for run in manifests if run.image_copy})
    ]
    configs = (run.config for run in manifests)
    if any(c["data"]["name"] == "mini_imagenet" and c["backbone"]["weights"] for c in configs):
        notes.append("A backbone that was pretrained on ImageNet has seen the novel classes.")
    return notes
