"""What keeps a stored run as it was, whatever the defaults have become since."""

from typing import Any

from fscil_jax.trees import Tree

# By section, what a field was before its default changed, or in effect before it existed.
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "view": {"quick_decoding": False},
    "comp_plus": {"between_weight": 0.0, "blend": False},
    "finetune": {"session_rate": 0.0001, "session_epochs": 20},
    "joint": {"session_rate": 0.003, "session_balanced": False},
    "lucir": {"base_means": False},
    "topic": {"session_as_released": False, "session_weight": 10.0},
    "nc_fscil": {"session_mixing": 0.0, "session_nesterov": True},
}
FORMER_HEADS = {"warp": "prototype"}  # By method, its default head before that changed.
_OF_COMP_PLUS = {"axes", "second_weight", "calibration", "mirror"}


def former_defaults(section: str, recorded: Tree) -> dict[str, Any]:
    """A plug-in that extends `comp_plus` has its fields, under another name."""
    return FORMER_DEFAULTS.get("comp_plus" if recorded.keys() >= _OF_COMP_PLUS else section, {})


def migrated(manifest: Tree) -> Tree:
    """The contents of a run.json, with the fields that it predates."""
    config = manifest["config"]
    if manifest["format"] == 1:  # Data was taken as it came.
        config["data"] |= {"official_split": False, "class_depth": "any"}
    for section in config:
        if isinstance(fields := config[section], dict):
            config[section] = former_defaults(section, fields) | fields
    return manifest
