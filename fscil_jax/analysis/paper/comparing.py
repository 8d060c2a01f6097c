"""How runs that stand side by side differ, other than in their method and head."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict

from fscil_jax.config.settings import Common
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Affects, Options, affects
from fscil_jax.core.text import aligned, printable
from fscil_jax.storage.run_folder import Manifest, RunFolder

_TRAINED = "train", "backbone", "view", "calibration"
_COLUMNS = {
    "score": "headline",
    "first": "first_accuracy",
    "last": "last_accuracy",
    "average": "average_accuracy",
    "harmonic": "harmonic_mean",
    "forgetting": "forgetting",
    "shots": "shots",
    "split": "split_hash",
}


def comparison(folders: Sequence[str]) -> str:
    """What `fscil compare` prints."""
    rows: list[list[Any]] = [["run", *_COLUMNS]]
    manifests = {}
    for name in folders:
        manifests[name] = RunFolder(name).read_manifest()
        if manifests[name].extended:
            raise UserError(f"{name} is a saved learner, which has no test results to compare.")
        if not (results := RunFolder(name).finished_results()):
            raise UserError(
                f"{name} has not been tested on every session, so it has nothing to compare."
            )
        rows.append([name, *(results["summary"][key] for key in _COLUMNS.values())])
    notes = training_notes(manifests) + data_notes(list(manifests.values()))
    if len(set(split_keys(list(manifests.values())))) > 1:
        notes.insert(
            0, "The splits differ: these runs did not learn from and test on the same images."
        )
    return "\n\n".join([aligned(rows), *map(printable, notes)])


def split_keys(manifests: Sequence[Manifest], *, base: bool = False) -> list[str]:
    """Equal for runs with the same images. One that knows only their names goes by those."""

    def hashes(run: Manifest) -> tuple[str, str]:
        return (run.base_names_hash, run.base_hash) if base else (run.names_hash, run.split_hash)

    contents = dict(hashes(run) for run in reversed(manifests) if run.by_content)

    def key(run: Manifest) -> str:
        if base and run.base_pixel_hash:
            return run.base_pixel_hash
        names, own = hashes(run)
        return own if run.by_content else contents.get(names, own)

    return list(map(key, manifests))


def deciding_fields(manifest: Manifest) -> dict[str, Any]:
    """The fields and code that decide its result. A plug-in need not be loaded for this."""
    trained = manifest.base_config or manifest.config
    config = manifest.config | {name: trained.get(name, {}) for name in _TRAINED}
    common = Common.model_validate({k: v for k, v in config.items() if k in Common.model_fields})
    fields = flatten_dict(config | common.model_dump(mode="json"), sep=".")
    for name, section in common:
        if isinstance(section, Options):
            for field, _ in section:
                if affects(type(section), field) is Affects.NOTHING:
                    fields.pop(f"{name}.{field}", None)
    return fields | {f"code of the {part}": code for part, code in manifest.plugins.items()}


def training_differences(rows: Mapping[str, Manifest]) -> dict[str, dict[str, Any]]:
    """For each field of the training that is not the same in all rows, each row's value."""
    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for row, manifest in rows.items():
        for name, value in deciding_fields(manifest).items():
            if name.partition(".")[0] in _TRAINED or name.startswith("code of "):
                values[name][row] = value
    return {
        name: by_row for name, by_row in values.items() if len(set(map(repr, by_row.values()))) > 1
    }


def training_notes(rows: Mapping[str, Manifest], *, known: Sequence[str] = ()) -> list[str]:
    """A sentence on those differences, unless they are `known` from the rows' names."""
    clauses = []
    for name, by_row in training_differences(rows).items():
        sharing = defaultdict(list)
        for row, value in by_row.items():
            sharing[str(value)].append(row)
        if name not in known:
            listed = (f"{value} for {', '.join(names)}" for value, names in sharing.items())
            clauses.append(f"{name} is {' and '.join(listed)}")
    return [f"The rows were trained differently: {'; '.join(clauses)}."] if clauses else []


def data_notes(manifests: Sequence[Manifest]) -> list[str]:
    """What keeps these runs' figures from standing beside published ones."""
    notes = [
        f"Runs here used the {copy} copy of the images, and published figures the full-size files."
        for copy in sorted({run.image_copy for run in manifests if run.image_copy})
    ]
    configs = (run.config for run in manifests)
    if any(c["data"]["name"] == "mini_imagenet" and c["backbone"]["weights"] for c in configs):
        notes.append("A backbone that was pretrained on ImageNet has seen the novel classes.")
    return notes
