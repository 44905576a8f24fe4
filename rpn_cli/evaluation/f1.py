"""The score threshold and the extra NMS that give the best F1 at IoU 0.5.

Boxes are matched as for AP, and an unmatched one that lies in a crowd is neither true nor false.

Shapes: M proposals of the whole dataset.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.evaluation.matching import Matcher
from rpn_cli.evaluation.overlaps import (
    IOU_THRESHOLDS,
    concatenate_overlaps,
    find_best_crowds,
    find_overlaps,
    get_object_and_crowd_rows,
    iterate_iou_blocks,
)
from rpn_cli.geometry.boxes import compute_iou, xywh_to_xyxy
from rpn_cli.geometry.nms import apply_batched_nms, resolve_suppressions
from rpn_cli.proposals import Proposals

NMS_CHOICES = (0.7, 0.5, 0.35, 0.2)  # tried after no NMS; the earlier choice wins a tie
# The search covers the top `DEPTH_PER_OBJECT` proposals per object, but at least `MIN_DEPTH` in total.
DEPTH_PER_OBJECT, MIN_DEPTH = 16, 50_000
MAX_DENSE_NMS_BOXES = 4096  # on one image; above this, NMS compares only nearby boxes
MAX_NMS_PAIRS_PER_BOX = 64  # bounds the memory of that


class BestF1(NamedTuple):
    """The metrics after filtering by `min_score` and then by NMS at the IoU threshold `nms`."""

    f1: float
    precision: float
    recall: float
    min_score: float
    nms: float | None


class ScoredProposals(NamedTuple):
    """Proposals of several images. Each image's are adjacent, and best first."""

    image: np.ndarray  # [M] int: its index
    boxes: np.ndarray  # [M, 4] xywh
    scores: np.ndarray  # [M]

    def take(self, indices: np.ndarray) -> "ScoredProposals":
        return ScoredProposals(*(column.take(indices, axis=0) for column in self))

    def find_top_indices(self, count: int) -> np.ndarray:
        """The ascending indices of the `count` highest scores, and of all that tie with the last."""
        lowest = np.partition(self.scores, -count)[-count] if count < len(self.scores) else -np.inf
        return np.flatnonzero(self.scores >= lowest)


@dataclass(eq=False)
class TopProposals:
    """The dataset's `depth` highest-scoring proposals, independent of `max_detections`."""

    depth: int
    chunks: list[ScoredProposals] = field(default_factory=list)
    min_score: float = -np.inf  # `depth` proposals are known to reach this score
    added_count: int = 0  # since the last `truncate`

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "TopProposals":
        return cls(max(MIN_DEPTH, DEPTH_PER_OBJECT * int(np.count_nonzero(~dataset.crowd))))

    def add(self, index: int, proposals: Proposals) -> None:
        count = int(np.count_nonzero(proposals.scores >= self.min_score))
        boxes, scores = proposals.top(count)
        # Views would keep the full arrays alive.
        self.chunks.append(ScoredProposals(np.full(count, index), boxes.copy(), scores.copy()))
        self.added_count += count
        if self.added_count > 2 * self.depth:
            self.truncate()

    def truncate(self) -> ScoredProposals:
        empty = ScoredProposals(np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0))
        joined = ScoredProposals(*(np.concatenate(column) for column in zip(empty, *self.chunks)))
        top = joined.take(joined.find_top_indices(self.depth))
        if len(top.scores) >= self.depth:
            self.min_score = top.scores.min()
        self.chunks, self.added_count = [top], min(0, self.depth - len(top.scores))  # ties delay the next call
        return top

    def __add__(self, other: "TopProposals") -> "TopProposals":
        return TopProposals(self.depth, self.chunks + other.chunks)


class F1Search(NamedTuple):
    best: BestF1 | None  # None if no proposal in `TopProposals` is a true positive
    best_without_nms: BestF1 | None
    # The false positives at `best`. If that is None, the top proposals, as many as there are objects.
    false_boxes: ScoredProposals


class _NmsResult(NamedTuple):
    """The result of one NMS threshold on the proposals above a minimum score."""

    best: BestF1 | None
    false_boxes: np.ndarray  # as in `F1Search`, as indices
    f1_upper_bound: float  # no threshold below that score gives a higher F1

    @property
    def f1(self) -> float:
        return self.best.f1 if self.best else 0


def search_f1(dataset: Dataset, top_proposals: TopProposals) -> F1Search:
    """NMS dominates the cost, so the depth for an NMS threshold doubles only while its upper bound can win."""
    proposals = top_proposals.truncate()
    evaluator, total = _F1Evaluator(dataset, proposals), len(proposals.scores)
    results: dict[float | None, _NmsResult] = {None: evaluator.evaluate_subset(None, np.ones(total, bool))}
    choices, depth = list(NMS_CHOICES), max(1, DEPTH_PER_OBJECT * evaluator.object_count)
    while choices:
        subset = proposals.find_top_indices(depth)
        keep = np.zeros((len(choices), total), bool)
        keep[:, subset] = _compute_keep_masks(
            proposals.boxes.take(subset, axis=0), _compute_run_lengths(proposals.image[subset]), choices
        )
        results.update(zip(choices, map(evaluator.evaluate_subset, choices, keep)))
        best_f1 = max(result.f1 for result in results.values())
        choices = [choice for choice in choices if len(subset) < total and results[choice].f1_upper_bound >= best_f1]
        depth *= 2
    best_result = max(results.values(), key=lambda result: result.f1)
    return F1Search(best_result.best, results[None].best, proposals.take(np.sort(best_result.false_boxes)))


def _compute_keep_masks(boxes: np.ndarray, counts: np.ndarray, thresholds: list[float]) -> np.ndarray:
    """[T, M]: `apply_batched_nms` for xywh `boxes`, in linear time on an image with many scattered boxes."""
    keep, is_dense = np.ones((len(thresholds), len(boxes)), bool), np.ones(len(counts), bool)
    xyxy, ends = xywh_to_xyxy(boxes), np.cumsum(counts)
    for index in np.flatnonzero(counts > MAX_DENSE_NMS_BOXES):
        rows = slice(ends[index] - counts[index], ends[index])
        if (pairs := _find_overlapping_pairs(boxes[rows], 0.999 * min(thresholds))) is not None:
            is_dense[index], ious = False, compute_iou(*xyxy[rows][pairs])
            for image_keep, threshold in zip(keep[:, rows], thresholds):
                resolve_suppressions(image_keep, *pairs[:, ious > threshold])
    is_remaining = np.repeat(is_dense, counts)
    keep[:, is_remaining] = apply_batched_nms(xyxy[is_remaining], counts[is_dense], thresholds)
    return keep


def _find_overlapping_pairs(boxes: np.ndarray, min_iou: float) -> np.ndarray | None:
    """[2, E]: the lower and the higher index of each pair, or None if there are too many pairs."""
    blocks, capacity = [], MAX_NMS_PAIRS_PER_BOX * len(boxes)
    for rows, columns, ious in iterate_iou_blocks(boxes, boxes):
        row, column = np.nonzero((ious > min_iou) & (rows[:, None] < columns))
        blocks.append(np.stack([rows[row], columns[column]]))
        if (capacity := capacity - len(row)) < 0:
            return None
    return np.hstack(blocks)


class _F1Evaluator:
    """Computes the best F1 of a subset of `proposals`. A proposal's id in the matcher is its index."""

    def __init__(self, dataset: Dataset, proposals: ScoredProposals) -> None:
        self.is_object, self.scores = ~dataset.crowd, proposals.scores
        self.object_count = int(np.count_nonzero(self.is_object))
        self.score_order = np.argsort(-proposals.scores)
        self.in_crowd = np.zeros(len(proposals.scores), bool)
        chunks = []
        for start, end in pairwise([0, *np.cumsum(_compute_run_lengths(proposals.image)).tolist()]):
            boxes = proposals.boxes[start:end]
            objects, crowds = get_object_and_crowd_rows(dataset, proposals.image[start])
            chunks.append(find_overlaps(dataset.boxes, objects, boxes, start))
            if len(crowds):
                self.in_crowd[start:end] = find_best_crowds(dataset.boxes, crowds, boxes)[0] >= IOU_THRESHOLDS[0]
        overlaps = concatenate_overlaps(chunks)
        self.matcher = Matcher(overlaps, dataset.categories)
        self.matchable_count = len(_compute_run_lengths(overlaps.pairs.box)) + sum(
            len(dense.rows) for dense in overlaps.dense_images
        )

    def evaluate_subset(self, nms: float | None, keep: np.ndarray) -> _NmsResult:
        [matched] = self.matcher.match_coco(
            self.is_object, IOU_THRESHOLDS[:1], lambda _box, proposal, _iou: keep[proposal]
        )
        is_true = np.zeros(len(keep), bool)
        is_true[matched.proposal] = True
        counted = self.score_order[(is_true | keep & ~self.in_crowd)[self.score_order]]
        # At best, a lower threshold finds every object that any proposal overlaps, and adds no false box.
        false_count = len(counted) - len(matched.proposal)
        f1_upper_bound = 2 * self.matchable_count / max(1, self.matchable_count + false_count + self.object_count)
        if not is_true.any():
            return _NmsResult(None, counted[: self.object_count], f1_upper_bound)
        best = _find_best_threshold(is_true[counted], self.scores[counted], self.object_count, nms)
        return _NmsResult(best, counted[~is_true[counted] & (self.scores[counted] >= best.min_score)], f1_upper_bound)


def _compute_run_lengths(ids: np.ndarray) -> np.ndarray:
    """The length of each run of equal values in the non-negative `ids`."""
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    return np.diff(starts, append=len(ids))


def _find_best_threshold(is_true: np.ndarray, scores: np.ndarray, object_count: int, nms: float | None) -> BestF1:
    """`is_true` and `scores` cover the true and false positives, in descending score order."""
    detection_counts = 1 + np.flatnonzero(np.append(scores[1:] < scores[:-1], True))  # equal scores are inseparable
    true_positives = np.cumsum(is_true)[detection_counts - 1]
    f1 = 2 * true_positives / (detection_counts + object_count)
    peak = f1.argmax()
    count, hits = int(detection_counts[peak]), int(true_positives[peak])
    min_score = _round_threshold(*scores[count - 1 : count + 1].tolist())
    return BestF1(float(f1[peak]), hits / count, hits / object_count, min_score, nms)


def _round_threshold(lowest_included: float, highest_excluded: float | None = None) -> float:
    """The shortest rounded midpoint strictly between the two scores, or else `lowest_included`."""
    if highest_excluded is None:
        return lowest_included
    midpoints = (round((lowest_included + highest_excluded) / 2, digits) for digits in range(17))
    return next((midpoint for midpoint in midpoints if highest_excluded < midpoint < lowest_included), lowest_included)
