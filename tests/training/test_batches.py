import json
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from rpn_cli.data.load import load_dataset
from rpn_cli.geometry.views import compute_max_view_size
from rpn_cli.inference.inputs import crop_view
from rpn_cli.recipe import RECIPES, Recipe
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import BatchDataset, GroupedBatchSampler
from rpn_cli.training.solver import compute_learning_rate
from rpn_cli.training.transforms import sample_augmentation
from tests.support import create_small_recipe


def test_an_epoch_has_every_image_in_few_shapes_with_little_padding():
    rng = np.random.default_rng(0)
    sizes = rng.permuted(np.stack([np.full(1000, 640), rng.integers(250, 641, 1000)], axis=1), axis=1)
    recipe = Recipe(batch_size=16)
    sampler, views = (
        GroupedBatchSampler(recipe, sizes),
        np.array([compute_max_view_size(recipe, tuple(size)) for size in sizes]),
    )
    epochs = [[sampler.get_image_indices(step) for step in range(first, first + 63)] for first in (1, 64)]
    shapes = {tuple(sampler.get_image_indices(step)): sampler.get_padded_size(step) for step in range(1, 127)}
    for epoch in epochs:
        assert Counter(np.bincount(np.concatenate(epoch)).tolist()) == {1: 992, 2: 8}
        assert all((views[images] <= shapes[tuple(images)]).all() for images in epoch)
        assert len({shapes[tuple(images)] for images in epoch}) <= 11
        assert sum(16 * np.prod(shapes[tuple(images)]) for images in epoch) < 1.2 * views.prod(axis=1).sum()
    assert not np.array_equal(*epochs)
    np.testing.assert_array_equal(GroupedBatchSampler(recipe, sizes).get_image_indices(70), epochs[1][6])


@pytest.mark.parametrize("name", RECIPES)
def test_a_batch_is_the_same_however_it_is_sharded(name, shapes):
    recipe, data = create_small_recipe(name, batch_size=3), load_dataset(shapes)
    full_batch = BatchDataset(recipe, *data, None, DistributedContext())[5]
    for rank in range(4):
        shard = pickle.loads(pickle.dumps(BatchDataset(recipe, *data, None, DistributedContext(rank, 4))))[5]
        assert shard.padded == full_batch.padded and shard.windows[0].dtype == torch.uint8
        if rank < 3:
            assert torch.equal(shard.windows[0], full_batch.windows[rank])
            tensors = (batch.targets.values() for batch in (shard, full_batch))
            assert all(torch.equal(local[0], full[rank]) for local, full in zip(*tensors, strict=True))
        else:
            assert (shard.targets["labels"] == -1).all()


@pytest.mark.parametrize(
    ("settings", "orientations"),
    [
        ({"min_scale": 0.5}, 2),
        ({"tile": 128}, 2),
        ({"min_scale": 0.5, "max_scale": 2.0, "vertical_flip": True}, 4),
        ({"flip": False, "quarter_turns": True}, 4),
        ({"max_scale": 1.5, "quarter_turns": True}, 8),
    ],
)
def test_boxes_stay_on_their_objects(settings, orientations):
    image, recipe, sampled_orientations = np.zeros((600, 800, 3), np.uint8), Recipe(size=300, **settings), []
    image[100:160, 500:580] = 255
    for seed in range(60):
        labels, is_rotated = (
            (np.array([[500.0, 100, 80, 60]]), np.array([False])),
            recipe.quarter_turns and seed % 2 == 1,
        )
        view, orientation, image_targets = sample_augmentation(
            recipe, (800, 600), *labels, is_rotated, np.random.default_rng(seed)
        )
        white = orientation.apply_to_window(crop_view(image, view)).numpy()[..., 0] > 127
        assert (
            white.shape == image_targets.size[::-1]
            and (np.array(view.size) <= compute_max_view_size(recipe, (800, 600))).all()
        )
        for box in image_targets.boxes:
            rows, columns = np.nonzero(white)
            np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
            sampled_orientations.append(orientation)
    assert len(set(sampled_orientations)) == orientations and len(sampled_orientations) > 30


def test_rotations_without_flips_never_mirror_and_fit_the_padded_size(shapes):
    batches = BatchDataset(
        create_small_recipe(flip=False, quarter_turns=True), *load_dataset(shapes), None, DistributedContext()
    )
    for step in range(1, 11):
        assert (np.array(batches[step].sizes) <= batches[step].padded).all()
    assert {batches.sampler.is_rotated(step) for step in range(1, 11)} == {True, False}
    image, rng = torch.arange(6).view(2, 3, 1), np.random.default_rng(0)
    for is_rotated in [True, False] * 4:
        orientation = sample_augmentation(
            batches.recipe, (3, 2), np.zeros((0, 4)), np.zeros(0, bool), is_rotated, rng
        ).orientation
        assert any(orientation.apply_to_window(image).equal(image.rot90(rotation_count)) for rotation_count in range(4))


def test_the_learning_rate_warms_up_then_decays_by_steps_or_linearly():
    recipe = Recipe(steps=9000, lr=1.0)
    rates = [compute_learning_rate(recipe, step) for step in (1, 251, 501, 6000, 6001, 8000, 8001, 9000)]
    np.testing.assert_allclose(rates, [0.001, 0.5005, 1, 1, 0.1, 0.1, 0.01, 0.01])
    assert (
        compute_learning_rate(replace(recipe, steps=100), 11)
        == 1
        > compute_learning_rate(replace(recipe, steps=100), 10)
    )
    rates = [compute_learning_rate(replace(recipe, schedule="linear"), step) for step in (251, 501, 4751, 9000)]
    np.testing.assert_allclose(rates, [0.5005, 1, 0.5, 1 / 8500])


def test_with_tiles_an_epoch_covers_each_images_pixels():
    sampler = GroupedBatchSampler(Recipe(tile=500, batch_size=7), np.array([[4000, 3000], [300, 200]]))
    assert np.bincount(np.concatenate([sampler.get_image_indices(step) for step in range(1, 8)])).tolist() == [48, 1]


def test_only_a_batch_with_an_outlier_box_count_gets_more_rows(mutable_shapes):
    data = json.loads(mutable_shapes.read_text())
    origins = np.random.default_rng(0).uniform(0, 50, (2000, 2)).tolist()
    data["annotations"] += [{"image_id": 2, "category_id": 1, "bbox": [*origin, 9, 9]} for origin in origins]
    mutable_shapes.write_text(json.dumps(data))
    batches = BatchDataset(
        create_small_recipe("refine", batch_size=1), *load_dataset(mutable_shapes), None, DistributedContext()
    )
    *row_counts, max_row_count = sorted(batches[step].targets["objects"].shape[1] for step in range(1, 10))
    assert set(row_counts) == {4} and max_row_count > 2000
