"""Class-agnostic average precision, as pycocotools' `COCOeval` gives it with `useCats=0`.

Shapes: I images, T IoU thresholds, M proposals of the whole dataset.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.evaluation.overlaps import IOU_THRESHOLDS, OverlapPairs, find_best_crowds
from rpn_cli.proposals import Proposals

RECALL_POINTS = np.linspace(0, 1, 101)
_HASH_CHUNK_COUNT = 128  # scores are hashed in chunks that fit the CPU cache
_HASH_BITS = 22
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / the golden ratio


@dataclass(frozen=True, eq=False)
class ScoreRanking:
    """The proposals' scores and crowd overlaps, by image index."""

    scores: dict[int, np.ndarray] = field(default_factory=dict)
    crowd_fractions: dict[int, np.ndarray] = field(default_factory=dict)  # intersection / proposal area

    def add(self, dataset: Dataset, index: int, proposals: Proposals, crowds: np.ndarray) -> None:
        self.scores[index] = proposals.scores
        if len(crowds):
            self.crowd_fractions[index] = find_best_crowds(dataset.boxes, crowds, proposals.boxes)[0]

    def __add__(self, other: "ScoreRanking") -> "ScoreRanking":
        return ScoreRanking(self.scores | other.scores, self.crowd_fractions | other.crowd_fractions)

    def compute_precision(self, dataset: Dataset, matches: Sequence[OverlapPairs], max_detections: int) -> np.ndarray:
        """[T, 101]: the highest precision at each of RECALL_POINTS or beyond. Its mean is AP.

        Precision peaks only at a match, so only the matches and the proposals in crowds need their rank among all M.
        """
        images = [index for index in _sort_images_by_id(dataset) if index in self.scores]
        chunks = [self.scores[index][:max_detections] for index in images]
        counts = np.array([len(chunk) for chunk in chunks], np.int64)
        image_offsets = np.zeros(len(dataset), np.int64)
        image_offsets[images] = np.cumsum(counts) - counts
        scores = np.concatenate([np.zeros(0), *chunks])

        box_offsets = np.repeat(image_offsets, np.diff(dataset.offsets))
        hits = [(box_offsets[pairs.box] + pairs.rank)[pairs.rank < max_detections] for pairs in matches]
        in_crowd, fractions = self._find_crowd_proposals(image_offsets, max_detections)
        ranks = _compute_ranks(scores, np.concatenate([in_crowd, *hits]))

        curves = []
        for threshold, matched in zip(IOU_THRESHOLDS, hits):
            true_ranks = np.sort(ranks[matched])
            ignored = np.setdiff1d(np.sort(ranks[in_crowd[fractions >= threshold]]), true_ranks, assume_unique=True)
            curves.append(_compute_precision_curve(true_ranks, ignored, int(np.count_nonzero(~dataset.crowd))))
        return np.array(curves)

    def _find_crowd_proposals(self, image_offsets: np.ndarray, max_detections: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the proposals that are in a crowd at the lowest IoU threshold, and their fractions."""
        proposals, fractions = [np.zeros(0, np.int64)], [np.zeros(0)]
        for index, image_fractions in self.crowd_fractions.items():
            ranks = np.flatnonzero(image_fractions[:max_detections] >= IOU_THRESHOLDS[0])
            proposals.append(image_offsets[index] + ranks)
            fractions.append(image_fractions[ranks])
        return np.concatenate(proposals), np.concatenate(fractions)


def _compute_precision_curve(matched: np.ndarray, ignored: np.ndarray, object_count: int) -> np.ndarray:
    """[101], from the ascending ranks of the `matched` and the `ignored` proposals."""
    true_positives = np.arange(1, len(matched) + 1)
    detection_counts = matched + 1 - np.searchsorted(ignored, matched)
    envelope = np.maximum.accumulate((true_positives / detection_counts)[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(true_positives / object_count, RECALL_POINTS)]


def _sort_images_by_id(dataset: Dataset) -> list[int]:
    """The image indices in the order by which pycocotools breaks score ties."""
    ids = dataset.image_ids.tolist()
    keys = list(map(int, ids)) if dataset.id_is_number.all() else ids
    return sorted(range(len(ids)), key=keys.__getitem__)


def _compute_ranks(scores: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """[M]: each score's rank in a stable descending sort. Only the entries at `indices` are valid.

    A stable argsort is slow. An in-place sort counts the higher scores, and only the scores that may tie with a
    requested one are sorted stably. Overwrites `scores`.
    """
    may_tie = np.zeros(1 << _HASH_BITS, bool)
    may_tie[_hash_scores(scores[indices])] = True
    candidates = np.flatnonzero(
        np.concatenate([may_tie[_hash_scores(chunk)] for chunk in np.array_split(scores, _HASH_CHUNK_COUNT)])
    )
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    descending = scores[candidates]
    scores.sort()
    higher_counts = len(scores) - np.searchsorted(scores, descending, side="right")
    position = np.arange(len(candidates))
    first_equal = np.maximum.accumulate(position * (np.diff(descending, prepend=np.inf) != 0))
    ranks = scores.view(np.int64)
    ranks[candidates] = higher_counts + position - first_equal
    return ranks


def _hash_scores(scores: np.ndarray) -> np.ndarray:
    bits = (scores + 0.0).view(np.uint64)  # the sum makes -0 equal to 0
    bits *= _HASH_FACTOR
    bits >>= 64 - _HASH_BITS
    return bits.view(np.int64)
