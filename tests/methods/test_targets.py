from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.geometry.targets import NEGATIVE, POSITIVE, UNUSED
from rpn_cli.methods import get_method
from rpn_cli.recipe import RECIPES, Recipe
from tests.support import create_image_targets, sample_boxes

PADDED = (256, 192)


def sample_targets(recipe, image_targets, seed=0):
    grid, rng = AnchorGrid(recipe, PADDED), np.random.default_rng(seed)
    return SimpleNamespace(**get_method(recipe).build_targets(recipe, grid, image_targets, rng))


@pytest.mark.parametrize("seed", range(20))
def test_samples_obey_the_rules(seed):
    rng, size = np.random.default_rng(seed), (200, 150)
    image_targets = create_image_targets(size, sample_boxes(rng, rng.choice([1, 5, 60]), size), crowds=[0, 0, 90, 70])
    targets = sample_targets(Recipe(), image_targets, seed)
    overlap = box_iou(torch.from_numpy(targets.anchors), torch.from_numpy(image_targets.boxes)).numpy()
    positive, negative = targets.labels == POSITIVE, targets.labels == NEGATIVE

    assert 0 < positive.sum() <= 128 and positive.sum() + negative.sum() == 256
    assert len(np.unique(targets.anchor_coordinates, axis=0)) == 256
    np.testing.assert_array_equal(targets.boxes[positive], image_targets.boxes[overlap[positive].argmax(axis=1)])
    assert (overlap[negative] < 0.3).all()
    x1, y1, x2, y2 = targets.anchors[negative].T
    assert ((x1 + x2) / 2 < 200 + 1e-9).all() and ((y1 + y2) / 2 < 150).all()
    in_crowd = (x2.clip(0, 90) - x1.clip(0, 90)) * (y2.clip(0, 70) - y1.clip(0, 70))
    assert (in_crowd <= (x2 - x1) * (y2 - y1) / 2).all()


def test_crowds_can_be_background():
    image_targets = create_image_targets(PADDED, crowds=[-999, -999, 999, 999])
    assert (sample_targets(Recipe(), image_targets).labels == UNUSED).all()
    assert (sample_targets(RECIPES["detectron2"][0], image_targets).labels == NEGATIVE).all()


def test_anchors_across_the_border_can_be_ignored():
    targets = sample_targets(
        RECIPES["maskrcnn-benchmark"][0], create_image_targets((100, 90), [[0, 0, 30, 30], [40, 40, 70, 70]])
    )
    used = targets.anchors[targets.labels != UNUSED]
    assert POSITIVE in targets.labels and used.min() >= 0 and (used[:, 2:] <= (100, 90)).all()


def test_scarce_negatives_are_all_sampled():
    targets = sample_targets(
        Recipe(), create_image_targets((9, 9))
    )  # 3 x 3 cells of P2, 2 x 2 of P3 and one of each other level
    assert (targets.labels == NEGATIVE).sum() == 3 * (9 + 4 + 3)


def test_negatives_are_uniform_over_the_anchors():
    levels = np.concatenate(
        [sample_targets(Recipe(), create_image_targets(PADDED), seed).anchor_coordinates[:, 0] for seed in range(40)]
    )
    np.testing.assert_allclose(np.bincount(levels)[:3] / len(levels), [0.751, 0.188, 0.047], atol=0.015)


@pytest.mark.parametrize(("count", "expected_counts"), [(3, {12}), (40, {3, 4})])
def test_refine_distributes_positives_evenly_over_tiny_and_large_objects(count, expected_counts):
    boxes = [[100, 60, 220, 180]] + [[5 + 6 * index, 20, 10 + 6 * index, 25] for index in range(count - 1)]
    targets = sample_targets(RECIPES["refine"][0], create_image_targets(PADDED, boxes))
    positive = targets.labels == POSITIVE
    positive_counts = np.unique(targets.boxes[positive], axis=0, return_counts=True)[1]
    assert len(positive_counts) == count and set(positive_counts) == expected_counts and UNUSED not in targets.labels
    assert (
        box_iou(*(torch.from_numpy(array[positive]) for array in (targets.anchors, targets.boxes))).diag() > 0.04
    ).all()
