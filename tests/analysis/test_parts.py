"""The study of part locations, on made-up parts."""

import numpy as np
import pytest
from PIL import Image

from fscil_jax import analysis
from fscil_jax.analysis.studies import parts
from fscil_jax.data.views import View


@pytest.mark.parametrize("fit", ["stretch", "stretch_crop", "crop"])
def test_a_point_is_found_where_the_view_shows_it(fit):
    view, image = View(size=112, fit=fit), Image.new("L", (500, 300))
    image.paste(255, (305, 95, 315, 105))
    row, column = np.argwhere(np.asarray(view.for_testing(image)) > 100).mean(axis=0) + 0.5
    found = 112 * parts.in_view(view, image.size, np.array([[310, 100]]))
    np.testing.assert_allclose(found, [[column, row]], atol=1)


def test_chance_is_the_share_of_patches_with_a_part(finished, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "images.txt").write_text("".join(f"{i + 1} any/{i}.png\r\n" for i in range(3)))
    (tmp_path / "parts/parts.txt").write_text("1 left eye\n2 right eye\n3 tail\n")
    seen = "{0} 1 1 1 1\n{0} 2 9 9 1\n{0} 3 14 1 0\n"  # Two patches of sixteen have an eye.
    (tmp_path / "parts/part_locs.txt").write_text("".join(map(seen.format, (1, 2, 3))))
    rows = {
        name: rest for name, *rest in analysis.part_locations(analysis.Run(finished), tmp_path).rows
    }
    assert rows["any place"] == pytest.approx([12.5, 12.5])
    learner, run = analysis.Run(finished).learner, analysis.Run(finished)
    tops = [
        learner.explain(image, run.class_names[label]).heat_map.argmax()
        for image, label in zip(run.pictures(run.sample()), run.labels(run.sample()), strict=True)
    ]
    assert rows["the class's score"][0] == pytest.approx(100 * np.isin(tops, (0, 10)).mean())
