"""Scoring a stream of proposals against a dataset, in one pass.

Shapes: N boxes of the dataset, K values of `max_detections`, T IoU thresholds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.evaluation.average_precision import ScoreRanking
from rpn_cli.evaluation.f1 import F1Search, TopProposals, search_f1
from rpn_cli.evaluation.matching import Matcher
from rpn_cli.evaluation.overlaps import (
    IOU_THRESHOLDS,
    OverlapPairs,
    Overlaps,
    concatenate_overlaps,
    drop_dominated_pairs,
    find_overlaps,
    get_object_and_crowd_rows,
)
from rpn_cli.evaluation.unseen import UnseenRecall
from rpn_cli.proposals import Proposals

__all__ = ["AREAS", "DEFINITIONS", "IOU_THRESHOLDS", "RecallEvaluator", "score_proposals"]

DEFINITIONS = ("coco", "detectron")
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # closed at both ends
CHUNK_PAIRS = 1 << 15  # `drop_dominated_pairs` runs after this many new pairs


@dataclass(frozen=True, eq=False)
class RecallEvaluator:
    """Stores each object's candidate proposals and matches them on demand, for any subset of the objects."""

    detection_limits: tuple[int, ...]  # [K], ascending
    definitions: tuple[str, ...]  # those that a summary reports
    max_proposal_count: int  # the largest number that any image supplied
    overlaps: Overlaps
    best_ious: np.ndarray  # [N, K] float32
    areas: np.ndarray  # [N], as in the dataset, like the next two
    crowd: np.ndarray
    categories: np.ndarray
    ranking: ScoreRanking | None  # for AP
    top_proposals: TopProposals | None  # for the best F1
    unseen: UnseenRecall | None
    _coco_matches: dict[bytes, list[OverlapPairs]] = field(default_factory=dict, init=False, repr=False)
    _detectron_counts: dict[tuple[bytes, int], list[int]] = field(default_factory=dict, init=False, repr=False)
    _searches: list[F1Search] = field(default_factory=list, init=False, repr=False)

    def __add__(self, other: "RecallEvaluator") -> "RecallEvaluator":
        """Merge the evaluators of two disjoint shards of one dataset's images."""
        if self.detection_limits != other.detection_limits:
            raise ValueError(
                f"Cannot add evaluators for the limits {self.detection_limits} and {other.detection_limits}."
            )
        return replace(
            self,
            max_proposal_count=max(self.max_proposal_count, other.max_proposal_count),
            overlaps=concatenate_overlaps([self.overlaps, other.overlaps]),
            best_ious=np.maximum(self.best_ious, other.best_ious),
            ranking=self.ranking and other.ranking and self.ranking + other.ranking,
            top_proposals=self.top_proposals and other.top_proposals and self.top_proposals + other.top_proposals,
            unseen=self.unseen and other.unseen and self.unseen + other.unseen,
        )

    def compute_recall(
        self, definition: str, max_detections: int, area: str = "all", objects: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Recall at each of IOU_THRESHOLDS, or None if no object is selected.

        `objects` is an [N] mask. Proposals are matched against those objects alone, as if no others were labelled.
        """
        if max_detections > self.detection_limits[-1]:
            raise ValueError(f"Only the best {self.detection_limits[-1]} proposals were scored, not {max_detections}.")
        min_area, max_area = AREAS[area]
        mask = ~self.crowd & (self.areas >= min_area) & (self.areas <= max_area)
        if objects is not None:
            mask &= objects
        if not mask.any():
            return None
        match_counts = {"coco": self._count_coco_matches, "detectron": self._count_detectron_matches}[definition](
            mask, max_detections
        )
        return np.array(match_counts) / np.count_nonzero(mask)

    def compute_average_recall(
        self, definition: str, max_detections: int, area: str = "all", objects: np.ndarray | None = None
    ) -> float | None:
        recall = self.compute_recall(definition, max_detections, area, objects)
        return None if recall is None else float(recall.mean())

    def get_best_ious(self, max_detections: int) -> np.ndarray:
        """[N]: each box's highest IoU with a proposal in the top `max_detections`, one of the limits. Crowds have 0."""
        return self.best_ious[:, self.detection_limits.index(max_detections)]

    def compute_precision(self, dataset: Dataset, max_detections: int) -> np.ndarray:
        """[T, 101]: precision against recall. Requires `score_proposals(ap=True)`."""
        assert self.ranking
        return self.ranking.compute_precision(dataset, self._get_coco_matches(~self.crowd), max_detections)

    def search_best_f1(self, dataset: Dataset) -> F1Search:
        """Requires `score_proposals(f1=True)`."""
        assert self.top_proposals
        if not self._searches:
            self._searches.append(search_f1(dataset, self.top_proposals))
        return self._searches[0]

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.overlaps, self.categories)

    def _get_coco_matches(self, mask: np.ndarray) -> list[OverlapPairs]:
        key = np.packbits(mask).tobytes()
        if key not in self._coco_matches:
            self._coco_matches[key] = self._matcher.match_coco(mask)
        return self._coco_matches[key]

    def _count_coco_matches(self, mask: np.ndarray, max_detections: int) -> list[int]:
        return [int(np.count_nonzero(pairs.rank < max_detections)) for pairs in self._get_coco_matches(mask)]

    def _count_detectron_matches(self, mask: np.ndarray, max_detections: int) -> list[int]:
        key = np.packbits(mask).tobytes(), min(max_detections, self.max_proposal_count)
        if key not in self._detectron_counts:
            ious = self._matcher.match_detectron(mask, max_detections)
            self._detectron_counts[key] = (ious >= IOU_THRESHOLDS[:, None]).sum(axis=1).tolist()
        return self._detectron_counts[key]


def score_proposals(
    dataset: Dataset,
    proposals: Iterable[tuple[int, Proposals]],
    detection_limits: Sequence[int],
    definitions: Sequence[str] = DEFINITIONS,
    *,
    ap: bool = False,
    f1: bool = False,
    seen: np.ndarray | None = None,
) -> RecallEvaluator:
    """Evaluate (image index, proposals) pairs, each image at most once. The objects of other images count as missed.

    `ap` and `f1` enable those metrics. `seen`, the indices of the seen categories, adds the recall of the others.
    """
    detection_limits = tuple(sorted(set(detection_limits)))
    band_starts = np.array((0, *detection_limits[:-1]))  # a band is the ranks between two consecutive limits
    best_in_band = np.zeros((len(dataset.boxes), len(detection_limits)), np.float32)
    ranking = ScoreRanking() if ap else None
    top_proposals = TopProposals.from_dataset(dataset) if f1 else None
    unseen = UnseenRecall.from_dataset(dataset, seen) if seen is not None else None
    max_proposal_count = pair_count = 0
    pruned_chunks: list[Overlaps] = []
    chunk: list[Overlaps] = []
    for index, image in proposals:
        index, best = int(index), image.top(detection_limits[-1])
        max_proposal_count = max(max_proposal_count, len(image.boxes))
        objects, crowds = get_object_and_crowd_rows(dataset, index)
        bands = band_starts[band_starts < len(best.boxes)]
        chunk.append(find_overlaps(dataset.boxes, objects, best.boxes, index << 32, (bands, best_in_band)))
        pair_count += len(chunk[-1].pairs.box)
        if pair_count >= CHUNK_PAIRS:
            pruned_chunks.append(drop_dominated_pairs(concatenate_overlaps(chunk)))
            chunk, pair_count = [], 0
        if ranking:
            ranking.add(dataset, index, best, crowds)
        if top_proposals:
            top_proposals.add(index, image)
        if unseen:
            unseen.add(dataset, index, image)
    if top_proposals:
        top_proposals.truncate()
    if unseen:
        unseen.flush_pending(dataset)
    overlaps = concatenate_overlaps([*pruned_chunks, drop_dominated_pairs(concatenate_overlaps(chunk))])
    best_ious = np.maximum.accumulate(best_in_band, axis=1)
    labels = dataset.areas, dataset.crowd, dataset.categories
    return RecallEvaluator(
        detection_limits,
        tuple(definitions),
        max_proposal_count,
        overlaps,
        best_ious,
        *labels,
        ranking,
        top_proposals,
        unseen,
    )
