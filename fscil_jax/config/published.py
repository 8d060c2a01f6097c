"""Applying a method's own recipe for a benchmark. The recipes are in configs/."""

import runpy

from ml_collections import ConfigDict

from fscil_jax.backbones.transformers import ViT
from fscil_jax.config.layers import SHARED, Layer
from fscil_jax.core.registry import REGISTRY
from fscil_jax.core.resources import CONFIGS

_CONFIG_OF = {
    "cifar100": "cifar.py",
    "mini_imagenet": "mini.py",
    "cub200": "cub.py",
    "imagenet_r": "imagenet_r.py",
}


def with_published_recipe(config: ConfigDict, methods: Layer | None = None) -> ConfigDict:
    """Give a config its method's own schedule and settings, if there are any, and return it.

    A recipe applies on the kind of backbone that it was made for: a frozen one for the methods
    that adapt a ViT, and otherwise one that trains. On `vit_base`, the former also get their
    authors' weights and preprocessing.

    Args:
        config: The result of `Recipe.config`, which is changed in place.
        methods: A layer of fields for each method's name, and for any `"METHOD on BACKBONE"`. By
            default these are the `METHODS` of the shipped config for the same data.
    """
    if methods is None:
        file = _CONFIG_OF.get(config.data.name)
        methods = runpy.run_path(str(CONFIGS / file))["METHODS"] if file else {}
    if config.method in methods:
        adapts_a_vit = REGISTRY.get("method", config.method).backbone_type is ViT
        if config.backbone.frozen == adapts_a_vit:
            config.update(methods[config.method])
    if config.backbone.name == "vit_base":
        config.update(SHARED["VIT_BASE"].get(config.method, {}))
    config.update(methods.get(f"{config.method} on {config.backbone.name}", {}))
    return config
