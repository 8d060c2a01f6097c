"""What keeps a stored run as it was, whatever the defaults have become since."""

from typing import Any

from fscil_jax.core.trees import Tree

# By section, what a field was before its default changed, or in effect before it existed.
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"as_released": True},
    "train": {"settle": False},
    "view": {"quick_decoding": False},
    "aper": {"ssf_noise": 0.02},
    "comp_plus": {
        "between_weight": 0.0,
        "blend": False,
        "borrowing": 0.0,
        "centre_patches": False,
        "token_weight": 1.0,
    },
    "finetune": {"session_rate": 0.0001, "session_epochs": 20},
    "joint": {"session_rate": 0.003, "session_balanced": False},
    "lucir": {"base_means": False},
    "topic": {"session_as_released": False, "session_weight": 10.0},
    "nc_fscil": {"session_mixing": 0.0, "session_nesterov": True},
}
_OF_COMP_PLUS = {"axes", "second_weight", "calibration", "mirror"}
# Formats 1 and 2 do not say which of these a command left open.
_PERHAPS_OPEN = (
    *("view.fit", "view.resize", "view.interpolation", "view.normalisation"),
    "backbone.revision",
)


def migrated(manifest: Tree) -> Tree:
    """The contents of a run.json, with the fields that it predates."""
    version = manifest["format"]
    if version >= 3:
        return manifest
    for config in filter(None, (manifest["config"], manifest.get("base_config"))):
        config.pop("revised", None)
        if version == 1:  # Data was taken as it came.
            config["data"] |= {"official_split": False, "class_depth": "any"}
        for section, fields in config.items():
            if isinstance(fields, dict):
                # A plug-in that extends `comp_plus` has its fields, under another name.
                kind = "comp_plus" if fields.keys() >= _OF_COMP_PLUS else section
                config[section] = FORMER_DEFAULTS.get(kind, {}) | fields
    left_open = list(_PERHAPS_OPEN)
    protocol, train = (manifest["config"][name] for name in ("protocol", "train"))
    steps = train["epochs"] * (
        sum(manifest["sessions"][0].get("counts", ())) // train["batch_size"]
    )
    if steps >= 500 or not train["epochs"]:  # Today's "auto" would not settle it either.
        left_open.append("train.settle")
    if (manifest["shots"], protocol["shots"]) == ("seeded", "auto"):
        protocol["shots"] = "seeded"  # Even where the official ones can now be found.
        left_open.append("protocol.shots")
    return manifest | {
        "left_open": left_open,
        "by_content": False,
        "names_hash": manifest["split_hash"],
        "base_names_hash": manifest["base_hash"],
    }
