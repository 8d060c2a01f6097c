"""Tiny SigLIP and CLIP models with random weights. A token is a letter, and a text has 48."""

import shutil
from pathlib import Path

MODELS = Path(__file__).parents[1] / "fixtures/pretrained"
TEXTS = ["a photo of a wolf.", "Maple  Tree", "T-shirt/top", "", "a very long text, " * 30]


def tiny_siglip(folder):
    """Write it there, for `backbone.weights` with a `view.size` that is a multiple of 8."""
    return shutil.copytree(MODELS / "siglip", folder)
