"""Convert any reader's values to valid xywh boxes in pixels, and detect labels in another box convention."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from rpn_cli.data.annotations import Annotations
from rpn_cli.data.dataset import Dataset, keep_boxes
from rpn_cli.data.findings import Findings
from rpn_cli.geometry.boxes import BOX_FORMAT_DESCRIPTIONS, TO_XYWH

MAX_BOXES_PER_IMAGE = 100_000
# A valid box may overrun the image by a pixel plus a fraction of its own side, up to a fraction of the image's.
BOX_TOLERANCE, IMAGE_TOLERANCE = 0.1, 0.02
CENTRED_OVERRUN = 0.3  # of the box's side
MIN_MISFIT_RATIO = 20  # an alternative must have this many times fewer misfits
# xyxy comes first, as the stricter test: few true sizes are larger than their x and y.
ALTERNATIVES = ("corners", "xywh", "centres")


@np.errstate(over="ignore", invalid="ignore")
def clean_boxes(annotations: Annotations, sizes: np.ndarray, mask: np.ndarray, findings: Findings) -> Dataset:
    """The usable boxes in `mask` [N], moved from the declared sizes to `sizes` [I, 2]."""
    dataset = annotations.dataset
    image_indices = dataset.get_image_indices()

    def describe(row: int) -> str:
        return f"{annotations.describe_box(row)}: [{', '.join(f'{value:g}' for value in dataset.boxes[row])}]"

    declared = np.where(dataset.sizes > 0, dataset.sizes, sizes)[image_indices]
    if annotations.is_format_assumed:
        validate_box_convention(
            dataset.boxes, annotations.box_format, declared, annotations.outlines, describe, findings
        )
    boxes = convert_to_xywh(dataset.boxes, annotations.box_format, np.maximum(declared, 1))
    if annotations.rotations is not None:
        boxes = get_rotated_bounding_boxes(boxes, annotations.rotations)
        rotated = np.flatnonzero(mask & (annotations.rotations != 0))
        findings.add("box-rotated", "Replaced {boxes} with a rotation by their bounding box.", rotated, describe)

    scales = np.divide(sizes, dataset.sizes, out=np.ones(sizes.shape), where=dataset.sizes > 0)[image_indices]
    boxes = boxes * np.tile(scales, 2)
    starts, extents = boxes[:, :2], boxes[:, 2:]
    box_areas = extents.prod(axis=1)
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(box_areas)
    has_area = finite & (extents > 0).all(axis=1)
    inside = has_area & ((starts < get_image_bounds(sizes)[image_indices]) & (starts + extents > 0)).all(axis=1)
    for kind, message, is_invalid in (
        ("box-malformed", "Dropped {boxes} without four finite numbers, or with an invalid flag.", ~finite),
        ("box-without-area", "Dropped {boxes} with a width or height of zero or less.", finite & ~has_area),
        ("box-outside-image", "Dropped {boxes} lying entirely outside the image.", has_area & ~inside),
    ):
        findings.add(kind, message, np.flatnonzero(is_invalid & mask), describe)

    has_declared_area = np.isfinite(dataset.areas) & (dataset.areas >= 0)
    areas = np.where(has_declared_area, dataset.areas * scales.prod(axis=1), box_areas)
    dropped = dataset.dropped + int((mask & ~inside).sum())
    dataset_in_frame = replace(dataset, sizes=sizes, boxes=boxes, areas=areas, dropped=dropped)
    cleaned = keep_boxes(dataset_in_frame, mask & inside)
    findings.add(
        "too-many-boxes",
        f"Found {{images}} past the limit of {MAX_BOXES_PER_IMAGE:,} boxes each. Cut such images into tiles.",
        np.flatnonzero(np.diff(cleaned.offsets) > MAX_BOXES_PER_IMAGE),
        dataset.describe_image,
        fatal=True,
    )
    return cleaned


@np.errstate(over="ignore", invalid="ignore")
def report_suspicious_boxes(annotations: Annotations, mask: np.ndarray, findings: Findings) -> None:
    """Report valid boxes that are probably labelling errors."""
    dataset = annotations.dataset
    image_indices = dataset.get_image_indices()
    rows = np.flatnonzero(mask & np.isfinite(dataset.boxes).all(axis=1))
    rotations = np.zeros(len(image_indices)) if annotations.rotations is None else annotations.rotations
    _, first_rows = np.unique(
        np.column_stack([image_indices, dataset.boxes, rotations])[rows], axis=0, return_index=True
    )
    message = "Kept {boxes} repeating another on the same image. A proposal finds only one of the two."
    findings.add("box-repeated", message, np.delete(rows, first_rows), annotations.describe_box)

    if annotations.outlines is not None:
        boxes = convert_to_xywh(dataset.boxes, annotations.box_format, dataset.sizes[image_indices])
        rows = np.flatnonzero(mask & ~dataset.crowd & contradicts_outline(boxes, annotations.outlines))
        message = "Kept {boxes} lying far from the polygon or mask of the same annotation."
        findings.add("box-contradicts-polygon", message, rows, annotations.describe_box)


def convert_to_xywh(values: np.ndarray, box_format: str, sizes: np.ndarray) -> np.ndarray:
    """[N, 4] in pixels. `sizes` [N, 2] are those of the boxes' images."""
    if not box_format.startswith("normalised"):
        return TO_XYWH[box_format](values)
    return TO_XYWH[box_format.partition("-")[2] or "xywh"](values * np.tile(sizes, 2))


def get_image_bounds(sizes: np.ndarray) -> np.ndarray:
    """Infinite for an image of unknown size."""
    return np.where(sizes > 0, sizes, np.inf)


def get_rotated_bounding_boxes(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The axis-aligned xywh boxes around xywh boxes that are rotated about their centres."""
    is_rotated = (degrees != 0) & (boxes[:, 2:] > 0).all(axis=1)
    angles = np.radians(degrees[is_rotated, None])
    cosines, sines = np.abs(np.cos(angles)).round(15), np.abs(np.sin(angles)).round(15)  # right angles stay exact
    starts, extents = boxes[is_rotated, :2], boxes[is_rotated, 2:]
    spans = extents * cosines + extents[:, ::-1] * sines
    boxes = boxes.copy()
    boxes[is_rotated] = np.hstack([starts + (extents - spans) / 2, spans])
    return boxes


def contradicts_outline(boxes: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """[N]: an edge of the box lies far from that of its outline. False where there is no outline."""
    start_gaps = boxes[:, :2] - outlines[:, :2]
    end_gaps = start_gaps + boxes[:, 2:] - outlines[:, 2:]
    return (np.maximum(np.abs(start_gaps), np.abs(end_gaps)) > 2 + 0.25 * outlines[:, 2:]).any(axis=1)


def validate_box_convention(
    values: np.ndarray,
    assumed: str,
    sizes: np.ndarray,
    outlines: np.ndarray | None,
    describe: Callable[[int], str],
    findings: Findings,
) -> None:
    """Add a fatal finding if `values` fit another box format far better than `assumed`.

    `sizes` [N, 2] are those of the boxes' images, or zeros.
    """
    is_normalised, bounds = assumed.startswith("normalised"), get_image_bounds(sizes)
    is_valid = np.isfinite(values).all(axis=1) & (values[:, 2:] > 0).all(axis=1)
    rows = np.flatnonzero(is_valid & np.isfinite(bounds).all(axis=1) if is_normalised else is_valid)
    if not len(rows):
        return None
    values, bounds = values[rows], bounds[rows]
    fractions = (np.abs(values) <= 1.5).all(axis=1)
    if not is_normalised and fractions.mean() >= 0.9:
        message = (
            'Found {boxes} with all values within 0..1, which looks normalised. Pass `box_format="normalised"` for '
            'x, y, width, height, `box_format="normalised-centres"` or `box_format="normalised-corners"`.'
        )
        return findings.add("boxes-normalised", message, rows[fractions], describe, fatal=True)

    formats = {name: f"normalised-{name}".removesuffix("-xywh") if is_normalised else name for name in ALTERNATIVES}
    current = next(name for name in formats if formats[name] == assumed)

    @cache
    def find_overruns(name: str) -> np.ndarray:
        return _overruns_image(convert_to_xywh(values, formats[name], bounds), bounds)

    @cache
    def find_contradictions(name: str) -> np.ndarray:
        assert outlines is not None
        return contradicts_outline(convert_to_xywh(values, formats[name], bounds), outlines[rows])

    find_misfits, symptom = find_overruns, "that do not fit their image"
    count, fraction = find_misfits(current).sum(), find_misfits(current).mean()
    is_suspect = (count >= 3 and fraction >= 0.05) or (count >= 20 and fraction >= 0.005)
    if outlines is not None and (outlined := np.isfinite(outlines[rows, 0]).sum()):
        if find_contradictions(current).sum() > outlined / 2:
            find_misfits, symptom, is_suspect = find_contradictions, "that contradict their outlines", True
        elif outlined >= min(len(rows), 20):
            return None  # the outlines confirm the assumed format
    if not is_suspect:
        return None

    misfit_rows = rows[find_misfits(current)]
    alternative = next(
        (name for name in ALTERNATIVES if find_misfits(name).sum() * MIN_MISFIT_RATIO <= len(misfit_rows)), None
    )
    if {alternative, current} == {"centres", "xywh"} and find_misfits is find_overruns:
        # With centre and corner mixed up, an object at the edge overruns by half its side. Less is imprecision.
        starts, extents = np.hsplit(convert_to_xywh(values, assumed, bounds), 2)
        excess = starts + extents - bounds if alternative == "centres" else -starts
        alternative = alternative if (excess / extents).max() > CENTRED_OVERRUN else None
    if alternative:
        message = (
            f"Found {{boxes}} {symptom}, in labels whose boxes fit as {BOX_FORMAT_DESCRIPTIONS[alternative]}. "
            f'Pass `box_format="{formats[alternative]}"`, or `box_format="{assumed}"` if they are right as they are.'
        )
        return findings.add(f"boxes-are-{alternative}", message, misfit_rows, describe, fatal=True)
    return findings.add(
        "boxes-misfit", f"Kept {{boxes}} {symptom}. No other convention fits them.", misfit_rows, describe
    )


def _overruns_image(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    starts, extents = boxes[:, :2], boxes[:, 2:]
    tolerance = np.minimum(1 + BOX_TOLERANCE * extents, IMAGE_TOLERANCE * bounds)
    return ((extents <= 0) | (starts < -tolerance) | (starts + extents > bounds + tolerance)).any(axis=1)
