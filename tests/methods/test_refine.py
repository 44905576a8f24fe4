import numpy as np
import pytest
import torch
from torchvision import ops

from rpn_cli.methods.refine import loss
from rpn_cli.methods.refine.network import pool_aligned_features
from rpn_cli.network.cells import CellTable
from rpn_cli.network.coding import compute_giou
from tests.support import (
    build_batch_targets,
    build_inputs,
    create_criterion,
    create_image_targets,
    create_random_network,
    create_selector,
    create_small_recipe,
    sample_boxes,
)


@pytest.mark.parametrize("seed", range(5))
def test_aligned_features_equal_roi_align(seed):
    rng = np.random.default_rng(seed)
    feature_maps = [torch.from_numpy(rng.normal(size=(2, 3, 24 >> level, 32 >> level))) for level in range(4)]
    boxes = torch.from_numpy(sample_boxes(rng, 40, (128, 96))).view(2, 20, 4)
    levels = torch.from_numpy(rng.integers(4, size=(2, 20)))
    actual = pool_aligned_features(CellTable(feature_maps), boxes, levels, 4)
    for image, index in np.ndindex(2, 20):
        level, box = int(levels[image, index]), boxes[image, index]
        grown = box + 0.15 * torch.cat([box[:2] - box[2:], box[2:] - box[:2]])
        padded = torch.nn.functional.pad(feature_maps[level][image, None], [9] * 4)  # out-of-bounds reads are 0
        expected = ops.roi_align(padded, [grown[None] / (4 << level) + 9.5], 5, sampling_ratio=1, aligned=True)
        torch.testing.assert_close(actual[image, index], expected[0].permute(1, 2, 0).flatten())


def test_giou_equals_torchvisions():
    boxes = torch.from_numpy(sample_boxes(np.random.default_rng(0), 50, (100, 100)))
    torch.testing.assert_close(compute_giou(boxes[:, None], boxes), ops.generalized_box_iou(boxes, boxes))


def test_a_slot_without_an_image_adds_no_loss():
    network = create_random_network(create_small_recipe("refine"))
    targets = build_batch_targets(network.recipe, (64, 64), [create_image_targets((1, 1))])
    targets["labels"].fill_(-1)
    assert not create_criterion(network)(build_inputs(network.recipe, torch.zeros(1, 3, 64, 64)), targets).any()


def test_chunked_labels_give_the_same_losses(monkeypatch):
    network, rng = create_random_network(create_small_recipe("refine")), np.random.default_rng(0)
    batch_image_targets = [
        create_image_targets((64, 64), sample_boxes(rng, count, (64, 64), 8), sample_boxes(rng, 9, (64, 64)))
        for count in (40, 3)
    ]
    batch = (
        build_inputs(network.recipe, torch.randn(2, 3, 64, 64)),
        build_batch_targets(network.recipe, (64, 64), batch_image_targets),
    )
    unchunked = create_criterion(network)(*batch)
    monkeypatch.setattr(loss, "_LABEL_CHUNK_SIZE", 4)
    assert torch.equal(create_criterion(network)(*batch), unchunked)


def test_the_second_stage_learns_to_fit_and_rank_the_objects():
    network = create_random_network(create_small_recipe("refine", batch_size=1, samples=64, refine_top_k=200))
    objects, images = torch.tensor([[8.0, 10, 40, 30], [30, 36, 58, 60]]), torch.randn(1, 3, 64, 64)
    network.backbone.requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    targets = build_batch_targets(network.recipe, (64, 64), [create_image_targets((64, 64), objects.numpy())])
    for step in range(80):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 80)
        optimizer.zero_grad()
        create_criterion(network)(build_inputs(network.recipe, images), targets).sum().backward()
        optimizer.step()
    with torch.no_grad():
        best = create_selector(network)(build_inputs(network.recipe, images)).boxes[0, :5]
    assert (ops.box_iou(objects, best).amax(dim=1) > 0.85).all()
