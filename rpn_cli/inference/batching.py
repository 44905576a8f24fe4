"""Group the views of a stream of images into batches.

Padding changes features, so a view's padded size depends only on its own size, and only equal sizes share a batch. An
image's proposals are then independent of the other images.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from rpn_cli.geometry.views import View
from rpn_cli.inference.inputs import Size

_MAX_PENDING_BATCHES = 16


class SourceImage(NamedTuple):
    """The image that a view belongs to."""

    stream_index: int
    size: Size
    views: list[View]


class Crop(NamedTuple):
    """One view and its pixels, `[H, W, 3]` uint8. A window that is smaller than the view is not yet resized."""

    source: SourceImage
    view: View
    window: Tensor


def batch_views_by_shape(
    images: Iterable[list[Crop]], get_padded_size: Callable[[View], Size], batch_size: int, max_pending_pixels: int
) -> Iterator[list[Crop]]:
    """Yield a partial batch once it delays too many images or `max_pending_pixels`, all of which may be in memory."""
    open_batches: dict[Size, list[Crop]] = {}
    start_pixel_counts: dict[Size, int] = {}  # `pixel_count` when each batch was opened
    pixel_count = 0
    for image_index, crops in enumerate(images):
        for crop in crops:
            padded_size = get_padded_size(crop.view)
            if padded_size not in open_batches:
                open_batches[padded_size], start_pixel_counts[padded_size] = [], pixel_count
            open_batches[padded_size].append(crop)
            if len(open_batches[padded_size]) == batch_size:
                yield open_batches.pop(padded_size)
        pixel_count += math.prod(crops[0].source.size) if crops else 0
        for padded_size, batch in list(open_batches.items()):
            pending_images = image_index - batch[0].source.stream_index
            pending_pixels = pixel_count - start_pixel_counts[padded_size]
            if pending_images >= _MAX_PENDING_BATCHES * batch_size or pending_pixels >= max_pending_pixels:
                yield open_batches.pop(padded_size)
    yield from open_batches.values()
