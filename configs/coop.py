"""The nine data sets that have a split file from CoOp, which papers on CLIP use.

    python launch/run.py --config=configs/coop.py --config.data.path=DATA/caltech-101

They are Caltech101, OxfordPets, StanfordCars, Flowers102, Food101, SUN397, DTD, EuroSAT and UCF101,
laid out as in DATASETS.md of github.com/KaiyangZhou/CoOp. The file gives the split, the classes'
names and their order. Papers share no protocol on them, so it is chosen from the data, and printed.

It has met only generated stand-ins of their images.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="clip_base", method="prototype")
    return recipe.config({"data": {"name": "coop"}, "view": {"size": 224}})
