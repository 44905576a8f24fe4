"""Decode images to 8-bit RGB. A large image is converted in strips, so that no step copies all of it."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from rpn_cli.data.headers import (
    EXIF_FLIPS,
    ImageHeader,
    UnreadableImage,
    allow_image_size,
    get_header,
    invert_orientation,
    open_file,
    open_image,
    wrap_image_errors,
)
from rpn_cli.data.value_range import (
    CropBox,
    HighBitDepthImage,
    PixelSample,
    SaturationMonitor,
    ValueRange,
    estimate_value_range,
)

__all__ = ["ImageFiles", "UnreadableImage", "read_pixels"]

_RANGE_SAMPLE_COUNT = 32  # images
STRIP_PIXELS = 2**20
_FOUR_BYTE_MODES = ("RGB", "RGBA", "CMYK", "LA", "I")  # as Pillow holds them
_IN_PLACE_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "PPM")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageFiles:
    """One entry for each image of a dataset, in flat arrays that loader processes share without copying."""

    paths: np.ndarray  # [I] bytes: absolute, in the file system's encoding
    sizes: np.ndarray  # [I, 2] int64: width, height in the labels' frame
    applies_exif: np.ndarray  # [I] bool: the labels refer to the EXIF-transposed image
    is_high_bit_depth: np.ndarray  # [I] bool: more than 8 bits a channel

    def __post_init__(self) -> None:
        self._monitor: SaturationMonitor
        object.__setattr__(self, "_monitor", SaturationMonitor())

    def __len__(self) -> int:
        return len(self.paths)

    def get_path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def select_images(self, indices: Sequence[int] | np.ndarray) -> "ImageFiles":
        selected = np.asarray(indices, np.int64)
        return ImageFiles(
            self.paths[selected], self.sizes[selected], self.applies_exif[selected], self.is_high_bit_depth[selected]
        )

    def read(self, index: int, value_range: ValueRange | None) -> np.ndarray:
        """uint8 [H, W, 3] RGB in the labels' frame, contiguous and writable."""
        width, height = self.sizes[index]
        with _open_source(path := self.get_path(index)) as image:
            check_range = partial(self._monitor.check_image, path)
            pixels = _decode_image(
                image, value_range, bool(self.applies_exif[index]), consume=True, check_range=check_range
            )
            if pixels.shape[:2] != (height, width):
                raise UnreadableImage(f"it is no longer {width}x{height} pixels")
        return pixels

    def read_thumbnail(self, index: int, size: tuple[int, int], margin: int = 2) -> np.ndarray:
        """uint8 RGB in the labels' frame, resized to `size`. A JPEG is decoded at `margin` times that, or more."""
        applies_exif = bool(self.applies_exif[index])
        with _open_source(self.get_path(index)) as image:
            transpose = _get_transpose(image, get_header(image), applies_exif)
            if not (draft := image.draft("RGB", (margin * max(size),) * 2)):
                pixels = _decode_image(image, None, applies_exif, consume=True)
                return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=4))
            small = image.resize(size[::-1] if transpose >= 5 else size, Image.Resampling.BILINEAR, box=draft[1])
        return np.asarray(_transpose_image(small.convert("RGB"), transpose))

    def estimate_value_range(self) -> ValueRange | None:
        """The range by which all 16-bit images are scaled, from an evenly spread sample. None when there are none."""
        indices = np.flatnonzero(self.is_high_bit_depth)
        if not len(indices):
            return None
        positions = np.linspace(0, len(indices) - 1, min(len(indices), _RANGE_SAMPLE_COUNT), dtype=int)
        return estimate_value_range(self._read_samples(indices[positions]))

    def _read_samples(self, indices: np.ndarray) -> Iterator[PixelSample]:
        for index in indices:
            with suppress(UnreadableImage), _open_source(self.get_path(index)) as image:  # `read` reports the error
                yield HighBitDepthImage(image).read_sample()


def read_pixels(
    image: Path | bytes | Image.Image, value_range: ValueRange | None, monitor: SaturationMonitor | None = None
) -> np.ndarray:
    """uint8 [H, W, 3] RGB, EXIF-transposed, from a path, a file's content, or a Pillow image's current frame."""
    name = image if isinstance(image, Path) else getattr(image, "filename", "") or "the image"
    check_range = partial(monitor.check_image, name) if monitor else None
    if isinstance(image, Image.Image):
        with wrap_image_errors(name), allow_image_size(image):
            return _decode_image(image, value_range, applies_exif=True, check_range=check_range)
    with _open_source(image) as opened:
        return _decode_image(opened, value_range, applies_exif=True, consume=True, check_range=check_range)


@contextmanager
def _open_source(source: Path | bytes) -> Iterator[Image.Image]:
    with (
        wrap_image_errors("the image's bytes" if isinstance(source, bytes) else source),
        io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as file,
    ):
        image = open_image(file)
        with allow_image_size(image):
            yield image


def _decode_image(
    image: Image.Image,
    value_range: ValueRange | None,
    applies_exif: bool,
    *,
    consume: bool = False,
    check_range: Callable[[HighBitDepthImage, ValueRange], None] | None = None,
) -> np.ndarray:
    """uint8 [H, W, 3], EXIF-transposed if `applies_exif`. Without `value_range`, it is estimated from `image`.

    `consume` lets the result reuse the buffer of `image`, which invalidates `image`.
    """
    header = get_header(image)
    transpose = _get_transpose(image, header, applies_exif)
    high_bit_depth = HighBitDepthImage(image) if header.is_high_bit_depth else None
    large = image.width * image.height > STRIP_PIXELS
    in_place = large and consume and header.orientation == 1 and _decodes_in_place(image.format, image.mode)
    pixels = _share_memory(image) if in_place else None
    image.load()
    read: Callable[[CropBox], Image.Image] = partial(_crop_image, image)
    if high_bit_depth:
        if value_range and check_range:
            check_range(high_bit_depth, value_range)
        value_range = value_range or estimate_value_range([high_bit_depth.read_sample()])
        read = partial(high_bit_depth.crop_to_8_bit, value_range=value_range)
    strips = _split_into_strips(*image.size)
    on_white = image.has_transparency_data and _uses_alpha(read, strips)
    if not large:
        return np.array(_transpose_image(_convert_to_rgb(read(strips[0]), on_white), transpose))

    if pixels is None:
        pixels = np.empty((*(image.size if transpose >= 5 else image.size[::-1]), 3), np.uint8)
    as_decoded = _transpose_view(pixels, invert_orientation(transpose))
    for strip in strips:
        destination = _transpose_view(as_decoded[strip[1] : strip[3]], transpose)
        destination[:] = np.asarray(_transpose_image(_convert_to_rgb(read(strip), on_white), transpose))
    return pixels


def _get_transpose(image: Image.Image, header: ImageHeader, applies_exif: bool) -> int:
    """The EXIF orientation that takes what Pillow decodes to the requested frame."""
    is_transposed_by_decoder = image.format == "TIFF"  # the one format that Pillow transposes while decoding
    if applies_exif == is_transposed_by_decoder:
        return 1
    return header.orientation if applies_exif else invert_orientation(header.orientation)


def _transpose_image(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_EXIF_TRANSPOSES[orientation])


def _transpose_view(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    mirrors_x, mirrors_y = EXIF_FLIPS[orientation]
    return pixels[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1]


@cache
def _decodes_in_place(file_format: str | None, mode: str) -> bool:
    """Whether `_share_memory`, which uses Pillow's private API, decodes a small test file correctly."""
    if mode not in _FOUR_BYTE_MODES or file_format not in _IN_PLACE_FORMATS:
        return False
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    try:
        Image.fromarray(noise).convert(mode).save(file, file_format)
        expected, image = np.asarray(Image.open(file)), Image.open(file)
        _share_memory(image)
        return np.array_equal(np.asarray(image), expected)
    except Exception:  # whatever a changed Pillow raises, the copying path still works
        return False


def _share_memory(image: Image.Image) -> np.ndarray:
    """Make Pillow decode into a NumPy buffer, as it does for a memory-mapped file. Returns its start as [H, W, 3].

    A row of 3 bytes a pixel ends before the next row of 4 begins, so converting from the top overwrites no unread row.
    """
    width, height = image.size
    memory = np.zeros(height * width * 4, np.uint8)
    image.im = Image.core.map_buffer(memory, image.size, "raw", 0, (image.mode, width * 4, 1))
    return memory[: height * width * 3].reshape(height, width, 3)


def _split_into_strips(width: int, height: int) -> list[CropBox]:
    rows = max(1, STRIP_PIXELS // max(width, 1))
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def _crop_image(image: Image.Image, box: CropBox) -> Image.Image:
    return image if box == (0, 0, *image.size) else image.crop(box)


def _uses_alpha(read: Callable[[CropBox], Image.Image], strips: list[CropBox]) -> bool:
    """Alpha that is zero everywhere is an unused band."""
    return any(read(strip).convert("RGBA").getchannel("A").getbbox() for strip in strips)


def _convert_to_rgb(image: Image.Image, on_white: bool) -> Image.Image:
    """`on_white` composites onto white: labelling tools do not show the colour of transparent pixels."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if on_white and image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
