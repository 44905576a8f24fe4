"""Greedy one-to-one matching of proposals to objects, by the `coco` and `detectron` definitions.

Both iterate over candidate pairs, and accept each pair whose box and proposal are unmatched. They differ in the order
of the pairs, and in whether the IoU threshold applies before or after matching. `DenseOverlaps` are matched from chunks
of their IoU matrix instead.

Shapes: N boxes of the dataset, T thresholds; P proposals and G boxes of one image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rpn_cli.evaluation.overlaps import (
    IOU_THRESHOLDS,
    NO_PAIRS,
    DenseOverlaps,
    OverlapPairs,
    Overlaps,
    compute_iou_matrix,
    concatenate_pairs,
    split_into_chunks,
)

# Maps box rows, proposal ids and IoUs, which broadcast, to a mask of the pairs that may be matched.
PairFilter = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_MAX_REMAINING_FRACTION = 0.9  # vectorized rounds stop after one that leaves a larger fraction of its pairs undecided


@dataclass(frozen=True)
class Matcher:
    """Matches proposals against the objects in an [N] mask, as if no others were labelled."""

    overlaps: Overlaps
    categories: np.ndarray  # [N], as in the dataset

    def match_coco(
        self,
        objects: np.ndarray,
        thresholds: Sequence[float] | np.ndarray = IOU_THRESHOLDS,
        pair_filter: PairFilter | None = None,
    ) -> list[OverlapPairs]:
        """The matched pairs at each of the ascending thresholds: each has its own matching.

        Proposals are matched in rank order, so the matching for any `max_detections` is the pairs below that rank.
        """
        pairs, proposal_ids = self._coco_order
        keep = objects[pairs.box]
        if pair_filter:
            keep &= pair_filter(pairs.box, pairs.proposal, pairs.iou)
        index = np.flatnonzero(keep)
        dense_matches = [
            _match_dense_coco(dense, objects, self.categories, thresholds, pair_filter)
            for dense in self.overlaps.dense_images
        ]
        matches = []
        for threshold, *others in zip(thresholds, *dense_matches):
            index = index[pairs.iou[index] >= threshold]
            accepted = index[match_in_order(pairs.box[index], proposal_ids[index])]
            matches.append(concatenate_pairs([pairs.take(accepted), *others]))
        return matches

    def match_detectron(self, objects: np.ndarray, max_detections: int) -> np.ndarray:
        """The IoUs of the matched pairs: one matching serves all thresholds."""
        pairs, proposal_ids = self._detectron_order
        index = np.flatnonzero(objects[pairs.box] & (pairs.rank < max_detections))
        accepted = index[match_in_order(pairs.box[index], proposal_ids[index])]
        dense_matches = [_match_dense_detectron(dense, objects, max_detections) for dense in self.overlaps.dense_images]
        return np.concatenate([pairs.iou[accepted], *dense_matches])

    @cached_property
    def _coco_order(self) -> tuple[OverlapPairs, np.ndarray]:
        """Best score first. A proposal prefers the highest IoU, then the later category, then the later box."""
        pairs = self.overlaps.pairs
        order = np.argsort(pairs.proposal, kind="stable")
        proposal_ids = np.cumsum(np.diff(pairs.proposal[order], prepend=-1) != 0)
        has_choice = np.flatnonzero(np.bincount(proposal_ids)[proposal_ids] > 1)  # only these few need the slow lexsort
        choices = pairs.take(order[has_choice])
        preferred = np.lexsort((-choices.box, -self.categories[choices.box], -choices.iou, choices.proposal))
        order[has_choice] = order[has_choice[preferred]]
        return pairs.take(order), proposal_ids

    @cached_property
    def _detectron_order(self) -> tuple[OverlapPairs, np.ndarray]:
        """Highest IoU first, then the earlier box, then the better score."""
        pairs, proposal_ids = self._coco_order
        order = np.lexsort((pairs.box, -pairs.iou))
        return pairs.take(order), proposal_ids[order]


def match_in_order(box: np.ndarray, proposal: np.ndarray) -> np.ndarray:
    """The indices of the pairs that greedy matching accepts. `box` and `proposal` are small non-negative ids.

    A pair that is the first undecided one of both its box and its proposal is always accepted. Each round accepts all
    of those and rejects the pairs that conflict with them. The remainder after a few rounds is matched sequentially.
    """
    index = np.arange(len(box))
    accepted = []
    is_progressing = len(index) > 0
    while is_progressing:
        certain = np.flatnonzero(_is_first(box) & _is_first(proposal))
        accepted.append(index[certain])
        undecided = np.flatnonzero(~(_is_in_selection(box, certain) | _is_in_selection(proposal, certain)))
        is_progressing = 0 < len(undecided) <= _MAX_REMAINING_FRACTION * len(index)
        index, box, proposal = index[undecided], box[undecided], proposal[undecided]
    return np.concatenate([*accepted, index[_match_sequentially(box.tolist(), proposal.tolist())]])


def _match_sequentially(boxes: list[int], proposals: list[int]) -> list[int]:
    matched_boxes, matched_proposals, accepted = set(), set(), []
    for index, (box, proposal) in enumerate(zip(boxes, proposals)):
        if box not in matched_boxes and proposal not in matched_proposals:
            matched_boxes.add(box)
            matched_proposals.add(proposal)
            accepted.append(index)
    return accepted


def _is_first(ids: np.ndarray) -> np.ndarray:
    """Whether each entry is the first occurrence of its id."""
    index = np.arange(len(ids))
    first = np.empty(ids.max() + 1, index.dtype)
    first[ids] = index
    np.minimum.at(first, ids, index)
    return first[ids] == index


def _is_in_selection(ids: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Whether each entry has the same id as an entry at one of `indices`."""
    is_selected = np.zeros(ids.max() + 1, bool)
    is_selected[ids[indices]] = True
    return is_selected[ids]


def get_coco_tie_order(rows: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """The order in which a proposal chooses among `rows` at equal IoU: the later category, then the later box."""
    return np.lexsort((-rows, -categories[rows]))


def _match_dense_coco(
    dense: DenseOverlaps,
    objects: np.ndarray,
    categories: np.ndarray,
    thresholds: Sequence[float] | np.ndarray,
    pair_filter: PairFilter | None,
) -> list[OverlapPairs]:
    """The matched pairs at each threshold. Each proposal in turn chooses for all thresholds at once."""
    indices = np.flatnonzero(objects[dense.rows])
    if not len(indices):
        return [NO_PAIRS] * len(thresholds)
    indices = indices[get_coco_tie_order(dense.rows[indices], categories)]
    rows, boxes = dense.rows[indices], dense.boxes[indices]
    threshold_indices, min_ious = np.arange(len(thresholds)), np.asarray(thresholds)
    is_free = np.ones((len(thresholds), len(rows)))  # [T, G]: 1, or 0 once matched
    choices = np.zeros((len(dense.proposals), len(thresholds)), np.int64)  # [P, T]
    ious = np.zeros(choices.shape)
    for ranks in split_into_chunks(np.arange(len(dense.proposals)), len(rows)):
        matrix = compute_iou_matrix(dense.proposals[ranks], boxes)
        if pair_filter:
            matrix = matrix * pair_filter(rows, dense.first_proposal_id + ranks[:, None], matrix)
        for offset in np.flatnonzero(matrix.max(axis=1) >= min_ious[0]):
            free_ious = is_free * matrix[offset]
            choice = choices[ranks[offset]] = free_ious.argmax(axis=1)
            best = ious[ranks[offset]] = free_ious[threshold_indices, choice]
            is_free[threshold_indices, choice] *= best < min_ious
    matched = [
        np.flatnonzero(ious[:, threshold_index] >= min_ious[threshold_index]) for threshold_index in threshold_indices
    ]
    return [
        OverlapPairs(
            rows[choices[ranks, threshold_index]], dense.first_proposal_id + ranks, ranks, ious[ranks, threshold_index]
        )
        for threshold_index, ranks in enumerate(matched)
    ]


def _match_dense_detectron(dense: DenseOverlaps, objects: np.ndarray, max_detections: int) -> np.ndarray:
    """The IoUs of the matched pairs.

    Mutual best matches among the unmatched boxes and proposals are always accepted. The nearest-neighbour chain
    algorithm finds them, and pushes each box and proposal at most once.
    """
    box_sets = dense.proposals[:max_detections], dense.boxes[objects[dense.rows]]
    is_free = [np.ones(len(boxes)) for boxes in box_sets]
    matched: list[float] = []
    for start in range(len(box_sets[0])):
        chain = [start] if is_free[0][start] else []  # a proposal, a box, a proposal, ...
        while chain and len(matched) < len(box_sets[1]):
            side, other = (len(chain) - 1) % 2, len(chain) % 2
            free_ious = compute_iou_matrix(box_sets[side][chain[-1], None], box_sets[other])[0] * is_free[other]
            partner = int(free_ious.argmax())
            if not free_ious[partner] >= IOU_THRESHOLDS[0]:
                chain.pop()
            elif len(chain) > 1 and partner == chain[-2]:
                is_free[side][chain.pop()] = is_free[other][chain.pop()] = 0
                matched.append(free_ious[partner])
            else:
                chain.append(partner)
    return np.array(matched)
