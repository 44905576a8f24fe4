"""YOLO: a text file for each image. A row is a class id and a box or polygon, normalised by the image size."""

import math
from dataclasses import replace

import numpy as np

from rpn_cli.data.annotations import DEFAULT_CATEGORY, Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.paths import read_text
from rpn_cli.data.readers.rows import BoxRows
from rpn_cli.data.scan import TRACK_ID

ROW_SYNTAX = (
    "A row is a class id and centre x, centre y, width, height, or a class id and a polygon, all within 0..1. A row "
    "with a confidence is a prediction. Keypoints require kpt_shape in a data.yaml, and pixels require `box_format`."
)
MAX_CLASS_ID = 2**31
MAX_OVERRUN = 0.1  # of the image's side
MAX_POLYGON_SAMPLE, MIN_POLYGON_SAMPLE = 200, 3


def read_boxes(
    resolved: ResolvedDataset, records: list[ImageRecord], request: ReadRequest, findings: Findings
) -> Annotations:
    is_standard = request.box_format in (None, "normalised-centres")
    low, high = (-MAX_OVERRUN, 1 + MAX_OVERRUN) if is_standard else (-math.inf, math.inf)
    accepts_scores = any(finding.kind == "labels-are-predictions" for finding in resolved.findings)
    polygons: dict[str, list[float]] = {}

    def parse(record: ImageRecord, rows: BoxRows) -> None:
        path = record.label_file or ""
        for position, line in enumerate(read_text(path).splitlines(), start=1):
            if not (tokens := line.replace(",", ".").split()):
                continue
            try:
                if len(tokens) == 5:
                    category, x, y, width, height = map(float, tokens)
                elif _has_extra_columns(tokens, resolved.keypoint_value_count, accepts_scores):
                    category, x, y, width, height, *_ = map(float, tokens)
                else:
                    category, *points = map(float, tokens)
                    x, y, width, height = _get_polygon_box(points if is_standard else [])
                    if len(polygons) < MAX_POLYGON_SAMPLE:
                        polygons[f"{path}, line {position}"] = points
                is_inside = low <= x <= high and low <= y <= high and low <= width <= high and low <= height <= high
                if is_inside and 0 <= category < MAX_CLASS_ID and category.is_integer():
                    rows.add_box([x, y, width, height], int(category), position)
                    continue
            except ValueError:
                pass
            if not tokens[0].startswith("#"):
                rows.bad_rows.append(f"{path}, line {position}: {line.strip()[:80]}")

    rows = BoxRows(records, parse)
    rows.report_errors(ROW_SYNTAX, findings)
    if not (request.box_format or resolved.keypoint_value_count) and are_keypoints(sample := list(polygons.values())):
        message = (
            f"Found rows that look like a box and keypoints. Put kpt_shape: [{len(sample[0]) // 2 - 2}, 2] in a "
            'data.yaml, or pass `box_format="normalised-centres"` if they are polygons.'
        )
        findings.add("rows-are-keypoints", message, list(polygons), fatal=True)
    if not request.box_format and all(len(points) == 6 and points[-1].is_integer() for points in polygons.values()):
        message = (
            "Found rows that look like predictions: a box, a confidence and a track id. Remove them, or pass "
            '`box_format="normalised-centres"` if they are triangles.'
        )
        findings.add("rows-are-predictions", message, list(polygons), fatal=True)
    names = resolved.class_names
    classes = {class_id: f"class_{class_id}" for class_id in set(rows.categories)} | names
    box_format = request.box_format or "normalised-centres"
    annotations = rows.build_annotations(resolved, "line", box_format, classes or {0: DEFAULT_CATEGORY})
    unnamed = np.flatnonzero(~np.isin(rows.categories, list(names))) if names else []
    findings.add("class-unnamed", "Kept {boxes} whose class id has no name.", unnamed, annotations.describe_box)
    return replace(annotations, is_format_assumed=not request.box_format)


def _has_extra_columns(tokens: list[str], keypoint_value_count: int, accepts_scores: bool) -> bool:
    """Whether a box is followed by keypoints or a track id; with `accepts_scores`, also by a confidence."""
    has_track_id = bool(TRACK_ID.fullmatch(tokens[-1]))
    if len(tokens) == 6:
        return has_track_id or accepts_scores
    return len(tokens) == 5 + keypoint_value_count or (len(tokens) == 7 and has_track_id and accepts_scores)


def _get_polygon_box(points: list[float]) -> tuple[float, float, float, float]:
    """Centre x, centre y, width and height."""
    if len(points) < 6 or len(points) % 2 or math.isnan(sum(points)):
        raise ValueError
    left, right, top, bottom = min(points[::2]), max(points[::2]), min(points[1::2]), max(points[1::2])
    if min(left, top) < -MAX_OVERRUN or max(right, bottom) > 1 + MAX_OVERRUN:
        raise ValueError
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def are_keypoints(polygons: list[list[float]]) -> bool:
    """Whether rows that parse as polygons are a box and its keypoints.

    Such rows have one length, their later points span the box of the first four values, and the "second point" is
    outside it. An oriented box can satisfy that too, but it is nearly a parallelogram.
    """
    if len(polygons) < MIN_POLYGON_SAMPLE or len(set(map(len, polygons))) > 1:
        return False
    points = np.reshape(polygons, (len(polygons), -1, 2))
    if points.shape[1] == 4:
        skew = np.abs(points[:, 0] + points[:, 2] - points[:, 1] - points[:, 3]).max(axis=1)
        if (skew < 0.1 * np.ptp(points, axis=1).max(axis=1)).mean() >= 0.8:
            return False
    centre, wh, keypoints = points[:, :1], points[:, 1:2], points[:, 2:]
    keypoints = np.where(keypoints.any(axis=2, keepdims=True), keypoints, centre)  # zeros mark an invisible keypoint
    is_inside = (np.abs(keypoints - centre) <= 0.6 * wh).all(axis=(1, 2))
    spans_box = (np.ptp(np.hstack([keypoints, centre]), axis=1) >= wh[:, 0] / 4).any(axis=1)
    is_second_outside = (np.abs(wh - centre) > wh / 2).any(axis=(1, 2))
    return bool((is_inside & spans_box).mean() >= 0.8 and is_second_outside.mean() >= 0.25)
