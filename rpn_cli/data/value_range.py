"""Scale images with more than 8 bits per channel to uint8."""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rpn_cli.data.headers import RGB16_RAW_MODES, get_raw_mode, raise_pixel_limit

log = logging.getLogger(__name__)

CropBox = tuple[int, int, int, int]  # left, top, right, bottom
ValueRange = tuple[int, int]  # the 16-bit values that become 0 and 255

_OUTLIER_FRACTION = 1e-4  # the fraction of an image's values, at either end, that may be hot or dead pixels
_COMMON_FILL_VALUES = (0, -1, -999, -9999, 9999, -99999, -32768, -32767, 32767, 65534, 65535, -(2**31), 2**31 - 1)
_MIN_FILL_GAP = 0.05  # of the other values' spread: a value no further from them is data
_MAX_DRAWING_LEVELS = 16
_MAX_SATURATED_FRACTION = 0.01  # of an image's values
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SAMPLE_SIDE = 512
_GDAL_NODATA_TAG = 42113


class PixelSample(NamedTuple):
    values: np.ndarray  # [H, W] or [H, W, 3]: evenly spread pixels of one image
    no_data: float | None = None  # the value that the file declares as no-data


def estimate_value_range(samples: Iterable[PixelSample]) -> ValueRange:
    """The range of the bit depth if `samples` span half of it, else their minimum and maximum."""
    bounds: list[int] = []
    inner_bounds: list[int] = []  # without the values that may mean "no data"
    is_scaled_8_bit, levels = True, 0
    for sample in samples:
        values = sample.values.ravel() if sample.no_data is None else sample.values[sample.values != sample.no_data]
        inner = _exclude_values(values, [*_COMMON_FILL_VALUES, *_find_border_fill_values(sample.values)])
        if inner.size and inner.min() == inner.max():  # a drawing, whose background is no border fill
            inner = _exclude_values(values, _COMMON_FILL_VALUES)
        bounds += _compute_bounds(values)
        inner_bounds += _compute_bounds(inner)
        is_scaled_8_bit = is_scaled_8_bit and bool((values % 257 == 0).all())
        if levels <= _MAX_DRAWING_LEVELS:
            levels = max(levels, len(np.unique(inner)))
    low, high = min(bounds, default=0), max(bounds, default=0)
    if is_scaled_8_bit and low >= 0 and high <= 65535:  # 8-bit images, each byte written twice
        return 0, 65535
    if len(set(inner_bounds)) > 1:
        low, high = _trim_fill_values((low, high), (min(inner_bounds), max(inner_bounds)), levels)
    bits = max(8, high.bit_length() + high.bit_length() % 2)  # sensors give 8, 10, 12, 14 or 16
    if low == high or (low >= 0 and high - low >= 2**bits / 2):
        return min(low, 0), 2**bits - 1
    return low, high


def _compute_bounds(values: np.ndarray) -> list[int]:
    return (
        np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest").tolist()
        if values.size
        else []
    )


def _exclude_values(values: np.ndarray, fills: Sequence[float]) -> np.ndarray:
    return values[~np.isin(values, fills, kind="sort")]


def _find_border_fill_values(values: np.ndarray) -> list[int]:
    """The lowest and the highest value, if they occur on the image border, as padding does."""
    edge = np.concatenate([values[[0, -1]].ravel(), values[:, [0, -1]].ravel()])
    return [int(extreme) for extreme in (values.min(), values.max()) if extreme in edge]


def _trim_fill_values(full: ValueRange, inner: ValueRange, levels: int) -> ValueRange:
    """Replace each bound of `full` by that of `inner` if the gap between them exceeds `_MIN_FILL_GAP`."""
    (low, high), (inner_low, inner_high) = full, inner
    spread = inner_high - inner_low
    # The margin keeps a drawing's uniform areas distinct from the fill value.
    margin = spread // 4 if levels <= _MAX_DRAWING_LEVELS else 0
    if inner_low - low > _MIN_FILL_GAP * spread:
        low = max(low, inner_low - margin)
    if high - inner_high > _MIN_FILL_GAP * spread:
        high = min(high, inner_high + margin)
    return low, high


class SaturationMonitor:
    """Warns about the first image that a value range clips. No-data values and outliers do not count."""

    def __init__(self) -> None:
        self._has_warned = False

    def check_image(self, name: object, image: "HighBitDepthImage", value_range: ValueRange) -> None:
        if self._has_warned:
            return
        sample, (low, high) = image.read_sample(), value_range
        fill_values = [*_COMMON_FILL_VALUES, *([] if sample.no_data is None else [sample.no_data])]
        clipped = _exclude_values(sample.values[(sample.values < low) | (sample.values > high)], fill_values)
        if clipped.size <= _MAX_SATURATED_FRACTION * sample.values.size:
            return
        image_low, image_high = estimate_value_range([sample])  # which excludes any other fill value
        fraction = np.count_nonzero((clipped >= image_low) & (clipped <= image_high)) / sample.values.size
        if fraction > _MAX_SATURATED_FRACTION and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{fraction:.0%} of the 16-bit values of {name} are outside the range {low} to {high}, and saturate to "
                f"black or white. Its own range is {image_low} to {image_high}. Further such images are not reported. "
                "Rescale them, or include such images in training."
            )


class HighBitDepthImage:
    """Access to the unscaled values of `image`. Construct it before `image` is decoded."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.low_bytes = _decode_low_bytes(image) if get_raw_mode(image).startswith(RGB16_RAW_MODES) else None

    def read_sample(self) -> PixelSample:
        width, height = self.image.size
        step = max(1, min(width, height) // _SAMPLE_SIDE)
        if step == 1:
            return PixelSample(self._read_values((0, 0, width, height)), self._read_no_data_value())
        rows = [self._read_values((0, top, width, top + 1))[:, ::step].copy() for top in range(0, height, step)]
        return PixelSample(np.concatenate(rows), self._read_no_data_value())

    def crop_to_8_bit(self, box: CropBox, value_range: ValueRange) -> Image.Image:
        """The crop `box`, with `value_range` scaled to 0..255."""
        low, high = value_range
        scaled = (self._read_values(box).astype(np.float32) - low) * (255 / max(high - low, 1))
        result = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
        if self.image.mode == "RGBA":
            result.putalpha(self.image.crop(box).getchannel("A"))
        return result

    def _read_values(self, box: CropBox) -> np.ndarray:
        """[H, W] or [H, W, 3]."""
        values = np.asarray(self.image.crop(box))
        if self.low_bytes is None:
            return values
        return (values.astype(np.uint16) << 8 | np.asarray(self.low_bytes.crop(box)))[..., :3]

    def _read_no_data_value(self) -> float | None:
        with suppress(KeyError, ValueError, TypeError):
            return float(getattr(self.image, "tag_v2", {})[_GDAL_NODATA_TAG])
        return None


def _decode_low_bytes(image: Any) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. With the byte order swapped, it keeps the low byte."""
    raw_mode = get_raw_mode(image)
    swapped = raw_mode[:-1] + _SWAPPED_BYTE_ORDER[raw_mode[-1]]
    with raise_pixel_limit():
        reopened: Any = Image.open(image.fp)
        reopened.seek(image.tell())
    reopened.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
        for tile in reopened.tile
    ]
    reopened.load()
    return reopened
