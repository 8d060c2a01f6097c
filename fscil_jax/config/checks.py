"""Refusing a new run whose training could not do what its config says."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.backbones.summary import Summary
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.interface import Network
from fscil_jax.training import lora, partition

_UNFREEZING = "--config.backbone.frozen=False --config.backbone.trained_blocks=2"


def check_trains(settings: Settings, architecture: Architecture | None = None) -> None:
    """Refuse a method that would stay untrained, or whose training could not reach the scores."""
    method, train, trains = settings.chosen_method, settings.train, settings.trains
    if trains and not _reaches_scores(settings, architecture):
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


def check_lora(settings: Settings, architecture: Architecture) -> None:
    """Refuse LoRA on a backbone that has no place for its factors."""
    chosen = settings.backbone
    if not chosen.lora_rank:
        return
    variables = Summary(backbones.build(architecture), settings.view.size).variables
    layers = set(lora.linear_layers(partition.flat({"backbone": variables["params"]})).values())
    if not layers or variables.get("batch_stats"):
        raise UserError(
            f"backbone.lora_rank needs a transformer, and {chosen.weights or chosen.name} is none. "
            "To train only a part of it, set backbone.trained_blocks instead."
        )
    for name in sorted(set(chosen.lora_layers) - layers):
        raise UserError(f"In backbone.lora_layers: {unknown('linear layer', name, layers)}")


def _reaches_scores(settings: Settings, architecture: Architecture | None) -> bool:
    method = settings.chosen_method
    if not settings.backbone.frozen or method.rewrites or settings.chosen_head.takes_from(method):
        return True
    if not (method.has_own_embed and method.embeds_with):
        return False
    return architecture is None or _embed_has_parameters(settings, architecture)


def _embed_has_parameters(settings: Settings, architecture: Architecture) -> bool:
    """Whether `embed` fails to trace when all but the backbone's branches are unreadable."""
    size = settings.view.size
    summary = Summary(backbones.build(architecture), size)

    def embed(variables: Any) -> Any:
        params = {"backbone": variables["params"], "batch_stats": variables.get("batch_stats", {})}
        params |= dict.fromkeys(("method", "head"), object())
        net = Network(summary.backbone, summary)
        return settings.chosen_method.embed(params, net, jnp.zeros((1, size, size, 3)))

    with suppress(Exception):
        jax.eval_shape(embed, summary.variables)
        return False
    return True
