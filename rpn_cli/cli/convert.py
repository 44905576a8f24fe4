"""`rpn convert`"""

import os
from typing import Any

import click

import rpn_cli
from rpn_cli.cli import options as shared
from rpn_cli.cli.startup import import_torch
from rpn_cli.files import is_stream
from rpn_cli.report.tables import escape_control_characters


@shared.create_command(
    "Write a model as ONNX, or for another framework.", example="rpn convert runs/first --out model.onnx"
)
@click.argument("model")
@click.option("--out", type=shared.NEW_FILE, required=True, help="The file to write.")
@click.option(
    "--to",
    metavar="NAME",
    help="onnx, pt2, detectron2, mmdet, torchvision or rpn.  [default: from .onnx, .pt2 or .safetensors]",
)
@click.option("--config", type=shared.FILE, help="The config that another project's checkpoint was trained with.")
@click.option("--card", type=shared.NEW_FILE, help="Also write a model card for the Hugging Face hub.")
@click.option("--overwrite", is_flag=True, help="Replace a file even if rpn did not write it.")
@shared.setting_options
def convert(**options: Any) -> None:
    """Write MODEL in another format, run the result, and compare its boxes with the model's.

    MODEL is anything that --model takes.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would report its use
    import_torch()
    result = rpn_cli.convert(**options)
    from rpn_cli.weights import WEIGHT_FORMATS

    qualifier = "" if WEIGHT_FORMATS[result.format].runner else " when read back by rpn"
    click.echo(
        escape_control_characters(f"Wrote {' and '.join(map(str, result.files))}, in the {result.format} format. ")
        + f"On two resized test images, it gives {result.agreement:.0%} of the model's best boxes{qualifier}.",
        err=any(map(is_stream, result.files)),
    )
