import json
import pickle
import time
import tracemalloc

import numpy as np
import pytest

from rpn_cli.data.load import load_labels
from rpn_cli.evaluation import evaluator as evaluator_module
from rpn_cli.evaluation import f1, overlaps
from rpn_cli.evaluation.evaluator import AREAS, DEFINITIONS, IOU_THRESHOLDS, score_proposals
from rpn_cli.evaluation.summary import summarise_metrics
from rpn_cli.proposals import NO_PROPOSALS
from tests.evaluation.cases import (
    DETECTION_LIMITS,
    SIDE,
    compute_iou,
    create_ranked_proposals,
    generate_tied_case,
    run_pycocotools,
    write_dataset,
)


def compute_detectron_reference(dataset, proposals, max_detections, mask):
    matched = []
    for index, image in proposals:
        objects = dataset.boxes[dataset.get_box_slice(index)][mask[dataset.get_box_slice(index)]]
        matrix = np.array(
            [[compute_iou(a, b) for b in image.boxes[:max_detections].tolist()] for a in objects.tolist()]
        )
        while matrix.size and matrix.max() >= 0:
            row, column = np.unravel_index(matrix.argmax(), matrix.shape)
            matched.append(matrix[row, column])
            matrix[row], matrix[:, column] = -1, -1
    return (np.array(matched) >= IOU_THRESHOLDS[:, None]).sum(axis=1) / mask.sum()


@pytest.mark.parametrize("seed", range(12))
def test_coco_equals_pycocotools(tmp_path, seed, overlap_path):
    dataset, proposals = generate_tied_case(tmp_path, seed)
    reference = run_pycocotools(tmp_path)
    evaluator = score_proposals(dataset, proposals, DETECTION_LIMITS)
    for a, area in enumerate(AREAS):
        for b, max_detections in enumerate(DETECTION_LIMITS):
            assert evaluator.compute_recall("coco", max_detections, area) == pytest.approx(
                reference["recall"][:, 0, a, b], abs=1e-9
            )


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7])  # integer boxes, whose IoUs are the same on every processor
def test_detectron_equals_brute_force(tmp_path, seed, overlap_path):
    dataset, proposals = generate_tied_case(tmp_path, seed)
    evaluator = score_proposals(dataset, proposals, DETECTION_LIMITS)
    for area, (low, high) in AREAS.items():
        mask = ~dataset.crowd & (low <= dataset.areas) & (dataset.areas <= high)
        for max_detections in DETECTION_LIMITS:
            expected = compute_detectron_reference(dataset, proposals, max_detections, mask)
            assert evaluator.compute_recall("detectron", max_detections, area) == pytest.approx(expected, abs=1e-9)


def test_best_iou_is_the_unmatched_maximum(tmp_path):
    dataset, proposals = generate_tied_case(tmp_path, 0)
    evaluator = score_proposals(dataset, proposals, DETECTION_LIMITS)
    for max_detections in DETECTION_LIMITS:
        expected = np.zeros(len(dataset.boxes))
        for index, image in proposals:
            for row in range(*dataset.offsets[index : index + 2]):
                expected[row] = max(compute_iou(dataset.boxes[row], box) for box in image.boxes[:max_detections])
        assert evaluator.get_best_ious(max_detections) == pytest.approx(expected * ~dataset.crowd)


def test_merged_shards_and_small_chunks_equal_a_single_pass(tmp_path, monkeypatch):
    dataset, proposals = generate_tied_case(tmp_path, 1)
    everything = {"detection_limits": DETECTION_LIMITS, "ap": True, "f1": True, "seen": np.array([0])}
    full = score_proposals(dataset, proposals, **everything)
    monkeypatch.setattr(evaluator_module, "CHUNK_PAIRS", 1)
    monkeypatch.setattr(overlaps, "MIN_SPLIT_CELLS", 50)
    shards = [], proposals[1::2], proposals[::2]
    a, b, c = (pickle.loads(pickle.dumps(score_proposals(dataset, shard, **everything))) for shard in shards)
    assert b.compute_average_recall("coco", 40) < full.compute_average_recall("coco", 40)
    total = a + b + c
    assert summarise_metrics(dataset, total, DETECTION_LIMITS) == summarise_metrics(dataset, full, DETECTION_LIMITS)
    assert (total.get_best_ious(9) == full.get_best_ious(9)).all()
    assert total.max_proposal_count == 50


def test_a_group_scores_as_if_nothing_else_were_labelled(tmp_path):
    dataset, proposals = generate_tied_case(tmp_path, 3)
    groups = {"pair": np.array([0, 2])}
    summary = summarise_metrics(
        dataset, score_proposals(dataset, proposals, DETECTION_LIMITS), DETECTION_LIMITS, groups, by_category=True
    )
    annotations = json.loads((tmp_path / "labels.json").read_text())["annotations"]
    for subset, ids in (summary["groups"]["pair"], (2, 10)), (summary["categories"]["c7"], (7,)):
        alone = write_dataset(tmp_path, [a for a in annotations if a["category_id"] in ids], len(dataset))
        alone.areas[:] = dataset.areas[np.isin(np.take(dataset.category_ids, dataset.categories), ids)]
        expected = summarise_metrics(alone, score_proposals(alone, proposals, DETECTION_LIMITS), DETECTION_LIMITS)
        assert subset["objects"] == expected["objects"]
        assert subset["ar"] == {name: {k: v["all"] for k, v in ar.items()} for name, ar in expected["ar"].items()}
        assert subset.get("ar_by_size", expected["ar"]) == expected["ar"]
    assert "ar_by_size" in summary["groups"]["pair"]


def test_the_definitions_differ_where_they_should(tmp_path):
    dataset = write_dataset(tmp_path, [{"bbox": [0, 0, 100, 100]}, {"bbox": [20, 0, 100, 100]}])
    evaluator = score_proposals(dataset, [(0, create_ranked_proposals([8, 0, 100, 100], [0, 0, 100, 100]))], [100])
    assert [evaluator.compute_average_recall(name, 100) for name in DEFINITIONS] == pytest.approx([0.7, 0.8])


@pytest.mark.parametrize("ids", [(1, 1), (0, 1)])
def test_annotation_ids_are_ignored(tmp_path, ids):
    boxes = [[0, 0, 20, 20], [50, 50, 30, 30]]
    dataset = write_dataset(tmp_path, [{"id": index, "bbox": box} for index, box in zip(ids, boxes)])
    evaluator = score_proposals(dataset, [(0, create_ranked_proposals(*boxes))], [100])
    assert [evaluator.compute_average_recall(name, 100) for name in DEFINITIONS] == [1, 1]


@pytest.mark.parametrize("second_image", [[], [(1, NO_PROPOSALS)]])
def test_an_image_without_proposals_counts_as_missed(tmp_path, second_image):
    dataset = write_dataset(tmp_path, [{"image_id": i, "bbox": [0, 0, 20, 20]} for i in (1, 2)], images=2)
    evaluator = score_proposals(dataset, [(0, create_ranked_proposals([0, 0, 20, 20])), *second_image], [100])
    assert [evaluator.compute_average_recall(name, 100) for name in DEFINITIONS] == [0.5, 0.5]


@pytest.mark.parametrize("detection_limits", [[10, 300, 1000], [1000, 100], [1]])
def test_summary_for_any_detection_limits_with_null_for_empty_bins(tmp_path, detection_limits):
    dataset = write_dataset(tmp_path, [{"bbox": [0, 0, 10, 50]}, {"bbox": [50, 0, 40, 40], "iscrowd": 1}])
    evaluator = score_proposals(dataset, [(0, create_ranked_proposals([0, 0, 10, 36]))], detection_limits, ["coco"])
    summary = json.loads(json.dumps(summarise_metrics(dataset, evaluator, detection_limits, by_shape=True)))
    shapes = summary.pop("shapes")
    assert summary == {
        "images": 1,
        "objects": 1,
        "ar": {"coco": {str(k): {"all": 0.5, "small": 0.5, "medium": None, "large": None} for k in detection_limits}},
        "recall_at_iou": {"coco": {str(k): {"0.5": 1, "0.75": 0} for k in detection_limits}},
    }
    assert [name for name, subset in shapes.items() if subset["objects"]] == ["h/w 4 and over"]


def test_a_crowded_image_never_allocates_its_full_iou_matrix(tmp_path):
    xy = np.random.default_rng(0).uniform(0, SIDE - 2, (5000, 2))
    boxes = np.hstack([xy, np.full((5000, 2), 2.0)])
    dataset = write_dataset(tmp_path, [{"bbox": box} for box in boxes.tolist()])
    tracemalloc.start()
    recall = score_proposals(dataset, [(0, create_ranked_proposals(*boxes[:4000]))], [4000]).compute_average_recall(
        "coco", 4000
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recall == pytest.approx(0.8)
    assert peak < 40e6  # the matrix has 160 MB


@pytest.mark.parametrize(("count", "spread"), [(200, 0), (1500, 0), (1500, 4)])
def test_dense_overlaps_take_little_time_and_memory(tmp_path, count, spread):
    boxes = np.array([50, 50, 60, 60]) + np.random.default_rng(0).uniform(0, spread, (count, 4))
    dataset = write_dataset(
        tmp_path, [{"bbox": box, "category_id": (2, 7)[n % 2]} for n, box in enumerate(boxes.tolist())]
    )
    detection_limits, start = [100, 300, 1000], time.process_time()
    evaluator = score_proposals(
        dataset, [(0, create_ranked_proposals(*boxes))], detection_limits, ap=True, f1=True, seen=np.array([0])
    )
    summary = summarise_metrics(dataset, evaluator, detection_limits)
    assert time.process_time() - start < 5  # about 0.5; sequential matching takes minutes
    assert len(pickle.dumps(evaluator)) < 1e6
    for definition in DEFINITIONS:
        assert [bins["all"] for bins in summary["ar"][definition].values()] == pytest.approx(
            [min(1, max_detections / count) for max_detections in detection_limits]
        )


def test_a_chain_of_dependent_matches(tmp_path):
    """Every proposal prefers the object that the one before it takes."""
    lefts = np.arange(600) / 4
    annotations = [{"bbox": [x, 0, 2, 2], "area": 4, "iscrowd": 0} for x in lefts]
    dataset = write_dataset(tmp_path, annotations)
    proposals = create_ranked_proposals(*([max(0, x - 0.1875), 0, 2, 2] for x in lefts))
    evaluator = score_proposals(dataset, [(0, proposals)], [600])
    assert not evaluator.overlaps.dense_images
    assert evaluator.compute_recall("coco", 600)[0] == 1


def generate_scattered_case(directory, count, crowd_fraction=0.05):
    """One image with `count` objects of mixed sizes at a constant density, and two proposals near each."""
    rng = np.random.default_rng(0)
    side = 30 * count**0.5
    boxes = np.hstack([rng.uniform(0, side, (count, 2)), rng.lognormal(3, 0.4, (count, 2))]).round()
    proposals = np.abs(np.tile(boxes, (2, 1)) + rng.integers(-3, 4, (2 * count, 4)))
    annotations = [
        {"id": index, "image_id": 1, "category_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": int(crowd)}
        for index, (box, crowd) in enumerate(zip(boxes.tolist(), rng.random(count) < crowd_fraction), 1)
    ]
    image = {"id": 1, "file_name": "1.jpg", "width": int(side) + 200, "height": int(side) + 200}
    content = {"info": {}, "images": [image], "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    (directory / "labels.json").write_text(json.dumps(content))
    return load_labels(directory / "labels.json"), create_ranked_proposals(*rng.permutation(proposals))


def test_a_partitioned_image_equals_pycocotools(tmp_path, monkeypatch):
    dataset, proposals = generate_scattered_case(tmp_path, 120)
    rows = zip(proposals.boxes.tolist(), proposals.scores.tolist())
    results = [{"image_id": 1, "category_id": 1, "bbox": box, "score": value} for box, value in rows]
    (tmp_path / "results.json").write_text(json.dumps(results))
    detection_limits = [10, 100, 240]
    dense = score_proposals(dataset, [(0, proposals)], detection_limits, f1=True)
    expected_f1 = dense.search_best_f1(dataset).best
    monkeypatch.setattr(overlaps, "MIN_SPLIT_CELLS", 50)
    monkeypatch.setattr(f1, "MAX_DENSE_NMS_BOXES", 10)
    evaluator, expected = (
        score_proposals(dataset, [(0, proposals)], detection_limits, ap=True, f1=True),
        run_pycocotools(tmp_path, detection_limits),
    )
    for index, max_detections in enumerate(detection_limits):
        assert evaluator.compute_recall("coco", max_detections) == pytest.approx(expected["recall"][:, 0, 0, index])
        assert evaluator.compute_precision(dataset, max_detections) == pytest.approx(
            expected["precision"][:, :, 0, 0, index]
        )
    np.testing.assert_array_equal(evaluator.best_ious, dense.best_ious)
    assert evaluator.search_best_f1(dataset).best == expected_f1 and expected_f1.nms


def test_scoring_time_is_linear_in_the_objects_on_one_image(tmp_path):
    seconds = []
    for count in 3000, 24000:
        dataset, proposals = generate_scattered_case(tmp_path, count)
        start = time.process_time()
        summarise_metrics(
            dataset, score_proposals(dataset, [(0, proposals)], [2 * count], ap=True, f1=True), [2 * count]
        )
        seconds.append(time.process_time() - start)
    assert seconds[1] < 25 * seconds[0]  # linear is 8, quadratic is 64
