"""Anchor sampling and the loss targets of one image. They depend on the boxes, not on the network.

Each method selects its positives. Shapes: S sampled anchors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.geometry.boxes import clip_boxes, compute_area, compute_intersection, get_centres
from rpn_cli.recipe import Recipe

POSITIVE, NEGATIVE, UNUSED = 1, 0, -1

AnchorTargets = dict[str, np.ndarray]  # the arrays of `build_anchor_targets`, plus method-specific ones


class ImageTargets(NamedTuple):
    """The labels of one image in network input coordinates: resized, flipped and clipped."""

    size: tuple[int, int]  # width and height, without padding
    boxes: np.ndarray
    crowds: np.ndarray


def select_positives(
    recipe: Recipe, grid: AnchorGrid, image_targets: ImageTargets, anchor_indices: np.ndarray
) -> np.ndarray:
    """Indices into `anchor_indices` of the first positives that `ignore_border` and `positive_fraction` allow."""
    usable = (
        _is_inside_image(grid.get_boxes(anchor_indices), image_targets.size)
        if recipe.ignore_border
        else np.ones(len(anchor_indices), bool)
    )
    return np.flatnonzero(usable)[: int(recipe.samples * recipe.positive_fraction)]


def sample_negatives(
    recipe: Recipe,
    grid: AnchorGrid,
    image_targets: ImageTargets,
    near: np.ndarray,
    count: int,
    draw_indices: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Rejection-sample up to `count` negative anchor indices, since nearly every anchor is a negative."""
    draw_count = 2 * count
    while True:
        anchor_indices = draw_indices(min(draw_count, len(grid)))
        anchor_indices = anchor_indices[~near[anchor_indices]]
        anchors = grid.get_boxes(anchor_indices)
        allowed = (
            _is_inside_image(anchors, image_targets.size)
            if recipe.ignore_border
            else (get_centres(anchors) < image_targets.size).all(axis=1)
        )
        for crowd in image_targets.crowds if recipe.ignore_crowds else ():
            allowed &= compute_intersection(anchors, crowd) <= compute_area(anchors) / 2
        if allowed.sum() >= count or draw_count >= len(grid):
            return anchor_indices[allowed][:count]
        draw_count *= 8


def build_anchor_targets(
    recipe: Recipe, grid: AnchorGrid, positives: np.ndarray, boxes: np.ndarray, negatives: np.ndarray
) -> AnchorTargets:
    """Positives first, each with its box, then negatives, then unused slots."""
    unused_count = recipe.samples - len(positives) - len(negatives)
    anchor_indices = np.concatenate([positives, negatives, np.zeros(unused_count, np.int64)])
    anchors = grid.get_boxes(anchor_indices)
    return {
        "anchor_coordinates": grid.get_coordinates(anchor_indices),  # [S, 4]: level, row, column, shape
        "labels": np.repeat([POSITIVE, NEGATIVE, UNUSED], [len(positives), len(negatives), unused_count]),  # [S]
        "anchors": anchors,  # [S, 4]
        "boxes": np.concatenate([boxes, anchors[len(boxes) :]]),  # [S, 4]: the regression target, or the anchor
    }


def pad_boxes(boxes: np.ndarray, row_count: int) -> np.ndarray:
    """Zero-pad `boxes` to shape `[row_count, 4]`."""
    return np.concatenate([boxes, np.zeros((row_count - len(boxes), 4))])


def _is_inside_image(anchors: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray((clip_boxes(anchors, size) == anchors).all(axis=1))
