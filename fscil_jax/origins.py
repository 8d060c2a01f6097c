"""What a run starts from: nothing, pretrained weights, another run's base session, or itself."""

from dataclasses import dataclass

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.config.settings import Settings
from fscil_jax.console import say, warn
from fscil_jax.data.plan import Plan
from fscil_jax.data.protocol import fingerprint, same_pictures
from fscil_jax.errors import UserError, look_up
from fscil_jax.methods.interface import Tree
from fscil_jax.storage import pretrained
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training.partition import complete

# With any of these changed, the stored weights would not mean what they meant.
_MUST_MATCH = (
    "method",
    "backbone.name",
    "backbone.weights",
    "view.size",
    "view.fit",
    "view.normalisation",
)


@dataclass(frozen=True)
class Origin:
    """`params` is None where they start at random, and `trained` once the base session is done."""

    architecture: Architecture
    params: Tree | None = None
    trained: bool = False
    base_config: Tree | None = None


def resumed(folder: RunFolder, params: Tree) -> Origin:
    manifest = folder.read_manifest()
    return Origin(manifest.architecture, complete(params), True, manifest.base_config)


def fresh(settings: Settings, plan: Plan) -> Origin:
    if settings.init_from:
        return _borrowed(RunFolder(settings.init_from), settings, plan)
    return untrained(settings)


def untrained(settings: Settings) -> Origin:
    if settings.backbone.weights:
        if settings.data.name == "mini_imagenet":
            warn(
                "miniImageNet is part of ImageNet, so a pretrained backbone has probably seen its "
                "novel classes."
            )
        architecture, params = pretrained.load(settings.backbone.weights, settings.view.size)
        return Origin(architecture, complete(params))
    return Origin(
        look_up("backbone", settings.backbone.name, backbones.from_scratch(settings.view.size))
    )


def _borrowed(source: RunFolder, settings: Settings, plan: Plan) -> Origin:
    manifest = source.read_manifest()
    changed = Settings.of(manifest.config).differences(settings)
    refusal = f"init_from cannot use {source}"
    for name in _MUST_MATCH:
        if name in changed:
            advice = " To score with another head, keep its method and set head=." * (
                name == "method"
            )
            raise UserError(
                f"{refusal}: its {name} is {changed[name][0]!r}, not {changed[name][1]!r}.{advice}"
            )
    if manifest.sessions[0].class_names != plan.lessons[0].class_names:
        raise UserError(
            f"{refusal}: it has other base classes. Check protocol.base_classes and data.path."
        )
    if manifest.base_hash != fingerprint(plan.lessons[:1]):
        raise UserError(
            f"{refusal}: its base classes have another train/test split, so its training images "
            "could be test images here. Check the data.* fields."
        )
    if not same_pictures(plan.lessons[0].train, manifest.sample_colours):
        raise UserError(f"{refusal}: its images had the same names, but other contents.")
    if 0 not in source.saved_sessions():
        raise UserError(f"{refusal}: it has no checkpoint of the base session.")
    say(f"Taking the base session from {source}.")
    of_method = [
        name
        for name in changed
        if name.startswith(f"{settings.method}.") and ".session_" not in name
    ]
    if (
        ignored := [name for name in changed if name.startswith(("train.", "backbone."))]
        + of_method
    ):
        warn(
            f"The base session was trained with other values of {', '.join(ignored)}, and is not "
            "retrained."
        )
    params = complete(source.load_session(0))
    if any(name == "head" or name.startswith(f"{settings.head}.") for name in changed):
        params["head"] = {}  # To be enrolled anew.
    return Origin(manifest.architecture, params, True, manifest.base_config or manifest.config)
