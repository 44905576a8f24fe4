"""The anchors of one padded image, and their matching to boxes without the boxes x anchors IoU matrix.

For one box and one anchor shape, the intersection is a function of the column times a function of the row, and both
peak at the cell nearest to the box's centre. So the best IoU needs no search, and the anchors above any IoU lie in a
window.

Shapes: N boxes, L levels, A anchors per cell. Pairs are (x, y). Anchors are indexed by level, row, column and shape.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rpn_cli.geometry.boxes import compute_area, get_centres, get_wh
from rpn_cli.recipe import Recipe

TIE_TOLERANCE = 1e-6
_BOX_CHUNK_SIZE = 128


def compute_anchor_wh(recipe: Recipe) -> np.ndarray:
    """`[L, A, 2]`: a cell's anchors, by size and then by ratio."""
    sizes, ratios = np.array(recipe.level_sizes)[..., None, None], np.array(recipe.anchor_ratios)
    if recipe.maskrcnn_anchors:  # round an anchor of one cell's area to integers, then scale it
        strides = np.array(recipe.strides)[:, None, None, None]
        widths = np.round(np.sqrt(strides**2 / ratios[:, None]))
        wh = np.concatenate([widths, np.round(widths * ratios[:, None])], axis=-1) * sizes / strides
    else:
        wh = sizes * np.stack([1 / np.sqrt(ratios), np.sqrt(ratios)], axis=1)
    wh = wh.reshape(len(sizes), -1, 2)
    return 2 * np.round(wh / 2) if recipe.torchvision_anchors else wh


class AnchorGrid:
    """Computes anchors from their indices on demand, and stores no list of them."""

    def __init__(self, recipe: Recipe, padded_size: tuple[int, int]) -> None:
        strides = np.array(recipe.strides)[:, None]
        self.cells = -(-np.array(padded_size) // strides)  # [L, 2]: columns, rows
        self.strides = strides.repeat(2, axis=1)  # [L, 2]
        if recipe.torchvision_anchors:
            self.strides = np.array(padded_size) // self.cells
        self.origins = recipe.anchor_offset * self.strides  # [L, 2]: the anchor centre of cell (0, 0)
        self.wh = compute_anchor_wh(recipe)
        self.per_cell = recipe.anchors_per_cell
        self.starts = np.concatenate([[0], np.cumsum(self.cells.prod(axis=1) * self.per_cell)])  # [L + 1]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def get_indices(self, level: np.ndarray, row: np.ndarray, column: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self.starts[level] + (row * self.cells[level, 0] + column) * self.per_cell + shape

    def get_coordinates(self, anchor_indices: np.ndarray) -> np.ndarray:
        """`[..., 4]`: the level, row, column and shape of anchors."""
        level = np.searchsorted(self.starts, anchor_indices, side="right") - 1
        cell, shape = np.divmod(anchor_indices - self.starts[level], self.per_cell)
        return np.stack([level, *np.divmod(cell, self.cells[level, 0]), shape], axis=-1)

    def get_boxes(self, anchor_indices: np.ndarray) -> np.ndarray:
        coordinates = self.get_coordinates(anchor_indices)
        level = coordinates[..., 0]
        centre = self.origins[level] + coordinates[..., [2, 1]] * self.strides[level]
        half_wh = self.wh[level, coordinates[..., 3]] / 2
        return np.concatenate([centre - half_wh, centre + half_wh], axis=-1)


get_anchor_grid = lru_cache(maxsize=256)(AnchorGrid)


class AnchorLabels(NamedTuple):
    """Boolean masks over the anchors of the grid."""

    positive: np.ndarray
    near: np.ndarray  # positive, or with IoU >= `negative_iou` to some box


def label_anchors(grid: AnchorGrid, boxes: np.ndarray, positive_iou: float, negative_iou: float) -> AnchorLabels:
    """Positives reach `positive_iou` with a box, or tie for a box's best IoU provided that it is above 0."""
    positive, near = np.zeros((2, len(grid)), bool)
    for start in range(0, len(boxes), _BOX_CHUNK_SIZE):
        chunk = boxes[start : start + _BOX_CHUNK_SIZE]
        positive_threshold = np.minimum(compute_best_iou(grid, chunk) - TIE_TOLERANCE, positive_iou)
        box, anchor, overlap = find_pairs_above(grid, chunk, np.minimum(positive_threshold, negative_iou))
        near[anchor] = True
        positive[anchor[overlap >= positive_threshold[box]]] = True
    return AnchorLabels(positive, near)


def find_closest_anchors(
    grid: AnchorGrid, boxes: np.ndarray, count: int, negative_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's best anchors `[N, count]`, with -1 where it has fewer, and `near` as in `AnchorLabels`.

    A box smaller than the anchors ties with many of them, so centre distance breaks ties. An anchor below both
    `negative_iou` and half of the box's best IoU is excluded.
    """
    closest, near = np.full((len(boxes), count), -1), np.zeros(len(grid), bool)
    for start in range(0, len(boxes), _BOX_CHUNK_SIZE):
        chunk = boxes[start : start + _BOX_CHUNK_SIZE]
        box, anchor, overlap = find_pairs_above(
            grid, chunk, np.minimum(compute_best_iou(grid, chunk) / 2, negative_iou)
        )
        near[anchor[overlap >= negative_iou]] = True
        distance = np.hypot(*(get_centres(grid.get_boxes(anchor)) - get_centres(chunk)[box]).T)
        sort_key = 2 * box - overlap + TIE_TOLERANCE * distance
        anchor = anchor[np.argsort(sort_key, kind="stable")]  # `box` is sorted already
        rank = np.arange(len(box)) - np.searchsorted(box, box)
        best = rank < count
        closest[start + box[best], rank[best]] = anchor[best]
    near[closest[closest >= 0]] = True
    return closest, near


def compute_best_iou(grid: AnchorGrid, boxes: np.ndarray) -> np.ndarray:
    """`[N]`: each box's highest IoU with any anchor."""
    intersection = _compute_peak_overlaps(grid, boxes).prod(axis=-1)
    return (intersection / (_compute_area_sums(grid, boxes) - intersection)).max(axis=(1, 2))


def find_pairs_above(
    grid: AnchorGrid, boxes: np.ndarray, min_iou: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Box index, anchor index and IoU of every pair with IoU > 0 and IoU >= that box's `min_iou` [N]."""
    peak, area_sums = _compute_peak_overlaps(grid, boxes), _compute_area_sums(grid, boxes)
    min_intersection = (
        area_sums * (min_iou / (1 + min_iou)).clip(0)[:, None, None] * (1 - 1e-9)
    )  # the area at `min_iou`
    box, level, shape = np.nonzero(peak.prod(axis=-1) > min_intersection)

    # One window for each (box, level, shape) that can reach `min_iou`: [W, 2] first cells and cell counts.
    window = (box, level, shape)
    centre, stride = get_centres(boxes)[box] - grid.origins[level], grid.strides[level]
    box_wh, anchor_wh = get_wh(boxes)[box], grid.wh[level, shape]
    max_offset = (box_wh + anchor_wh) / 2 - min_intersection[window][:, None] / peak[window][:, ::-1]
    first = np.maximum(np.ceil((centre - max_offset) / stride), 0).astype(np.int64)
    counts = np.minimum((centre + max_offset) // stride + 1, grid.cells[level]).astype(np.int64) - first

    totals = counts.prod(axis=1)
    window_index = np.repeat(np.arange(len(totals)), totals)
    window_starts = np.cumsum(totals) - totals
    cell_index = np.arange(len(window_index)) - window_starts[window_index]
    row_offset, column_offset = np.divmod(cell_index, counts[:, 0][window_index])
    column, row = first[:, 0][window_index] + column_offset, first[:, 1][window_index] + row_offset
    width, height = (
        _compute_interval_overlap(
            box_wh[:, i][window_index],
            anchor_wh[:, i][window_index],
            cell * stride[:, i][window_index] - centre[:, i][window_index],
        )
        for i, cell in enumerate((column, row))
    )
    intersection = width * height
    overlap = intersection / (area_sums[window][window_index] - intersection)
    keep = (overlap >= min_iou[box][window_index]) & (overlap > 0)
    window_index = window_index[keep]
    return (
        box[window_index],
        grid.get_indices(level[window_index], row[keep], column[keep], shape[window_index]),
        overlap[keep],
    )


def _compute_interval_overlap(first: np.ndarray, second: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """The intersection length of intervals of lengths `first` and `second` whose centres are `offset` apart."""
    return np.maximum(np.minimum((first + second) / 2 - np.abs(offset), np.minimum(first, second)), 0)


def _compute_peak_overlaps(grid: AnchorGrid, boxes: np.ndarray) -> np.ndarray:
    """`[N, L, A, 2]`: the overlap on each axis at the nearest cell."""
    centre = get_centres(boxes)[:, None] - grid.origins
    nearest = np.clip(np.round(centre / grid.strides), 0, grid.cells - 1) * grid.strides
    return _compute_interval_overlap(get_wh(boxes)[:, None, None], grid.wh, (nearest - centre)[:, :, None])


def _compute_area_sums(grid: AnchorGrid, boxes: np.ndarray) -> np.ndarray:
    """`[N, L, A]`: box area plus anchor area."""
    return compute_area(boxes)[:, None, None] + grid.wh.prod(axis=-1)
