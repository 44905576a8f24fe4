"""Data augmentation: random scales, crops, flips, rotations and copy-paste, applied to an image and its boxes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpn_cli.geometry.boxes import clip_boxes, compute_area, get_centres, get_wh, xywh_to_xyxy
from rpn_cli.geometry.targets import ImageTargets
from rpn_cli.geometry.views import View, compute_view_scales, compute_window_size, create_view
from rpn_cli.recipe import Recipe

_NATIVE_SCALE_PROBABILITY = 0.65  # the other tiles come from the coarser scales
_OBJECT_CROP_PROBABILITY = 0.75  # of a crop around an object; uniform crops of sparse images are mostly background
_MIN_VISIBLE_FRACTION = 0.3  # of a cropped object's area, below which its box is dropped
_MIN_COARSE_OBJECT_SIZE = 8  # pixels: smaller objects are left to the finer scales
_PASTE_SIZE_RANGE = (0.04, 0.3)  # of the image's shorter side
_MIN_PASTE_SIZE = 3  # pixels
_STRETCH_STD, _SKEW_STD = 0.3, 0.25
_EXPONENT_RANGE = (1.5, 8)  # the exponent of a superellipse: 2 is an ellipse, and 8 nearly a rectangle


class Orientation(NamedTuple):
    """Flips followed by a transpose. The combinations are the eight flips and 90-degree rotations."""

    mirror_x: bool
    mirror_y: bool
    transposed: bool

    def apply_to_window(self, window: Tensor) -> Tensor:
        """`window` is `[H, W, 3]`."""
        axes = [axis for axis, mirrored in ((1, self.mirror_x), (0, self.mirror_y)) if mirrored]
        window = window.flip(axes) if axes else window
        return (window.transpose(0, 1) if self.transposed else window).contiguous()

    def apply_to_boxes(self, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        mirrored = np.tile(size, 2) - boxes[:, [2, 3, 0, 1]]
        boxes = np.where([self.mirror_x, self.mirror_y] * 2, mirrored, boxes)
        return boxes[:, [1, 0, 3, 2]] if self.transposed else boxes


class Augmentation(NamedTuple):
    view: View
    orientation: Orientation
    image_targets: ImageTargets


def sample_augmentation(
    recipe: Recipe,
    image_size: tuple[int, int],
    xywh: np.ndarray,
    crowd: np.ndarray,
    is_rotated: bool,
    rng: np.random.Generator,
) -> Augmentation:
    """`is_rotated` requests a 90-degree rotation. It changes the shape, so the caller samples it once per batch."""
    boxes = clip_boxes(xywh_to_xyxy(xywh), image_size)
    scales = compute_view_scales(recipe, image_size)
    is_finest = len(scales) == 1 or rng.random() < _NATIVE_SCALE_PROBABILITY
    scale = scales[0 if is_finest else int(rng.integers(1, len(scales)))]
    if not is_finest:
        is_large = compute_area(boxes) * scale**2 >= _MIN_COARSE_OBJECT_SIZE**2
        boxes, crowd = boxes[is_large], crowd[is_large]
    view = _sample_view(recipe, image_size, scale, boxes[~crowd], rng)

    unclipped = view.from_image(boxes)
    boxes = clip_boxes(unclipped, view.size)
    keep = (get_wh(boxes) > 1e-3).all(axis=1) & (
        crowd | (compute_area(boxes) >= _MIN_VISIBLE_FRACTION * compute_area(unclipped))
    )
    orientation = _sample_orientation(recipe, is_rotated, rng)
    boxes, size = orientation.apply_to_boxes(boxes, view.size), view.size[::-1] if is_rotated else view.size
    return Augmentation(view, orientation, ImageTargets(size, boxes[keep & ~crowd], boxes[keep & crowd]))


def _sample_view(
    recipe: Recipe, image_size: tuple[int, int], scale: float, objects: np.ndarray, rng: np.random.Generator
) -> View:
    """An upscaled view is cropped, so that it never exceeds the unaugmented view's size."""
    width, height = compute_window_size(recipe, image_size, scale)
    if recipe.max_scale == 1:
        origin = _sample_crop_origin((width, height), image_size, objects, rng)
        return create_view(origin, (width, height), scale * rng.uniform(recipe.min_scale, 1))
    zoom = float(np.exp(rng.uniform(np.log(recipe.min_scale), np.log(recipe.max_scale))))
    zoom = min(zoom, width, height)  # keeps the window at least 1 pixel wide
    window = int(width / max(zoom, 1)), int(height / max(zoom, 1))
    return create_view(_sample_crop_origin(window, image_size, objects, rng), window, scale * zoom)


def _sample_crop_origin(
    window: tuple[int, int], image_size: tuple[int, int], boxes: np.ndarray, rng: np.random.Generator
) -> tuple[int, int]:
    margin = np.subtract(image_size, window)
    if len(boxes) and rng.random() < _OBJECT_CROP_PROBABILITY:
        origin = get_centres(rng.choice(boxes)) - rng.random(2) * window
    else:
        origin = rng.random(2) * margin
    x, y = np.clip(origin.round(), 0, margin).astype(int).tolist()
    return x, y


def _sample_orientation(recipe: Recipe, is_rotated: bool, rng: np.random.Generator) -> Orientation:
    mirror_x, mirror_y, rot180 = (
        bool(allowed and rng.random() < 0.5) for allowed in (recipe.flip, recipe.vertical_flip, recipe.quarter_turns)
    )
    # A transpose is a reflection; with one more flip, it is a rotation.
    return Orientation(mirror_x ^ rot180 ^ is_rotated, mirror_y ^ rot180, is_rotated)


def paste_objects(
    window: Tensor, image_targets: ImageTargets, count: int, rng: np.random.Generator
) -> tuple[Tensor, ImageTargets]:
    """Copy-paste augmentation: paste `count` random patches of `window` onto it, and add their boxes.

    `window` is `[H, W, 3]`, and may be smaller than `image_targets.size`.
    """
    source, size = window.numpy(), np.array([window.shape[1], window.shape[0]])
    if size.min() < _MIN_PASTE_SIZE:
        return window, image_targets
    pasted, boxes = source.copy(), []
    for _ in range(count):
        stretch = np.exp(rng.normal(0, _STRETCH_STD) * np.array([1, -1]))
        wh = np.minimum(
            _sample_log_uniform(_PASTE_SIZE_RANGE, rng) * size.min() * stretch + _MIN_PASTE_SIZE, size
        ).astype(int)
        (x, y), (source_x, source_y) = rng.integers(size - wh + 1, size=(2, 2))
        width, height = wh
        opacity = _sample_alpha_mask(width, height, rng)[..., None]
        patch = source[source_y : source_y + height, source_x : source_x + width]
        destination = pasted[y : y + height, x : x + width]
        destination[:] = opacity * patch + (1 - opacity) * destination
        rows, columns = np.nonzero(opacity[..., 0] >= 0.45)
        boxes.append([x + columns.min(), y + rows.min(), x + columns.max() + 1, y + rows.max() + 1])
    pasted_boxes = np.array(boxes) * np.tile(image_targets.size / size, 2)
    return torch.from_numpy(pasted), image_targets._replace(boxes=np.concatenate([image_targets.boxes, pasted_boxes]))


def _sample_alpha_mask(width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """`[height, width]`: the opacity of the largest inscribed skewed superellipse, with a soft edge."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    power, (skew_x, skew_y) = _sample_log_uniform(_EXPONENT_RANGE, rng), rng.normal(0, _SKEW_STD, 2)
    distance = (abs(x + skew_x * y) ** power + abs(y + skew_y * x) ** power) ** (1 / power)
    nearest_edge = max(min(distance[[0, -1]].min(), distance[:, [0, -1]].min()), 1e-6)
    return np.clip((1 - distance / nearest_edge) * min(width, height) / 3 + 0.5, 0, 1)


def _sample_log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))
