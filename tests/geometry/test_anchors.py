import tracemalloc

import numpy as np
import pytest
import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from rpn_cli.geometry.anchors import AnchorGrid, compute_best_iou, find_closest_anchors, label_anchors
from rpn_cli.recipe import Recipe
from tests.support import sample_boxes

RECIPES = [
    Recipe(),
    Recipe(features="c4"),
    Recipe(features="c5", anchor_sizes=(8.0, 20.0)),  # with gaps between the anchors
    Recipe(torchvision_anchors=True),
    Recipe(maskrcnn_anchors=True, anchor_offset=0.5),
    Recipe(anchor_sizes=(8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 96.0, 128.0, 400.0), anchor_ratios=(0.1, 1.3)),
]


def get_all_anchors(grid):
    return grid.get_boxes(np.arange(len(grid)))


@pytest.mark.parametrize("seed", range(100))
def test_windowed_labels_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    padded = tuple((32 * rng.integers(1, 9, 2)).tolist())
    grid = AnchorGrid(RECIPES[seed % len(RECIPES)], padded)
    boxes = sample_boxes(rng, rng.choice([1, 3, 20, 150]), padded)
    if seed % 3 == 0:  # on the anchors' own lattice, which gives many ties
        boxes = np.concatenate([np.floor(boxes[:, :2] / 4), np.ceil(boxes[:, 2:] / 4)], axis=1) * 4
    positive_iou, negative_iou = rng.uniform(0.5, 0.8), rng.uniform(0.1, 0.5)

    overlap = box_iou(torch.from_numpy(boxes), torch.from_numpy(get_all_anchors(grid))).numpy()
    best_of_box = (overlap >= overlap.max(axis=1, keepdims=True) - 1e-6) & (overlap > 0)
    positive = (overlap.max(axis=0) >= positive_iou) | best_of_box.any(axis=0)

    labels = label_anchors(grid, boxes, positive_iou, negative_iou)
    np.testing.assert_array_equal(labels.positive, positive)
    np.testing.assert_array_equal(labels.near, positive | (overlap.max(axis=0) >= negative_iou))
    np.testing.assert_allclose(compute_best_iou(grid, boxes), overlap.max(axis=1), atol=1e-12)


def test_anchors_equal_torchvisions():
    grid = AnchorGrid(Recipe(torchvision_anchors=True), (1344, 800))
    feature_maps = [torch.zeros(1, 1, rows, columns) for columns, rows in grid.cells]
    generator = AnchorGenerator([[size] for size in Recipe().anchor_sizes], [Recipe().anchor_ratios] * 5)
    [expected] = generator(ImageList(torch.zeros(1, 1, 800, 1344), [(800, 1344)]), feature_maps)
    assert len(grid) == 268_569
    np.testing.assert_array_equal(get_all_anchors(grid), expected.numpy())


def test_default_anchors_have_fixed_strides_and_exact_wh():
    grid = AnchorGrid(Recipe(), (1344, 800))
    centre, half = np.array([1280, 768]), np.array([512 / 2**0.5, 512 * 2**0.5]) / 2
    np.testing.assert_allclose(get_all_anchors(grid)[-1], [*(centre - half), *(centre + half)])


def test_a_box_outside_the_grid_makes_nothing_positive():
    labels = label_anchors(AnchorGrid(Recipe(), (1344, 800)), np.array([[5000.0, 5000, 5050, 5050]]), 0.7, 0.3)
    assert not labels.positive.any() and not labels.near.any()


def test_a_crowded_image_needs_little_memory():
    boxes = sample_boxes(np.random.default_rng(0), 5000, (1333, 800), smallest=8)
    tracemalloc.start()
    labels = label_anchors(AnchorGrid(Recipe(), (1344, 800)), boxes, 0.7, 0.3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels.positive.sum() > 5000
    assert peak < 50e6


@pytest.mark.parametrize("seed", range(20))
def test_closest_anchors_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    grid = AnchorGrid(RECIPES[seed % len(RECIPES)], (160, 128))
    boxes, anchors = sample_boxes(rng, rng.choice([2, 140]), (160, 128)), get_all_anchors(grid)
    closest, near = find_closest_anchors(grid, boxes, 12, 0.3)
    overlaps = box_iou(torch.from_numpy(boxes), torch.from_numpy(anchors)).numpy()
    for box, overlap, actual in zip(boxes, overlaps, closest):
        offsets = (anchors[:, :2] + anchors[:, 2:] - box[:2] - box[2:]) / 2
        sort_key = overlap - 1e-6 * np.hypot(*offsets.T)
        eligible = (overlap >= min(0.3, overlap.max() / 2)) & (overlap > 0)
        np.testing.assert_allclose(sort_key[actual[actual >= 0]], np.sort(sort_key[eligible])[::-1][:12], atol=1e-12)
    np.testing.assert_array_equal(near, (overlaps >= 0.3).any(axis=0) | np.isin(np.arange(len(grid)), closest))
