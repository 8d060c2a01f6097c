"""Refusing a new run whose training could not do what its config says."""

from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError

_UNFREEZING = "--config.backbone.frozen=False --config.backbone.trained_blocks=2"


def check_trains(settings: Settings) -> None:
    """Refuse a method that would stay untrained, or whose training could not reach the scores."""
    method, train = settings.chosen_method, settings.train
    trains = train.epochs or method.needs_training or method.lifelong
    if trains and not _reaches_scores(settings):
        advice = f"To train the backbone's last blocks, add {_UNFREEZING}."
        if not method.needs_training and not method.lifelong:
            advice += " To train nothing, set train.epochs=0."
        raise UserError(
            f"Training by the method {settings.method!r} would change no score: the backbone is "
            f"frozen, and the head {settings.head!r} reads nothing else that it trains. {advice} "
            "A head of your own that does read it must say so, in takes_from."
        )
    unfrozen = "backbone.frozen" in settings.flags and not settings.backbone.frozen
    if unfrozen and not trains and "train.epochs" not in settings.flags:
        raise UserError(
            "backbone.frozen=False would train nothing, as a pretrained backbone comes with no "
            "epochs. Set train.epochs too."
        )
    try:
        method.check_training(train, settings.view)
    except UserError as error:
        raise UserError(f"The method {settings.method!r} cannot run: {error}") from None


def _reaches_scores(settings: Settings) -> bool:
    method = settings.chosen_method
    changes_features = method.has_own_embed and bool(method.embeds_with)
    if not settings.backbone.frozen or changes_features or method.rewrites:
        return True
    return settings.chosen_head.takes_from(method)
