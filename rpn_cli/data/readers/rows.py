"""Collecting the boxes of one image after another, for all formats but COCO."""

import json
import math
import os
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from rpn_cli.data.annotations import DEFAULT_CATEGORY, Annotations, ImageRecord, ResolvedDataset
from rpn_cli.data.cleaning import get_rotated_bounding_boxes
from rpn_cli.data.dataset import Dataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.paths import decode_text, read_bytes, read_text
from rpn_cli.errors import RpnError
from rpn_cli.geometry.boxes import TO_XYWH, xywh_to_xyxy

Size = tuple[int, int]
MAX_BAD_ROW_FRACTION = 0.05
PARSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError, OverflowError)  # of a malformed shape
# A declared code page. Unicode is left to the byte-order mark, since .NET declares "utf-16" in UTF-8 files.
XML_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["'](?!(?i:utf))([\w-]+)""")


class BoxRows:
    """`parse` adds one labelled record's boxes and returns its declared size, or raises RpnError."""

    def __init__(self, records: Sequence[ImageRecord], parse: Callable[[ImageRecord, "BoxRows"], Size | None]) -> None:
        self.records = records
        self.values = array("d")  # four for each box
        self.categories = array("q")  # an index into `category_names`; for YOLO, the class id
        self.positions = array("q")  # the line or element in its file, from 1
        self.ignored = array("b")
        self.category_names: dict[str, int] = {}
        self.bad_rows: list[str] = []
        self.bad_files: list[str] = []
        self.open_shapes: list[str] = []
        self.offsets, self.sizes = [0], []
        for record in records:
            size = None
            try:
                size = parse(record, self) if record.label_file else None
            except RpnError as error:
                self.bad_files.append(str(error))
            self.offsets.append(len(self.positions))
            self.sizes.append(size or (0, 0))

    def add_box(self, values: list[float], category: int, position: int, ignored: bool = False) -> None:
        self.values.fromlist(values)
        self.categories.append(category)
        self.positions.append(position)
        self.ignored.append(ignored)

    def add_category(self, name: str) -> int:
        return self.category_names.setdefault(name.strip() or DEFAULT_CATEGORY, len(self.category_names))

    def report_errors(self, row_syntax: str, findings: Findings) -> None:
        findings.add("label-unreadable", "Could not read {files} of labels.", self.bad_files, fatal=True)
        is_fatal = len(self.bad_rows) > MAX_BAD_ROW_FRACTION * (len(self.positions) + len(self.bad_rows))
        message = f"{'Cannot read' if is_fatal else 'Dropped'} {{boxes}}. {row_syntax}"
        findings.add("box-bad-row", message, self.bad_rows, fatal=is_fatal)
        findings.add("shape-open", "Excluded points and lines, which enclose no area.", self.open_shapes)

    def build_annotations(
        self,
        resolved: ResolvedDataset,
        row_term: str,
        box_format: str = "corners",
        classes: dict[int, str] | None = None,
    ) -> Annotations:
        """`classes` are the names by class id. Without it, category ids count from 1 in the order of the names."""
        records, positions, categories = self.records, self.positions, np.array(self.categories, np.int64)
        if classes:
            ids = sorted(classes)
            names, categories = [classes[class_id] for class_id in ids], np.searchsorted(ids, categories)
        else:
            names = sorted(self.category_names) or [DEFAULT_CATEGORY]
            ids = list(range(1, len(names) + 1))
            categories = np.searchsorted(names, np.array(list(self.category_names), str))[categories]
        label_files = dict.fromkeys(record.label_file for record in records)
        dataset = Dataset(
            path=resolved.path,
            image_ids=np.array([str(record.id) for record in records]),
            id_is_number=np.array([isinstance(record.id, int) for record in records]),
            file_names=np.array([record.name for record in records]),
            sizes=np.array(self.sizes, np.int64),
            offsets=np.array(self.offsets, np.int64),
            boxes=np.array(self.values, np.float64).reshape(-1, 4),
            areas=np.full(len(categories), np.nan),
            crowd=np.array(self.ignored, bool),
            categories=categories,
            category_ids=tuple(ids),
            category_names=tuple(names),
            dropped=len(self.bad_rows),
            label_format=resolved.label_format,
            label_files=np.array([os.fsencode(path) for path in label_files if path], bytes),
        )

        def describe_box(row: int) -> str:
            record = records[np.searchsorted(dataset.offsets, row, side="right") - 1]
            return f"{describe_record(record)}, {row_term} {positions[row]}"

        image_splits = [record.splits for record in records]
        return Annotations(dataset, describe_box, lambda _: [item.files for item in records], image_splits, box_format)


def read_named_boxes(
    resolved: ResolvedDataset, records: Sequence[ImageRecord], parse: Callable[[ImageRecord, BoxRows], Size | None]
) -> tuple[BoxRows, BoxRows]:
    """The rows of `records`, and of all other records: the categories must not depend on the split."""
    selected = set(map(id, records))
    rows = BoxRows(records, parse)
    other_rows = BoxRows([record for record in resolved.records if id(record) not in selected], parse)
    for name in other_rows.category_names:
        rows.add_category(name)
    return rows, other_rows


def describe_record(record: ImageRecord) -> str:
    return str(record.label_file) if record.annotation is None else f"{record.label_file}, image {record.name}"


def parse_json(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise RpnError(f"{path} is not valid JSON: {error}.") from error


def parse_xml(path: str, root_tag: str) -> ElementTree.Element:
    content = read_bytes(path)
    declared = XML_ENCODING.match(content)
    try:
        root = ElementTree.fromstring(decode_text(content, path, declared[1].decode() if declared else None).lstrip())
    except ElementTree.ParseError as error:
        raise RpnError(f"{path} is not valid XML: {error}.") from error
    if root.tag != root_tag:
        raise RpnError(f"The root of {path} is <{root.tag}>, not <{root_tag}>.")
    return root


def get_bounding_xyxy(points: Iterable[Sequence[Any]]) -> list[float]:
    """xyxy of (x, y) pairs. Raises one of `PARSE_ERRORS` unless all are finite."""
    xs, ys = zip(*[(float(x), float(y)) for x, y in points])
    if not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError
    return [min(xs), min(ys), max(xs), max(ys)]


def rotate_box(values: list[float], box_format: str, degrees: float) -> list[float]:
    """xyxy of the bounding box after a rotation about the centre."""
    rotated = get_rotated_bounding_boxes(TO_XYWH[box_format](np.array([values])), np.array([degrees]))
    return xywh_to_xyxy(rotated)[0].tolist()
