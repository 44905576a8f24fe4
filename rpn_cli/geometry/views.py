"""Views: the windows of an image that the network receives, and their resized sizes. Sizes are (width, height).

Without tiles, the only view is the full image, resized. With tiles, there are several scales: overlapping tiles at
native resolution, tiles of the image downscaled by 4, and so on, and last the full image in one tile. Tiles overlap by
1/4, so an object that fits no tile at one scale is still large at the next.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from rpn_cli.geometry.boxes import get_centres, get_wh
from rpn_cli.recipe import Recipe

_SCALE_STEP = 4
_OVERLAP = 1 / 4


class View(NamedTuple):
    window: tuple[int, int, int, int]  # xyxy in the image
    size: tuple[int, int]  # the size after resizing

    @property
    def scale(self) -> np.ndarray:
        """`[4]`: a factor for each coordinate of a box."""
        return np.tile(self.size / get_wh(np.array(self.window)), 2)

    def from_image(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes - self.window[:2] * 2) * self.scale

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        return boxes / self.scale + self.window[:2] * 2


def compute_padded_size(recipe: Recipe, size: tuple[int, int]) -> tuple[int, int]:
    multiple = recipe.backbone_description.pad_multiple
    width, height = (math.ceil(length / multiple) * multiple for length in size)
    return width, height


def compute_view_scales(recipe: Recipe, image_size: tuple[int, int]) -> list[float]:
    """The factors by which the image is resized, finest first. At the last, one view covers the full image."""
    if not recipe.tile:
        return [min(recipe.size / min(image_size), recipe.size * recipe.long_side / max(image_size))]
    full_image_scale = min(1.0, recipe.tile / max(image_size))
    tile_scales = (_SCALE_STEP**-exponent for exponent in itertools.count())
    return [*itertools.takewhile(lambda scale: scale > full_image_scale, tile_scales), full_image_scale]


def compute_window_size(recipe: Recipe, image_size: tuple[int, int], scale: float) -> tuple[int, int]:
    """The size, in image pixels, of a view's window at `scale`."""
    width, height = (min(length, round(recipe.tile / scale)) if recipe.tile else length for length in image_size)
    return width, height


def create_view(origin: tuple[int, int], window: tuple[int, int], scale: float) -> View:
    (x, y), (width, height) = origin, window
    return View((x, y, x + width, y + height), (max(1, round(width * scale)), max(1, round(height * scale))))


def compute_max_view_size(recipe: Recipe, image_size: tuple[int, int]) -> tuple[int, int]:
    """A size that no view of the image exceeds."""
    scale = compute_view_scales(recipe, image_size)[0]
    return create_view((0, 0), compute_window_size(recipe, image_size, scale), scale).size


def list_inference_views(recipe: Recipe, image_size: tuple[int, int]) -> list[View]:
    views = []
    for scale in compute_view_scales(recipe, image_size):
        window = compute_window_size(recipe, image_size, scale)
        columns, rows = map(_compute_tile_offsets, image_size, window)
        views += [create_view((x, y), window, scale) for y in rows for x in columns]
    return views


def _compute_tile_offsets(length: int, tile: int) -> list[int]:
    """The fewest evenly spaced tile offsets along `length` for which tiles overlap by at least `_OVERLAP`."""
    steps = math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return np.linspace(0, length - tile, 1 + steps).astype(int).tolist()


def compute_interior_mask(view: View, image_size: tuple[int, int], boxes: np.ndarray) -> np.ndarray:
    """Which `boxes`, in image pixels, are not truncated by `view`. Another tile or scale covers the others.

    A truncated object's box rarely ends exactly on the seam, so a box needs a margin that grows with its size, and its
    centre needs a margin of `_OVERLAP / 3` of the window.
    """
    window = np.array(view.window)
    seam = window != (0, 0, *image_size)
    inward = np.array([1, 1, -1, -1])
    extent = np.tile(get_wh(window), 2)
    edges_inside = (boxes - window) * inward >= extent / 100 + np.tile(get_wh(boxes), 2) / 10
    centre_inside = (np.tile(get_centres(boxes), 2) - window) * inward >= extent * _OVERLAP / 3
    return (edges_inside & centre_inside | ~seam).all(axis=1)
