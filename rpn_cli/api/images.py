"""The image types that a loaded model accepts."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rpn_cli.api.options import PathLike
from rpn_cli.data.images import read_pixels
from rpn_cli.data.load import load_images
from rpn_cli.data.value_range import SaturationMonitor, ValueRange
from rpn_cli.errors import RpnError

type AnyImage = PathLike | bytes | Image.Image | np.ndarray | Tensor
Decoder = Callable[[bytes | Image.Image], np.ndarray]

_RANGE_TOLERANCE = 0.25  # bicubic resizing exceeds 0..1 by up to this, and normalization by far more
_CACHE_BYTES = 256 * 2**20


class ImageSource:
    """One input image. A file is read lazily.

    Any other input is copied immediately, since the caller may reuse its buffer for the next frame.
    """

    def __init__(
        self, image: AnyImage, value_range: ValueRange | None, monitor: SaturationMonitor | None = None
    ) -> None:
        self.path = Path(image) if isinstance(image, str | os.PathLike) else None
        self.value_range = value_range
        self._decode = partial(read_pixels, value_range=value_range, monitor=monitor)
        self._file = self.path and self.path.absolute()
        pixels = None if self.path else _copy_pixels(image, self._decode)
        self._pixels: Callable[[], np.ndarray | None] = lambda: pixels

    def read(self) -> np.ndarray:
        """Return the pixels as uint8 [H, W, 3] RGB, EXIF-transposed."""
        pixels = self._decode(self._file) if self._file else self._pixels()
        if pixels is None:
            raise RpnError("The source image was evicted from the cache of recent images. Pass `image`.")
        return pixels

    def release_pixels(self) -> "ImageSource":
        """Move the pixels to the bounded cache, so that a list of predictions does not retain every frame."""
        if (pixels := self._pixels()) is not None:
            _cache.add(pixels)
            self._pixels = weakref.ref(pixels)
        return self


class _RecentImageCache:
    """Holds strong references to the latest images, up to `_CACHE_BYTES`, and always to the last one."""

    def __init__(self) -> None:
        self._images: deque[np.ndarray] = deque()
        self._bytes, self._lock = 0, Lock()

    def add(self, pixels: np.ndarray) -> None:
        with self._lock:
            self._images.append(pixels)
            self._bytes += pixels.nbytes
            while self._bytes > _CACHE_BYTES and len(self._images) > 1:
                self._bytes -= self._images.popleft().nbytes


_cache = _RecentImageCache()


def list_stream_images(images: Iterable[AnyImage] | PathLike) -> Iterable[AnyImage]:
    """The images of a directory or an iterable. Raises for a single image, whose rows or channels are iterable too."""
    if isinstance(images, str | os.PathLike):
        _, files = load_images(Path(images))
        return [files.get_path(index) for index in range(len(files))]
    if isinstance(images, np.ndarray | Tensor) and images.ndim < 4:
        shape = list(images.shape)
        if len(shape) < 3 or isinstance(images, Tensor) or {shape[0], shape[2]} & {1, 3, 4}:
            raise RpnError(
                f"`stream` takes several images, and the shape {shape} may be that of one. For one image, call the "
                "model itself. For several grayscale images, pass a list of [H, W] arrays."
            )
    if isinstance(images, bytes | bytearray | memoryview) or not isinstance(images, Iterable):
        raise RpnError("`stream` takes a directory, or an iterable of images. For one image, call the model itself.")
    return images


def _copy_pixels(image: object, decode: Decoder) -> np.ndarray:
    if isinstance(image, Tensor):
        if image.dim() != 3 or len(image) not in (1, 3, 4):
            raise RpnError(f"An image tensor has the shape [3, H, W], [4, H, W] or [1, H, W], not {list(image.shape)}.")
        planes = image.detach().to("cpu", torch.float32 if image.is_floating_point() else None)
        return _convert_array(planes.permute(1, 2, 0).numpy(), decode)
    if isinstance(image, np.ndarray):
        return _convert_array(image, decode)
    if isinstance(image, bytes | bytearray | memoryview):
        return decode(bytes(image))
    if isinstance(image, Image.Image):
        return decode(image)
    raise RpnError(
        f"An image is a path, encoded bytes, a PIL image, an array or a tensor, not a {type(image).__name__}."
    )


def _convert_array(array: np.ndarray, decode: Decoder) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise RpnError(f"An image array has the shape [H, W, 3], [H, W, 4] or [H, W], not {list(array.shape)}.")
    if array.dtype.kind == "f" and array.min() >= -_RANGE_TOLERANCE and array.max() <= 1 + _RANGE_TOLERANCE:
        array = (array.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        return np.array(array, order="C")
    if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
        return decode(Image.fromarray(array))
    raise RpnError(
        f"An image's values are uint8, grey uint16, or floating point within 0..1. These are {array.dtype}, from "
        f"{array.min()} to {array.max()}. Do not normalise them."
    )
