"""`rpn demo`"""

import io
import itertools
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import click

from rpn_cli.cli import options as shared
from rpn_cli.cli.eval_recall import eval_recall
from rpn_cli.cli.export_proposals import export_proposals
from rpn_cli.cli.train import train
from rpn_cli.errors import RpnError

# A small network from random weights, so that nothing is downloaded and two cores are enough.
DEMO_TRAINING = (
    "--backbone resnet18 --weights none --size 64 --steps 200 --batch-size 4 --lr 0.0005 "
    "--set pyramid_width=32 --set samples=64"
)


@shared.create_command("Train, evaluate and export on drawn shapes.", example="rpn demo --out runs/demo")
@click.option("--out", type=shared.NEW_DIRECTORY, metavar="RUN", help="A new or empty directory.  [default: runs/demo]")
@shared.device_option
@click.pass_context
def demo(context: click.Context, out: Path | None, device: str) -> None:
    """Draw a small dataset of shapes, then train, evaluate and export on it. Needs no network."""
    from rpn_cli.data.shapes import draw_shapes

    if out and out.exists() and any(out.iterdir()):
        raise RpnError(f"{out} is not empty. Choose another --out.")
    names = (Path("runs", f"demo-{index}" if index > 1 else "demo") for index in itertools.count(1))
    run = out or next(name for name in names if not name.exists())
    training, validation = draw_shapes(run / "data", "train", 500, seed=1), draw_shapes(run / "data", "val", 40, seed=2)

    def invoke_command(command: click.Command, *arguments: object) -> None:
        argv = [*map(str, arguments), *(["--device", device] if device != "auto" else [])]
        click.secho(f"\n$ rpn {command.name} {shlex.join(argv)}", bold=True, err=True)
        with command.make_context(command.name, argv, context.parent) as inner:
            command.invoke(inner)

    # `eval-recall` prints the recall table next, so show only the last line of `train`'s standard output.
    train_output = io.StringIO()
    try:
        with redirect_stdout(train_output):
            invoke_command(train, training, "--val", validation, "--out", run, *DEMO_TRAINING.split())
    finally:
        for line in train_output.getvalue().splitlines()[-1:]:
            click.echo(line)
    invoke_command(eval_recall, validation, "--model", run, "--top-k", "1,10,100", "--ap", "--plot", run / "recall.png")
    export_options = ["--min-score", "auto", "--preview", run / "preview"]
    invoke_command(export_proposals, validation, "--model", run, "--out", run / "proposals.json", *export_options)
