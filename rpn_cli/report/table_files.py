"""Summaries as one table in a CSV or Markdown file: a row for each source and subset of the objects, in percent."""

import csv
import html
import io
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from rpn_cli.data.paths import read_text
from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write
from rpn_cli.outputs import Inputs, check_output
from rpn_cli.report.tables import (
    SUBSET_NAMES,
    Summary,
    escape_control_characters,
    format_cap_remark,
    format_f1_cells,
    format_percent,
    format_trained_remark,
    format_unseen_remark,
    generate_remarks,
)

TABLE_SUFFIXES = (".csv", ".md")
_FIRST_COLUMNS = ["source", "subset", "objects"]
_TEXT_COLUMNS = ("source", "subset", "remarks")
_GENERATED_SUBSET = re.compile(rf"all|({'|'.join(SUBSET_NAMES.values())}) .*")
_GENERATED_COLUMN = re.compile(
    r"source|subset|remarks|(unseen )?objects|((small|medium|large|detectron|unseen) )?AR@\d+|unseen AUC"
    r"|AP(50|75)?|F1|precision|recall|min score|NMS"
)
_MARKDOWN_CELL = re.compile(r"\|(?!\s*$)((?:\\.|[^|])*)")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # spreadsheets take the full-width signs too
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain

Table = list[list[str]]  # the header, then the rows


def check_table(path: Path, inputs: Inputs, overwrite: bool) -> None:
    check_output(path, is_generated=lambda path: bool(_read_table(path)), inputs=inputs, overwrite=overwrite)


def write_table(summaries: Mapping[str, Summary], path: Path) -> None:
    """Write the rows of each source in `summaries`. An existing table keeps its other rows and its added columns."""
    is_csv = path.suffix.lower() == ".csv"
    rows = [{"source": source, **row} for source, summary in summaries.items() for row in _build_rows(summary)]
    for row in rows:
        row.update(
            {
                key: (_escape_csv if is_csv else _escape_markdown)(escape_control_characters(row[key]))
                for key in _TEXT_COLUMNS
            }
        )
        row.update({key: "" for key, cell in row.items() if is_csv and cell == "n/a"})
    columns = [column for column in rows[0] if column != "remarks" or any(row[column] for row in rows)]
    table = _merge_table(_read_table(path) or [_FIRST_COLUMNS], columns, rows)
    with atomic_write(path) as file:
        file.write((_render_csv if is_csv else _render_markdown)(table).encode())


def _merge_table(table: Table, columns: list[str], rows: list[dict[str, str]]) -> Table:
    """Replace the generated rows of the sources in `rows`, at the position of each source's first row."""
    old_header, *old_rows = table
    header = old_header + [column for column in columns if column not in old_header]
    sources = {row["source"] for row in rows}
    replaced: dict[tuple[str, ...], list[str]] = {}
    groups: dict[str | int, Table] = {}  # a replaced source, or the index of a row that is kept
    for index, cells in enumerate(old_rows):
        cells = cells + [""] * (len(old_header) - len(cells))
        cells[len(old_header) : len(old_header)] = [""] * (len(header) - len(old_header))
        key = tuple(cells[:2])
        if key[0] in sources and _GENERATED_SUBSET.fullmatch(key[1]) and key not in replaced:
            replaced[key] = cells
            groups[key[0]] = []
        else:
            groups[index] = [cells]
    for row in rows:
        old_cells = replaced.get((row["source"], row["subset"]), [""] * len(header))
        cells = [
            row.get(key, "") if key in row or _GENERATED_COLUMN.fullmatch(key) else old
            for key, old in zip(header, old_cells)
        ]
        groups.setdefault(row["source"], []).append(cells + old_cells[len(header) :])
    return [header, *chain.from_iterable(groups.values())]


def _build_rows(summary: Summary) -> Iterator[dict[str, str]]:
    """Yield a row for all objects, which has every column, and then one for each subset."""
    caps = (
        f"top {max_detections} {format_cap_remark(summary, max_detections)}"
        for max_detections in summary.get("capped", ())
    )
    common_remarks = [*generate_remarks(summary), *caps]

    def build_row(subset: str, objects: int, metrics: dict[str, str], remark: str) -> dict[str, str]:
        return {
            "subset": subset,
            "objects": str(objects),
            **metrics,
            "remarks": "; ".join(filter(None, [*common_remarks, remark])),
        }

    unseen_remark = format_unseen_remark(summary.get("unseen", {}))
    yield build_row(
        "all",
        summary["objects"],
        _format_recall(summary["ar"]) | _format_extras(summary),
        unseen_remark and f"unseen: {unseen_remark}",
    )
    for key, kind in SUBSET_NAMES.items():
        for name, subset in summary.get(key, {}).items():
            metrics = _format_recall(subset.get("ar_by_size", subset["ar"]))
            yield build_row(f"{kind} {name}", subset["objects"], metrics, format_trained_remark(subset))


def _format_recall(ar: Summary) -> dict[str, str]:
    """AR by both definitions at each `max_detections`, and `coco` AR by object size at the largest."""
    bins = {
        name: {
            max_detections: cell if isinstance(cell, dict) else {"all": cell}
            for max_detections, cell in cells_by_limit.items()
        }
        for name, cells_by_limit in ar.items()
    }
    largest = list(bins["coco"])[-1]
    metrics = {f"AR@{max_detections}": sizes["all"] for max_detections, sizes in bins["coco"].items()}
    metrics |= {f"{size} AR@{largest}": value for size, value in bins["coco"][largest].items() if size != "all"}
    metrics |= {f"detectron AR@{max_detections}": sizes["all"] for max_detections, sizes in bins["detectron"].items()}
    return {column: format_percent(value) for column, value in metrics.items()}


def _format_extras(summary: Summary) -> dict[str, str]:
    cells: dict[str, str] = {}
    if ap := summary.get("ap"):
        cells |= {
            "AP": format_percent(ap["all"]),
            "AP50": format_percent(ap["0.5"]),
            "AP75": format_percent(ap["0.75"]),
        }
        cells |= zip(("F1", "precision", "recall", "min score", "NMS"), format_f1_cells(ap["best_f1"]))
    if unseen := summary.get("unseen"):
        cells |= {"unseen objects": str(unseen["objects"]), "unseen AUC": format_percent(unseen["auc"])}
        cells |= {
            f"unseen AR@{max_detections}": format_percent(recall) for max_detections, recall in unseen["ar"].items()
        }
    return cells


def _render_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(table)
    return text.getvalue()


def _escape_csv(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _render_markdown(table: Table) -> str:
    delimiter = ["---" if column in _TEXT_COLUMNS else "---:" for column in table[0]]
    return "".join(f"| {' | '.join(row)} |\n" for row in (table[0], delimiter, *table[1:]))


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", html.escape(text, quote=False)).strip()


def _read_table(path: Path) -> Table | None:
    """The escaped cells, if `path` contains only one table, and that starts with `_FIRST_COLUMNS`."""
    try:
        text = read_text(path) if path.is_file() else ""
        if path.suffix.lower() == ".csv":
            table = list(csv.reader(io.StringIO(text, newline=""), strict=True))
        elif all(line.startswith("|") for line in text.strip().splitlines()):
            table = [[cell.strip() for cell in _MARKDOWN_CELL.findall(line)] for line in text.strip().splitlines()]
            table = [row for index, row in enumerate(table) if index != 1 or "".join(row).strip(":-")]
        else:
            return None
    except (RpnError, csv.Error):
        return None
    return table if table and table[0][:3] == _FIRST_COLUMNS else None
