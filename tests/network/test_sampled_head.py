import numpy as np
import pytest
import torch

from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.network.cells import CellTable
from rpn_cli.recipe import RECIPES
from tests.support import (
    build_batch_targets,
    build_inputs,
    create_criterion,
    create_image_targets,
    create_random_network,
    create_small_recipe,
    sample_boxes,
)

PADDED = (160, 96)
RECIPE_CASES = [(name, {}) for name in RECIPES] + [
    ("fpn", {"head_kernel": 5, "anchor_ratios": (0.3, 3.0), "weights": "none"}),
    ("fpn", {"head_kernel": 1, "output_convs": False, "head_width": 7}),
    ("single-level", {"features": "c5", "head_width": 8}),
]


def read_from_dense_head(network):
    """A reference for `Network.predict_sampled` that convolves every cell, then indexes the anchors."""
    features = []
    network.pyramid.register_forward_hook(lambda _module, _inputs, output: features.append(output))

    def predict_sampled(_table, anchor_coordinates):
        logits, deltas = (torch.cat(tensors, dim=1) for tensors in network.predict_dense(features[-1])[1:])
        anchor_indices = torch.from_numpy(
            AnchorGrid(network.recipe, PADDED).get_indices(*np.moveaxis(anchor_coordinates.numpy(), -1, 0))
        )
        return logits.take_along_dim(anchor_indices, 1), deltas.take_along_dim(anchor_indices[..., None], 1)

    return predict_sampled


@pytest.mark.parametrize(("name", "settings"), RECIPE_CASES)
def test_losses_and_gradients_equal_the_dense_heads(name, settings, monkeypatch):
    recipe, rng = create_small_recipe(name, batch_size=3, **settings), np.random.default_rng(0)
    network = create_random_network(recipe).double()
    batch_image_targets = [
        create_image_targets(
            PADDED, [*sample_boxes(rng, 5, PADDED), [0, 0, 30, 30], [130, 66, 160, 96], [16, 16, 48, 48]]
        ),
        create_image_targets((100, 70), sample_boxes(rng, 3, (100, 70)), crowds=[0, 0, 50, 50]),
        create_image_targets((150, 90)),
    ]
    targets = build_batch_targets(recipe, PADDED, batch_image_targets, torch.float64)
    grid = AnchorGrid(recipe, PADDED)
    level_ends = grid.get_coordinates(np.concatenate([grid.starts[:-1], grid.starts[1:] - 1]))
    targets["anchor_coordinates"][0, : len(level_ends)] = torch.from_numpy(
        level_ends
    )  # the corners of every level, P6 included
    images = torch.randn(3, 3, 96, 160, dtype=torch.float64)
    weights = [weight for weight in network.parameters() if weight.requires_grad]

    sampled = create_criterion(network)(build_inputs(recipe, images, batch_image_targets), targets)
    sampled_gradients = torch.autograd.grad(sampled.sum(), weights)
    monkeypatch.setattr(network, "predict_sampled", read_from_dense_head(network))
    dense = create_criterion(network)(build_inputs(recipe, images, batch_image_targets), targets)

    assert (dense > 0).all()
    torch.testing.assert_close(sampled, dense, rtol=1e-9, atol=0)
    for actual, reference in zip(sampled_gradients, torch.autograd.grad(dense.sum(), weights)):
        assert (actual - reference).norm() <= 1e-9 * reference.norm()
        assert reference.norm() > 0


@pytest.mark.parametrize(
    "levels", [[0] * 33, [4] * 33, [0, 1, 2] + [3] * 30, [0] * 4 + [1] * 4 + [2] * 4 + [4] * 21, [2]]
)
def test_any_spread_over_the_levels_fits_the_fixed_blocks(levels):
    network, rng = create_random_network(create_small_recipe()).double(), np.random.default_rng(1)
    grid, reference = AnchorGrid(network.recipe, PADDED), read_from_dense_head(network)
    anchor_indices = rng.integers(grid.starts[levels], grid.starts[np.add(levels, 1)])
    anchor_coordinates = torch.from_numpy(grid.get_coordinates(rng.permutation(anchor_indices)))[None]
    with torch.no_grad():
        table = CellTable(network.extract_features(torch.randn(1, 3, 96, 160, dtype=torch.float64)))
        torch.testing.assert_close(
            network.predict_sampled(table, anchor_coordinates),
            reference(table, anchor_coordinates),
            rtol=1e-9,
            atol=1e-12,
        )


@pytest.mark.parametrize("name", RECIPES)
def test_images_without_boxes_have_no_box_loss_and_finite_gradients(name):
    network = create_random_network(create_small_recipe(name))
    targets = build_batch_targets(
        network.recipe, PADDED, [create_image_targets(PADDED), create_image_targets(PADDED, crowds=[0, 0, 90, 90])]
    )
    criterion = create_criterion(network)
    losses = criterion(build_inputs(network.recipe, torch.randn(2, 3, 96, 160)), targets)
    losses.sum().backward()
    for loss_name, loss in zip(criterion.names, losses):
        assert (loss == 0) == ("box" in loss_name)
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.requires_grad)


def test_out_of_bounds_reads_are_spread_over_the_zero_rows(monkeypatch):
    """The gradient of a single padding row would take that many serial atomic additions, in half precision."""
    network, rng = create_random_network(create_small_recipe()), np.random.default_rng(0)
    batch_image_targets = [create_image_targets(PADDED, sample_boxes(rng, 5, PADDED)) for _ in range(4)]
    table, reads = CellTable(network.extract_features(torch.randn(4, 3, 96, 160))), []
    monkeypatch.setattr(table, "read_rows", lambda rows: reads.append(rows) or CellTable.read_rows(table, rows))
    network.predict_sampled(
        table, build_batch_targets(network.recipe, PADDED, batch_image_targets)["anchor_coordinates"]
    )
    [rows] = reads
    outside = rows[~table.is_inside(rows)]
    assert len(outside) > 10_000 and outside.bincount().max() < len(outside) / 100
    assert not table.cells[outside].any()
