"""Layers of fields for config files."""

from typing import Any

# For an ImageNet ResNet-18, from SDC's release.
PRETRAINED_EMBEDDINGS = {
    name: {
        "margin": 0.0,
        "mining": "hard",
        "base_epochs": 50,
        "base_rate": 1e-5,
        "session_epochs": 50,
        "session_rate": 1e-5,
    }
    for name in ("fsc", "sdc")
}

# With this many images, the whole backbone can learn.
MANY_SHOTS: dict[str, Any] = {
    name: {"session_layers": "all", "session_epochs": 50}
    for name in ("finetune", "joint", "icarl", "eeil", "lucir", "topic")
} | {"protocol": {"shot": "all"}, "fsc": {"incremental_pca": True}}
