"""Methods and heads by name. Each name is also a section of the config, holding its fields."""

from fscil_jax.core.registry import REGISTRY
from fscil_jax.heads.bimc import Bimc
from fscil_jax.heads.deepemd import DeepEmd
from fscil_jax.heads.fecam import Fecam
from fscil_jax.heads.frn import Frn
from fscil_jax.heads.gkeal import Gkeal
from fscil_jax.heads.ranpac import Ranpac
from fscil_jax.heads.teen import Teen
from fscil_jax.heads.zero_shot import ZeroShot
from fscil_jax.methods.alice import Alice
from fscil_jax.methods.cec import Cec
from fscil_jax.methods.clom import Clom
from fscil_jax.methods.closer import Closer
from fscil_jax.methods.comp.plus import CompPlus
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.methods.fact import Fact
from fscil_jax.methods.lifelong.eeil import Eeil
from fscil_jax.methods.lifelong.finetune import Finetune, Joint
from fscil_jax.methods.lifelong.fsc import Fsc
from fscil_jax.methods.lifelong.icarl import Icarl
from fscil_jax.methods.lifelong.lucir import Lucir
from fscil_jax.methods.lifelong.sdc import Sdc
from fscil_jax.methods.lifelong.topic import Topic
from fscil_jax.methods.nc_fscil import NcFscil
from fscil_jax.methods.prototype import Prototype
from fscil_jax.methods.savc import Savc
from fscil_jax.methods.softnet import SoftNet
from fscil_jax.methods.vit.aper import Aper
from fscil_jax.methods.vit.asp import Asp
from fscil_jax.methods.vit.casp import Casp
from fscil_jax.methods.vit.sec_prompt import SecPrompt
from fscil_jax.methods.warp import Warp

REGISTRY.add_built_in(
    {
        "comp": Comp,
        "comp_plus": CompPlus,
        "prototype": Prototype,
        "clom": Clom,
        "closer": Closer,
        "nc_fscil": NcFscil,
        "cec": Cec,
        "fact": Fact,
        "savc": Savc,
        "alice": Alice,
        "softnet": SoftNet,
        "warp": Warp,
        "aper": Aper,
        "asp": Asp,
        "sec_prompt": SecPrompt,
        "casp": Casp,
        "teen": Teen,
        "fecam": Fecam,
        "ranpac": Ranpac,
        "gkeal": Gkeal,
        "deepemd": DeepEmd,
        "frn": Frn,
        "zero_shot": ZeroShot,
        "bimc": Bimc,
        "fsc": Fsc,
        "sdc": Sdc,
        "finetune": Finetune,
        "joint": Joint,
        "icarl": Icarl,
        "eeil": Eeil,
        "lucir": Lucir,
        "topic": Topic,
    }
)
