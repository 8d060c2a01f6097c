"""From `backbone.weights` to parameters."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fscil_jax.backbones import Architecture, build
from fscil_jax.backbones.summary import Summary
from fscil_jax.backbones.weights import files, preprocessing, pytorch, transformers
from fscil_jax.backbones.weights.repository import Repository, repositories
from fscil_jax.core.errors import UserError
from fscil_jax.core.paths import expanded
from fscil_jax.core.trees import Tree
from fscil_jax.data.views import View

# Other timm models have these tensors too, and compute something else with them.
_TIMM_MODELS = r"resnet\d+|vit_(tiny|small|base|large)_patch\d+_(\d+|dinov2)"
_NO_WEIGHTS = r"num_batches_tracked|relative_position_index|mask_token|position_ids"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A pretrained network.

    Attributes:
        params: the `backbone` and `batch_stats` branches.
        view: the `view` fields that its makers use. Their normalisation is "auto" if unknown.
        spare: the names of the tensors that are not the backbone's.
        tables: of those, an FSCIL model's class tables, each with its name in the file.
        from_fscil: whether FSCIL code trained it, on base classes alone.
        revision: its commit on the hub.
    """

    architecture: Architecture
    params: Tree
    view: dict[str, Any]
    spare: list[str]
    tables: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)
    from_fscil: bool = False
    revision: str | None = None


def load(
    source: str,
    image_size: int,
    revision: str | None = None,
    *,
    needs_view: bool = True,
    normalisation: str | tuple[float, ...] = "imagenet",
) -> Weights:
    """`source` is a file, a folder or a name on the Hugging Face hub, or several joined by `+`.

    `normalisation` is the view's. If it is "auto", the weights must not leave theirs open.
    """
    if len(members := repositories(source, revision)) > 1:
        return _joined(members, image_size, normalisation)
    if files.names_a_file(source):
        weights = _from_file(source, image_size)
    else:
        weights = _from_repository(Repository(source, revision).pinned(), image_size, needs_view)
    if normalisation == weights.view.get("normalisation") == "auto":
        raise UserError(
            f"{source} does not say how its images were normalised, and ViTs differ. Set "
            "view.normalisation: imagenet for DINO, MAE and DeiT, or half for Google's ViTs and "
            "AugReg. Or set backbone.weights to the model's name on the Hugging Face hub."
        )
    return weights


def _joined(
    members: list[Repository], image_size: int, normalisation: str | tuple[float, ...]
) -> Weights:
    loaded = [load(member.source, image_size, member.revision) for member in members]
    normalisations = [own.view.get("normalisation", "auto") for own in loaded]
    if normalisation != "auto":
        normalisations[0] = normalisation
    if "auto" in normalisations:
        raise UserError(
            f"{members[normalisations.index('auto')].source} does not say how its images were "
            "normalised. Join it as the first member, and set view.normalisation."
        )
    summaries = (Summary(build(own.architecture), image_size) for own in loaded)
    views = (View(normalisation=own) for own in normalisations)
    params: Tree = {}
    for number, own in enumerate(loaded, start=1):
        for branch, leaves in own.params.items():
            params.setdefault(branch, {})[f"member{number}"] = leaves
    revisions = [own.revision or "" for own in loaded]
    return Weights(
        architecture={
            "family": "joined",
            "members": [own.architecture for own in loaded],
            "normalisations": [view.mean_and_deviation.ravel().tolist() for view in views],
            "widths": [summary.features.pooled.shape[1] for summary in summaries],
        },
        params=params,
        view=loaded[0].view,
        spare=[name for own in loaded for name in own.spare],
        revision="+".join(revisions) if any(revisions) else None,
    )


def _from_repository(repository: Repository, image_size: int, needs_view: bool) -> Weights:
    source = repository.source
    if not (config := repository.json("config.json")):
        raise UserError(f"{source} has no config.json. For a state dict alone, name its file.")
    if "pretrained_cfg" in config:
        _check_timm(config, source)
        architecture, params, _, unused = pytorch.convert(repository.tensors(), image_size, source)
        view, spare = preprocessing.of_timm(config["pretrained_cfg"], image_size), list(unused)
    else:
        architecture, params, spare = transformers.convert(config, repository, image_size)
        if needs_view and (processor := repository.json("preprocessor_config.json")):
            view = preprocessing.of_processor(processor, image_size)
        else:
            view = preprocessing.usual(config["model_type"], image_size)
    return Weights(
        architecture=architecture,
        params=params,
        view=view,
        spare=[name for name in spare if not re.search(_NO_WEIGHTS, name)],
        revision=repository.revision,
    )


def _from_file(source: str, image_size: int) -> Weights:
    tensors, flags = files.read(expanded(source))
    architecture, params, maker, spare = pytorch.convert(tensors, image_size, source)
    from_fscil = maker == "fscil"
    if from_fscil and architecture["family"] == "vit":  # Such code starts from others' weights.
        maker = "vit"
    return Weights(
        architecture=architecture,
        params=params,
        view=preprocessing.usual(maker, image_size) | preprocessing.of_flags(flags),
        spare=list(spare),
        tables=pytorch.class_tables(spare) if from_fscil else {},
        from_fscil=from_fscil,
    )


def _check_timm(config: Tree, source: str) -> None:
    name, pooling = config.get("architecture", ""), config.get("global_pool")
    if not re.fullmatch(_TIMM_MODELS, name) or (name.startswith("vit") and pooling == "avg"):
        raise UserError(
            f"{source} is timm's {name}. Of timm's models, plain ResNets, DINOv2 and ViTs with a "
            "class token are supported. For CLIP and SigLIP, name the copy for `transformers`."
        )
