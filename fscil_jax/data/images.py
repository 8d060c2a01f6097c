"""Turning whatever a user calls an image into upright 8-bit RGB."""

import io
import os
import struct
import warnings
import zlib
from contextlib import suppress
from typing import IO

import numpy as np
from etils import epath
from PIL import ExifTags, Image, PngImagePlugin

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 120_000_000  # Above any camera's usual output; 360 MB once decoded.

# Our own limit is checked below; Pillow's warning about a lower one would only alarm.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
# Pillow would call a PNG damaged if its colour profile is over 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)

LEVELS = "levels"  # The key under which a 16-bit image's `info` keeps its values.

_TURNS = {  # By the orientation tag.
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# A PNG's chunks that can turn, animate or clear its pixels. Text may hold an orientation tag.
_ALTERING_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"acTL", b"tRNS")
_CHANNELS = {(8, 0, 0): 1, (8, 2, 0): 3}  # By a PNG's bits, colour type and interlacing.
# By its filter: none, Sub, Up or Paeth. The top line has only zeros above it.
_ADDS_THE_LEFT_PIXEL = {0: False, 1: True, 2: False, 4: True}


def load(image: ImageLike, *, least_side: int | None = None) -> Image.Image:
    if isinstance(image, Image.Image):
        return _upright_rgb(image)
    if isinstance(image, str | os.PathLike):
        return decode(io.BytesIO(read_bytes(image)), os.fspath(image), least_side=least_side)
    array = np.asarray(image)
    channels = array.shape[2:] in ((), (1,), (3,), (4,))
    if array.dtype != np.uint8 or array.ndim < 2 or not channels or not array.size:
        raise UserError(
            f"An image array must be uint8, [H, W] or [H, W, 1, 3 or 4], not {array.dtype} "
            f"{list(array.shape)}. Paths and PIL images work too."
        )
    return _upright_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        if paths.is_remote(path):
            return epath.Path(path).read_bytes()
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  Making a Path takes as long.
            return file.readall()
    except OSError as error:
        raise UserError(f"Cannot open the image {path}: {error.strerror or error}.") from error


def decode(file: IO[bytes], name: str, *, least_side: int | None = None) -> Image.Image:
    """A JPEG is decoded at a half, a quarter or an eighth, if it keeps `least_side` pixels."""
    try:
        image = Image.open(file, formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            if least_side:
                image.draft(None, (least_side, least_side))
            return _upright_rgb(image)
    except Image.DecompressionBombError:
        pass
    except Exception as error:  # A damaged file can make a decoder raise anything.
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(
            f"The image {name} is damaged or not an image ({reason}). Replace or remove it."
        ) from error
    raise UserError(f"The image {name} has over {MAX_PIXELS:,} pixels. Shrink or remove it.")


def top_line(file: bytes) -> bytes | None:
    """The first line of what `decode` gives, if it can be had alone: as from a plain PNG."""
    if not file.startswith(b"\x89PNG") or any(map(file.__contains__, _ALTERING_CHUNKS)):
        return None
    # Pillow decodes only whole pictures, and takes several times as long over even a tiny one.
    with suppress(struct.error, zlib.error, LookupError, ValueError):
        width, *kind = struct.unpack_from(">I4xBB2xB", file, 16)
        channels, start = _CHANNELS[tuple(kind)], file.index(b"IDAT") + 4
        first_chunk = file[start : start + int.from_bytes(file[start - 8 : start - 4])]
        line = zlib.decompressobj().decompress(first_chunk, 1 + min(width, 2**16) * channels)
        pixels = np.frombuffer(line, np.uint8, offset=1).reshape(width, channels)
        if _ADDS_THE_LEFT_PIXEL[line[0]]:
            pixels = pixels.cumsum(axis=0, dtype=np.uint8)
        return pixels.repeat(3 // channels).tobytes()
    return None


def fewest_bits(levels: np.ndarray) -> int:
    """Cameras and scanners leave 8-bit or 12-bit values in 16-bit files."""
    return next(bits for bits in (8, 12, 16) if levels.max() < 2**bits)


def from_levels(levels: np.ndarray, bits: int) -> Image.Image:
    """Pillow would clip at 255."""
    grey = np.rint(levels * (255 / (2**bits - 1))).clip(max=255)
    image = Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    image.info[LEVELS] = levels
    return image


def as_png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


# Naming the formats keeps Pillow from handing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif".split()  # noqa: SIM905
)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # This turns a TIFF, and clears its tag.
    # Not exif_transpose, which rewrites the other tags and fails on one of a wrong type.
    with suppress(KeyError, SyntaxError, TypeError, ValueError):
        image = image.transpose(Image.Transpose[_TURNS[image.getexif()[ExifTags.Base.Orientation]]])
    if image.mode.startswith("I"):
        levels = np.asarray(image).clip(0, 65535)
        return from_levels(levels, fewest_bits(levels))
    if image.mode == "F":
        raise UserError("floating-point pixels have no known range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Or its orientation would be applied again.
    image.getexif().clear()
    return image
