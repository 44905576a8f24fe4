"""Anchor coverage of a dataset at the network's input scale, and recipe settings that would increase it.

Shapes: N boxes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rpn_cli.geometry.anchors import AnchorGrid, compute_best_iou
from rpn_cli.geometry.boxes import compute_area, get_centres, get_wh
from rpn_cli.geometry.views import compute_view_scales
from rpn_cli.recipe import Recipe

# Regression recovers a box from an anchor of about `MIN_ANCHOR_IOU`. Below `MIN_BOX_SIZE` pixels, an object spans too
# few cells.
MIN_ANCHOR_IOU, MIN_BOX_SIZE = 0.3, 12
MIN_COVERAGE = 0.9
_MIN_COVERAGE_GAIN = 0.03
_SUGGESTED_TILE_SIZE = 512
_MAX_BOXES = 10_000


class AnchorSuggestion(NamedTuple):
    settings: dict[str, Any]
    coverage: float


class BoxSample:
    """A sample of a dataset's boxes, as xyxy `[N, 4]`, with the sizes `[N, 2]` of their images."""

    def __init__(self, boxes: np.ndarray, image_sizes: np.ndarray) -> None:
        selected = np.random.default_rng(0).permutation(len(boxes))[:_MAX_BOXES]
        self.boxes = boxes[selected]
        self._sizes, self._size_indices = np.unique(image_sizes[selected], axis=0, return_inverse=True)

    def resize_boxes(self, recipe: Recipe) -> np.ndarray:
        """The boxes at the input scale. With tiles, that is the first scale at which a box spans at most `tile / 2`."""
        scales_by_size = [compute_view_scales(recipe, tuple(size)) for size in self._sizes.tolist()]
        scale_count = max(map(len, scales_by_size))
        padded_scales = np.array([scales + scales[-1:] * (scale_count - len(scales)) for scales in scales_by_size])
        scales = padded_scales[self._size_indices]
        too_large = get_wh(self.boxes).max(axis=1)[:, None] * scales[:, :-1] > recipe.tile / 2
        return self.boxes * np.take_along_axis(scales, too_large.sum(axis=1, keepdims=True), axis=1)

    def compute_coverage(self, recipe: Recipe) -> float:
        boxes = self.resize_boxes(recipe)
        extent = int(get_centres(boxes).max()) + 2 * max(recipe.strides)
        grid = AnchorGrid(replace(recipe, torchvision_anchors=False), (extent, extent))
        return float(
            np.mean((compute_best_iou(grid, boxes) >= MIN_ANCHOR_IOU) & (compute_area(boxes) >= MIN_BOX_SIZE**2))
        )

    def suggest_settings(self, recipe: Recipe) -> AnchorSuggestion | None:
        """If coverage is below `MIN_COVERAGE`, the cheapest settings whose coverage is close to the maximum."""
        current = self.compute_coverage(recipe)
        if current >= MIN_COVERAGE:
            return None
        options = [
            AnchorSuggestion(overrides, self.compute_coverage(replace(recipe, **overrides)))
            for overrides in self._generate_overrides(recipe)
        ]
        best = max(option.coverage for option in options)
        if best < current + _MIN_COVERAGE_GAIN:
            return None
        return next(option for option in options if option.coverage >= min(best - _MIN_COVERAGE_GAIN / 2, 0.97))

    def _generate_overrides(self, recipe: Recipe) -> Iterator[dict[str, Any]]:
        """Yield setting overrides by ascending cost: anchor sizes, anchor ratios, a larger `size`, then `tile`."""
        resize_options: list[dict[str, Any]] = [{}]
        if not recipe.tile:
            # Upscaling adds no detail, so `size` is limited to the native size or 800, whichever is larger.
            native_size = np.median(self._sizes.min(axis=1)[self._size_indices])
            resize_options += [
                {"size": size} for size in (800, 1024, 1280) if recipe.size < size <= max(native_size, 800)
            ]
            resize_options += [{"tile": _SUGGESTED_TILE_SIZE}] if native_size > recipe.size else []
        low, high = np.percentile(np.log2(get_wh(self.boxes)[:, 1] / get_wh(self.boxes)[:, 0]), [2, 98]).clip(-5, 5)
        ratio_count = 1 + int((high - low) / 1.5 + 0.99)  # at most 1.5 octaves apart
        ratios = tuple(float(f"{2**power:.2g}") for power in np.linspace(low, high, ratio_count))
        for resize_option in resize_options:
            smallest, largest = np.percentile(
                np.sqrt(compute_area(self.resize_boxes(replace(recipe, **resize_option)))), [5, 99]
            )
            first = float(np.clip(2 ** np.round(np.log2(smallest)), 12, 128))
            last = max(float(largest), first * 16)
            sizes = tuple(np.geomspace(first, last, len(recipe.anchor_sizes)).round().tolist())
            for anchors in ({}, {"anchor_sizes": sizes}, {"anchor_ratios": ratios}):
                yield resize_option | anchors
            yield resize_option | {"anchor_sizes": sizes, "anchor_ratios": ratios}
