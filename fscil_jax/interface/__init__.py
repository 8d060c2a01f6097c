"""What a method, a head and a stage of training are. `fscil_jax.plugins` publishes them."""

from fscil_jax.core.trees import Tree
from fscil_jax.interface.base_only import BaseOnly
from fscil_jax.interface.batch import Batch, cross_entropy
from fscil_jax.interface.head import DescriptorHead, Head
from fscil_jax.interface.method import Method
from fscil_jax.interface.network import Network
from fscil_jax.interface.session import FeatureStream, Session, Texts
from fscil_jax.interface.stage import Scalars, Stage
from fscil_jax.interface.text_head import TextHead

__all__ = [
    "BaseOnly",
    "Batch",
    "DescriptorHead",
    "FeatureStream",
    "Head",
    "Method",
    "Network",
    "Scalars",
    "Session",
    "Stage",
    "TextHead",
    "Texts",
    "Tree",
    "cross_entropy",
]
