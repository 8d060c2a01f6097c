"""Methods and heads by name. Each name is also a section of the config, holding its fields."""

from fscil_jax.methods.clom import Clom
from fscil_jax.methods.closer import Closer
from fscil_jax.methods.comp import Comp
from fscil_jax.methods.comp_plus import CompPlus
from fscil_jax.methods.eeil import Eeil
from fscil_jax.methods.fecam import Fecam
from fscil_jax.methods.finetune import Finetune, Joint
from fscil_jax.methods.fsc import Fsc
from fscil_jax.methods.icarl import Icarl
from fscil_jax.methods.interface import Batch, Head, Method, Session, Stage
from fscil_jax.methods.lucir import Lucir
from fscil_jax.methods.nc_fscil import NcFscil
from fscil_jax.methods.prototype import Prototype
from fscil_jax.methods.ranpac import Ranpac
from fscil_jax.methods.sdc import Sdc
from fscil_jax.methods.teen import Teen
from fscil_jax.methods.topic import Topic

__all__ = ["Batch", "Head", "Method", "Session", "Stage", "register"]

REGISTRY: dict[str, type[Method] | type[Head]] = {
    "comp": Comp,
    "comp_plus": CompPlus,
    "prototype": Prototype,
    "clom": Clom,
    "closer": Closer,
    "nc_fscil": NcFscil,
    "teen": Teen,
    "fecam": Fecam,
    "ranpac": Ranpac,
    "fsc": Fsc,
    "sdc": Sdc,
    "finetune": Finetune,
    "joint": Joint,
    "icarl": Icarl,
    "eeil": Eeil,
    "lucir": Lucir,
    "topic": Topic,
}


def register(name: str, kind: type[Method] | type[Head]) -> None:
    """Make a method or a head available as `method=name` or `head=name`."""
    REGISTRY[name] = kind
