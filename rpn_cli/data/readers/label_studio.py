"""Label Studio's JSON export: a list of tasks. Only their annotations are labels, never predictions or drafts."""

import cmath
import math
from typing import Any

from rpn_cli.data import fields
from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.locate import decode_url
from rpn_cli.data.paths import IMAGE_SUFFIXES
from rpn_cli.data.readers.rows import (
    PARSE_ERRORS,
    BoxRows,
    Size,
    describe_record,
    get_bounding_xyxy,
    parse_json,
    read_named_boxes,
)
from rpn_cli.errors import RpnError

SHAPES = ("rectangle", "polygon", "ellipse", "brush")
ROW_SYNTAX = (
    "A region is a rectangle, polygon or ellipse in per cent of the image, and a rotated one requires original_width "
    "and original_height. Brush masks are not supported."
)


def read_records(path: str, findings: Findings) -> list[ImageRecord]:
    """A record's name is the image's URL, and its annotation is the list of results."""
    records, repeated = [], []
    for position, task in enumerate(parse_json(path), start=1):
        try:
            urls = [value for value in task["data"].values() if isinstance(value, str)]
            url = task["data"].get("image") or next(u for u in urls if decode_url(u).lower().endswith(IMAGE_SUFFIXES))
            annotations = [
                annotation
                for annotation in task.get("annotations") or task.get("completions") or ()
                if not annotation.get("was_cancelled") and not annotation.get("skipped")
            ]
            annotations.sort(key=lambda item: (bool(item.get("ground_truth")), str(item.get("created_at") or "")))
            results = list(annotations[-1]["result"]) if annotations else []
            name = url.strip()
        except (*PARSE_ERRORS, StopIteration) as error:
            raise RpnError(f'{path}: task {position} needs one image in "data", and a "result" list.') from error
        records.append(ImageRecord(name, (), path if annotations else None, (), "", bool(annotations), results))
        repeated += [name] * (len(annotations) > 1)
    message = "Read only the ground-truth or newest annotation of {images} with several."
    findings.add("labels-superseded", message, repeated)
    return records


def read_boxes(
    resolved: ResolvedDataset, records: list[ImageRecord], _: ReadRequest, findings: Findings
) -> Annotations:
    rows = read_named_boxes(resolved, records, _parse_results)[0]
    rows.report_errors(ROW_SYNTAX, findings)
    return rows.build_annotations(resolved, "region", "normalised-corners")


def _parse_results(record: ImageRecord, rows: BoxRows) -> Size:
    """<Rectangle> and <Labels> give two results with one id: a shape and its label."""
    shapes, labels, size = {}, {}, (0, 0)
    keypoint_ids = set()
    other_regions = {}  # results with coordinates, such as a shape's label or text
    for position, result in enumerate(record.annotation, start=1):
        try:
            key, kind = result.get("id") or position, result["type"]
            if kind.endswith("labels") and (names := result["value"].get(kind)):
                labels[key] = str(names[0])
            if kind.removesuffix("labels") in SHAPES:
                declared = fields.parse_size(result.get("original_width"), result.get("original_height"))
                xyxy = _parse_xyxy(kind.removesuffix("labels"), result["value"], declared)
                shapes[key, *xyxy], size = (xyxy, position), max(size, declared)
            elif kind.startswith("keypoint"):
                rows.open_shapes.append(f"{describe_record(record)}, region {position}")
                keypoint_ids.add(key)
            elif {"x", "points"} & set(result.get("value") or ()):
                other_regions[key] = position
        except (*PARSE_ERRORS, ZeroDivisionError):
            rows.bad_rows.append(f"{describe_record(record)}, region {position}")
    for (key, *_), (xyxy, position) in shapes.items():
        rows.add_box(xyxy, rows.add_category(labels.get(key, "")), position)
        other_regions.pop(key, None)
    rows.bad_rows += [
        f"{describe_record(record)}, region {position}"
        for key, position in other_regions.items()
        if key not in keypoint_ids
    ]
    return size


def _parse_xyxy(shape: str, value: dict[str, Any], size: Size) -> list[float]:
    """Normalised xyxy. A rotation is clockwise in pixel space: about a rectangle's (x, y), and an ellipse's centre."""
    if shape == "polygon":
        return [percent / 100 for percent in get_bounding_xyxy(value["points"])]
    x, y, angle = float(value["x"]), float(value["y"]), math.radians(float(value.get("rotation") or 0))
    aspect_ratio = size[0] / size[1] if angle else 1
    keys = ("width", "height") if shape == "rectangle" else ("radiusX", "radiusY")
    # The two rotated axes, in per cent of the image's height.
    first = float(value[keys[0]]) * aspect_ratio * cmath.rect(1, angle)
    second = float(value[keys[1]]) * 1j * cmath.rect(1, angle)
    offsets = [0j, first, second, first + second]
    if shape == "ellipse":
        half_extent = complex(math.hypot(first.real, second.real), math.hypot(first.imag, second.imag))
        offsets = [-half_extent, half_extent]
    points = ((x + offset.real / aspect_ratio, y + offset.imag) for offset in offsets)
    return [percent / 100 for percent in get_bounding_xyxy(points)]
