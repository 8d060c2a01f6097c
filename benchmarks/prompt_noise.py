"""How much ASP's prompts disturb a frozen transformer, before anything has learnt to bear them.

    python -m benchmarks.prompt_noise BACKBONE [FIELD=VALUE ...]

Each of some base training images is classified by the prototypes of the others. Every block gets
ASP's shared tokens, at their starting value of zero. The image's own tokens are zero too, or are
the standard Gaussian noise to which its KL term draws them.
"""

import argparse

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from benchmarks.bench import Fields, parse_fields
from benchmarks.measuring import print_header, print_row
from fscil_jax.analysis.sweeps import grids
from fscil_jax.backbones import Images
from fscil_jax.data.plan import make_plan
from fscil_jax.experiment import origins
from fscil_jax.interface import Network, Tree
from fscil_jax.learner.model import Model
from fscil_jax.methods.vit.asp import Asp
from fscil_jax.methods.vit.tuning import with_prompts
from fscil_jax.scores.transforms import normalise
from fscil_jax.training import pixels

CUT = {"protocol.base_classes": 20, "protocol.sessions": 0, "data.train_per_class": 10}
BATCH_SIZE = 20


def left_out_accuracy(pooled: Float[np.ndarray, "k d"], labels: Int[np.ndarray, " k"]) -> float:
    members = np.eye(labels.max() + 1)[labels]
    others = (members.T @ pooled)[None] - members[:, :, None] * pooled[:, None]
    nearest = np.einsum("kcd,kd->kc", normalise(others), pooled).argmax(axis=1)
    return 100 * float(np.mean(nearest == labels))


def accuracies(config: str, fields: Fields) -> dict[str, float]:
    origin = origins.untrained(grids.read_settings(config, fields))
    settings, model, method = origin.settings, Model(origin.settings, origin.architecture), Asp()
    examples = make_plan(settings.data, settings.protocol, settings.shot_seed).tasks[0].train
    net, rng = Network(model.backbone, model.outline), np.random.default_rng(0)

    @jax.jit
    def pooled(params: Tree, images: Images, own: Float[Array, "blocks B n d"] | None) -> Array:
        if own is None:
            return net(params, images).pooled
        return with_prompts(params, net, images, lambda i, _: [0 * own[i], own[i]]).pooled

    found: dict[str, list[Array]] = {"No prompts": [], "Zeros": [], "Zeros and noise": []}
    for raw in model.loader.single_pass(examples, BATCH_SIZE):
        images = pixels.prepare(raw, model.loader.view)
        shape = len(net.layers) - 1, len(images), method.prompts, model.feature_shape[1]
        noise = (1 - method.usual_share) * rng.standard_normal(shape, np.float32)
        for batches, own in zip(found.values(), (None, 0 * noise, noise), strict=True):
            batches.append(pooled(origin.params, images, own))
    return {
        name: left_out_accuracy(np.concatenate(batches), examples.labels)
        for name, batches in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("backbone")
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    options = parser.parse_args()
    config = f"cifar:backbone={options.backbone},method=prototype"
    found = accuracies(config, CUT | parse_fields(options.fields))
    print_header(*found)
    print_row(list(found.values()))


if __name__ == "__main__":
    main()
