import math
from itertools import pairwise

import numpy as np
import pytest

from rpn_cli.errors import RpnError
from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.evaluator import IOU_THRESHOLDS
from rpn_cli.evaluation.summary import ScoringConfig
from tests.evaluation.cases import create_ranked_proposals, generate_tied_case, match_coco_reference, write_dataset

OLN_DETECTION_LIMITS = [10, 20, 30, 50, 100, 300, 500, 1000, 1500]


def compute_unseen_metrics(dataset, proposals, seen):
    scoring = ScoringConfig(dataset, [5], seen=seen)
    return scoring.build_summary(scoring.evaluate_proposals(proposals))["unseen"]


def compute_unseen_reference(dataset, proposals, seen_names, detection_limits):
    seen = np.isin(np.take(dataset.category_names, dataset.categories), seen_names)
    ignored = seen | dataset.crowd
    match_counts = dict.fromkeys(detection_limits, 0)
    for index, image in proposals:
        matchings = [
            match_coco_reference(dataset, index, image.boxes[:1500], ignored, threshold) for threshold in IOU_THRESHOLDS
        ]
        for matching in matchings:
            remaining = [row for row, at_half in zip(matching, matchings[0]) if at_half is None or not seen[at_half]]
            for max_detections in detection_limits:
                match_counts[max_detections] += sum(
                    row is not None and not ignored[row] for row in remaining[:max_detections]
                )
    return {max_detections: count / 10 / np.count_nonzero(~ignored) for max_detections, count in match_counts.items()}


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7])
def test_unseen_equals_brute_force(tmp_path, seed, overlap_path, monkeypatch):
    monkeypatch.setattr(unseen, "_IMAGES_PER_BATCH", 3)
    dataset, proposals = generate_tied_case(tmp_path, seed)
    seen = [["c2", "c10"], ["c7"]][seed % 2]
    expected = compute_unseen_reference(dataset, proposals, seen, [*range(1, 10), *OLN_DETECTION_LIMITS])
    evaluator = ScoringConfig(dataset, [5], seen=seen).evaluate_proposals(proposals)
    assert {
        max_detections: evaluator.unseen.compute_average_recall(max_detections) for max_detections in expected
    } == pytest.approx(expected)

    metrics = compute_unseen_metrics(dataset, proposals, seen)
    assert metrics["ar"] == pytest.approx(
        {str(max_detections): expected[max_detections] for max_detections in OLN_DETECTION_LIMITS}
    )
    curve = [(0, 0), *((math.log(k, 1000), expected[k]) for k in (10, 30, 50, 100, 300, 500, 1000))]
    assert metrics["auc"] == pytest.approx(sum((x2 - x1) * (y1 + y2) / 2 for (x1, y1), (x2, y2) in pairwise(curve)))


@pytest.mark.parametrize(
    ("other", "copies", "first_limit"),
    [
        ({"category_id": 2}, 10, "10"),  # a seen object frees one box
        ({"category_id": 2}, 11, "20"),
        ({"category_id": 2, "iscrowd": 1}, 1499, "10"),  # a seen crowd frees any number
        ({"category_id": 2, "iscrowd": 1}, 1500, None),  # but only the best 1,500 are looked at
        ({"category_id": 7, "iscrowd": 1}, 10, "20"),
    ],
)
def test_which_proposals_count_towards_max_detections(tmp_path, other, copies, first_limit):
    other_box, unseen_box = [0, 0, 40, 40], [100, 100, 40, 40]
    dataset = write_dataset(tmp_path, [{"bbox": other_box, **other}, {"bbox": unseen_box, "category_id": 7}])
    metrics = compute_unseen_metrics(dataset, [(0, create_ranked_proposals(*[other_box] * copies, unseen_box))], ["c2"])
    assert metrics["objects"] == 1
    assert (
        next((max_detections for max_detections, recall in metrics["ar"].items() if recall == 1), None) == first_limit
    )


def test_a_dataset_without_unseen_objects_is_rejected(tmp_path):
    with pytest.raises(RpnError, match="`seen`"):
        ScoringConfig(write_dataset(tmp_path, [{"bbox": [0, 0, 9, 9]}]), [100], seen=["c2"])
