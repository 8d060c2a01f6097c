"""A learner as one file that runs without this package: uint8 images in, scores out."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float, UInt8

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.interface import Network, Tree
from fscil_jax.learner.model import Model
from fscil_jax.storage import files
from fscil_jax.storage.schemas import Calibration
from fscil_jax.training import devices

Scoring = Callable[[UInt8[Array, "B H W 3"]], Float[Array, "B C"]]
ScoringOne = Callable[[UInt8[Array, "H W 3"]], Float[Array, " C"]]

_TOLERANCE = 1e-4  # Of the largest score, or of 1.
_LIFETIME = (
    "JAX promises to run this file in releases up to six months newer, or three weeks older, than "
    "this one. Keep the run folder, to export it again."
)


def export(
    model: Model, params: Tree, names: Sequence[str], calibration: Calibration | None, path: Path
) -> None:
    kind, beside = path.suffix.lower(), path.with_name(f"{path.stem}.json")
    if kind not in _FORMATS:
        raise UserError(
            f"An exported model's name ends in .jaxexport or .onnx, which {path} does not."
        )
    description = _description(model, names, calibration)
    # One description may serve both formats.
    earlier = files.read_json(epath.Path(beside)) if beside.exists() else description
    alike = isinstance(earlier, dict) and all(earlier.get(k) == v for k, v in description.items())
    if path.exists() or not alike:
        raise UserError(f"{path if path.exists() else beside} exists. Choose another name.")
    if kind == ".jaxexport":
        description["jaxexport"] = {"jax": jax.__version__, "lifetime": _LIFETIME}
    paths.check_writable(path)
    shape = model.settings.view.size, model.settings.view.size, 3
    portable = scoring_one(model, params, platform="export")
    contents, run = _FORMATS[kind](_mapped(portable, shape), shape)
    sample = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    with devices.full_precision():
        expected = np.stack(list(map(jax.jit(scoring_one(model, params)), sample)))
    gap, allowed = np.abs(run(sample) - expected).max(), _TOLERANCE * max(1, abs(expected).max())
    if not gap <= allowed:  # NaN too.
        raise UserError(
            f"The converted model's scores are off by {gap:.2g}, so it was not written."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(epath.Path(beside), earlier | description)
    files.write(epath.Path(path), contents)


def scoring_one(model: Model, params: Tree, platform: str | None = None) -> ScoringOne:
    backbone = model.backbone.clone(platform=platform)
    embed = model.extractor.embed
    mean, deviation = model.settings.view.mean_and_deviation.astype(np.float32)[:, None, None, None]

    def of_one(pixels: UInt8[Array, "H W 3"]) -> Float[Array, " C"]:
        images = (pixels[None].astype(jnp.float32) / 255 - mean) / deviation

        def features(weights: Tree) -> Any:
            return embed(arrays | {"backbone": weights}, Network(backbone, model.summary), images)

        others = {name: features(w) for name, w in model.head.other_backbones(arrays).items()}
        scores = model.head.scores(arrays["head"], features(arrays["backbone"]), **others)
        return scores[model.head.headline][0]

    arrays = jax.tree.map(jnp.asarray, params)
    return of_one


def _mapped(of_one: ScoringOne, shape: tuple[int, ...]) -> Scoring:
    """Traced for one image and then mapped, so that no part needs to cope with a symbolic batch."""
    with devices.full_precision():
        traced = jax.make_jaxpr(of_one)(jax.ShapeDtypeStruct(shape, np.uint8))
    return jax.vmap(lambda pixels: jaxpr_as_fun(traced)(pixels)[0])


def _for_jax(scoring: Scoring, shape: tuple[int, ...]) -> tuple[bytes, Callable[..., Any]]:
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    exported = jax.export.export(jax.jit(scoring), platforms=("cpu", "cuda", "tpu"))(images)
    contents = exported.serialize()
    return bytes(contents), jax.export.deserialize(contents).call


def _for_onnx(scoring: Scoring, shape: tuple[int, ...]) -> tuple[bytes, Callable[..., Any]]:
    advice = 'Install the versions that work together: pip install ".[export]" in a checkout.'
    try:
        import jax2onnx
        import onnxruntime
    except (ImportError, AttributeError) as error:  # The second, where JAX has dropped a name.
        raise UserError(f"The ONNX converter cannot be loaded: {error}. {advice}") from error

    # They report details of the graph that a user cannot act on.
    for name in ("jax2onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    images = jax.ShapeDtypeStruct(("batch", *shape), np.uint8)
    try:
        graph = jax2onnx.to_onnx(scoring, [images], input_names=["images"], output_names=["scores"])
        contents = graph.SerializeToString()
        session = onnxruntime.InferenceSession(contents, options, ["CPUExecutionProvider"])
        session.run(None, {"images": np.zeros((1, *shape), np.uint8)})
    except Exception as error:  # An operation that either lacks can raise almost anything.
        cause = str(error).partition("\n")[0].rstrip(".")
        if jax.__version_info__ >= (0, 11):
            raise UserError(
                f"jax2onnx 0.13 does not work with JAX {jax.__version__}: {cause}. {advice}"
            ) from error
        raise UserError(f"This model has no ONNX form: {cause}. Try .jaxexport.") from error
    return contents, lambda pixels: session.run(None, {"images": pixels})[0]


def _description(model: Model, names: Sequence[str], calibration: Calibration | None) -> Tree:
    view = model.settings.view
    resize = view.size if view.fit == "stretch" else view.enlarged
    steps = [
        "Turn the image upright by its EXIF tag, and convert it to RGB.",
        "If it is partly transparent, lay it on white.",
        f"Resize {'its short side' if view.fit == 'crop' else 'both sides'} to {resize} "
        f"pixels, with Pillow's {view.interpolation} filter.",
    ]
    if resize > view.size or view.fit == "crop":
        steps.append(f"Take the central {view.size} x {view.size} pixels.")
    return {
        "format": 1,
        "class_names": list(names),
        "input": {"dtype": "uint8", "shape": [None, view.size, view.size, 3], "channels": "RGB"},
        "preprocessing": {
            "size": view.size,
            "fit": view.fit,
            "resize": resize,
            "interpolation": view.interpolation,
            "quick_decoding": view.quick_decoding,
            "steps": [*steps, "Pass them as uint8. The model normalises them itself."],
        },
        "score": model.head.headline,
        "temperature": calibration and calibration.temperature,
        "threshold": calibration and calibration.threshold,
    }


_FORMATS = {".jaxexport": _for_jax, ".onnx": _for_onnx}
