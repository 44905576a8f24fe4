import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from rpn_cli.data.images import ImageFiles
from rpn_cli.data.load import load_dataset
from rpn_cli.geometry.views import create_view
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training import data_loader
from rpn_cli.training.data_loader import BatchDataset
from tests.support import create_small_recipe

IMAGE_COUNT, WIDTH, HEIGHT = 9, 501, 333


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(data_loader, "CHUNK_PIXELS", 2 * WIDTH * HEIGHT)
    rng, images = np.random.default_rng(0), []
    for index in range(IMAGE_COUNT):
        noise = Image.fromarray(rng.integers(256, size=(4, 6, 3), dtype=np.uint8))
        noise.resize((WIDTH, HEIGHT), Image.BILINEAR).save(tmp_path / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT})
    annotations = [{"image_id": index, "bbox": [100, 100, 80, 60]} for index in range(IMAGE_COUNT)]
    (tmp_path / "labels.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return load_dataset(tmp_path / "labels.json")


def create_batches(data):
    return BatchDataset(create_small_recipe(tile=64, batch_size=5, samples=8), *data, None, DistributedContext())


def test_an_epoch_decodes_each_image_once_in_bounded_memory(data, monkeypatch):
    read_counts, read = Counter(), ImageFiles.read
    monkeypatch.setattr(
        ImageFiles, "read", lambda files, index, _: read_counts.update([index]) or read(files, index, _)
    )
    truncated = data[1].get_path(4)
    truncated.write_bytes(truncated.read_bytes()[:-500])
    batches, tile_counts = create_batches(data), Counter()
    for step in range(1, batches.sampler.steps_per_epoch + 1):
        assert len(batches[step].unreadable) == np.count_nonzero(batches.sampler.get_image_indices(step) == 4)
        assert len(batches._tiles._pyramids) <= 3
        tile_counts.update(batches.sampler.get_image_indices(step).tolist())
    assert len(tile_counts) == IMAGE_COUNT and min(tile_counts.values()) == 41
    assert read_counts.total() <= IMAGE_COUNT + 1  # one batch spans two chunks


def test_a_batch_does_not_depend_on_the_earlier_ones(data):
    sequential = create_batches(data)
    for step in range(1, 90):
        batch = sequential[step]
        if step % 11 == 0:
            torch.testing.assert_close(create_batches(data)[step].windows, batch.windows, atol=0, rtol=0)


@pytest.mark.parametrize("scale", [1, 0.6, 1 / 4, 1 / 7, 1 / 16])
def test_a_tile_equals_pillows_resized_crop(scale, data):
    view = create_view((37, 21), (401, 290), scale)
    tile = data_loader.TileCache(data[1], None).crop(0, view)
    expected = Image.open(data[1].get_path(0)).crop(view.window).resize(view.size, Image.BILINEAR)
    assert tile.untyped_storage().nbytes() == tile.numel()
    expected = np.asarray(expected, float)
    quarter_pixel_error = np.abs(np.diff(expected, axis=1)).mean() / 4
    assert np.abs(tile.numpy() - expected).mean() < quarter_pixel_error
