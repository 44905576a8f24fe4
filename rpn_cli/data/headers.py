"""Open image files and read their headers, without decoding pixels."""

import base64
import io
import json
import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngImageFile, PngStream
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from rpn_cli.errors import RpnError
from rpn_cli.geometry.boxes import has_same_aspect_ratio

MAX_PIXELS = 400_000_000
RGB16_RAW_MODES = ("RGB;16", "RGBA;16")
# For each EXIF orientation: the axes swap from 5 up, and then x and y are mirrored or not.
EXIF_FLIPS = {1: (0, 0), 2: (1, 0), 3: (1, 1), 4: (0, 1), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}

_TOO_LARGE_MESSAGE = f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels; cut it into tiles"
_CONVERSION_HINT = "save it as 8-bit or 16-bit grey or RGB"
_RAISED_PIXEL_LIMIT = 2 * MAX_PIXELS  # Pillow's AVIF decoder allows half of the limit
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_PRIMARY_FRAME_FORMATS = ("MPO", "PSD", "HEIF")  # their other frames are previews, depth maps or layers
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # text chunks may hold EXIF or XMP
_TIFF_OVERVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_TIFF_LEGACY_OVERVIEW = 2  # a SubfileType
_TIFF_MASK = 4  # a PhotometricInterpretation
_BIG_TIFF_VERSION = 43


class UnreadableImage(RpnError):
    """An image file that cannot be decoded. The message names it."""


class UnsupportedImage(UnreadableImage):
    """A valid file that is too large, needs a missing decoder, or has no unambiguous conversion to RGB."""


class ImageHeader(NamedTuple):
    width: int  # as stored
    height: int
    orientation: int = 1  # EXIF's 1 to 8; 5 to 8 swap width and height
    is_high_bit_depth: bool = False  # more than 8 bits a channel


def invert_orientation(orientation: int) -> int:
    """The inverse EXIF transpose. All but the 90-degree rotations are their own inverse."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def read_header(path: str | Path) -> ImageHeader:
    with wrap_image_errors(path), open_file(path) as file:
        return _parse_jpeg_header(file) or get_header(open_image(file))


def open_file(path: str | Path) -> BinaryIO:
    """An image's file, or the image inside a LabelMe file."""
    if not str(path).lower().endswith(".json"):
        return open(path, "rb")  # noqa: PTH123 (a Path for each of 100,000 files is slow)
    match json.loads(Path(path).read_bytes()):
        case {"imageData": str(encoded)}:
            return io.BytesIO(base64.b64decode(encoded))
    raise UnreadableImage("it is JSON without imageData")


@contextmanager
def wrap_image_errors(name: object) -> Iterator[None]:
    """Convert any exception to an `UnreadableImage` whose message includes `name`."""
    try:
        yield
    except UnsupportedImage as error:
        raise UnsupportedImage(f"Cannot use {name}: {error}.") from error
    except Image.DecompressionBombError as error:
        raise UnsupportedImage(f"Cannot use {name}: {_TOO_LARGE_MESSAGE}.") from error
    except Exception as error:  # Pillow's decoders raise many types on corrupt files
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(f"Cannot read {name}: {reason}.") from error


def open_image(file: BinaryIO) -> Image.Image:
    file.seek(0)
    start = file.read(12)
    if not start:
        raise UnreadableImage("the file is empty")
    try:
        with raise_pixel_limit():
            image = Image.open(file)
    except UnidentifiedImageError as error:
        if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
            return _open_heif(file)
        if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            raise UnsupportedImage(f"it is a multi-band, floating-point or corrupt TIFF; {_CONVERSION_HINT}") from error
        raise UnreadableImage("it is corrupt, or not in a format that Pillow reads") from error
    if _is_stack(image, file):
        raise UnsupportedImage("it is a stack or an animation of several images; save each as a separate file")
    return image


def _open_heif(file: BinaryIO) -> Image.Image:
    """Open the primary image, which libheif rotates. Does not register a plugin with the caller's Pillow."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise UnsupportedImage("HEIC images require the extra rpn-cli[heic]: pip install pillow-heif") from error
    file.seek(0)
    return HeifImageFile(file)


def get_header(image: Image.Image) -> ImageHeader:
    """Raises `UnsupportedImage` if the image has no unambiguous conversion to RGB."""
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise UnsupportedImage(_TOO_LARGE_MESSAGE)
    if image.mode == "F":
        raise UnsupportedImage(f"it has floating-point pixels; {_CONVERSION_HINT}")
    if isinstance(image, TiffImageFile) and image.tile:
        _validate_bands(image)
        width, height = image.tag_v2[Tag.ImageWidth], image.tag_v2[Tag.ImageLength]  # Pillow's size is transposed
    raw_mode = get_raw_mode(image)
    is_high_bit_depth = image.mode.startswith("I") or raw_mode.startswith(RGB16_RAW_MODES)
    if not is_high_bit_depth and raw_mode.endswith((";16B", ";16L", ";16N")):
        raise UnsupportedImage(
            f"its 16-bit channels ({raw_mode.partition(';')[0]}) cannot be read in full; {_CONVERSION_HINT}"
        )
    return ImageHeader(width, height, _read_orientation(image), is_high_bit_depth)


def get_raw_mode(image: Image.Image) -> str:
    """Pillow's name for the layout of a file's pixels, such as "RGB;16B". Empty once they are decoded."""
    arguments = image.tile[0].args if isinstance(image, ImageFile.ImageFile) and image.tile else None
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else ""


def _validate_bands(image: TiffImageFile) -> None:
    tags = image.tag_v2
    bands = tags.get(Tag.SamplesPerPixel, 1)
    has_alpha = tags.get(Tag.ExtraSamples) in ((1,), (2,))
    if bands - has_alpha not in (1, 3) and image.mode != "CMYK":
        raise UnsupportedImage(f"it is a multi-band image with {bands} bands; {_CONVERSION_HINT}")
    if bands > 1 and tags.get(Tag.PlanarConfiguration) == 2 and max(tags.get(Tag.BitsPerSample, (1,))) > 8:
        raise UnsupportedImage("its 16-bit bands are planar, and cannot be read in full; save it interleaved")


def _read_orientation(image: Image.Image) -> int:
    try:
        if isinstance(image, PngImageFile):
            _read_trailing_png_metadata(image)
        # PngImageFile.getexif() would decode the pixels to reach those chunks.
        orientation = Image.Image.getexif(image).get(Tag.Orientation)
    except Exception:  # viewers show an image with corrupt EXIF as stored
        return 1
    return int(orientation) if orientation is not None and orientation in range(1, 9) else 1


def _read_trailing_png_metadata(image: PngImageFile) -> None:
    """Add the metadata chunks after the pixels to `image.info`, as decoding would."""
    if not image.tile or not image.fp or image.is_animated:
        return
    file, stream = image.fp, PngStream(image.fp)
    offset, file_size = image.tile[0].offset - 8, file.seek(0, os.SEEK_END)

    def read_chunk_header(position: int) -> bytes:
        file.seek(position)
        return file.read(8)

    with suppress(OSError, ValueError, SyntaxError):  # decoding reports a corrupt file
        while len(header := read_chunk_header(offset)) == 8 and header[4:].isalpha() and header[4:] != b"IEND":
            length, chunk_type = struct.unpack(">I4s", header)
            stride = length + 12
            if chunk_type in _PNG_METADATA_CHUNKS:
                stream.call(chunk_type, offset + 8, length)
            elif chunk_type == b"IDAT":  # they are consecutive and usually of one length, so try the last such offset
                last_offset = offset + ((file_size - offset) // stride - 1) * stride
                if last_offset > offset and read_chunk_header(last_offset) == header:
                    offset = last_offset
            offset += stride
    image.info.update(stream.im_info)


def _parse_jpeg_header(file: BinaryIO) -> ImageHeader | None:
    """The header of an ordinary JPEG without EXIF or XMP, several times as fast as Pillow. None for any other file."""
    if file.read(2) != b"\xff\xd8":
        return None
    header = None
    while len(segment := file.read(4)) == 4:
        marker, length = struct.unpack(">HH", segment)
        if marker == 0xFFDA:  # the pixels start
            return header
        if marker == 0xFFE1 or not 0xFFC0 <= marker < 0xFFFF or length < 2:
            return None
        body = file.read(length - 2)
        if marker in (0xFFC0, 0xFFC2) and len(body) >= 6:  # a baseline or progressive frame
            bits, height, width, channels = struct.unpack_from(">BHHB", body)
            if bits == 8 and channels in (1, 3) and 0 < width * height <= MAX_PIXELS:
                header = ImageHeader(width, height)
    return None


def _is_stack(image: Image.Image, file: IO[bytes]) -> bool:
    """Whether the file has several frames, any of which its labels could refer to."""
    if isinstance(image, TiffImageFile):
        first = image.tag_v2
        return _is_imagej_stack(first) or not all(
            _is_overview_or_mask(page, first) for page in _iterate_later_pages(first, file)
        )
    return image.format not in _PRIMARY_FRAME_FORMATS and getattr(image, "is_animated", False)


def _is_imagej_stack(first: ImageFileDirectory_v2) -> bool:
    """ImageJ describes only the first page of a large stack."""
    count = re.match(r"ImageJ=.*?\nimages=(\d+)", str(first.get(Tag.ImageDescription, "")), re.DOTALL)
    return count is not None and int(count[1]) > 1


def _iterate_later_pages(first: ImageFileDirectory_v2, file: IO[bytes]) -> Iterator[ImageFileDirectory_v2]:
    """Yield the tags of each page after `first`. Pillow cannot seek to a mask page."""
    file.seek(0)
    start = file.read(16)
    offset, seen = first.next, {0, first.offset}
    while offset not in seen:
        seen.add(offset)
        page = ImageFileDirectory_v2(start if _BIG_TIFF_VERSION in start[2:4] else start[:8])
        file.seek(offset)
        page.next = 0  # `load` leaves it unset if the file is truncated
        page.load(file)
        if Tag.ImageWidth in page and Tag.ImageLength in page:
            yield page
        offset = page.next


def _is_overview_or_mask(page: ImageFileDirectory_v2, first: ImageFileDirectory_v2) -> bool:
    """Whether a page is the first one's overview or mask: by its tags, or as a smaller image of the same shape."""
    if page.get(Tag.NewSubfileType, 0) & _TIFF_OVERVIEW_OR_MASK or page.get(Tag.SubfileType) == _TIFF_LEGACY_OVERVIEW:
        return True
    if page.get(Tag.PhotometricInterpretation) == _TIFF_MASK:
        return True
    size, full_size = np.array([(tags[Tag.ImageWidth], tags[Tag.ImageLength]) for tags in (page, first)], np.float64)
    return bool(has_same_aspect_ratio(size, full_size) and size[0] <= 0.75 * full_size[0])


# `Image.MAX_IMAGE_PIXELS` is global, and too low for aerial images. It is raised while any thread needs that.
_lock = threading.Lock()
_user_count = 0
_original_limit: int | None = None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def raise_pixel_limit() -> Iterator[None]:
    global _user_count, _original_limit
    with _lock:
        if not _user_count:
            _original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _RAISED_PIXEL_LIMIT
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            # Keep a limit that the caller has set in the meantime.
            if not _user_count and Image.MAX_IMAGE_PIXELS is _RAISED_PIXEL_LIMIT:
                Image.MAX_IMAGE_PIXELS = _original_limit


def allow_image_size(image: Image.Image) -> AbstractContextManager[None]:
    """Raise the pixel limit only if `image` exceeds it, so that the caller's limit otherwise stays in effect."""
    with _lock:
        limit = _original_limit if _user_count else Image.MAX_IMAGE_PIXELS
    return nullcontext() if limit is None or 2 * image.width * image.height <= limit else raise_pixel_limit()
