"""Pascal VOC: an XML file for each image."""

import math
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from rpn_cli.data import fields
from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.cleaning import validate_box_convention
from rpn_cli.data.findings import Findings
from rpn_cli.data.readers.rows import BoxRows, Size, parse_xml, read_named_boxes, rotate_box

ROW_SYNTAX = "An <object> requires a <bndbox> with the numbers <xmin>, <ymin>, <xmax> and <ymax>."
ONE_BASED = (
    "Assumed that pixels count from 1, as in Pascal VOC; no box touches the left or top edge to confirm it. "
    'If your tool counts from 0, pass `box_format="corners"`.'
)
MAX_REVERSED_FRACTION = 0.2  # above it, the values may be in another convention


def read_image_name(path: str) -> str:
    root = parse_xml(path, "annotation")
    return (root.findtext("filename") or root.findtext("path") or "").strip()


def read_boxes(
    resolved: ResolvedDataset, records: list[ImageRecord], request: ReadRequest, findings: Findings
) -> Annotations:
    cvat_files = []

    def parse(record: ImageRecord, rows: BoxRows) -> Size:
        root = parse_xml(record.label_file or "", "annotation")
        source = root.find("source")
        if source is not None and source.findtext("annotation") == source.findtext("image") == "Unknown":
            cvat_files.append(record.label_file)
        # Only direct children: an object's <part>, such as a hand, has its own name and box.
        for position, element in enumerate(root.findall("object"), start=1):
            try:
                xyxy = _parse_xyxy(element)
            except ValueError:
                rows.bad_rows.append(f"{record.label_file}, object {position}")
                continue
            difficult = element.findtext("difficult", "0")
            is_ignored = difficult != "0" and bool(fields.parse_flag(difficult))
            rows.add_box(xyxy, rows.add_category(element.findtext("name", "")), position, is_ignored)
        size = root.find("size")
        return (0, 0) if size is None else fields.parse_size(size.findtext("width"), size.findtext("height"))

    rows, other_rows = read_named_boxes(resolved, records, parse)
    rows.report_errors(ROW_SYNTAX, findings)
    annotations = rows.build_annotations(resolved, "object", request.box_format or "corners")
    dataset = annotations.dataset
    if not annotations.box_format.endswith("corners"):
        return annotations
    reversed_rows = np.flatnonzero((dataset.boxes[:, 2:] < dataset.boxes[:, :2]).any(axis=1))
    boxes = np.sort(dataset.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    if request.box_format is None:
        # Boxes beyond the declared size may only show that the size is stale.
        errors, sizes = Findings(), dataset.sizes[dataset.get_image_indices()]
        validate_box_convention(dataset.boxes, "corners", sizes, None, annotations.describe_box, errors)
        is_suspect = len(reversed_rows) > MAX_REVERSED_FRACTION * len(boxes)
        findings += [error for error in errors if error.fatal and (is_suspect or error.kind == "boxes-normalised")]
        all_boxes = np.concatenate([boxes, np.reshape(other_rows.values, (-1, 4))])
        if len(all_boxes) and not cvat_files and _is_one_based(all_boxes):
            boxes[:, :2] -= 1
            findings.add("voc-counted-from-1", ONE_BASED, [] if (all_boxes == 1).any() else [resolved.path])
    message = "Swapped the corners of {boxes} whose maximum is below its minimum. Check that they are correct."
    findings.add("box-reversed", message, reversed_rows, annotations.describe_box)
    return replace(annotations, dataset=replace(dataset, boxes=boxes))


def _is_one_based(xyxy: np.ndarray) -> bool:
    """The original has integers from 1, with both ends included. Tools that write fractions count from 0."""
    return 2 * np.count_nonzero(xyxy != xyxy.round()) <= xyxy.size and not (xyxy < 1).any()


def _parse_numbers(element: Element, keys: tuple[str, ...]) -> list[float]:
    return [float(element.findtext(key, "").replace(",", ".")) for key in keys]


def _parse_xyxy(element: Element) -> list[float]:
    """A rotated box gives its bounding box. roLabelImg's angle is in radians, and CVAT's in degrees."""
    if (box := element.find("bndbox")) is None:
        *values, angle = _parse_numbers(element, tuple(f"robndbox/{key}" for key in ("cx", "cy", "w", "h", "angle")))
        return rotate_box(values, "centres", math.degrees(angle))
    xyxy = _parse_numbers(box, ("xmin", "ymin", "xmax", "ymax"))
    for attribute in () if (attributes := element.find("attributes")) is None else attributes:
        if attribute.findtext("name") == "rotation" and (degrees := float(attribute.findtext("value") or 0)):
            return rotate_box(xyxy, "corners", degrees)
    return xyxy
