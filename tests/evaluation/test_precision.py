import json

import numpy as np
import pytest

from rpn_cli.data.load import load_labels
from rpn_cli.evaluation import f1
from rpn_cli.evaluation.summary import ScoringConfig
from rpn_cli.formats.reading import read_proposals
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.geometry.nms import apply_nms
from rpn_cli.proposals import Proposals
from tests.evaluation.cases import (
    DETECTION_LIMITS,
    create_ranked_proposals,
    generate_tied_case,
    match_coco_reference,
    run_pycocotools,
    write_dataset,
)


def compute_summary(dataset, proposals, detection_limits=DETECTION_LIMITS, **options):
    scoring = ScoringConfig(dataset, detection_limits, **options)
    return json.loads(json.dumps(scoring.build_summary(scoring.evaluate_proposals(proposals))))


def assert_ap_equals_pycocotools(directory, dataset, proposals):
    expected = run_pycocotools(directory)["precision"][:, :, 0, 0]
    evaluator = ScoringConfig(dataset, DETECTION_LIMITS, ap=True).evaluate_proposals(proposals)
    for index, max_detections in enumerate(DETECTION_LIMITS):
        assert evaluator.compute_precision(dataset, max_detections) == pytest.approx(expected[..., index], abs=1e-12)
    ap, largest = compute_summary(dataset, proposals, ap=True)["ap"], expected[..., -1]
    assert [ap["all"], ap["0.5"], ap["0.75"]] == pytest.approx([largest.mean(), largest[0].mean(), largest[5].mean()])
    assert ap["by_budget"]["2"]["all"] == pytest.approx(expected[..., 0].mean())


@pytest.mark.parametrize("seed", range(9))
def test_ap_equals_pycocotools(tmp_path, seed, overlap_path):
    assert_ap_equals_pycocotools(tmp_path, *generate_tied_case(tmp_path, seed, score_levels=[4, 60, 10**6][seed // 3]))


@pytest.mark.parametrize("new_id", [lambda old: 7 * old % 13, lambda old: str(7 * old % 13), lambda old: -old])
def test_equal_scores_are_ordered_by_image_id(tmp_path, new_id):
    generate_tied_case(tmp_path, 0)
    labels, results = (json.loads((tmp_path / name).read_text()) for name in ("labels.json", "results.json"))
    for generate_record in *labels["annotations"], *results:
        generate_record["image_id"] = new_id(generate_record["image_id"])
    for generate_record in labels["images"]:
        generate_record["id"] = new_id(generate_record["id"])
    for generate_record in results:
        generate_record["score"] = generate_record["score"] or (0.0, -0.0)[generate_record["category_id"] % 2]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "results.json").write_text(json.dumps(results))
    dataset = load_labels(tmp_path / "labels.json")
    assert_ap_equals_pycocotools(tmp_path, dataset, list(read_proposals(tmp_path / "results.json", dataset)))


def compute_f1_reference(dataset, proposals, min_score, threshold):
    """F1, precision and recall of the boxes that a user gets with these settings."""
    true = false = 0
    for index, (boxes, scores) in proposals:
        boxes = boxes[scores >= min_score]
        if threshold:
            boxes = boxes[apply_nms(xywh_to_xyxy(boxes), threshold)]
        matched_rows = match_coco_reference(dataset, index, boxes, dataset.crowd, 0.5)
        true += sum(row is not None and not dataset.crowd[row] for row in matched_rows)
        false += matched_rows.count(None)
    objects = np.count_nonzero(~dataset.crowd)
    return 2 * true / (true + false + objects), true / max(1, true + false), true / objects


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
def test_the_best_f1_is_the_best_and_is_what_its_settings_give(tmp_path, seed, overlap_path, monkeypatch):
    dataset, proposals = generate_tied_case(tmp_path, seed, images=8, score_levels=9)
    monkeypatch.setattr(f1, "MIN_DEPTH", sum(len(image.scores) for _, image in proposals))
    monkeypatch.setattr(f1, "DEPTH_PER_OBJECT", 0)
    summary = compute_summary(dataset, proposals, detection_limits=[[2], [100]][seed % 2], f1=True)
    for key, choices in ("best_f1", (None, *f1.NMS_CHOICES)), ("best_f1_without_nms", [None]):
        best = summary[key]
        metrics = best["f1"], best["precision"], best["recall"]
        assert compute_f1_reference(dataset, proposals, best["min_score"], best["nms"]) == metrics
        assert best["f1"] == max(
            compute_f1_reference(dataset, proposals, n / 9, choice)[0] for n in range(9) for choice in choices
        )


@pytest.mark.parametrize("seed", range(6))
def test_stopping_early_changes_no_result(tmp_path, seed, overlap_path, monkeypatch):
    dataset, proposals = generate_tied_case(tmp_path, seed, score_levels=1000)
    searches = []
    for first_depth in (0, 1000):
        monkeypatch.setattr(f1, "DEPTH_PER_OBJECT", first_depth)
        search = ScoringConfig(dataset, DETECTION_LIMITS, f1=True).evaluate_proposals(proposals).search_best_f1(dataset)
        searches.append((search.best, search.best_without_nms, search.false_boxes.boxes.tolist()))
    assert searches[0] == searches[1]


def test_truncated_top_proposals_stay_exact_and_can_be_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(f1, "MIN_DEPTH", 30)
    monkeypatch.setattr(f1, "DEPTH_PER_OBJECT", 0)
    dataset, proposals = generate_tied_case(tmp_path, 1, images=30, score_levels=100)
    scoring = ScoringConfig(dataset, DETECTION_LIMITS, f1=True)
    full = scoring.evaluate_proposals(proposals)
    assert 30 <= len(full.top_proposals.truncate().scores) < 50
    best = full.search_best_f1(dataset).best
    assert compute_f1_reference(dataset, proposals, best.min_score, best.nms) == best[:3]
    assert (scoring.evaluate_proposals(proposals[1::2]) + scoring.evaluate_proposals(proposals[::2])).search_best_f1(
        dataset
    ).best == best


def test_nms_is_selected_where_it_removes_duplicates(tmp_path):
    dataset = write_dataset(tmp_path, [{"bbox": [0, 0, 40, 40]}, {"bbox": [100, 0, 40, 40]}])
    boxes = [[0, 0, 40, 40], [0, 0, 40, 24], [0, 100, 9, 9], [100, 0, 40, 40], [50, 100, 9, 9]]
    proposals = [(0, Proposals(np.array(boxes, float), np.array([0.9, 0.8, 0.7, 0.6123, 0.5])))]
    ap = compute_summary(dataset, proposals, ap=True)["ap"]
    assert ap["best_f1"] == {"f1": 0.8, "precision": 2 / 3, "recall": 1, "min_score": 0.6, "nms": 0.5}
    search = ScoringConfig(dataset, DETECTION_LIMITS, f1=True).evaluate_proposals(proposals).search_best_f1(dataset)
    assert search.false_boxes.boxes.tolist() == [[0, 100, 9, 9]]


@pytest.mark.parametrize("proposals", [[], [(0, create_ranked_proposals([100, 100, 9, 9]))]])
def test_without_a_true_box_there_is_no_best_threshold(tmp_path, proposals):
    ap = compute_summary(write_dataset(tmp_path, [{"bbox": [0, 0, 40, 40]}]), proposals, ap=True)["ap"]
    assert (ap["all"], ap["best_f1"], ap["best_f1_without_nms"]) == (0, None, None)
