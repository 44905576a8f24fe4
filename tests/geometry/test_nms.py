import time

import numpy as np
import pytest

from rpn_cli.geometry.boxes import compute_iou
from rpn_cli.geometry.nms import apply_batched_nms, apply_nms


def apply_reference_nms(boxes, threshold):
    keep = []
    with np.errstate(invalid="ignore"):
        for index, box in enumerate(boxes):
            if not (compute_iou(box, boxes[keep]) > threshold).any():
                keep.append(index)
    return keep


def sample_grid_boxes(rng, count):
    """On a grid, so that IoUs land on thresholds, with some that have no area; near the origin or far from it."""
    origins = rng.integers(0, 14, (count, 2))
    boxes = np.hstack([origins, origins + rng.integers(0, 11, (count, 2))])
    return boxes * rng.choice([1, 0.37, 1e-3, 250]) + rng.choice([0, -5, 1e6])


@pytest.mark.parametrize("threshold", [0, 0.2, 0.5, 0.7, 0.9, 1])
@pytest.mark.parametrize("count", [0, 1, 2, 129, 500])
def test_nms_equals_the_reference_loop(threshold, count):
    for seed in range(3):
        boxes = sample_grid_boxes(np.random.default_rng([seed, count]), count)
        assert apply_nms(boxes, threshold).tolist() == apply_reference_nms(boxes, threshold)


def test_many_images_and_thresholds_at_once():
    rng, thresholds = np.random.default_rng(0), (0.7, 0.5, 0.2)
    counts = rng.choice([0, 1, 2, 30, 140, 300], 30)
    images = [sample_grid_boxes(rng, count) for count in counts]
    keep = apply_batched_nms(np.concatenate(images), counts, thresholds)
    for boxes, image_keep in zip(images, np.split(keep, np.cumsum(counts), axis=1)):
        assert [np.flatnonzero(row).tolist() for row in image_keep] == [
            apply_reference_nms(boxes, threshold) for threshold in thresholds
        ]


def test_duplicates_and_overlap_chains_are_fast():
    start = time.process_time()
    assert apply_nms(np.tile([0.0, 0, 9, 9], (30_000, 1)), 0.5).tolist() == [0]
    chain = np.arange(4000)[:, None] * [1, 0, 1, 0] + [0, 0, 4, 4]
    assert apply_nms(chain, 0.5).tolist() == list(range(0, 4000, 2))
    assert time.process_time() - start < 2
