"""Box conventions, and detecting near-proof that a file uses another one than it is read with.

There are two kinds of evidence, both from a sample of the images:
- Recall is near zero as read, and high under another box format, scale or id matching, beyond what chance explains.
- The boxes cannot be pixels of their images: they are within 0..1, or far outside.

Shapes: I images, O sampled objects, K top proposals of an object's image.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.formats.base import BoxConvention, InvalidFileError, ProposalFile, ProposalOptions
from rpn_cli.formats.image_matching import Matches, has_file_names, match_images
from rpn_cli.geometry.boxes import (
    BOX_FORMAT_DESCRIPTIONS,
    TO_XYWH,
    compute_iou,
    get_centres,
    get_wh,
    has_same_aspect_ratio,
    xywh_to_xyxy,
)
from rpn_cli.geometry.nms import apply_nms

MAX_IMAGES, MAX_OBJECTS = 32, 160
MIN_PROPOSALS, MAX_PROPOSALS = 100, 2000  # K is twice an image's object count, within these bounds
MAX_PAIRS = 40_000  # bounds O * K
MATCH_IOUS = (0.75, 0.9)
MIN_RECALL, MIN_RECALL_RATIO = 0.2, 5  # that an alternative must reach; the ratio is to the recall as read
MAX_P_VALUE = 1e-5
MIN_DISTINCT_BOXES = 50
ALTERNATIVE_FORMATS = ("xywh", "corners", "centres", "yxyx")
ALTERNATIVE_IDS = {"stems": "the stems of the file names", "positions": "indices into the list of images"}
FIXED_SCALES = ("pixels", "normalised", "shorter=800,longer=1333", "shorter=600,longer=1000")
ESTIMATED_SCALES = ("{}", "shorter={}", "longer={}", "letterbox={}", "{}x{}")
_NUMBER = r"(\d+\.?\d*|\.\d+)"


class ScaleAndPadding(NamedTuple):
    """A coordinate in the file is the coordinate in the labels' pixels, times `factors`, plus `padding`."""

    factors: np.ndarray  # [I, 2]
    padding: np.ndarray  # [I, 2]


def parse_scale(scale: str, sizes: np.ndarray) -> ScaleAndPadding:
    """Evaluate a `proposal_scale` for images whose labels have the `sizes` [I, 2]."""
    sizes = np.maximum(sizes, 1)
    shorter, longer = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    values = [float(value) for value in re.findall(_NUMBER, scale)]
    pattern = re.sub(_NUMBER, "N", scale.lower().replace(" ", ""))
    padding = np.zeros(sizes.shape)
    factors: float | np.ndarray
    match pattern if all(values) and np.isfinite(values).all() else None:
        case "pixels":
            factors = 1
        case "normalised" | "normalized":
            factors = 1 / sizes
        case "N":
            factors = values[0]
        case "NxN":
            factors = values / sizes
        case "shorter=N":
            factors = values[0] / shorter
        case "longer=N":
            factors = values[0] / longer
        case "shorter=N,longer=N":
            factors = np.minimum(values[0] / shorter, values[1] / longer)
        case "letterbox=N":
            factors = values[0] / longer
            padding = (values[0] - sizes * factors) / 2
        case _:
            raise RpnError(
                f"`proposal_scale` cannot be {scale!r}. It is one of: pixels, normalised, a factor such as 0.5, "
                "640x480, shorter=800, longer=1333, both of those, letterbox=640."
            )
    return ScaleAndPadding(np.ones(sizes.shape) * factors, padding)


def compute_scale_and_padding(dataset: Dataset, matches: Matches, scale: str | None) -> ScaleAndPadding:
    """For all images of `dataset`. Without a `scale`, the image sizes that the file declares decide."""
    if scale is not None:
        return parse_scale(scale, dataset.sizes)
    declared = np.zeros(dataset.sizes.shape)
    if sizes := {index: entry.size for index, entry in matches.items() if entry.size}:
        declared[list(sizes)] = list(sizes.values())
    is_declared = ((dataset.sizes > 0) & (declared > 0) & np.isfinite(declared)).all(axis=1, keepdims=True)
    factors = np.divide(declared, dataset.sizes, out=np.ones(declared.shape), where=is_declared)
    return ScaleAndPadding(factors, np.zeros(declared.shape))


def validate_aspect_ratios(source: Path | str, dataset: Dataset, matches: Matches) -> None:
    """Raise if an image size that the file declares is not a multiple of the size in the labels."""
    declared = dataset.sizes * compute_scale_and_padding(dataset, matches, None).factors
    if len(indices := np.flatnonzero(~has_same_aspect_ratio(declared.round(6), dataset.sizes))):
        declared_size, label_size = ("{:g}x{:g}".format(*sizes[indices[0]]) for sizes in (declared, dataset.sizes))
        raise RpnError(
            f"{source} declares another aspect ratio than {dataset.path} for {len(indices):,} of the images: "
            f"{dataset.describe_image(indices[0])} is {declared_size} there and {label_size} here. If they are other "
            "images, or rotated by EXIF, compute proposals for this dataset. If they were stretched, "
            f'give `proposal_scale="{declared_size}"`; '
            'if the declared sizes are wrong, `proposal_scale="pixels"`.'
        )


@np.errstate(all="ignore")
def detect_misreading(
    dataset: Dataset, file: ProposalFile, matches: Matches, current: BoxConvention, options: ProposalOptions
) -> str | None:
    """Describe near-proof that `current` or `matches` is wrong, with the options that read the file correctly."""
    if not (sample := _draw_sample(dataset, matches)):
        return None
    ious = sample.compute_best_ious(current)
    if current != file.convention and sample.is_proven(file.convention, ious):
        return f"its boxes fit {dataset.path} far better without `proposal_format` and `proposal_scale`"
    is_low = (ious >= MATCH_IOUS[0]).mean() <= 1 / MIN_RECALL_RATIO
    if is_low and not options.get("proposal_ids") and not has_file_names(dataset, file.entries):
        for matcher, description in ALTERNATIVE_IDS.items():
            with suppress(InvalidFileError):
                rematched = _draw_sample(dataset, match_images(dataset, file, matcher))
                if rematched and rematched.is_proven(current, ious):
                    return (
                        f"its image ids fit {dataset.path} far better as {description}. "
                        f'If that is what they are, give `proposal_ids="{matcher}"`; if not, `proposal_ids="ids"`'
                    )
    formats = [current.box_format, *(() if options.get("proposal_format") else ALTERNATIVE_FORMATS)]
    formats = [name for name in dict.fromkeys(formats) if sample.has_valid_sizes(name)]
    search_scales = bool(is_low) and options.get("proposal_scale") is None
    unchanged = f"or, to score them unchanged, {_format_options(current)}"
    for detect in sample.detect_by_recall, sample.detect_by_extent:
        if other := detect(current, formats, search_scales):
            description = (
                f"as {BOX_FORMAT_DESCRIPTIONS[other.box_format]}"
                if other.scale == current.scale
                else "at another scale"
            )
            return f"its boxes fit {dataset.path} far better {description}. Give {_format_options(other)}; {unchanged}"
    if search_scales and sample.is_large and sample.compute_outside_fraction(current, centres_only=True) > 2 / 3:
        return f"most of its boxes are outside their images. Give `proposal_scale`; {unchanged}"
    return None


@dataclass(frozen=True)
class _Sample:
    objects: np.ndarray  # [O, 4] xyxy
    sizes: np.ndarray  # [O, 2]: of each object's image
    declared_factors: np.ndarray  # [O, 2]: from the image sizes that the file declares
    image_rows: np.ndarray  # [O]: a row of `coordinates`
    coordinates: np.ndarray  # [images, K, 4]: as stored, padded with NaN
    _xyxy: dict[str, np.ndarray] = field(default_factory=dict)  # by box format

    @property
    def is_large(self) -> bool:
        """Whether there are enough distinct boxes for their positions to be evidence."""
        return len(set(map(bytes, self.coordinates.reshape(-1, 4)))) >= MIN_DISTINCT_BOXES

    def detect_by_recall(self, current: BoxConvention, formats: list[str], search_scales: bool) -> BoxConvention | None:
        scales = [current.scale, *(FIXED_SCALES if search_scales else ())]
        fixed = [BoxConvention(name, scale) for scale in scales for name in formats]
        estimated = [convention for name in formats if search_scales for convention in self._estimate_scales(name)]
        # A scale that was fitted to this sample must win by a margin.
        best = max(fixed + estimated, key=lambda c: self._compute_ar(c) * (1 if c in fixed else 0.95), default=current)
        return best if self.is_proven(best, self.compute_best_ious(current), best in estimated) else None

    def detect_by_extent(self, current: BoxConvention, formats: list[str], search_scales: bool) -> BoxConvention | None:
        """Find a convention with all boxes inside their images, if they are now subpixel or many cross the border."""
        boxes = self.coordinates[~np.isnan(self.coordinates[..., 0])]
        is_subpixel = (np.abs(boxes) < 1.5).all() and (boxes % 1).any()
        fallback = None
        if search_scales and is_subpixel and get_wh(self._scale_objects(current.scale)).max() > 2:
            current = fallback = current._replace(scale="normalised")
        elif self.compute_outside_fraction(current) <= 0.2 or not self.is_large:
            return None
        alternatives = (current._replace(box_format=name) for name in formats)
        inside = (other for other in alternatives if not self.compute_outside_fraction(other))
        return next((other for other in inside if self._compute_ar(other) > self._compute_ar(current) - 0.05), fallback)

    def is_proven(self, alternative: BoxConvention, current_ious: np.ndarray, is_estimated: bool = False) -> bool:
        """Whether recall under `alternative` is high, and unlikely by chance in a one-sided binomial test."""
        ious = self.compute_best_ious(alternative)
        for threshold in MATCH_IOUS:
            if (ious >= threshold).mean() < max(MIN_RECALL, MIN_RECALL_RATIO * (current_ious >= threshold).mean()):
                continue
            # A fixed camera repeats one object in every image, which is one trial. An estimated scale costs one.
            trials = apply_nms(self.objects / np.tile(self.sizes, 2), 0.5)
            n, hit_count = len(trials) - is_estimated, int((ious[trials] >= threshold).sum()) - is_estimated
            wh = get_wh(self.objects)
            xy = np.random.default_rng(0).random((4 * MAX_OBJECTS // len(wh), *wh.shape)) * (self.sizes - wh)
            displaced = self.compute_best_ious(alternative, np.concatenate([xy, xy + wh], axis=-1))[:, trials]
            p = ((displaced >= threshold).sum() + 1) / (displaced.size + 2)
            if sum(math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(max(hit_count, 0), n + 1)) < MAX_P_VALUE:
                return True
        return False

    def has_valid_sizes(self, box_format: str) -> bool:
        return not (TO_XYWH[box_format](self.coordinates)[..., 2:] < 0).any()

    def compute_outside_fraction(self, convention: BoxConvention, centres_only: bool = False) -> float:
        factors, padding = self._get_scale_and_padding(convention.scale)
        boxes = self._get_xyxy(convention.box_format) / np.tile(self.sizes * factors + 2 * padding, 2)[:, None]
        points = get_centres(boxes) if centres_only else boxes
        return float((np.abs(points - 0.5) > 0.52).any(axis=-1).sum() / max(1, np.isfinite(boxes[..., 0]).sum()))

    def _estimate_scales(self, box_format: str) -> Iterator[BoxConvention]:
        """Scale each object onto each proposal's far corner, and take the mode of the scales at which they match."""
        proposals = self._get_xyxy(box_format)
        for template in ESTIMATED_SCALES:
            unit_scale = template.format(1, 1)
            objects = self._scale_objects(unit_scale)[:, None]
            if template.count("{}") == 2:
                scales = proposals[..., 2:] / objects[..., 2:]
            else:
                scales = (proposals[..., 2:3] + proposals[..., 3:]) / (objects[..., 2:3] + objects[..., 3:])
            # Matching boxes have similar widths, which is cheaper to test than the IoU.
            width_ratios = scales[..., 0] * get_wh(objects)[..., 0] / (proposals[..., 2] - proposals[..., 0])
            rows, ranks = np.nonzero((width_ratios >= MATCH_IOUS[0]) & (width_ratios * MATCH_IOUS[0] <= 1))
            scales = scales[rows, ranks].astype(np.float64)
            scaled = objects[rows, 0] * np.tile(scales, 4 // scales.shape[1])
            is_match = compute_iou(scaled, proposals[rows, ranks]) >= MATCH_IOUS[0]
            ratios = scales * (parse_scale(unit_scale, self.sizes).factors / self.declared_factors)[rows]
            is_match &= np.abs(np.log(ratios)).max(axis=-1) > 0.1  # a ratio near 1 could just offset a model's bias
            if len(votes := scales[is_match]):
                cells = np.rint(np.log(votes) / 0.03).astype(np.int64)
                _, first, counts = np.unique(
                    cells @ [1, 1 << 16][: cells.shape[1]], return_index=True, return_counts=True
                )
                values = np.median(votes[(np.abs(cells - cells[first[counts.argmax()]]) <= 1).all(axis=1)], axis=0)
                yield BoxConvention(box_format, template.format(*map(_round_scale, values)))

    def _compute_ar(self, convention: BoxConvention) -> float:
        """Average recall over IoU 0.5 to 1, without one-to-one matching."""
        return float((2 * self.compute_best_ious(convention) - 1).clip(0).mean())

    def compute_best_ious(self, convention: BoxConvention, objects: np.ndarray | None = None) -> np.ndarray:
        """[..., O]: the highest IoU of any proposal with each of `objects` [..., O, 4]."""
        scaled = self._scale_objects(convention.scale, objects)[..., None, :]
        return np.fmax.reduce(compute_iou(scaled, self._get_xyxy(convention.box_format)), axis=-1, initial=0)

    def _get_xyxy(self, box_format: str) -> np.ndarray:
        """[O, K, 4] float32, with each coordinate contiguous for speed."""
        if box_format not in self._xyxy:
            xyxy = xywh_to_xyxy(TO_XYWH[box_format](self.coordinates))
            self._xyxy[box_format] = np.asfortranarray(xyxy.astype(np.float32)[self.image_rows])
        return self._xyxy[box_format]

    def _scale_objects(self, scale: str | None, objects: np.ndarray | None = None) -> np.ndarray:
        factors, padding = self._get_scale_and_padding(scale)
        scaled = (self.objects if objects is None else objects) * np.tile(factors, 2) + np.tile(padding, 2)
        return scaled.astype(np.float32, order="F")

    def _get_scale_and_padding(self, scale: str | None) -> tuple[np.ndarray, np.ndarray]:
        return parse_scale(scale, self.sizes) if scale else (self.declared_factors, np.zeros(self.sizes.shape))


def _draw_sample(dataset: Dataset, matches: Matches) -> _Sample | None:
    """Sample evenly from the matched images that have objects."""
    is_usable = (dataset.sum_per_image(~dataset.crowd) > 0) & dataset.sizes.all(axis=1)
    indices = np.fromiter(matches, np.int64, len(matches))
    if not len(indices := _take_evenly(indices[is_usable[indices]], MAX_IMAGES)):
        return None
    sampled = {index: matches[index] for index in indices.tolist()}
    rows = [dataset.offsets[index] + np.flatnonzero(~dataset.crowd[dataset.get_box_slice(index)]) for index in sampled]
    top_k = int(np.clip(2 * max(map(len, rows)), MIN_PROPOSALS, MAX_PROPOSALS))
    boxes = [entry.sort_by_score()[0][:top_k] for entry in sampled.values()]
    coordinates = np.full((len(boxes), max(1, *map(len, boxes)), 4), np.nan)
    for row, image_boxes in zip(coordinates, boxes):
        row[: len(image_boxes)] = image_boxes
    objects_per_image = max(1, min(MAX_OBJECTS, MAX_PAIRS // coordinates.shape[1]) // len(indices))
    rows = [_take_evenly(image_rows, objects_per_image) for image_rows in rows]
    image_rows = np.repeat(np.arange(len(indices)), list(map(len, rows)))
    factors = compute_scale_and_padding(dataset, sampled, None).factors
    objects = xywh_to_xyxy(dataset.boxes[np.concatenate(rows)])
    return _Sample(objects, dataset.sizes[indices[image_rows]], factors[indices[image_rows]], image_rows, coordinates)


def _format_options(convention: BoxConvention) -> str:
    return f'`proposal_format="{convention.box_format}"` and `proposal_scale="{convention.scale or "pixels"}"`'


def _take_evenly(items: np.ndarray, count: int) -> np.ndarray:
    return items if len(items) <= count else items[np.linspace(0, len(items) - 1, count, dtype=int)]


def _round_scale(value: float) -> str:
    """Prefer a multiple of 32, then few significant digits, within 1.5%."""
    candidates = (round(value / 32) * 32, *(float(f"{value:.{digits}g}") for digits in (1, 2, 3)))
    return np.format_float_positional(next(c for c in candidates if abs(c - value) <= 0.015 * value), trim="-")
