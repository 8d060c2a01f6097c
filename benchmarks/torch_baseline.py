"""Our own Comp-FSCIL training step in PyTorch, to measure against. It comes in three forms.

- `reference`, as in the authors' release: channels first, float32, the score by broadcasting both
  operands to `[B, C, ...]`, and a plain softmax for reuse.
- `tuned`: channels last, the same contraction as ours, no denormals, and bfloat16 on a GPU.
- `compiled`: the tuned form with the whole loss under `torch.compile`, and fused SGD. On a GPU it
  multiplies in TF32, and the step is one CUDA graph.

None of them shifts or normalises its images, as our step does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def centre(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)


def powered(x: Tensor, power: float) -> Tensor:
    return x if power == 1 else torch.where(x > 0, x.clamp_min(1e-30) ** power, x)


def score(patches: Tensor, primitives: Tensor, power: float, form: str) -> Tensor:
    """`[B, n, d]` and `[C, N, d]` to `[B, C]`, by "broadcast", "cross" or "gram"."""
    x, z = centre(powered(patches, power)), centre(primitives)
    if form == "gram":
        x, z = (functional.normalize((sets.mT @ sets).flatten(1)) for sets in (x, z))
        return x @ z.T
    if form == "cross":
        products = (x.flatten(0, 1) @ z.flatten(0, 1).T).view(*x.shape[:2], *z.shape[:2])
        overlaps = products.square().sum((1, 3))
    else:
        overlaps = (x[:, None] @ z[None].mT).square().sum((2, 3))
    x_norm, z_norm = (torch.linalg.matrix_norm(sets @ sets.mT) for sets in (x, z))
    return overlaps / (x_norm[:, None] * z_norm)


def reused(primitives: Tensor, sharpness: float, *, tuned: bool) -> Tensor:
    classes, per_class, _ = primitives.shape
    values = centre(primitives).flatten(0, 1)
    with torch.no_grad():
        lengths = values.square().sum(1)
        logits = torch.addmm(lengths, values, values.T, beta=-sharpness, alpha=2 * sharpness)
        logits.view(classes, per_class, classes, per_class).diagonal(dim1=0, dim2=2).fill_(
            -torch.inf
        )
        weights = logits.softmax(1)
        if tuned:
            weights = functional.threshold(weights, 1e-18, 0, inplace=True)
    return (weights @ values).view_as(primitives)


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, layers: int, slope: float) -> None:
        super().__init__()
        self.activate = nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)
        self.body = nn.Sequential(_layer(inputs, width, stride=stride))
        for _ in range(layers - 1):
            self.body.extend([self.activate, _layer(width, width)])
        self.shortcut = nn.Identity() if inputs == width else _layer(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.body(x) + self.shortcut(x))


def backbone(architecture: dict[str, Any]) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    """The network, and how to get `[B, n, d]` patches from its output."""
    if architecture.get("family") == "swin":
        import transformers

        return transformers.SwinModel(
            transformers.SwinConfig(drop_path_rate=0.0)
        ), lambda output: output.last_hidden_state
    small, network = architecture.get("small_images"), nn.Sequential()
    if architecture.get("registered") == "resnet12":
        for block, (inputs, width) in enumerate(((3, 64), (64, 160), (160, 320), (320, 640))):
            network.append(_Residual(inputs, width, 1, 3, 0.1))
            if block > 1 or not small:
                network.append(nn.MaxPool2d(2))
    else:
        widths = architecture.get("widths", (64, 128, 256, 512))
        inputs = widths[0]
        network.extend(
            [_layer(3, inputs) if small else _layer(3, inputs, 7, 2), nn.ReLU(inplace=True)]
        )
        network.extend([] if small else [nn.MaxPool2d(3, 2, 1)])
        for width in widths:
            for _ in range(architecture.get("blocks", 2)):
                network.append(_Residual(inputs, width, 1 if inputs == width else 2, 2, 0))
                inputs = width
    return network, lambda maps: maps.flatten(2).mT


def make_step(job: dict[str, Any], peer: str) -> Callable[[], float]:
    """One step of SGD on the three-term loss, for a job that `benchmarks.step` describes."""
    tuned, compiled, on_gpu = peer != "reference", peer == "compiled", DEVICE == "cuda"
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if compiled and on_gpu else "highest")
    torch.backends.cudnn.benchmark = True
    comp, classes, (patches, d) = job["comp"], job["classes"], job["feature_shape"]
    form = job["contraction"] if tuned else "broadcast"
    layout = torch.channels_last if tuned else torch.contiguous_format
    network, to_patches = backbone(job["architecture"])
    network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload,unused-ignore]
    weights, primitives = (
        nn.Parameter(
            (2 * torch.rand(classes, *row, device=DEVICE) - 1) / torch.Size(row).numel() ** 0.5
        )
        for row in ((d,), (patches, d))
    )
    scale = nn.Parameter(torch.tensor(comp["scale"], device=DEVICE))
    optimiser = torch.optim.SGD(
        [*network.parameters(), weights, primitives, scale],
        1e-3,
        0.9,
        weight_decay=5e-4,
        nesterov=True,
        fused=compiled or None,
    )
    images = torch.randn(job["batch"], 3, job["size"], job["size"], device=DEVICE).contiguous(
        memory_format=layout
    )
    labels = torch.randint(classes, (job["batch"],), device=DEVICE)

    def loss() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned and on_gpu):
            x = to_patches(network(images)).float()
        pooled, rows = centre(powered(x.mean(1), comp["pooled_power"])), centre(weights)
        if comp["pooled_head"] == "cosine":
            logits = (
                comp["pooled_scale"] * functional.normalize(pooled) @ functional.normalize(rows).T
            )
        else:
            logits = -torch.cdist(pooled, rows).square()
        rebuilt = reused(primitives, comp["sharpness"], tuned=tuned)
        terms = (
            (1, logits),
            (comp["composition_weight"], scale * score(x, primitives, comp["power"], form)),
            (comp["reuse_weight"], scale * score(x, rebuilt, 1, form)),
        )
        return torch.stack(
            [weight * functional.cross_entropy(term, labels) for weight, term in terms]
        ).sum()

    forward = torch.compile(loss) if compiled else loss

    def step() -> Tensor:
        optimiser.zero_grad()
        value = forward()
        value.backward()
        optimiser.step()
        return value.detach()

    run = _as_one_graph(step) if compiled and on_gpu else step
    return lambda: run().item()


def _as_one_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture the step's launches, after it has compiled and tuned itself on a side stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value = step()

    def replay() -> Tensor:
        graph.replay()
        return value

    return replay
