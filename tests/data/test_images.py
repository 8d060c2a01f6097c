import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fscil_jax import UserError
from fscil_jax.data import images
from fscil_jax.data.pipeline import RawImages
from fscil_jax.data.views import View, random_box
from fscil_jax.training.pixels import prepare
from tests.support import FIXTURES, save

PHOTO = Image.open(FIXTURES / "pretrained/photo.png").resize((150, 100))
GREY = PHOTO.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to display.
    return PHOTO.rotate(90, expand=True), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.PNG", GREY, {}, GREY),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY),
        ("palette.gif", PHOTO.quantize(), {}, PHOTO.quantize()),
        ("alpha.png", PHOTO.convert("RGBA"), {}, PHOTO),
        ("clear.png", Image.new("RGBA", (9, 9)), {}, Image.new("RGB", (9, 9), "white")),
        ("cmyk.tif", PHOTO.convert("CMYK"), {}, PHOTO),
        ("turned.png", *turned(), PHOTO),
    ],
)
def test_any_encoding_gives_the_same_pixels(tmp_path, name, image, options, expected):
    np.testing.assert_array_equal(
        images.load(save(image, tmp_path / name, **options)), expected.convert("RGB")
    )


@pytest.mark.parametrize(("image", "options"), [(PHOTO.convert("CMYK"), {}), turned()])
def test_jpegs_come_out_upright_and_in_colour(tmp_path, image, options):
    loaded = images.load(save(image, tmp_path / "a.jpg", quality=98, **options))
    assert abs(np.asarray(loaded, int) - PHOTO).mean() < 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("least_side", [None, 1])
def test_bad_files_are_named(tmp_path, least_side):
    cut = save(PHOTO, tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-900])
    (tmp_path / "empty.png").touch()
    save(Image.new("1", (12_000, 12_000)), tmp_path / "vast.png")
    for name, message in (
        ("cut.jpg", "is damaged"),
        ("empty.png", "is damaged"),
        ("vast.png", "has over 120,000,000"),
    ):
        with pytest.raises(UserError, match=f"{name} {message}"):
            images.load(tmp_path / name, least_side=least_side)


@pytest.mark.parametrize(
    ("view", "resized", "box"),
    [
        (View(size=84, fit="stretch_crop"), (96, 96), (6, 6, 90, 90)),
        (View(size=224, fit="stretch_crop"), (256, 256), (16, 16, 240, 240)),
        (View(size=224, fit="crop"), (384, 256), (80, 16, 304, 240)),
    ],
)
def test_the_papers_test_views(view, resized, box):
    np.testing.assert_array_equal(
        view.for_testing(PHOTO), PHOTO.resize(resized, Image.Resampling.BILINEAR).crop(box)
    )


@pytest.mark.parametrize(
    ("fit", "source"),
    [("stretch_crop", PHOTO), ("crop", PHOTO.resize((384, 256), Image.Resampling.BILINEAR))],
)
def test_the_papers_training_views(fit, source):
    view = View(size=224, fit=fit, augment="crop_flip")
    crop = view.random_crop(view.for_cropping(PHOTO), np.random.default_rng(3))
    box = random_box(*source.size, np.random.default_rng(3))
    np.testing.assert_array_equal(
        crop, source.crop(box).resize((224, 224), Image.Resampling.BILINEAR)
    )


def test_random_boxes_span_the_papers_ranges():
    rng = np.random.default_rng(0)
    left, top, right, bottom = np.array([random_box(500, 500, rng) for _ in range(3000)]).T
    area, aspect = (right - left) * (bottom - top) / 500**2, (right - left) / (bottom - top)
    assert min(left.min(), top.min()) == 0 and max(right.max(), bottom.max()) == 500
    assert (area.min(), area.max(), aspect.min(), aspect.max()) == pytest.approx(
        (0.08, 1, 3 / 4, 4 / 3), abs=0.025
    )
    assert random_box(1000, 3, rng) == (498, 0, 502, 3)


def test_shifts_and_flips_on_the_device_match_pillow():
    view, small = View(normalisation="cifar"), PHOTO.resize((32, 32))
    jitter = view.draw_jitter(60, np.random.default_rng(0))
    assert (jitter.min(0).tolist(), jitter.max(0).tolist()) == ([-4, -4, 0], [4, 4, 1])
    for ours, (down, right, flip) in zip(
        prepare(RawImages(np.stack([small] * 60), jitter), view), jitter, strict=True
    ):
        shifted = ImageOps.expand(small, 4).crop((4 + right, 4 + down, 36 + right, 36 + down))
        pixels = np.asarray(ImageOps.mirror(shifted) if flip else shifted) / 255
        np.testing.assert_allclose(
            ours, (pixels - (0.507, 0.487, 0.441)) / (0.267, 0.256, 0.276), atol=1e-5
        )


def test_twelve_bits_in_a_sixteen_bit_file_fill_the_range(tmp_path):
    deep = Image.fromarray(np.rint(np.asarray(GREY) * (4095 / 255)).astype(np.uint16))
    np.testing.assert_array_equal(images.load(save(deep, tmp_path / "a.png")), GREY.convert("RGB"))


def test_a_tag_of_the_wrong_type_does_not_stop_the_turn(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    loaded = images.load(save(turned()[0], tmp_path / "a.jpg", quality=98, exif=exif))
    assert abs(np.asarray(loaded, int) - PHOTO).mean() < 4
    assert images.load(loaded).size == PHOTO.size  # It is not turned twice.


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["png", "tif"])
def test_every_orientation_is_pillows(tmp_path, orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    file = save(PHOTO, tmp_path / f"a.{kind}", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(save(PHOTO, tmp_path / "b.png", exif=exif)))
    np.testing.assert_array_equal(images.load(file), expected)


def test_a_large_colour_profile_is_no_damage(tmp_path):
    file = save(PHOTO, tmp_path / "a.png", icc_profile=bytes(1_500_000))
    np.testing.assert_array_equal(images.load(file), PHOTO)


@pytest.mark.parametrize("kind", range(5))
@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (2, 3)])
def test_a_pngs_top_line_is_pillows_under_each_filter(tmp_path, kind, colour, channels):
    def chunk(name, content):
        checksum = zlib.crc32(name + content)
        return len(content).to_bytes(4) + name + content + checksum.to_bytes(4)

    lines = 2 * (bytes([kind]) + np.random.default_rng(kind).bytes(7 * channels))
    header = struct.pack(">IIBBBBB", 7, 2, 8, colour, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines))
    (tmp_path / "a.png").write_bytes(png + chunk(b"IEND", b""))
    expected = np.asarray(images.load(tmp_path / "a.png"))[0].tobytes()
    assert images.top_line(png) == (None if kind == 3 else expected)
    assert images.top_line(png[:45]) is None
