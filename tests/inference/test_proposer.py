import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from rpn_cli.errors import RpnError
from rpn_cli.geometry.views import View, list_inference_views
from rpn_cli.inference import batching
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.inputs import build_network_inputs, crop_view
from rpn_cli.inference.proposer import Proposer
from rpn_cli.inference.tiling import merge_views
from rpn_cli.network.candidates import DROPPED, Candidates
from rpn_cli.recipe import RECIPES, Recipe
from tests.support import CPU, create_random_network, create_small_recipe


def propose(network, images, batch_size=None, workers=None):
    return list(
        Proposer(NetworkEngine(network, CPU, batch_size), workers).stream(lambda image=image: image for image in images)
    )


def propose_white_boxes(recipe, image, **options):
    """With a perfect network for white rectangles that share no column. Also returns the shapes that it saw."""
    proposer, shapes = Proposer(NetworkEngine(create_random_network(recipe), CPU, **options)), set()

    def find_white(inputs):
        images = inputs.images
        shapes.add(images.shape[2:])
        boxes, logits = torch.zeros(len(images), 8, 4), torch.full((len(images), 8), DROPPED)
        for index, white in enumerate(images[:, 0] > 0.1):
            edges = np.flatnonzero(np.diff(white.any(dim=0).numpy(), prepend=False, append=False))
            for slot, (left, right) in enumerate(edges.reshape(-1, 2).tolist()):
                rows = white[:, left:right].any(dim=1).nonzero()
                boxes[index, slot], logits[index, slot] = (
                    torch.tensor([left, rows[0], right, rows[-1] + 1]),
                    right - left,
                )
        return Candidates(boxes, logits)

    proposer.engine.selector = find_white
    return *proposer.stream([lambda: image]), shapes


def create_candidates(*arrays):
    return Candidates(*map(torch.from_numpy, arrays))


def draw_white_boxes(size, boxes):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for x, y, width, height in boxes:
        image[y : y + height, x : x + width] = 255
    return image


def test_proposals_are_in_the_images_own_pixels():
    proposals, _ = propose_white_boxes(
        create_small_recipe(size=800), draw_white_boxes((333, 1001), [[201, 700, 100, 250]])
    )
    np.testing.assert_allclose(proposals.boxes, [[201, 700, 100, 250]], atol=0.8)


def test_tiles_find_each_object_once_and_whole():
    boxes = [[20, 30, 900, 1100], [1000, 240, 150, 90], [1205, 180, 20, 20], [1270, 250, 20, 20], [1980, 1480, 20, 20]]
    proposals, shapes = propose_white_boxes(
        create_small_recipe(tile=256, nms_iou=0.4), draw_white_boxes((2000, 1500), boxes), batch_size=4
    )
    by_x = proposals.boxes[proposals.boxes[:, 0].argsort()]
    np.testing.assert_allclose(by_x[:2], boxes[:2], atol=8)
    np.testing.assert_array_equal(by_x[2:], boxes[2:])
    assert max(map(max, shapes)) == 256


def test_many_small_boxes_do_not_crowd_out_the_large_ones():
    recipe, rng = create_small_recipe(tile=256, top_k=100), np.random.default_rng(0)
    *tiles, full_view = list_inference_views(recipe, (1000, 800))
    corners = [rng.uniform(60, 180, (100, 2)) for _ in tiles]
    views = [
        (tile, create_candidates(np.hstack([at, at + 8]), -np.sort(rng.random(100))))
        for tile, at in zip(tiles, corners)
    ]
    merged = merge_views(
        (1000, 800),
        [*views, (full_view, create_candidates(np.array([[10.0, 10, 200, 150]]), np.array([-5.0])))],
        100,
        recipe.nms_iou,
    )
    assert len(merged.scores) == 100 and (np.diff(merged.scores) <= 0).all()
    assert merged.boxes[-1, 2] > 700 and (merged.boxes[:-1, 2] < 9).all()


@pytest.mark.parametrize("name", RECIPES)
def test_proposals_do_not_depend_on_the_batch(name, monkeypatch, set_threads):
    monkeypatch.setattr(batching, "_MAX_PENDING_BATCHES", 1)
    network, rng = create_random_network(create_small_recipe(name, top_k=20)), np.random.default_rng(0)
    sizes = [(64, 64), (70, 100), (72, 100), (200, 90), (70, 100), (72, 100), (70, 100)]
    images = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    images.insert(2, None)
    set_threads(2)  # for two worker threads
    single_results = [proposals for image in images for proposals in propose(network, [image])]
    for single, batched in zip(single_results, propose(network, images, batch_size=3, workers=2), strict=True):
        np.testing.assert_allclose(batched.boxes, single.boxes, atol=1 / 8)
        np.testing.assert_allclose(batched.scores, single.scores, atol=1e-5)
        assert (np.diff(single.scores) <= 0).all()


@pytest.mark.parametrize("name", ["fpn", "refine"])
@pytest.mark.parametrize("weight", ["backbone.conv1.shift", "head.deltas.bias", "head.logits.bias"])
def test_outputs_that_are_not_finite_raise(name, weight):
    network = create_random_network(create_small_recipe(name))
    network.get_parameter(weight).data.fill_(torch.nan)
    with pytest.raises(RpnError, match="not finite"):
        propose(network, [np.zeros((64, 64, 3), np.uint8)])


@pytest.mark.parametrize("size", [(40, 30), (200, 150), (80, 60)])
def test_the_input_is_pillows_resize_normalised_and_padded_with_zeros(size):
    image = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    [images] = build_network_inputs(
        Recipe(), [crop_view(image, View((0, 0, 80, 60), size))], [size], (224, 160), CPU
    ).images
    resized = torchvision.transforms.functional.to_tensor(
        Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)
    )
    expected = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(resized)
    torch.testing.assert_close(images[:, : size[1], : size[0]], expected, atol=2.1 / 57, rtol=0)
    assert not images[:, size[1] :].any() and not images[:, :, size[0] :].any()


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_finite_weights_that_overflow_raise(name):
    network = create_random_network(create_small_recipe(name))
    for conv in ("conv1", "layer1.0.conv1", "layer2.0.conv1"):
        network.get_parameter(f"backbone.{conv}.scale").data.fill_(1e20)
    with pytest.raises(RpnError, match="outputs are not finite"):
        propose(network, [np.zeros((64, 64, 3), np.uint8)])


@pytest.mark.parametrize(("side", "expected_read_count"), [(100, 4), (3200, 1)])
def test_on_a_cpu_small_images_share_a_batch_and_large_photos_wait_for_none(side, expected_read_count, set_threads):
    set_threads(1)
    image, read_indices = np.zeros((side, side, 3), np.uint8), []
    readers = (read_indices.append(index) or (lambda: image) for index in range(9))
    next(Proposer(NetworkEngine(create_random_network(create_small_recipe("fpn")), CPU), workers=0).stream(readers))
    assert len(read_indices) == expected_read_count


class BrightestPixelEngine:
    """An engine without a network or a recipe, which sees each image in full and at its own size."""

    device, batch_size, max_concurrency, top_k, nms_iou = CPU, 2, 1, 10, 0.5

    def list_views(self, image_size):
        return [View((0, 0, *image_size), image_size)]

    def get_padded_size(self, view):
        return view.size

    def run_batch(self, crops):
        for crop in crops:
            y, x = divmod(int(crop.window[..., 0].argmax()), crop.window.shape[1])
            yield Candidates(torch.tensor([[x, y, x + 1.0, y + 1.0]]), torch.tensor([0.5]).log())


def test_any_engine_gets_batches_and_its_results_come_in_order():
    boxes = [[3, 4, 1, 1], [50, 7, 1, 1], [9, 2, 1, 1]]
    images = [draw_white_boxes(size, [box]) for size, box in zip([(20, 10), (60, 30), (20, 10)], boxes)]
    results = Proposer(BrightestPixelEngine()).stream(image.copy for image in images)
    assert [(result.boxes.tolist(), result.scores.tolist()) for result in results] == [([box], [0.5]) for box in boxes]
