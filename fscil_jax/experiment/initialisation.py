"""What a run starts from: nothing, pretrained weights, or another run's base session."""

from dataclasses import dataclass
from enum import Enum, auto

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.backbones.weights import loading, matching
from fscil_jax.backbones.weights.files import local_hash
from fscil_jax.config.settings import Settings
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.console import say, warn
from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree
from fscil_jax.data.identity import fingerprint, pixel_fingerprint
from fscil_jax.data.plan import Plan
from fscil_jax.experiment import sharing
from fscil_jax.experiment.identity import has_images_of
from fscil_jax.learner import naming, provenance
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Manifest
from fscil_jax.training.partition import complete


class Work(Enum):
    """What is left to do in the base session."""

    TRAIN = auto()
    ENROL = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Initialisation:
    """Where the base session starts.

    Attributes:
        settings: the run's, with nothing left at "auto".
        params: None where they start at random.
        stages_done: of a base session that another run took part of the way.
        base_config: of the run that trained the base session, if another did.
    """

    settings: Settings
    architecture: Architecture
    params: Tree | None = None
    work: Work = Work.TRAIN
    stages_done: int = 0
    base_config: Tree | None = None
    weights_commit: str | None = None
    weights_hash: str | None = None


def untrained(settings: Settings, base_classes: int | None = None) -> Initialisation:
    source, size = settings.backbone.weights, settings.view.size
    if not source:
        return Initialisation(
            settings.settled(), backbones.from_scratch(settings.backbone.name, size)
        )
    weights = loading.load(
        source,
        size,
        settings.backbone.revision,
        needs_view=settings.view.is_open,
        normalisation=settings.view.normalisation,
    )
    if weights.architecture["family"] == "joined" and not settings.backbone.frozen:
        raise UserError("Joined backbones cannot train. Set backbone.frozen=True, or choose one.")
    if "mini_imagenet" in (settings.data.name, settings.novel_data.name) and not weights.from_fscil:
        warn(
            "miniImageNet is part of ImageNet, so a pretrained backbone has probably seen its "
            "novel classes."
        )
    taken = _class_tables(weights, settings, base_classes)
    used = {weights.tables[table][0] for table in taken}
    if used:
        say(
            f"Taking {', '.join(sorted(used))} from {source}, which must have been trained on "
            "these base classes, in this order."
        )
    if unused := [name for name in weights.spare if name not in used]:
        say(f"Left over in {source}, and not used: {matching.listed(unused)}.")
    params = complete(weights.params | {"method": taken})
    settled = settings.settled(weights.view, weights.revision)
    return Initialisation(
        settled,
        weights.architecture,
        params,
        weights_commit=weights.revision,
        weights_hash=local_hash(source),
    )


def base_pixel_hash(settings: Settings, plan: Plan, reused: LastUsed) -> str | None:
    """Only of CIFAR-100, which is quick to read and decodes alike everywhere."""
    if settings.data.name != "cifar100":
        return None
    key = settings.data, fingerprint(plan.tasks[:1])
    return reused.get("pixel hash", key, lambda: pixel_fingerprint(plan.tasks[0]))


def _class_tables(weights: loading.Weights, settings: Settings, base_classes: int | None) -> Tree:
    """All that the method can take from the file, or none."""
    wanted = settings.chosen_method.stored_tables
    if not (wanted and base_classes and weights.tables.keys() >= set(wanted)):
        return {}
    if settings.data.name == "folder" and settings.train.epochs:  # Fine-tuning on other classes.
        return {}
    if settings.data.leave_out or settings.protocol.base_classes == 0:
        return {}
    if settings.protocol.validation or any(
        order is not None for order in (settings.protocol.class_order, settings.protocol.class_seed)
    ):
        return {}
    tables = {table: weights.tables[table][1] for table in wanted}
    if any(rows.ndim and len(rows) < base_classes for rows in tables.values()):
        return {}
    return {table: rows[:base_classes] if rows.ndim else rows for table, rows in tables.items()}


def from_donor(settings: Settings, plan: Plan, reused: LastUsed) -> Initialisation:
    """The base session of `init_from`, whose training fields become this run's."""
    donor = RunFolder(str(settings.init_from))
    manifest, trained = donor.read_manifest(), donor_settings(donor)
    shared = sharing.compare(settings.following(trained), trained)
    refusal = shared.refusal or _other_images(manifest, settings, plan, reused)
    if not refusal and 0 not in donor.saved_sessions():
        refusal = "it has no checkpoint of the base session."
    if refusal:
        if shared.refusal and donor.shipped:
            refusal += f" Its own command is: {donor.shipped_command()}"
        raise UserError(f"init_from cannot use {donor}: {refusal}")
    settings = with_training_of(donor, trained, settings)
    if taken := ", ".join(f"{name} = {trained.fields[name]!r}" for name in shared.taken):
        say(f"Taking the base session from {donor}, which was trained with {taken}.")
    else:
        say(f"Taking the base session from {donor}.")
    shared, params = sharing.compare(settings, trained), complete(donor.load_session(0))
    has_head = shared.head and not provenance.edited_parts(manifest)
    if not naming.why_unused(settings, manifest.architecture):  # The same pixels may be renamed.
        has_head &= manifest.sessions[0].class_names == plan.tasks[0].class_names
    return Initialisation(
        settings,
        manifest.architecture,
        params | {"head": settings.chosen_head.upgraded(params["head"]) if has_head else {}},
        Work.NOTHING if has_head else Work.ENROL if shared.whole else Work.TRAIN,
        shared.stages,
        manifest.base_config or manifest.config,
        manifest.weights_commit,
        manifest.weights_hash,
    )


def donor_settings(donor: RunFolder) -> Settings:
    """Refused if the code that trained it has changed. A head can be enrolled again."""
    provenance.check(manifest := donor.read_manifest(), donor)
    edited = provenance.edited_parts(manifest)
    if edited := [part for part in edited if not part.startswith(("head ", "data source "))]:
        raise UserError(
            f"{provenance.describe_edits(edited, donor)} To train with the new code, leave out "
            f"init_from. {provenance.IF_HARMLESS}"
        )
    return Settings.of(manifest.config, needs_data=False)


def with_training_of(donor: RunFolder, trained: Settings, settings: Settings) -> Settings:
    """A flag that asks for another training is refused, since none takes place."""
    settings = settings.following(trained)
    theirs, ours, taken = trained.fields, settings.fields, sharing.compare(settings, trained).taken
    for name in taken:
        if name in settings.flags:
            raise UserError(
                f"{name} = {ours[name]!r} cannot act: the base session of {donor} was trained with "
                f"{theirs[name]!r}. Leave out that flag, or init_from."
            )
    return settings.with_fields({name: theirs[name] for name in taken})


def _other_images(donor: Manifest, settings: Settings, plan: Plan, reused: LastUsed) -> str | None:
    """How the donor's base images differ from these, if they do."""
    base, pixels = plan.tasks[0], donor.base_pixel_hash
    if pixels and pixels == base_pixel_hash(settings, plan, reused):
        return None
    if has_images_of(donor, plan.tasks, base_only=True):
        return None
    if donor.sessions[0].class_names != base.class_names:
        reason = "it has other base classes."
    elif donor.base_names_hash == fingerprint([base]):
        return "its images had the same names, but other contents."
    else:
        reason = (
            "its base classes have another train/test split, so its training images could be test "
            "images here."
        )
    changed = Settings.of(donor.config, needs_data=False).differences(settings)
    causes = [
        f"{name} was {old!r}"
        for name, (old, _) in changed.items()
        if name.startswith(("data.", "protocol.base", "protocol.class", "protocol.validation"))
    ]
    reason += f" Its {', '.join(causes)}." if causes else " Check data.path."
    if donor.config["data"]["as_released"] and not settings.data.as_released:
        reason += " To read the data by the rules of its release, set data.as_released=True."
    if pixels:
        reason += " A copy of CIFAR-100 under other names must be whole and lossless."
    return reason
