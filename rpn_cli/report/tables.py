"""Metrics as text tables for the terminal."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Summary = Mapping[str, Any]  # from `ScoringConfig.summarise`, with the keys that `evaluate` adds
Row = tuple[list[str], str]  # cells, and a remark to follow them

SUBSET_NAMES = {"groups": "group", "shapes": "shape", "categories": "category"}  # by summary key
_DEFINITIONS = {"coco": "as pycocotools", "detectron": "as model zoos"}
# Control characters, surrogates, line and paragraph separators, and bidirectional controls.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def format_recall_table(metrics: Summary | Sequence[Summary]) -> str:
    """One summary, or several of one dataset with their `source`, in percent."""
    summaries = [metrics] if isinstance(metrics, Mapping) else metrics
    first = summaries[0]
    blocks = [_format_heading(summaries), *_format_recall_blocks(summaries)]
    if "ap" in first:
        blocks.append(_format_average_precision(summaries))
    if "best_f1" in first.get("ap", first):
        blocks.append(_format_best_f1(summaries))
    if "unseen" in first:
        blocks.append(_format_unseen(summaries))
    blocks += [_format_subsets(summaries, key) for key in SUBSET_NAMES if key in first]
    return "\n\n".join(blocks)


def _format_heading(summaries: Sequence[Summary]) -> str:
    first = summaries[0]
    split = escape_control_characters(f"Split {first['split']}: ") if first.get("split") else ""
    lines = [f"{split}{first['images']:,} images, {first['objects']:,} objects. Recall in %."]
    lines += [
        escape_control_characters(_format_label(summary, f"Note: {remark}."))
        for summary in summaries
        for remark in generate_remarks(summary)
    ]
    return "\n".join(lines)


def _format_recall_blocks(summaries: Sequence[Summary]) -> list[str]:
    """One block per recall definition, or a single one if all their cells are equal."""
    rows = {name: _build_recall_rows(summaries, name) for name in summaries[0]["ar"]}
    titled = {f"{name} definition ({_DEFINITIONS[name]})": rows[name] for name in rows}
    first, *others = rows.values()
    if others and all(other == first for other in others):
        titled = {f"{' and '.join(rows)} definitions (equal)": first}
    columns = ["AR", "small", "medium", "large", "IoU 0.5", "IoU 0.75"]
    return [_format_block([title, *columns], block_rows) for title, block_rows in titled.items()]


def _build_recall_rows(summaries: Sequence[Summary], definition: str) -> list[Row]:
    rows = []
    for max_detections in summaries[0]["ar"][definition]:
        for summary in summaries:
            values = (
                *summary["ar"][definition][max_detections].values(),
                *summary["recall_at_iou"][definition][max_detections].values(),
            )
            rows.append(
                (
                    [_format_label(summary, f"top {max_detections}"), *map(format_percent, values)],
                    format_cap_remark(summary, max_detections),
                )
            )
    return rows


def _format_average_precision(summaries: Sequence[Summary]) -> str:
    rows = [
        (
            [
                _format_label(summary, f"top {max_detections}"),
                *map(format_percent, summary["ap"]["by_budget"][max_detections].values()),
            ],
            format_cap_remark(summary, max_detections),
        )
        for max_detections in summaries[0]["ap"]["by_budget"]
        for summary in summaries
    ]
    return _format_block(["Class-agnostic AP (as pycocotools)", "AP", "IoU 0.5", "IoU 0.75"], rows)


def _format_best_f1(summaries: Sequence[Summary]) -> str:
    rows: list[Row] = []
    for summary in summaries:
        choices = summary.get("ap", summary)
        rows.append(([_format_label(summary, "best"), *format_f1_cells(choices["best_f1"])], ""))
        if choices["best_f1_without_nms"] != choices["best_f1"]:
            rows.append(
                ([_format_label(summary, "best without NMS"), *format_f1_cells(choices["best_f1_without_nms"])], "")
            )
    return _format_block(["F1 at IoU 0.5", "F1", "precision", "recall", "min score", "NMS"], rows)


def _format_unseen(summaries: Sequence[Summary]) -> str:
    first = summaries[0]["unseen"]
    header = [
        f"{first['objects']:,} unseen objects (as OLN)",
        "AUC",
        *(f"AR@{max_detections}" for max_detections in first["ar"]),
    ]
    rows = []
    for summary in summaries:
        unseen = summary["unseen"]
        metrics = map(format_percent, (unseen["auc"], *unseen["ar"].values()))
        rows.append(([_format_label(summary, "unseen"), *metrics], format_unseen_remark(unseen)))
    return _format_block(header, rows)


def _format_subsets(summaries: Sequence[Summary], key: str) -> str:
    columns = [
        (definition, max_detections)
        for definition, cells_by_limit in summaries[0]["ar"].items()
        for max_detections in cells_by_limit
    ]

    def generate_rows(name: str, summary: Summary) -> Iterator[Row]:
        subset = summary[key][name]
        recalls = (subset["ar"][definition][max_detections] for definition, max_detections in columns)
        yield (
            [_format_label(summary, name), f"{subset['objects']:,}", *map(format_percent, recalls)],
            format_trained_remark(subset),
        )
        for size in ("small", "medium", "large") if "ar_by_size" in subset else ():
            recalls = (subset["ar_by_size"][definition][max_detections][size] for definition, max_detections in columns)
            yield [f"  {size}", "", *map(format_percent, recalls)], ""

    header = [
        f"AR by {SUBSET_NAMES[key]}",
        "objects",
        *(f"{definition}@{max_detections}" for definition, max_detections in columns),
    ]
    return _format_block(
        header, [row for name in summaries[0][key] for summary in summaries for row in generate_rows(name, summary)], 0
    )


def _format_label(summary: Summary, text: str) -> str:
    return f"{text}  {summary['source']}" if "source" in summary else text


def _format_block(header: list[str], rows: Sequence[Row], first_width: int = 38) -> str:
    top, *lines = format_table([header, *(cells for cells, _ in rows)], first_width).split("\n")
    return "\n".join(
        [top, *(f"{line}  {escape_control_characters(remark)}".rstrip() for line, (_, remark) in zip(lines, rows))]
    )


def generate_remarks(summary: Summary) -> Iterator[str]:
    """Yield the caveats that apply to all metrics in `summary`."""
    if summary.get("on_training_images"):
        yield "these metrics are on training images"
    if excluded_count := summary.get("excluded_training_images"):
        yield f"{excluded_count:,} training images are excluded"
    if summary.get("unreadable"):
        yield f"{summary['unreadable']:,} of the images could not be read, and their objects count as missed"


def format_cap_remark(summary: Summary, max_detections: str) -> str:
    return _format_cap(summary.get("capped", {}).get(max_detections))


def format_unseen_remark(unseen: Summary) -> str:
    return "; ".join(filter(None, [_format_cap(unseen.get("capped")), format_trained_remark(unseen)]))


def _format_cap(cap: Summary | None) -> str:
    return f"capped at {cap['proposals']:,} proposals by {' and '.join(cap['settings'])}" if cap else ""


def format_trained_remark(subset: Summary) -> str:
    names = subset.get("trained_on")
    if not names:
        return ""
    return f"trained on {', '.join(names[:3])}" + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def format_f1_cells(best: Summary | None) -> list[str]:
    """F1, precision, recall, and the threshold and NMS that give them."""
    if not best:
        return ["n/a"] * 5
    metrics = (format_percent(best[name]) for name in ("f1", "precision", "recall"))
    return [*metrics, str(best["min_score"]), str(best["nms"] or "none")]


def format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f}"


def format_table(rows: Sequence[Sequence[str]], first_width: int = 0) -> str:
    """Align the first column left, with at least `first_width` cells, and the others right."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    first, *others = (max(map(_get_display_width, column)) for column in zip(*rows))

    def get_padding(cell: str, width: int) -> str:
        return " " * (width - _get_display_width(cell))

    return "\n".join(
        "  ".join(
            [name + get_padding(name, max(first, first_width)), *(get_padding(c, w) + c for c, w in zip(cells, others))]
        )
        for name, *cells in rows
    )


def _get_display_width(text: str) -> int:
    """The width of `text` in terminal cells."""
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


def escape_control_characters(text: str) -> str:
    """Names from users' files must not move the cursor, colour the terminal or reorder a line."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
