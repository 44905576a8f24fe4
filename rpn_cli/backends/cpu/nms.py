"""NMS that computes IoU only for box pairs that can exceed the threshold. The reference compares all pairs."""

import math

import numpy as np
import torch
from torch import Tensor

from rpn_cli.geometry.boxes import compute_area, compute_iou
from rpn_cli.geometry.nms import compute_overlap_intervals, resolve_suppressions
from rpn_cli.network.nms import SOFT_NMS_MIN_IOU, Nms

_BIN_COUNT = 128  # along each axis
_MIN_BOXES, _MAX_BOXES = 200, 16_000  # the bit matrix of 16,000 boxes takes 32 MB
# For denser clusters the reference NMS is faster, since each kept box suppresses a whole cluster.
_MAX_PAIRS_PER_BOX = 64

_BoxPairs = tuple[np.ndarray, np.ndarray, np.ndarray]  # higher-ranked index, lower-ranked index, IoU


class CpuNms(Nms):
    def compute_image_keep_mask(self, boxes: Tensor, threshold: float) -> Tensor:
        if not (pairs := _find_overlapping_pairs(boxes.numpy(), threshold)):
            return super().compute_image_keep_mask(boxes, threshold)
        keep = np.ones(len(boxes), bool)
        resolve_suppressions(keep, *pairs[:2])
        return torch.from_numpy(keep)

    def compute_max_overlaps(self, boxes: Tensor) -> Tensor:
        return torch.stack([self._compute_image_max_overlaps(image) for image in boxes])

    def _compute_image_max_overlaps(self, boxes: Tensor) -> Tensor:
        if not (pairs := _find_overlapping_pairs(boxes.numpy(), SOFT_NMS_MIN_IOU)):
            column_major = boxes.T.contiguous().T  # contiguous per coordinate, for SIMD
            return super().compute_max_overlaps(column_major[None])[0]
        _, lower_ranked, overlaps = map(torch.from_numpy, pairs)
        return boxes.new_zeros(len(boxes)).scatter_reduce_(0, lower_ranked, overlaps, "amax")


@np.errstate(invalid="ignore", over="ignore")  # a diverged model gives non-finite boxes
def _find_overlapping_pairs(boxes: np.ndarray, threshold: float) -> _BoxPairs | None:
    """The pairs of `boxes` with IoU > `threshold`, or None if the reference NMS would be faster."""
    areas = compute_area(boxes)
    [valid] = np.nonzero((boxes[:, 2] > boxes[:, 0]) & (areas > 0) & np.isfinite(areas))
    if not _MIN_BOXES <= len(valid) <= _MAX_BOXES:
        return None
    low, high = (endpoints[:, 0] for endpoints in compute_overlap_intervals(boxes.take(valid, axis=0)[None], threshold))
    low[2], high[2] = np.sqrt(low[2]), np.sqrt(high[2])  # otherwise all small boxes would share a bin
    if not (
        candidate_pairs := _find_set_bits(
            _compute_intersection_bits(low, high), max_count=_MAX_PAIRS_PER_BOX * len(valid)
        )
    ):
        return None
    row, column = candidate_pairs
    in_order = np.flatnonzero(column < row)
    higher_ranked, lower_ranked = valid[column[in_order]], valid[row[in_order]]
    overlaps = compute_iou(boxes.take(higher_ranked, axis=0), boxes.take(lower_ranked, axis=0))
    above = np.flatnonzero(overlaps > np.float64(threshold))  # torchvision does not round it to float32 either
    return higher_ranked[above], lower_ranked[above], overlaps[above]


def _compute_intersection_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`[N, N / 8]`, packed bits: for each of N intervals [axes, N], the earlier ones that intersect it on every axis.

    Endpoints are quantized to bins, which adds false positives, but lets all endpoints in a bin share one row.
    """
    count = low.shape[1]
    start, stop = low.min(axis=1, keepdims=True), high.max(axis=1, keepdims=True)
    bins_per_unit = (_BIN_COUNT - 1) / np.maximum(stop - start, 1e-6)
    first_bins, last_bins = (((endpoints - start) * bins_per_unit).astype(np.uint8) for endpoints in (low, high))
    rank = (np.arange(count) * _BIN_COUNT // count).astype(np.uint8)
    bins = np.arange(_BIN_COUNT, dtype=np.uint8)[:, None]

    def gather_bit_rows(members: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
        table = np.zeros((_BIN_COUNT, 8 * math.ceil(count / 64)), np.uint8)
        table[:, : math.ceil(count / 8)] = np.packbits(members, axis=1)
        return table.take(bin_indices, axis=0)

    intersects = gather_bit_rows(rank <= bins, rank)
    for first, last in zip(first_bins, last_bins):
        intersects &= gather_bit_rows(first <= bins, last)
        intersects &= gather_bit_rows(last >= bins, first)
    return intersects


def _find_set_bits(matrix: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Rows and columns of the set bits of the packed `matrix`, or None if there are more than `max_count`.

    Only nonzero 64-bit words are unpacked.
    """
    words = matrix.view(np.uint64).ravel()
    [nonzero_indices] = np.nonzero(words != 0)
    words = words.take(nonzero_indices)
    if np.bitwise_count(words).sum() > max_count:
        return None
    bits = np.unpackbits(words.view(np.uint8)).view(bool)
    word, bit = np.divmod(np.flatnonzero(bits), 64)
    return np.divmod(64 * nonzero_indices[word] + bit, 8 * matrix.shape[1])
