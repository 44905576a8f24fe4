"""`rpn train`"""

import signal
from typing import Any

import click

import rpn_cli
from rpn_cli.cli import options as shared
from rpn_cli.cli.options import add_data_options
from rpn_cli.cli.startup import import_torch
from rpn_cli.errors import RpnError
from rpn_cli.report.tables import format_recall_table
from rpn_cli.runtime.launch import is_main_process


@shared.create_command("Train a model.", example="rpn train data.yaml --backbone resnet18 --size 320 --out runs/first")
@click.argument("data", type=shared.DATA)
@click.option("--out", type=shared.NEW_DIRECTORY, required=True, metavar="RUN", help="The run directory.")
@click.option(
    "--val", type=shared.DATA, metavar="DATA", help="Data to validate on after each epoch.  [default: DATA's val split]"
)
@click.option("--val-split", metavar="NAME", help="The split to validate on.")
@click.option("--val-images", type=shared.DIRECTORY, help="Like --images, for --val.")
@click.option(
    "--val-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="F",
    help="Hold out this fraction of the images instead. The split is saved with the run.",
)
@shared.category_options
@add_data_options
@shared.recipe_option
@click.option(
    "--backbone",
    metavar="NAME",
    help="resnet18/34/50/101/152, or a timm name such as convnext_tiny.  [default: resnet50]",
)
@click.option(
    "--weights", metavar="imagenet|none|HUB/NAME|FILE", help="The backbone's initial weights.  [default: imagenet]"
)
@click.option("--init-from", metavar="MODEL", help=f"Fine-tune this model. {shared.MODEL_HELP}")
@shared.setting_options
@click.option(
    "--epochs", type=shared.COUNT, metavar="N", help="Length of the run.  [default: 12, but at least 1,000 steps]"
)
@click.option("--steps", type=shared.COUNT, metavar="N", help="Length of the run, instead of --epochs.")
@click.option(
    "--batch-size", type=shared.COUNT, metavar="N", help="Images per step, over all processes.  [default: up to 16]"
)
@click.option(
    "--lr", type=click.FloatRange(0, min_open=True), metavar="X", help="The peak learning rate, used as given."
)
@click.option("--seed", type=int, metavar="N", help="The random seed.  [default: 0]")
@click.option("--resume", is_flag=True, help="Resume the run in --out, or start it if there is none.")
@click.option(
    "--checkpoint-every", type=shared.COUNT, metavar="STEPS", help="The checkpoint interval.  [default: 5 minutes]"
)
@click.option("--max-time", metavar="TIME", help="Save and stop after this long, like 3.5h.")
@shared.device_option
@shared.workers_option
@click.option("--accumulate", type=shared.COUNT, metavar="N", help="Micro-batches per step.  [default: as few as fit]")
@click.option("--compile/--no-compile", default=None, help="Use torch.compile.  [default: for long runs on CUDA]")
def train(**options: Any) -> None:
    """Train a model on the boxes in DATA.

    DATA is a COCO file, a YOLO data.yaml, or a directory of YOLO, COCO, VOC or LabelMe labels.
    """
    import_torch()
    try:
        run = rpn_cli.train(**options)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    if not is_main_process():
        return
    if not run.finished:
        click.echo(f"Saved at step {run.step} of {run.steps}. Run the same command with --resume to continue.")
        raise SystemExit(128 + run.signal if run.signal else 0)
    if run.best:
        click.echo(f"The best model, from step {run.best['step']}: {format_recall_table(run.best['validation'])}\n")
    already = "was already" if run.resumed_at == run.steps else "is"
    click.echo(f"The run {already} finished, after {run.steps} steps. Use it with --model {run.path}")
    if run.unreadable:
        raise RpnError(
            f"Training skipped {run.unreadable:,} unreadable image{'s' * (run.unreadable > 1)}. The model is saved and "
            "usable. `rpn check` lists such files: replace or remove them before the next run."
        )
