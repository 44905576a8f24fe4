"""`rpn eval-recall`"""

import json
from typing import Any

import click

import rpn_cli
from rpn_cli.cli import options as shared
from rpn_cli.cli.options import add_data_options
from rpn_cli.cli.startup import import_torch
from rpn_cli.errors import RpnError
from rpn_cli.report.tables import format_recall_table
from rpn_cli.runtime.launch import is_main_process


def _parse_top_k(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [shared.COUNT(item) for item in text.split(",")]


@shared.create_command("Measure recall and precision.", example="rpn eval-recall data.yaml --model runs/first --ap")
@click.argument("data", type=shared.DATA)
@click.option("--model", multiple=True, metavar="MODEL", help=f"{shared.MODEL_HELP} Repeat it to compare.")
@click.option(
    "--proposals",
    multiple=True,
    type=shared.DATA,
    help="A proposal file, or a directory of YOLO predictions. Repeat it to compare.",
)
@click.option(
    "--top-k", callback=_parse_top_k, metavar="K,K,...", help="Proposals per image to score.  [default: 100,300,1000]"
)
@click.option("--ap", is_flag=True, help="Also report class-agnostic AP, and the best F1 with its threshold and NMS.")
@shared.category_options
@click.option("--by-category", is_flag=True, help="Also report each category.")
@click.option("--by-shape", is_flag=True, help="Also report by the objects' height / width.")
@shared.json_option
@click.option("--table", type=shared.NEW_FILE, help="Save the metrics as a table: .csv or .md.")
@click.option("--plot", type=shared.NEW_FILE, help="Plot the metrics: .png, .svg or .pdf.")
@click.option(
    "--misses", type=shared.NEW_DIRECTORY, help="Draw the worst missed objects and false positives into this directory."
)
@click.option("--overwrite", is_flag=True, help="Replace a table or plot even if rpn did not write it.")
@click.option(
    "--proposal-format", metavar="NAME", help="The box format of a proposal file: xywh, corners, centres or yxyx."
)
@click.option(
    "--proposal-scale",
    metavar="SCALE",
    help="The image size that a proposal file's boxes are for: pixels, normalised, a factor, WxH, "
    "shorter=N[,longer=M], longer=N or letterbox=N.",
)
@click.option(
    "--proposal-ids", metavar="NAME", help="How a proposal file refers to its images: ids, names, stems or positions."
)
@add_data_options
@shared.inference_options
def eval_recall(as_json: bool, **options: Any) -> None:
    """Measure the recall of models or proposal files on the objects in DATA.

    Where DATA has splits, its validation split is scored. Images that a model was trained on are excluded.
    """
    if options["model"]:
        import_torch()
    metrics = rpn_cli.evaluate(**options)
    if not is_main_process():
        return
    click.echo(json.dumps(metrics, indent=1) if as_json else format_recall_table(metrics))
    summaries = metrics if isinstance(metrics, list) else [metrics]
    if unreadable_count := max(summary["unreadable"] for summary in summaries):
        raise RpnError(f"{unreadable_count:,} of the images could not be read, and their objects count as missed.")
    if undrawn_count := summaries[0].get("undrawn"):
        raise RpnError(f"{undrawn_count:,} of the images could not be read, and were not drawn.")
