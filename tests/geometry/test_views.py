import numpy as np
import pytest

from rpn_cli.geometry.views import compute_interior_mask, compute_max_view_size, list_inference_views
from rpn_cli.recipe import Recipe
from tests.support import sample_boxes


@pytest.mark.parametrize(
    ("image", "size"), [((640, 480), (1067, 800)), ((333, 1001), (443, 1333)), ((9000, 2), (1333, 1))]
)
def test_the_shorter_side_is_the_size_and_the_longer_is_capped(image, size):
    [view] = list_inference_views(Recipe(), image)
    assert view.size == size
    np.testing.assert_allclose(view.to_image(np.array([0, 0, *size])), [0, 0, *image])


@pytest.mark.parametrize("seed", range(30))
def test_every_object_is_interior_to_a_tile_and_no_truncated_one_is(seed):
    rng = np.random.default_rng(seed)
    image, recipe = tuple(rng.integers(100, 6000, 2).tolist()), Recipe(tile=int(rng.choice([256, 500, 800])))
    boxes = sample_boxes(rng, 400, image, smallest=8)
    best_scale = np.zeros(len(boxes))
    for view in list_inference_views(recipe, image):
        assert (np.array(view.size) <= compute_max_view_size(recipe, image)).all() and max(view.size) <= recipe.tile
        clipped = np.clip(boxes, view.window[:2] * 2, view.window[2:] * 2)
        interior = compute_interior_mask(view, image, clipped)
        assert (clipped == boxes)[interior].all()
        best_scale[interior] = np.maximum(best_scale[interior], view.scale[0])
    longer = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    assert (np.isclose(best_scale, 1) | (longer * best_scale > recipe.tile / 25)).all()
