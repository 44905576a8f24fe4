"""Small datasets with proposals, and reference implementations of matching."""

import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rpn_cli.data.load import load_labels
from rpn_cli.formats.reading import read_proposals
from rpn_cli.proposals import Proposals

DETECTION_LIMITS = [2, 9, 40]
CATEGORIES = [10, 2, 7]  # not in order, either as numbers or as text
SIDE = 200


def write_dataset(directory, annotations, images=1):
    content = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": SIDE, "height": SIDE} for i in range(1, images + 1)],
        "annotations": [{"id": index, "image_id": 1, "category_id": 2, **a} for index, a in enumerate(annotations, 1)],
        "categories": [{"id": index, "name": f"c{index}"} for index in CATEGORIES],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return load_labels(directory / "labels.json")


def create_ranked_proposals(*boxes):
    return Proposals(np.array(boxes, float), np.linspace(0.9, 0.1, len(boxes)))


def generate_tied_case(directory, seed, images=12, score_levels=4):
    """Boxes on a coarse grid, so that IoUs tie and land on thresholds, and some overrun the image."""
    rng = np.random.default_rng(seed)
    step = [10, 10, 7.3][seed % 3]

    def generate_record(image_id):
        box = np.r_[rng.integers(9, 13, 2), rng.integers(8, 11, 2)] * step
        return {"image_id": image_id, "bbox": box.tolist(), "category_id": int(rng.choice(CATEGORIES))}

    areas = [50, 32**2, 2000, 96**2, 20000]
    annotations = [
        {**generate_record(image_id), "area": int(rng.choice(areas)), "iscrowd": int(rng.random() < 0.15)}
        for image_id in range(1, images + 1)
        for _ in range(rng.choice([0, 1, 2, 5, 12]))
    ]
    results = [
        {**generate_record(image_id), "score": int(rng.integers(score_levels)) / score_levels}
        for image_id in range(1, images + 1)
        for _ in range(rng.choice([0, 3, 20, 50]))
    ]
    dataset = write_dataset(directory, rng.permutation(annotations).tolist(), images)
    (directory / "results.json").write_text(json.dumps(rng.permutation(results).tolist()))
    # The areas are set here, since the reader would replace those that do not fit their boxes.
    declared_areas = {}
    for annotation in json.loads((directory / "labels.json").read_text())["annotations"]:
        declared_areas.setdefault(annotation["image_id"], []).append(annotation["area"])
    dataset.areas[:] = [area for image_id in sorted(declared_areas) for area in declared_areas[image_id]]
    return dataset, list(read_proposals(directory / "results.json", dataset))


def compute_iou(a, b, crowd=False):
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    intersection = max(width, 0) * max(height, 0)
    return intersection / (a[2] * a[3] if crowd else a[2] * a[3] + b[2] * b[3] - intersection)


def run_pycocotools(directory, detection_limits=DETECTION_LIMITS):
    ground_truth = COCO(directory / "labels.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(directory / "results.json")), "bbox")
    reference.params.useCats, reference.params.maxDets = 0, detection_limits
    reference.evaluate()
    reference.accumulate()
    return reference.eval


def match_coco_reference(dataset, index, boxes, ignored, threshold):
    """The row that each box takes, or None, by COCO's rules and plain loops."""
    rows = range(*dataset.offsets[index : index + 2])
    matched_rows = []
    for box in boxes.tolist():
        candidates = [
            (not ignored[row], overlap, dataset.categories[row], row)
            for row in rows
            if dataset.crowd[row] or row not in matched_rows
            if (overlap := compute_iou(box, dataset.boxes[row].tolist(), dataset.crowd[row])) >= threshold
        ]
        matched_rows.append(max(candidates)[-1] if candidates else None)
    return matched_rows
