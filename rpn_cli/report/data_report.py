"""The report of `rpn check`, as a dictionary and as text."""

from typing import Any

import numpy as np

from rpn_cli.data.check import CheckResult
from rpn_cli.data.findings import EXCLUSION_KINDS
from rpn_cli.data.options import FORMAT_NAMES
from rpn_cli.geometry.boxes import clip_boxes, compute_area, xywh_to_xyxy
from rpn_cli.geometry.coverage import MIN_ANCHOR_IOU, MIN_BOX_SIZE, BoxSample
from rpn_cli.recipe import Recipe
from rpn_cli.report.tables import escape_control_characters, format_percent

_PERCENTILES = (5, 25, 50, 75, 95)


def build_data_report(result: CheckResult, recipe: Recipe) -> dict[str, Any]:
    """The dictionary that `check --json` prints."""
    dataset = result.dataset
    report: dict[str, Any] = result.counts | {"ok": result.ok}
    report |= {"label_format": dataset.label_format, "split": dataset.split, "splits": list(dataset.splits)}
    report["declarations"] = list(dataset.declarations)
    report["split_counts"] = {
        name: {"images": images, "boxes": boxes} for name, images, boxes in dataset.split_summaries
    }
    report |= {"value_range": result.value_range, "findings": [finding._asdict() for finding in result.findings]}
    sizes = np.repeat(dataset.sizes, np.diff(dataset.offsets), axis=0)
    usable = ~dataset.crowd & sizes.all(axis=1)
    if usable.any():
        objects = BoxSample(clip_boxes(xywh_to_xyxy(dataset.boxes[usable]), sizes[usable]), sizes[usable])
        percentiles = np.percentile(np.sqrt(compute_area(objects.resize_boxes(recipe))), _PERCENTILES).round(1).tolist()
        advice = objects.suggest_settings(recipe)
        report["resized_box_sides"] = dict(zip(map(str, _PERCENTILES), percentiles))
        report["coverage"] = objects.compute_coverage(recipe)
        report["advice"] = advice and {"flags": _format_flags(advice.settings), "coverage": advice.coverage}
    return report


def format_data_report(report: dict[str, Any]) -> str:
    lines = _format_contents(report)
    exclusions = [item for item in report["findings"] if item["kind"] in EXCLUSION_KINDS and not item["fatal"]]
    for finding in [*exclusions, *(item for item in report["findings"] if item not in exclusions)]:
        heading = ["", f"{'Error' if finding['fatal'] else 'Note'}: {finding['message']}"]
        lines += [finding["message"]] if finding in exclusions else heading
        lines += [f"    {example}" for example in finding["examples"]]
    if "coverage" in report:
        summary = ", ".join(f"{side:.0f} ({rank}%)" for rank, side in report["resized_box_sides"].items())
        lines += [
            "",
            f"Box sides in pixels after resizing, by percentile: {summary}.",
            f"The anchors reach {format_percent(report['coverage'])}% of the objects "
            f"(IoU {MIN_ANCHOR_IOU} or more, and at least {MIN_BOX_SIZE} pixels a side).",
        ]
        if advice := report["advice"]:
            lines += [f"To reach {format_percent(advice['coverage'])}%, train with: {advice['flags']}"]
    return "\n".join(map(escape_control_characters, [*lines, "", _format_verdict(report)]))


def _format_contents(report: dict[str, Any]) -> list[str]:
    if report["label_format"] == "none":
        lines = ["{images:,} images without labels.".format(**report)]
    else:
        declarations = f", following {', '.join(report['declarations'])}" if report["declarations"] else ""
        totals = "{images:,} images, {boxes:,} boxes, {crowd:,} crowd regions, {dropped:,} boxes dropped."
        lines = [f"Labels: {FORMAT_NAMES[report['label_format']]}{declarations}.", totals.format(**report)]
    if report["splits"]:
        selection = f"the split {report['split']}" if report["split"] else "all of the data"
        lines += [f"Splits: {', '.join(report['splits'])}. This report is of {selection}."]
    for name, counts in report["split_counts"].items():
        lines += [f"    {name}: " + "{images:,} images, {boxes:,} boxes".format_map(counts)]
    return lines


def _format_verdict(report: dict[str, Any]) -> str:
    if not report["ok"]:
        return "Correct the errors before you train."
    if report["label_format"] == "none":
        return "The images can be used to export proposals. Training and scoring need labels."
    return "The data can be used."


def _format_flags(settings: dict[str, Any]) -> str:
    return " ".join(
        f"--set {key}={','.join(f'{item:g}' for item in value)}" if isinstance(value, tuple) else f"--{key} {value}"
        for key, value in settings.items()
    )
