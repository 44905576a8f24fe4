"""Reading one COCO annotation file into flat arrays, with the crowds, areas and rotations that tools vary in."""

import gc
import json
import math
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rpn_cli.data import fields
from rpn_cli.data.annotations import DEFAULT_CATEGORY, Annotations, ReadRequest
from rpn_cli.data.cleaning import convert_to_xywh
from rpn_cli.data.dataset import Dataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.paths import read_bytes, read_text
from rpn_cli.errors import RpnError

Record = dict[str, Any]
OUTLINE_SAMPLE = 200
NO_OUTLINE = (math.nan,) * 5
BoxDescriber = Callable[[int], str]
MIN_AGREEMENT = 0.9
MAX_CROWD_FRACTION = 0.8
SMALL_AREA = 32**2  # below it, an invalid area would change no size bin


def read_file(path: str, request: ReadRequest, findings: Findings) -> tuple[Annotations, list[str]]:
    """The annotations, without image locations and splits; and all file names, regardless of `limit`."""
    document = parse_document(path, math.inf if request.is_check else OUTLINE_SAMPLE)
    images, annotations = _get_records(document, "images", path), _get_records(document, "annotations", path)
    if not images:
        raise RpnError(f'{path} lists no images. A COCO annotation file has the lists "images" and "annotations".')
    ids, names = parse_image_ids(images, path), [fields.get_file_name(image) for image in images]
    index_by_id: dict[str | None, int] = {str(identifier): index for index, identifier in enumerate(ids)}
    image_indices = np.array(
        [index_by_id.get(fields.parse_id_text(record.get("image_id")), -1) for record in annotations], np.int64
    )
    annotation_ids = np.array([fields.parse_id_text(record.get("id")) for record in annotations], object)
    orphans = [annotations[row] for row in np.flatnonzero(image_indices < 0)]
    message = "Dropped {boxes} whose image_id is not among the images."
    findings.add("box-without-image", message, orphans, _describe_orphan)

    def describe_box(position: int) -> str:
        image_index, identifier = image_indices[position], annotation_ids[position]
        parts = [f"{names[image_index]} (image {ids[image_index]})".lstrip()] if image_index >= 0 else []
        return ", ".join(parts + ([] if identifier is None else [f"annotation {identifier}"]))

    # Columns are read in the file's order and sorted afterwards: random access is several times slower.
    # Their interpretation depends on the full file, so that `limit` does not change it.
    boxes = np.fromiter(
        (fields.parse_box(record.get("bbox")) for record in annotations), (np.float64, 4), len(image_indices)
    )
    outlines = np.fromiter(
        (record.get("outline", NO_OUTLINE) for record in annotations), (np.float64, 5), len(image_indices)
    )
    crowd, has_invalid_flag = _parse_crowd_flags(annotations, request.crowds, describe_box, findings)
    areas = _parse_areas(annotations, boxes, outlines[:, 4], crowd, request.box_format, describe_box, findings)
    rotations = _parse_rotations(annotations, boxes, outlines[:, :4])
    boxes[has_invalid_flag] = np.nan  # neither an object nor a crowd, so unusable
    listed = _get_records(document, "categories", path)
    categories, category_ids, category_names = _parse_categories(listed, annotations)

    count = len(images[: request.limit])
    rows = np.flatnonzero((image_indices >= 0) & (image_indices < count))
    rows = rows[np.argsort(image_indices[rows], kind="stable")]
    _report_annotation_ids(annotation_ids[rows], lambda row: describe_box(rows[row]), findings)
    dataset = Dataset(
        path=Path(path),
        image_ids=np.array([str(identifier) for identifier in ids[:count]]),
        id_is_number=np.array([isinstance(identifier, int) for identifier in ids[:count]]),
        file_names=np.array(names[:count]),
        sizes=np.array(
            [fields.parse_size(image.get("width"), image.get("height")) for image in images[:count]], np.int64
        ),
        offsets=np.searchsorted(image_indices[rows], np.arange(count + 1)).astype(np.int64),
        boxes=boxes[rows],
        areas=areas[rows],
        crowd=crowd[rows],
        categories=categories[rows],
        category_ids=category_ids,
        category_names=category_names,
        dropped=len(orphans),
        category_frequencies=_parse_frequencies(listed, category_ids),
        label_files=np.array([os.fsencode(path)]),
        usually_upright=info.get("usually_upright") if isinstance(info := document.get("info"), dict) else None,
    )

    result = Annotations(
        dataset,
        lambda row: describe_box(rows[row]),
        lambda _: [],
        [],
        request.box_format or "xywh",
        is_format_assumed=not request.box_format,
        rotations=rotations[rows],
        outlines=outlines[rows, :4],
    )
    return result, names


class _ImageList(msgspec.Struct):
    images: list[Record]


def read_images(path: str) -> list[Record]:
    """Only "images": skipping the annotations takes a twentieth of the time of parsing them."""
    try:
        return msgspec.json.Decoder(_ImageList, float_hook=str.encode).decode(read_bytes(path)).images
    except (ValueError, RecursionError):  # msgspec also rejects NaN and a byte-order mark
        return _get_records(parse_document(path), "images", path)


def _describe_orphan(record: Record) -> str:
    return f"annotation {fields.parse_id(record.get('id'))} (image_id {fields.parse_id(record.get('image_id'))!r})"


def parse_document(path: str, outline_count: float = 0) -> Record:
    def reduce_segmentation(record: Record) -> Record:
        """Replace the segmentation, which dominates memory, by its box and area if those are needed."""
        nonlocal outline_count
        record.pop("outline", None)
        if not (segmentation := record.pop("segmentation", None)):
            return record
        record["is_mask"] = type(segmentation) is dict
        if outline_count > 0 or not record.get("bbox") or _parse_rotation(record):
            outline_count -= 1
            if outline := fields.parse_outline(segmentation):
                record["outline"] = outline
                record["bbox"] = record.get("bbox") or list(outline[:4])
        return record

    was_collecting = gc.isenabled()
    gc.disable()  # JSON has no cycles, and the collector would repeatedly traverse millions of new objects
    try:
        # Nearly all floats are unused polygon coordinates. Leaving them as bytes halves the time.
        document = json.loads(read_text(path), object_hook=reduce_segmentation, parse_float=str.encode)
    except (ValueError, RecursionError) as error:
        raise RpnError(f"{path} is not valid JSON: {error}.") from error
    finally:
        if was_collecting:
            gc.enable()
    if isinstance(document, list):
        raise RpnError(f'{path} holds a list, as results files do. An annotation file is an object with "images".')
    if not isinstance(document, dict):
        raise RpnError(f'{path} is not a COCO annotation file, which is an object with "images" and "annotations".')
    return document


def _get_records(document: Record, key: str, path: str) -> list[Record]:
    records = document.get(key) or []
    if not isinstance(records, list):
        raise RpnError(f'{path}: "{key}" must be a list.')
    for position, record in enumerate(records):
        if not isinstance(record, dict):
            raise RpnError(f"{path}: {key}[{position}] must be an object, in braces.")
    return records


def parse_image_ids(images: list[Record], path: str) -> list[int | str]:
    parsed = [fields.parse_id(image.get("id")) for image in images]
    ids = [identifier for identifier in parsed if identifier is not None]
    if len(ids) < len(parsed):
        position = parsed.index(None)
        raise RpnError(f"{path}: images[{position}] ({fields.get_file_name(images[position])!r}) has no usable id.")
    [(text, count)] = Counter(map(str, ids)).most_common(1) or [("", 0)]
    if count > 1:
        names = [fields.get_file_name(image) for image, identifier in zip(images, ids) if str(identifier) == text]
        raise RpnError(f"{path}: {names[0]!r} and {names[1]!r} share the image id {text!r}. Image ids must be unique.")
    return ids


def _parse_categories(
    records: list[Record], annotations: list[Record]
) -> tuple[np.ndarray, tuple[int | str, ...], tuple[str, ...]]:
    """Each box's category index, and the categories' ids and names. An unlisted category is named after its id."""
    known: dict[str, tuple[int | str, str]] = {}
    used = [fields.parse_id(record.get("category_id")) for record in annotations]
    distinct = dict.fromkeys(used)
    listed = [(fields.parse_id(record.get("id")), fields.parse_id(record.get("name"))) for record in records]
    for identifier, name in [*listed, *distinct.items()]:
        if identifier is not None:
            known.setdefault(str(identifier), (identifier, str(identifier if name is None else name)))
    # A box without a category belongs to the file's only category, or else to a new one.
    if not known or (None in distinct and len(known) > 1):
        unused = next(number for number in range(1, len(known) + 2) if str(number) not in known)
        known[str(unused)] = (unused, DEFAULT_CATEGORY)
    default = next(reversed(known))
    ids, names = zip(*sorted(known.values(), key=lambda entry: (isinstance(entry[0], str), entry[0])))
    index_by_id = {str(identifier): index for index, identifier in enumerate(ids)}
    indices = {identifier: index_by_id[default if identifier is None else str(identifier)] for identifier in distinct}
    return np.array([indices[identifier] for identifier in used], np.int64), ids, names


def _parse_frequencies(listed: list[Record], category_ids: tuple[int | str, ...]) -> tuple[str, ...]:
    declared = {
        fields.parse_id_text(record.get("id")): str(record["frequency"]) for record in listed if "frequency" in record
    }
    return tuple(declared.get(str(identifier), "") for identifier in category_ids) if declared else ()


def _report_annotation_ids(ids: np.ndarray, describe: Callable[[int], str], findings: Findings) -> None:
    counts = Counter(ids.tolist())
    del counts[None]
    findings.add(
        "repeated-annotation-id",
        "Kept {boxes} sharing annotation ids. pycocotools sees one box for each id, so its recall will differ.",
        [row for row, identifier in enumerate(ids) if counts[identifier] > 1] if len(counts) < counts.total() else [],
        describe,
    )
    message = "Kept {boxes} with annotation id 0. pycocotools counts that id as missed, so its recall will be lower."
    findings.add("annotation-id-zero", message, np.flatnonzero(ids == "0"), describe)


def _get_attribute(record: Record, key: str) -> Any:
    """CVAT stores non-standard fields under "attributes"."""
    attributes = record.get("attributes")
    return record.get(key) or (attributes.get(key) if type(attributes) is dict else None)


def _parse_rotation(record: Record) -> float:
    degrees = _get_attribute(record, "rotation")
    return fields.parse_number(degrees) % 360 if degrees else 0.0


def _parse_rotations(annotations: list[Record], boxes: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """[N] degrees. A rotated box with a segmentation is replaced in place by that one's bounding box."""
    degrees = np.nan_to_num(np.fromiter(map(_parse_rotation, annotations), np.float64, len(annotations)))
    outlined = (degrees != 0) & np.isfinite(outlines[:, 0])
    boxes[outlined] = outlines[outlined]
    return np.where(outlined, 0, degrees)


def _parse_crowd_flags(
    annotations: list[Record], meaning: str | None, describe_box: BoxDescriber, findings: Findings
) -> tuple[np.ndarray, np.ndarray]:
    """[N] each: whether a box is a crowd or to be ignored, and whether one of its flags is invalid."""
    marked = _parse_flags([record.get("iscrowd") for record in annotations])
    ignored = _parse_flags([_get_attribute(record, "ignore") for record in annotations])
    if meaning == "objects":
        marked[:] = 0
    crowds = np.flatnonzero((marked == 1) & (ignored == 0))
    # CVAT, identified by "attributes", marks every mask as a crowd. One in a hundred of COCO's boxes is one.
    cvat_mask_count = sum(bool(annotations[row].get("is_mask") and "attributes" in annotations[row]) for row in crowds)
    outlined = sum("is_mask" in annotations[row] for row in crowds)
    is_majority = len(crowds) >= 3 and (outlined > len(marked) / 2 or len(crowds) >= MAX_CROWD_FRACTION * len(marked))
    if meaning is None and (is_majority or cvat_mask_count > len(marked) / 10):
        message = (
            f"Found {{boxes}} of {len(marked):,} marked as crowds, as some tools mark every mask. Crowds are neither "
            'trained on nor scored. Pass `crowds="objects"` if they are single objects, or `crowds="regions"`.'
        )
        findings.add("boxes-all-crowds", message, crowds, describe_box, fatal=True)
    message = "Treated {boxes} marked to be ignored like crowd regions."
    findings.add("box-ignored", message, np.flatnonzero((marked == 0) & (ignored == 1)), describe_box)
    return (marked == 1) | (ignored == 1), (marked < 0) | (ignored < 0)


def _parse_flags(values: list[Any]) -> np.ndarray:
    """1 for true, 0 for false, and -1 for an invalid value."""
    flags = (fields.parse_flag(value) if value else False for value in values)
    return np.fromiter((-1 if flag is None else flag for flag in flags), np.int8, len(values))


@np.errstate(all="ignore")
def _parse_areas(
    annotations: list[Record],
    raw_boxes: np.ndarray,
    outline_areas: np.ndarray,
    crowd: np.ndarray,
    box_format: str | None,
    describe_box: BoxDescriber,
    findings: Findings,
) -> np.ndarray:
    """[N]: the declared areas, and NaN where there is none or it cannot be the object's, in pixels."""
    areas = np.array([fields.parse_number(record.get("area")) for record in annotations], np.float64)
    if box_format and box_format.startswith("normalised"):
        return np.where(areas > 1, areas, np.nan)
    box_areas = convert_to_xywh(raw_boxes, box_format or "xywh", np.ones((len(areas), 2)))[:, 2:].prod(axis=1)
    is_comparable = ~crowd & np.isfinite(areas) & (areas >= 0) & np.isfinite(box_areas) & (box_areas > 0)
    if box_format is None:
        xyxy_areas = (raw_boxes[:, 2:] - raw_boxes[:, :2]).clip(0).prod(axis=1)
        fits_xyxy, fits_xywh = (np.isclose(areas, candidate, 0.01) for candidate in (xyxy_areas, box_areas))
        evidence = is_comparable & (areas > 1) & ~fits_xywh
        if evidence.sum() >= max(3, is_comparable.sum() / 2) and fits_xyxy[evidence].mean() >= MIN_AGREEMENT:
            message = 'Found {boxes} whose area fits corners (x1, y1, x2, y2). Pass `box_format="corners"`.'
            findings.add("boxes-are-corners", message, np.flatnonzero(evidence & fits_xyxy), describe_box, fatal=True)
    is_invalid = is_comparable & (areas <= 1) & (box_areas > SMALL_AREA)
    rest = is_comparable & ~is_invalid
    if rest.any() and _are_invalid(areas[rest], box_areas[rest], outline_areas[rest]):
        is_invalid = is_comparable
    message = (
        "Took width x height as the area of {boxes}, whose declared area is a placeholder or not in the boxes' pixels."
    )
    findings.add(
        "area-replaced", message, np.flatnonzero(is_invalid), lambda row: f"{describe_box(row)}: {areas[row]:g}"
    )
    return np.where(is_invalid, np.nan, areas)


def _are_invalid(areas: np.ndarray, box_areas: np.ndarray, outline_areas: np.ndarray) -> bool:
    """A single mask may fill any fraction of its box, so each test requires `MIN_AGREEMENT` of the boxes."""
    fills = areas / box_areas
    if (fills > 1.2).mean() >= MIN_AGREEMENT and np.median(areas - box_areas) > 2 * np.median(np.sqrt(box_areas)) + 1:
        return True  # larger than the box, by more than counting both ends of each side explains
    if (outlined := outline_areas > 0).any():
        ratios = areas[outlined] / outline_areas[outlined]
        if (np.abs(ratios - 1) < 0.25).mean() > 0.5:
            return False
        if (ratios < 0.5).mean() >= MIN_AGREEMENT:
            return True
    if (len(fills) >= 3 or areas.max() <= 1) and (fills < 0.1).mean() >= MIN_AGREEMENT:
        return True
    # One area for boxes of all sizes is a placeholder. One small fraction of every box is another unit.
    boxes_differ = len(areas) >= 3 and box_areas.max() > 2 * box_areas.min()
    is_constant = (areas == np.median(areas)).mean() >= MIN_AGREEMENT > _get_fraction_near_median(box_areas, 0.2)
    is_scaled = _get_fraction_near_median(fills, 0.02) >= MIN_AGREEMENT and np.median(fills) < 0.45
    return bool(boxes_differ and (is_constant or is_scaled))


def _get_fraction_near_median(values: np.ndarray, tolerance: float) -> float:
    return float((np.abs(values / np.median(values) - 1) <= tolerance).mean())
