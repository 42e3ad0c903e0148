"""One image file as square 8-bit pixels, the way a viewer would show it."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from torch import Tensor

from fa_modules.training.errors import InputError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
MAX_PIXELS = 128_000_000
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses a PNG whose colour profile or text unpacks to over 1 MB, as printers' profiles and Photoshop's do.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class Picture(NamedTuple):
    pixels: Tensor  # uint8 [channels, size, size]
    brightest_of_16_bits: int | None


def readable_suffixes() -> dict[str, str]:
    """Suffixes and their formats, as far as this build of Pillow reads them."""
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name in FORMATS}


def read_picture(path: Path, size: int, channels: int, white_level: float | None = None) -> Picture:
    """The largest centred square of the image. `white_level` is the value of white, if it has more than 8 bits."""
    formats = list(dict.fromkeys(readable_suffixes().values()))
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and garbles one that is stored sideways.
        with path.open("rb") as stream, Image.open(stream, formats=formats) as file:
            if file.width * file.height > MAX_PIXELS:  # only the header has been read so far
                raise Image.DecompressionBombError
            file.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a fraction of its size
            image, brightest = _load_as_8_bit(file, stream, white_level)
            image, turn = _as_rgb(image), _turn(file)  # after loading, which already turns a TIFF
            image = image if turn is None else image.transpose(turn)
            image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    except Image.DecompressionBombError:
        raise InputError(f"{path}: has more than {MAX_PIXELS:,} pixels. Shrink or remove it") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: is not an image that can be read") from None
    except Exception as error:  # decoders fail on damaged files in many ways
        raise InputError(f"{path}: cannot be read: {error}") from error
    pixels = numpy.array(image if channels == 3 else image.convert("L")).reshape(size, size, channels)
    return Picture(torch.from_numpy(pixels).permute(2, 0, 1), brightest)


def _turn(file: Image.Image) -> Image.Transpose | None:
    """Pillow's exif_transpose also writes the other tags again, and fails on the odd ones that cameras leave."""
    try:
        return UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # like a viewer, show the pixels as they are stored
        return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and image.info.get("icc_profile"):  # inks mean little without their profile
        with suppress(ImageCms.PyCMSError):  # one that is damaged, or not for CMYK
            profile = io.BytesIO(image.info["icc_profile"])
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _load_as_8_bit(file: ImageFile, stream: BinaryIO, white_level: float | None) -> tuple[Image.Image, int | None]:
    """The image, and its brightest value if it has 16 bits."""
    is_deep_colour = any(_raw_mode(tile).startswith(("RGB;16", "RGBA;16", "RGBX;16")) for tile in file.tile)
    file.load()
    if is_deep_colour:  # Pillow keeps only the high byte of each value
        high = numpy.asarray(file)[..., :3].astype(numpy.uint16) << 8
        if white_level is None:
            return file, int(high.max()) or int(_low_bytes(stream).max())
        image = Image.fromarray(_scaled(high + _low_bytes(stream), white_level))
        if file.mode == "RGBA":
            image.putalpha(file.getchannel("A"))
        return image, None
    if not (file.mode in ("I", "F") or file.mode.startswith("I;16")):
        return file, None

    values = numpy.asarray(file)  # Pillow's own conversion would clip at 255, and so turn nearly every pixel white
    grey = _scaled(values, white_level or (1 if file.mode == "F" else 65535))
    if getattr(file, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey  # a TIFF whose zero is white, which Pillow only turns round at up to 8 bits
    if "transparency" in file.info:
        grey[values == file.info["transparency"]] = 255
    return Image.fromarray(grey), None if file.mode == "F" else int(values.max())


def _scaled(values: numpy.ndarray, white: float) -> numpy.ndarray:
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"expected values from 0 to {white}, got {values.min()} to {values.max()}. data.white_level sets the top"
        )
    return (values.astype(numpy.float32) * (255 / white)).round().astype(numpy.uint8)


def _raw_mode(tile: Any) -> str:
    """How Pillow unpacks the stored bytes, such as "RGB;16B" for big-endian 16-bit colour."""
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _low_bytes(stream: BinaryIO) -> numpy.ndarray:
    """Decode 16-bit colour again in the opposite byte order, so that Pillow keeps the other byte of each value."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    stream.seek(0)
    with Image.open(stream, formats=["PNG", "TIFF"]) as file:
        for index, tile in enumerate(file.tile):
            mode = _raw_mode(tile)
            mode = mode[:-1] + opposite[mode[-1]]
            file.tile[index] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        return numpy.asarray(file)[..., :3]
