"""Recall of the categories that a model never saw, by the protocol of OLN (Kim et al., 2021).

The best 1,500 proposals are matched as COCO does, with the seen objects ignored like crowds. A proposal that goes to a
seen object or a seen crowd at IoU 0.5 is then removed at every threshold, before `max_detections` applies.

Shapes: N boxes of the dataset, T IoU thresholds, P proposals of one image.
"""

from dataclasses import dataclass, field

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.evaluation.matching import Matcher, get_coco_tie_order
from rpn_cli.evaluation.overlaps import (
    IOU_THRESHOLDS,
    concatenate_overlaps,
    find_best_crowds,
    find_overlaps,
    get_object_and_crowd_rows,
)
from rpn_cli.proposals import Proposals

MAX_PROPOSALS = 1500
DETECTION_LIMITS = (10, 20, 30, 50, 100, 300, 500, 1000, 1500)
AUC_DETECTION_LIMITS = (10, 30, 50, 100, 300, 500, 1000)
_IMAGES_PER_BATCH = 256


@dataclass(eq=False)
class UnseenRecall:
    seen: np.ndarray  # [N] bool: the box is of a seen category
    object_count: int  # of unseen objects
    match_counts: np.ndarray  # [T, PROPOSALS]: the matches at each rank among the remaining proposals
    pending: list[tuple[int, np.ndarray]] = field(default_factory=list)  # image indices and boxes, not yet counted

    @classmethod
    def from_dataset(cls, dataset: Dataset, seen_categories: np.ndarray) -> "UnseenRecall":
        seen = np.isin(dataset.categories, seen_categories)
        object_count = int(np.count_nonzero(~seen & ~dataset.crowd))
        return cls(seen, object_count, np.zeros((len(IOU_THRESHOLDS), MAX_PROPOSALS), np.int64))

    def add(self, dataset: Dataset, index: int, proposals: Proposals) -> None:
        rows = dataset.get_box_slice(index)
        if not (self.seen[rows] | dataset.crowd[rows]).all():
            self.pending.append((index, proposals.boxes[:MAX_PROPOSALS]))
        if len(self.pending) == _IMAGES_PER_BATCH:
            self.flush_pending(dataset)

    def __add__(self, other: "UnseenRecall") -> "UnseenRecall":
        return UnseenRecall(self.seen, self.object_count, self.match_counts + other.match_counts)

    def compute_average_recall(self, max_detections: int) -> float | None:
        return (
            float(self.match_counts[:, :max_detections].sum(axis=1).mean() / self.object_count)
            if self.object_count
            else None
        )

    def compute_auc(self) -> float | None:
        """The area under AR over ln(max_detections) / ln(1000), with an AR of 0 at `max_detections` = 1."""
        if not self.object_count:
            return None
        recalls = np.array([0, *map(self.compute_average_recall, AUC_DETECTION_LIMITS)])
        return float(np.trapezoid(recalls, np.log([1, *AUC_DETECTION_LIMITS]) / np.log(AUC_DETECTION_LIMITS[-1])))

    def flush_pending(self, dataset: Dataset) -> None:
        shape = len(self.pending), MAX_PROPOSALS  # a proposal's id is its flat index in this shape
        crowd_fractions, crowd = np.zeros(shape), np.zeros(shape, np.int64)
        chunks = []
        for batch_index, (index, boxes) in enumerate(self.pending):
            objects, crowds = get_object_and_crowd_rows(dataset, index)
            chunks.append(find_overlaps(dataset.boxes, objects, boxes, batch_index * MAX_PROPOSALS))
            if len(crowds):
                crowds = crowds[get_coco_tie_order(crowds, dataset.categories)]
                crowd_fractions[batch_index, : len(boxes)], crowd[batch_index, : len(boxes)] = find_best_crowds(
                    dataset.boxes, crowds, boxes
                )
        self.pending = []
        matcher = Matcher(concatenate_overlaps(chunks), dataset.categories)
        matches = matcher.match_coco(~self.seen)
        removed = self._find_seen_matches(matcher, matches[0].proposal, crowd_fractions.ravel(), crowd.ravel())
        remaining_ranks = np.cumsum(~removed.reshape(shape), axis=1).ravel() - 1
        for counts, pairs in zip(self.match_counts, matches):
            remaining = pairs.proposal[~removed[pairs.proposal]]
            counts += np.bincount(remaining_ranks[remaining], minlength=MAX_PROPOSALS)

    def _find_seen_matches(
        self, matcher: Matcher, matched_ids: np.ndarray, crowd_fractions: np.ndarray, crowd: np.ndarray
    ) -> np.ndarray:
        """Mask the proposals that match a seen object or crowd at IoU 0.5. `matched_ids` match an unseen object.

        A crowd is always free, so a proposal takes a seen object only if it prefers that to its best crowd.
        """
        is_unmatched = np.ones(len(crowd), bool)
        is_unmatched[matched_ids] = False
        categories = matcher.categories

        def is_preferred_to_crowd(box: np.ndarray, proposal: np.ndarray, iou: np.ndarray) -> np.ndarray:
            crowd_row, fraction = crowd[proposal], crowd_fractions[proposal]
            later = np.where(
                categories[box] == categories[crowd_row], box > crowd_row, categories[box] > categories[crowd_row]
            )
            return is_unmatched[proposal] & np.where(iou == fraction, later, iou > fraction)

        [on_objects] = matcher.match_coco(self.seen, IOU_THRESHOLDS[:1], is_preferred_to_crowd)
        on_seen = is_unmatched & (crowd_fractions >= IOU_THRESHOLDS[0]) & self.seen[crowd]
        on_seen[on_objects.proposal] = True
        return on_seen
