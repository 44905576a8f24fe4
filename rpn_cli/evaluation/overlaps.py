"""Sparse IoU: the pairs of a proposal and a labelled box that reach the lowest threshold.

Shapes: P proposals and G boxes of one image, E pairs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask

from rpn_cli.data.dataset import Dataset
from rpn_cli.geometry.boxes import xywh_to_xyxy

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)  # bit-identical to those of pycocotools
MATRIX_CELLS = 1 << 20  # the IoU matrix of `DenseOverlaps` is computed in chunks of this size
MIN_SPLIT_CELLS = 1 << 17  # a larger IoU matrix is partitioned spatially
MAX_PAIRS_PER_BOX = 8  # an image with more pairs than this for each box and proposal becomes `DenseOverlaps`


class OverlapPairs(NamedTuple):
    """Pairs that reach the lowest IoU threshold."""

    box: np.ndarray  # [E] int: a row of the dataset's boxes
    proposal: np.ndarray  # [E] int: a unique id that increases with the proposal's rank
    rank: np.ndarray  # [E] int: the proposal's index in its image
    iou: np.ndarray  # [E] float64

    def take(self, indices: np.ndarray) -> "OverlapPairs":
        return OverlapPairs(*(column[indices] for column in self))


class DenseOverlaps(NamedTuple):
    """An image with too many overlapping pairs to store. Its IoUs are recomputed from the boxes."""

    rows: np.ndarray  # [G] int: of the dataset's boxes, ascending
    boxes: np.ndarray  # [G, 4] xywh
    proposals: np.ndarray  # [P, 4] xywh, best first
    first_proposal_id: int  # the id of the proposal at rank 0


class Overlaps(NamedTuple):
    """The input of matching. Each image is in either `pairs` or `dense_images`."""

    pairs: OverlapPairs
    dense_images: tuple[DenseOverlaps, ...]


NO_PAIRS = OverlapPairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))


def concatenate_pairs(chunks: Sequence[OverlapPairs]) -> OverlapPairs:
    return OverlapPairs(*(np.concatenate(column) for column in zip(NO_PAIRS, *chunks)))


def concatenate_overlaps(chunks: Sequence[Overlaps]) -> Overlaps:
    return Overlaps(
        concatenate_pairs([chunk.pairs for chunk in chunks]),
        tuple(dense for chunk in chunks for dense in chunk.dense_images),
    )


def get_object_and_crowd_rows(dataset: Dataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the non-crowd and the crowd boxes of image `index`."""
    image = dataset.get_box_slice(index)
    rows, crowd = np.arange(image.start, image.stop), dataset.crowd[image]
    return rows[~crowd], rows[crowd]


def compute_iou_matrix(boxes: np.ndarray, proposals: np.ndarray, crowd: bool = False) -> np.ndarray:
    """[G, P], from xywh boxes, computed as in COCOeval. With `crowd`, the denominator is the proposal's area."""
    crowds = (np.ones if crowd else np.zeros)(len(boxes), np.uint8)
    return mask.iou(np.ascontiguousarray(proposals), np.ascontiguousarray(boxes), crowds).T  # type: ignore


def split_into_chunks(rows: np.ndarray, column_count: int) -> list[np.ndarray]:
    """Split `rows` so that a chunk times `column_count` is at most `MATRIX_CELLS`."""
    step = max(1, MATRIX_CELLS // max(1, column_count))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def iterate_iou_blocks(
    boxes: np.ndarray, proposals: np.ndarray, crowd: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield ascending box indices, ascending proposal indices and their `compute_iou_matrix`. All other IoUs are 0.

    Each box is in at most one block. The boxes are split like a k-d tree, and each half keeps only the proposals that
    touch its bounding box, so the cost is about linear in the number of pairs that intersect.
    """
    stack = [(np.arange(len(boxes)), np.arange(len(proposals)))]
    if len(boxes) * len(proposals) <= MIN_SPLIT_CELLS:
        if len(boxes) and len(proposals):
            yield *stack[0], compute_iou_matrix(boxes, proposals, crowd)
        return
    box_xyxy, proposal_xyxy = xywh_to_xyxy(boxes).T.copy(), xywh_to_xyxy(proposals).T.copy()
    while stack:
        rows, columns = stack.pop()
        xyxy, candidates = box_xyxy[:, rows], proposal_xyxy[:, columns]
        low, high = xyxy[:2].min(axis=1, keepdims=True), xyxy[2:].max(axis=1, keepdims=True)
        columns = columns[((candidates[:2] <= high) & (candidates[2:] >= low)).all(axis=0)]
        if len(rows) > 1 and len(rows) * len(columns) > MIN_SPLIT_CELLS:
            order = np.argpartition(xyxy[np.ptp(xyxy, axis=1).argmax()], len(rows) // 2)
            stack += [(np.sort(half), columns) for half in np.split(rows[order], [len(rows) // 2])]
        elif len(columns):
            yield rows, columns, compute_iou_matrix(boxes[rows], proposals[columns], crowd)


def find_overlaps(
    boxes: np.ndarray,
    rows: np.ndarray,
    proposals: np.ndarray,
    first_proposal_id: int,
    best_in_bands: tuple[np.ndarray, np.ndarray] | None = None,
) -> Overlaps:
    """Find the pairs of one image, whose objects are `boxes[rows]`. A box's pairs are adjacent, and ordered by rank.

    `best_in_bands` is the ranks at which bands of proposals start, and an [N, bands] array for each box's highest IoUs.
    """
    capacity = MAX_PAIRS_PER_BOX * (len(rows) + len(proposals))
    chunks = []
    for box_indices, ranks, iou in iterate_iou_blocks(boxes[rows], proposals):
        block_rows = rows[box_indices]
        if best_in_bands:
            starts, best = best_in_bands
            if len(ranks) == len(proposals):
                best[block_rows, : len(starts)] = np.maximum.reduceat(iou, starts, axis=1)
            else:
                bands, offsets = np.unique(np.searchsorted(starts, ranks, "right") - 1, return_index=True)
                best[block_rows[:, None], bands] = np.maximum.reduceat(iou, offsets, axis=1)
        cells = np.flatnonzero(iou >= IOU_THRESHOLDS[0])
        capacity -= len(cells)
        if capacity >= 0:
            row, column = np.divmod(cells, len(ranks))
            rank = ranks[column]
            chunks.append(OverlapPairs(block_rows[row], first_proposal_id + rank, rank, iou.take(cells)))
    if capacity < 0:
        return Overlaps(NO_PAIRS, (DenseOverlaps(rows, boxes[rows], proposals.copy(), first_proposal_id),))
    return Overlaps(chunks[0] if len(chunks) == 1 else concatenate_pairs(chunks), ())


def find_best_crowds(boxes: np.ndarray, rows: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each proposal's largest fraction [P] inside one of the crowds `boxes[rows]`, and the first row [P] with it."""
    fractions, selected = np.zeros(len(proposals)), np.zeros(len(proposals), np.int64)
    for box_indices, ranks, inside in iterate_iou_blocks(boxes[rows], proposals, crowd=True):
        largest, box_index = inside.max(axis=0), box_indices[inside.argmax(axis=0)]
        is_better = (largest > fractions[ranks]) | (largest == fractions[ranks]) & (box_index < selected[ranks])
        fractions[ranks[is_better]], selected[ranks[is_better]] = largest[is_better], box_index[is_better]
    return fractions, rows[selected]


def drop_dominated_pairs(overlaps: Overlaps) -> Overlaps:
    """Drop most of the pairs that can never be matched. A box's pairs must be adjacent and in rank order.

    A proposal that overlaps only one box is always available to it. That box is therefore never matched to a proposal
    with a later rank and a lower IoU, for any definition, threshold, `max_detections` or object mask.
    """
    pairs = overlaps.pairs
    _, proposal, box_counts = np.unique(pairs.proposal, return_inverse=True, return_counts=True)
    exclusive = box_counts[proposal] == 1
    # Each box's values lie above all those of the box before, so one running maximum serves every box.
    box_offsets = 2.0 * np.cumsum(np.diff(pairs.box, prepend=-1) != 0)
    best_exclusive = np.maximum.accumulate(box_offsets + pairs.iou * exclusive)
    return overlaps._replace(pairs=pairs.take(np.flatnonzero(box_offsets + pairs.iou >= best_exclusive)))
