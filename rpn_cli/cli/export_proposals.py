"""`rpn export-proposals`"""

from pathlib import Path
from typing import Any

import click

import rpn_cli
from rpn_cli.cli import options as shared
from rpn_cli.cli.options import add_data_options
from rpn_cli.cli.startup import import_torch
from rpn_cli.errors import RpnError
from rpn_cli.files import is_stream
from rpn_cli.formats import FORMATS
from rpn_cli.report.tables import escape_control_characters
from rpn_cli.runtime.launch import is_main_process


def _parse_min_score(_context: click.Context, _option: click.Parameter, text: str | None) -> float | str | None:
    return text if text in (None, "auto") else click.FLOAT(text)


@shared.create_command(
    "Write a model's boxes to a file.",
    example="rpn export-proposals photos --model runs/first --min-score auto --out boxes.json",
)
@click.argument("data", metavar="DATA|IMAGE...", type=shared.DATA, nargs=-1, required=True)
@click.option("--model", required=True, metavar="MODEL", help=shared.MODEL_HELP)
@click.option(
    "--out", type=click.Path(path_type=Path), required=True, help="The file to write; for yolo, the directory."
)
@click.option("--format", metavar="NAME", help=f"{', '.join(FORMATS)}.  [default: coco for .json, npz for .npz]")
@click.option("--top-k", type=shared.COUNT, help="Proposals per image.  [default: all that the recipe keeps]")
@click.option(
    "--min-score",
    callback=_parse_min_score,
    metavar="X|auto",
    help="Drop proposals below this score. auto takes the threshold and NMS of the best F1 in validation.",
)
@click.option(
    "--nms", type=click.FloatRange(0, 1), metavar="IOU", help="Apply an additional NMS over all pyramid levels."
)
@click.option("--add-ground-truth", is_flag=True, help="Put the labelled boxes of the model's categories first.")
@click.option(
    "--preview",
    type=shared.NEW_DIRECTORY,
    help="Draw the first 100 images into this directory: each one's top 20 boxes, or all with --min-score.",
)
@click.option("--overwrite", is_flag=True, help="Replace the file --out even if rpn did not write it.")
@add_data_options
@shared.inference_options
def export_proposals(**options: Any) -> None:
    """Write a model's proposals for a dataset, a directory of images, or image files."""
    import_torch()
    result, out = rpn_cli.export_proposals(**options), options["out"]
    if is_main_process():
        summary = f"Wrote {result.boxes:,} boxes for {result.images:,} images to {out}, in the {result.format} format."
        click.echo(escape_control_characters(summary), err=is_stream(out))
        if result.unreadable:
            raise RpnError(f"{len(result.unreadable):,} of those images got no proposals. {result.unreadable[0]}")
