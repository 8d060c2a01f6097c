"""What a run starts from: nothing, pretrained weights, another run's base session, or itself."""

from collections.abc import Iterable
from dataclasses import dataclass

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.config.settings import Settings
from fscil_jax.console import say, warn
from fscil_jax.data.plan import Plan
from fscil_jax.data.protocol import fingerprint, same_pictures
from fscil_jax.errors import UserError, look_up
from fscil_jax.interface.method import Tree
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training.partition import complete
from fscil_jax.weights import loading

# With any of these changed, the stored weights would not mean what they meant.
_MUST_MATCH = (
    "backbone.name",
    "backbone.weights",
    "view.size",
    "view.fit",
    "view.normalisation",
)
WHOLE_BASE = 1000  # More stages than any method has.


@dataclass(frozen=True)
class Origin:
    """`params` is None where they start at random, and `trained` once the base session is done."""

    architecture: Architecture
    params: Tree | None = None
    trained: bool = False
    base_config: Tree | None = None
    stages_done: int = 0  # Of a base session that another run took part of the way.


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
        architecture, params = loading.load(settings.backbone.weights, settings.view.size)
        return Origin(architecture, complete(params))
    return Origin(
        look_up("backbone", settings.backbone.name, backbones.from_scratch(settings.view.size))
    )


def stages_spared(settings: Settings, donor: Settings) -> int:
    """How much of its own base training `settings` would find, unchanged, in a run of `donor`.

    Both must have the same base images.
    """
    changed = _of_training(donor.differences(settings), settings)
    sections = {name.partition(".")[0] for name in changed}
    if sections & {"seed", "view", "backbone", "train"}:
        return 0
    if not sections & {"method", settings.method}:
        return WHOLE_BASE
    try:
        return settings.chosen_method.stages_done_by(donor.chosen_method)
    except UserError:
        return 0


def same_head(settings: Settings, donor: Settings) -> bool:
    """Whether, on the same backbone, both would enrol the base classes alike."""
    changed = (name for name in donor.differences(settings) if ".session_" not in name)
    unlike = any(name.partition(".")[0] in ("head", settings.head) for name in changed)
    return not unlike and settings.mirrors == donor.mirrors


def _of_training(changed: Iterable[str], settings: Settings) -> list[str]:
    """Leaves out the fields that only a head or a later session reads."""
    enrolling = {f"{settings.method}.{name}" for name in settings.chosen_method.head_fields}
    return [name for name in changed if ".session_" not in name and name not in enrolling]


def _borrowed(source: RunFolder, settings: Settings, plan: Plan) -> Origin:
    manifest = source.read_manifest()
    theirs = Settings.of(manifest.config)
    changed = theirs.differences(settings)
    try:
        stages_done = settings.chosen_method.stages_done_by(theirs.chosen_method)
        _check_fits(source, changed, plan, other_method=bool(stages_done))
    except UserError as error:
        raise UserError(f"init_from cannot use {source}: {error}") from None
    say(f"Taking the base session from {source}.")

    def base_fields(section: str | None) -> list[str]:
        return [n for n in _of_training(changed, settings) if n.startswith(f"{section}.")]

    ignored = base_fields("train") + base_fields("backbone")
    if ignored := ignored + base_fields(settings.method) * (not stages_done):
        warn(
            f"The base session was trained with other values of {', '.join(ignored)}, and is not "
            "retrained."
        )
    params = complete(source.load_session(0))
    trained = not stages_done or not (
        "method" in changed or base_fields(settings.method) or base_fields("view")
    )
    if not trained or not same_head(settings, theirs):
        params["head"] = {}  # To be enrolled anew.
    base_config = manifest.base_config or manifest.config
    return Origin(manifest.architecture, params, trained, base_config, stages_done)


def _check_fits(source: RunFolder, changed: Tree, plan: Plan, *, other_method: bool) -> None:
    manifest = source.read_manifest()
    for name in _MUST_MATCH + ("method",) * (not other_method):
        if name in changed:
            theirs, ours = changed[name]
            advice = " To score with another head, keep its method and set head="
            raise UserError(
                f"its {name} is {theirs!r}, not {ours!r}.{f'{advice}.' * (name == 'method')}"
            )
    if manifest.sessions[0].class_names != plan.tasks[0].class_names:
        raise UserError("it has other base classes. Check protocol.base_classes and data.path.")
    if manifest.base_hash != fingerprint(plan.tasks[:1]):
        raise UserError(
            "its base classes have another train/test split, so its training images could be test "
            "images here. Check the data.* fields."
        )
    if not same_pictures(plan.tasks[0].train, manifest.sample_colours):
        raise UserError("its images had the same names, but other contents.")
    if 0 not in source.saved_sessions():
        raise UserError("it has no checkpoint of the base session.")
