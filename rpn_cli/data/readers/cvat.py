"""CVAT for images 1.1: one XML file with an <image> element for each image."""

import math
from xml.etree.ElementTree import Element

from rpn_cli.data import fields
from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.readers.rows import (
    PARSE_ERRORS,
    BoxRows,
    Size,
    describe_record,
    get_bounding_xyxy,
    parse_xml,
    read_named_boxes,
    rotate_box,
)
from rpn_cli.errors import RpnError

OPEN_SHAPES = ("points", "polyline", "skeleton")


def read_records(path: str, _: Findings) -> list[ImageRecord]:
    """A record's name is as declared, and its split is the subset of a project's export."""
    root = parse_xml(path, "annotations")
    if root.find("track") is not None or root.find("image") is None:
        raise RpnError(f'{path} has tracks or no <image>. Export the labels as "CVAT for images".')
    records = []
    for element in root.findall("image"):
        subset = element.get("subset", "default")
        splits = (subset,) if subset not in ("", "default") else ()
        records.append(ImageRecord(element.get("name", ""), (), path, splits, annotation=element))
    return records


def read_boxes(
    resolved: ResolvedDataset, records: list[ImageRecord], _: ReadRequest, findings: Findings
) -> Annotations:
    rows = read_named_boxes(resolved, records, _parse_image)[0]
    rows.report_errors("A shape is a <box>, <polygon>, <ellipse>, <mask> or <cuboid> with its numbers.", findings)
    return rows.build_annotations(resolved, "shape")


def _parse_image(record: ImageRecord, rows: BoxRows) -> Size:
    for position, shape in enumerate(record.annotation, start=1):
        if shape.tag in OPEN_SHAPES:
            rows.open_shapes.append(f"{describe_record(record)}, shape {position}")
        elif shape.tag != "tag":
            try:
                xyxy = _parse_xyxy(shape)
            except PARSE_ERRORS:
                rows.bad_rows.append(f"{describe_record(record)}, shape {position}")
                continue
            flags = (item.text for item in shape.findall("attribute") if item.get("name") in ("ignore", "difficult"))
            is_ignored = any(map(fields.parse_flag, flags))
            rows.add_box(xyxy, rows.add_category(shape.get("label", "")), position, is_ignored)
    return fields.parse_size(record.annotation.get("width"), record.annotation.get("height"))


def _parse_xyxy(shape: Element) -> list[float]:
    def parse_numbers(keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys.split()]

    degrees = float(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            xyxy = get_bounding_xyxy([parse_numbers("xtl ytl"), parse_numbers("xbr ybr")])
            return rotate_box(xyxy, "corners", degrees) if degrees else xyxy
        case "polygon":
            return get_bounding_xyxy(point.split(",") for point in shape.attrib["points"].split(";"))
        case "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx cy rx ry")
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            half_width, half_height = (
                math.hypot(radius_x * cos, radius_y * sin),
                math.hypot(radius_x * sin, radius_y * cos),
            )
            return [x - half_width, y - half_height, x + half_width, y + half_height]
        case "mask":
            x, y, width, height = parse_numbers("left top width height")
            return [x, y, x + width, y + height]
        case "cuboid":
            vertices = (f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in (1, 2))
            return get_bounding_xyxy(parse_numbers(f"x{vertex} y{vertex}") for vertex in vertices)
    raise ValueError
