"""A folder of the user's images and captions. Every file is read once before training, and every fault named."""

import logging
import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from fa_modules.training.data.captions import Captions
from fa_modules.training.data.images import CaptionedImages, check_shape
from fa_modules.training.data.pictures import read_picture, readable_suffixes
from fa_modules.training.errors import InputError, listing, require, require_choice
from fa_modules.training.files import walk

OTHER_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".avif", ".jxl", ".svg", ".psd", ".exr", ".hdr", ".tga", ".dds", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),  # cameras' raw files
)
MAX_CACHED_BYTES = 2**30
CHECKING_SIZE = 8  # an image that will not be kept only has to decode

log = logging.getLogger(__name__)


def folder(
    *,
    root: str,
    image_size: int,
    channels: int,
    caption_column: str | None,
    flip: bool,
    captions: str = "auto",
    encoding: str | None = None,
    white_level: float | None = None,
) -> CaptionedImages:
    check_shape(image_size, channels)
    require_choice("data.flip", flip, (True, False))
    is_level = white_level is None or (type(white_level) in (int, float) and 0 < white_level < math.inf)
    require(is_level, "data.white_level", "null or a number above 0", white_level)
    top = Path(str(root)).expanduser()
    require(bool(str(root)) and top.is_dir(), "data.root", "a folder of images", root)
    files, suffixes = walk(top), readable_suffixes()
    paths = [path for path in files if path.suffix.lower() in suffixes]
    unread = [str(path) for path in files if path.suffix.lower() in set(OTHER_IMAGE_SUFFIXES) - suffixes.keys()]
    if unread:
        log.warning("These images are left out. Convert them to JPEG or PNG:%s", listing(unread))
    if not paths:
        raise InputError(f"data.root: found no images (JPEG, PNG, WebP, TIFF, BMP, GIF) in {top}")

    found = Captions(paths, captions, caption_column, encoding)
    found.read(files)
    pictures = Pictures(paths, image_size, channels, white_level)
    faults = found.faults + pictures.check()
    if faults:
        raise InputError(f"data.root: mend these in {top}:{listing(faults)}")
    bare = [str(path) for path in paths if not found.by_path.get(path)]
    if 0 < len(bare) < len(paths):
        log.warning("These images have no caption, and are trained without one:%s", listing(bare))
    return CaptionedImages(pictures, [found.by_path.get(path, "") for path in paths], image_size, channels, flip=flip)


class Pictures:
    def __init__(self, paths: list[Path], size: int, channels: int, white_level: float | None) -> None:
        self.paths, self.size, self.white_level = paths, size, white_level
        self.read = partial(read_picture, channels=channels, white_level=white_level)
        self.room = MAX_CACHED_BYTES // (channels * size**2)
        self.cache: dict[int, Tensor] = {}
        self._brightest: dict[Path, int] = {}  # of each 16-bit image

    def __call__(self, index: int) -> Tensor:
        return self.cache[index] if index in self.cache else self.read(self.paths[index], self.size).pixels

    def check(self) -> list[str]:
        """Decode every image, keep those that there is room for, and return what went wrong."""
        with warnings.catch_warnings(), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # read_picture has its own limit
            faults = [fault for fault in pool.map(self._check_one, range(len(self.paths))) if fault]
        return faults + (self._check_bit_depth() if self.white_level is None else [])

    def _check_one(self, index: int) -> str | None:
        path, is_kept = self.paths[index], index < self.room
        try:
            picture = self.read(path, self.size if is_kept else CHECKING_SIZE)
        except InputError as error:
            return str(error)
        if is_kept:
            self.cache[index] = picture.pixels
        if picture.brightest_of_16_bits:
            self._brightest[path] = picture.brightest_of_16_bits
        return None

    def _check_bit_depth(self) -> list[str]:
        """Cameras and scanners store 10 to 14 bits in a 16-bit file. One dark image among bright ones is just dark."""
        dark = [path for path in self.paths if self._brightest.get(path, math.inf) < 2**14]
        if not dark:
            return []
        if len(dark) < len(self._brightest):
            names = listing([str(path) for path in dark], most=5)
            log.warning(f"These 16-bit images are nearly black. If they hold fewer bits, see data.white_level:{names}")
            return []
        bits = max(8, 2 * math.ceil(max(self._brightest.values()).bit_length() / 2))
        return [
            f"{dark[0]}: is a 16-bit image, but no such image here uses more than {bits} bits, so they would be nearly "
            f"black. Set data.white_level={2**bits - 1}, or 65535 if they are meant to be dark"
        ]
