"""Each box's closest anchors are its positives. The second stage's labels depend on the predicted boxes, so the
loader prepares only its random draws.

Shapes: S samples.
"""

from functools import partial

import numpy as np

from rpn_cli.geometry.anchors import AnchorGrid, find_closest_anchors
from rpn_cli.geometry.boxes import get_centres, get_wh
from rpn_cli.geometry.targets import (
    AnchorTargets,
    ImageTargets,
    build_anchor_targets,
    pad_boxes,
    sample_negatives,
    select_positives,
)
from rpn_cli.recipe import Recipe

POOL_SIZE = 2000  # the top first-stage boxes, from which most second-stage training boxes are sampled
_POSITIVES_PER_BOX = 12
_JITTERED_FRACTION = 3 / 16
_JITTERED_PER_OBJECT = 4
_CENTRE_STD, _LOG_SIZE_STD = 0.12, 0.2  # standard deviations of the jitter


def build_refine_targets(
    recipe: Recipe, grid: AnchorGrid, image_targets: ImageTargets, rng: np.random.Generator
) -> AnchorTargets:
    return _build_first_stage_targets(recipe, grid, image_targets, rng) | {
        "ranks": np.resize(rng.permutation(min(POOL_SIZE, len(grid))), recipe.samples),  # [S]: indices into the pool
        # [S, 4]: the last rows are jittered objects, which replace the samples from the pool
        "jittered": pad_boxes(_jitter_boxes(image_targets.boxes, recipe.samples, rng), recipe.samples)[::-1],
        "background_weights": np.array(recipe.background_weights),  # [2]: they change within a run
    }


def _build_first_stage_targets(
    recipe: Recipe, grid: AnchorGrid, image_targets: ImageTargets, rng: np.random.Generator
) -> AnchorTargets:
    boxes = image_targets.boxes[rng.permutation(len(image_targets.boxes))]
    closest, near = find_closest_anchors(grid, boxes, _POSITIVES_PER_BOX, recipe.negative_iou)
    # Every box's best anchor comes before any box's second best, so that positives are spread evenly.
    rank, box_indices = np.nonzero(closest.T >= 0)
    matched_anchors = closest[box_indices, rank]
    selected = select_positives(recipe, grid, image_targets, matched_anchors)
    draw_indices = partial(_draw_anchor_indices, grid, rng)
    negatives = sample_negatives(recipe, grid, image_targets, near, recipe.samples - len(selected), draw_indices)
    return build_anchor_targets(recipe, grid, matched_anchors[selected], boxes[box_indices[selected]], negatives)


def _draw_anchor_indices(grid: AnchorGrid, rng: np.random.Generator, count: int) -> np.ndarray:
    """Uniform sampling rarely hits coarse levels, so every second sample draws a level with weight `0.5**level`."""
    anchor_indices = rng.choice(len(grid), count, replace=False)
    if count < len(grid):
        level_weights = 0.5 ** np.arange(len(grid.strides))
        level = rng.choice(len(level_weights), len(anchor_indices[::2]), p=level_weights / level_weights.sum())
        anchor_indices[::2] = rng.integers(grid.starts[level], grid.starts[level + 1])
    return anchor_indices


def _jitter_boxes(objects: np.ndarray, samples: int, rng: np.random.Generator) -> np.ndarray:
    selected = np.tile(rng.permutation(objects), (_JITTERED_PER_OBJECT, 1))[: int(samples * _JITTERED_FRACTION)]
    centre = get_centres(selected) + get_wh(selected) * rng.normal(0, _CENTRE_STD, (len(selected), 2))
    half_wh = get_wh(selected) * np.exp(rng.normal(0, _LOG_SIZE_STD, (len(selected), 2))) / 2
    return np.concatenate([centre - half_wh, centre + half_wh], axis=1)
