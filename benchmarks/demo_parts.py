"""Check a demo run's explanations against its known parts.

python -m benchmarks.demo_parts runs/demo
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

import fscil_jax
from benchmarks.measuring import print_header, print_row
from fscil_jax.data.sources import digits
from fscil_jax.learner.explanation import Explanation
from fscil_jax.scores.attribution import importance


def explained(
    learner: fscil_jax.Learner, per_class: int
) -> Iterator[tuple[Explanation, Bool[np.ndarray, "32 32"]]]:
    """New images in test handwriting: each one's true class explained, and where its digits are."""
    names = learner.class_names * per_class
    images, corners = digits.draw(np.array([list(map(int, name)) for name in names]), "test", 1)
    for name, image, its_corners in zip(names, images, corners, strict=True):
        boxes = np.zeros(image.shape[:2], bool)
        for top, left in its_corners:
            boxes[top : top + digits.DIGIT, left : left + digits.DIGIT] = True
        yield learner.explain(image, name), boxes


def mass_on_digits(learner: fscil_jax.Learner, per_class: int) -> tuple[float, float]:
    """The mean share of the heat map's positive mass in the digits' boxes, and of the area."""
    shares = []
    for why, boxes in explained(learner, per_class):
        cell = len(boxes) // len(why.heat_map)
        heat = np.kron(why.heat_map.clip(0), np.ones((cell, cell)))
        shares.append((heat[boxes].sum() / heat.sum(), boxes.mean()))
    mass, area = np.mean(shares, axis=0)
    return mass, area


def shared_digits(learner: fscil_jax.Learner, per_class: int) -> dict[str, np.ndarray]:
    """How often a reused base class shares a digit with the novel one, and how often two."""
    whys = [why for why, _ in explained(learner, per_class)]
    base = sorted({why.class_name for why in whys if not why.sources})
    primitives = dict(zip(learner.class_names, learner.params["head"]["primitives"], strict=True))
    found = defaultdict(list)
    for why in (why for why in whys if why.sources):
        own = set(why.class_name)
        shares = {name: len(own & set(name)) >= np.array([1, 2]) for name in base}
        reused = np.array([shares[source.class_name] for source in why.sources])
        found["every primitive"].append(reused.mean(axis=0))
        found["by contribution"].append(why.primitives @ reused / why.score)
        found["by importance"].append(np.asarray(importance(primitives[why.class_name])) @ reused)
        found["chance"].append(np.mean(list(shares.values()), axis=0))
    return {name: np.mean(rows, axis=0) for name, rows in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    learner = fscil_jax.load(parser.parse_args().run)
    print_header("Mass on the digits (%)", "Their area (%)")
    print_row([100 * share for share in mass_on_digits(learner, per_class=5)])
    if "primitives" in learner.params["head"]:
        print()
        print_header("Reused from a class that shares (%)", "a digit", "two digits")
        for name, shares in shared_digits(learner, per_class=5).items():
            print_row([name, *(100 * shares).tolist()])


if __name__ == "__main__":
    main()
