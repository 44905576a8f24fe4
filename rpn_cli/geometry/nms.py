"""Greedy non-maximum suppression of final proposals. Boxes are xyxy, by descending score.

A box is suppressed if its IoU with a kept, higher-ranked box exceeds the threshold. The result never depends on later
boxes, so truncating by score or by count commutes with NMS.

Shapes: T thresholds; R rows of N boxes.
"""

from collections.abc import Sequence

import numpy as np

from rpn_cli.geometry.boxes import compute_area, compute_iou

_BLOCK_SIZE = 128  # boxes per row that are resolved in one iteration
_MAX_PAIRS_PER_BLOCK = 1 << 18  # rows are batched until a block compares this many pairs


def apply_nms(boxes: np.ndarray, threshold: float) -> np.ndarray:
    """The indices, ascending, of the `boxes` [N, 4] that are kept."""
    return np.flatnonzero(_compute_keep_mask(np.asarray(boxes, np.float64)[None], [threshold]))


def apply_batched_nms(boxes: np.ndarray, counts: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """[T, M]: which `boxes` [M, 4] each threshold keeps. `counts` is the box count of each image."""
    keep = np.ones((len(thresholds), len(boxes)), bool)
    starts = np.cumsum(counts) - counts
    pending = np.argsort(-counts)[: np.count_nonzero(counts > 1)]  # batches rows of similar length
    while len(pending):
        max_count = counts[pending[0]]
        image_indices, pending = np.split(
            pending, [max(1, _MAX_PAIRS_PER_BLOCK // (max_count * min(max_count, _BLOCK_SIZE)))]
        )
        valid = np.arange(max_count) < counts[image_indices, None]
        box_indices = (starts[image_indices, None] + np.arange(max_count))[valid]
        rows = np.full((*valid.shape, 4), np.nan)  # padding overlaps nothing
        rows[valid] = boxes[box_indices]
        keep[:, box_indices] = _compute_keep_mask(rows, thresholds)[:, valid]
    return keep


@np.errstate(invalid="ignore", over="ignore")  # two boxes without area have no IoU, and do not suppress each other
def _compute_keep_mask(rows: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """The keep mask [T, R, N] of the boxes `rows` [R, N, 4]."""
    row_count, length = rows.shape[:2]
    boxes = rows.reshape(-1, 4)
    keep = np.ones((len(thresholds), row_count, length), bool)
    low, high = compute_overlap_intervals(rows, min(thresholds))
    for start in range(0, length, _BLOCK_SIZE):
        block = slice(start, min(start + _BLOCK_SIZE, length))
        suppressors = np.flatnonzero(keep[:, :, : block.stop].any(axis=(0, 1)))
        may_overlap = np.tile(suppressors < np.arange(block.start, block.stop)[:, None], (row_count, 1, 1))
        for axis_low, axis_high in zip(low, high):
            may_overlap &= axis_low[:, block, None] <= axis_high.take(suppressors, axis=1)[:, None]
            may_overlap &= axis_high[:, block, None] >= axis_low.take(suppressors, axis=1)[:, None]
        row, block_offset, suppressor = np.unravel_index(np.flatnonzero(may_overlap), may_overlap.shape)
        lower_ranked, higher_ranked = row * length + start + block_offset, row * length + suppressors[suppressor]
        overlap = compute_iou(boxes.take(lower_ranked, axis=0), boxes.take(higher_ranked, axis=0))
        for threshold_keep, threshold in zip(keep, thresholds):
            conflicts = np.flatnonzero(overlap > threshold)
            resolve_suppressions(threshold_keep.reshape(-1), higher_ranked[conflicts], lower_ranked[conflicts])
    return keep


def compute_overlap_intervals(rows: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The endpoints [3, R, N] of three intervals per box, which are far cheaper to compare than computing an IoU.

    If two boxes have IoU > t, their x ranges still intersect after each shrinks about its centre by the fraction t. So
    do their y ranges, and the intervals [t * area, area].
    """
    fraction = 0.999 * threshold  # a margin for rounding errors
    x1, y1, x2, y2 = np.moveaxis(rows, -1, 0)
    inset_x, inset_y, areas = fraction / 2 * (x2 - x1), fraction / 2 * (y2 - y1), compute_area(rows)
    low = np.array([x1 + inset_x, y1 + inset_y, fraction * areas], np.float32)
    high = np.array([x2 - inset_x, y2 - inset_y, areas], np.float32)
    return low, high


def resolve_suppressions(keep: np.ndarray, higher_ranked: np.ndarray, lower_ranked: np.ndarray) -> None:
    """Clear `keep` for each box in `lower_ranked` whose paired box in `higher_ranked` is kept.

    A box without a remaining suppressor is final. Each iteration suppresses the boxes paired with final ones, which
    makes further boxes final.
    """
    has_suppressor = np.zeros_like(keep)
    while len(unresolved := np.flatnonzero(keep[higher_ranked] & keep[lower_ranked])):
        higher_ranked, lower_ranked = higher_ranked[unresolved], lower_ranked[unresolved]
        has_suppressor[lower_ranked] = True
        keep[lower_ranked[~has_suppressor[higher_ranked]]] = False
        has_suppressor[lower_ranked] = False
