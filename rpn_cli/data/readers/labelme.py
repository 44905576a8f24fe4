"""LabelMe: a JSON file for each image."""

import math
from contextlib import suppress
from typing import Any

from rpn_cli.data import fields
from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.readers.rows import PARSE_ERRORS, BoxRows, Size, get_bounding_xyxy, parse_json, read_named_boxes
from rpn_cli.errors import RpnError

OPEN_SHAPES = ("point", "points", "line", "linestrip")


def read_image_name(path: str) -> str:
    return str(_read_document(path).get("imagePath") or "")


def has_image_data(path: str) -> bool:
    with suppress(RpnError):  # reading its boxes reports the error
        return bool(_read_document(path).get("imageData"))
    return False


def read_boxes(
    resolved: ResolvedDataset, records: list[ImageRecord], _: ReadRequest, findings: Findings
) -> Annotations:
    rows = read_named_boxes(resolved, records, _parse_file)[0]
    rows.report_errors('A shape requires "points", a list of x and y pairs.', findings)
    return rows.build_annotations(resolved, "shape")


def _read_document(path: str) -> dict[str, Any]:
    document = parse_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise RpnError(f'{path} has no list of "shapes".')
    return document


def _parse_file(record: ImageRecord, rows: BoxRows) -> Size:
    document = _read_document(record.label_file or "")
    objects: dict[object, tuple[list[float], str, int, bool]] = {}
    for position, shape in enumerate(document["shapes"], start=1):
        try:
            if shape.get("shape_type") in OPEN_SHAPES:
                rows.open_shapes.append(f"{record.label_file}, shape {position}")
                continue
            xyxy = _parse_xyxy(shape)
        except PARSE_ERRORS:
            rows.bad_rows.append(f"{record.label_file}, shape {position}")
            continue
        label, group_id = str(shape.get("label") or ""), shape.get("group_id")
        key = position if group_id is None else (label, str(group_id))  # the parts of one object share both
        if key in objects:
            union = objects[key][0]
            union[:] = get_bounding_xyxy([union[:2], union[2:], xyxy[:2], xyxy[2:]])
        else:
            objects[key] = xyxy, label, position, label == "__ignore__" or shape.get("difficult") is True
    for xyxy, label, position, is_ignored in objects.values():
        rows.add_box(xyxy, rows.add_category(label), position, is_ignored)
    return fields.parse_size(document.get("imageWidth"), document.get("imageHeight"))


def _parse_xyxy(shape: dict[str, Any]) -> list[float]:
    xyxy = get_bounding_xyxy(shape["points"])
    if shape.get("shape_type") == "circle":
        (x, y), rim = ([float(value) for value in point] for point in shape["points"][:2])
        radius = math.dist((x, y), rim)
        return [x - radius, y - radius, x + radius, y + radius]
    if shape.get("shape_type") == "mask":  # its second corner is inclusive
        return [*xyxy[:2], xyxy[2] + 1, xyxy[3] + 1]
    return xyxy
