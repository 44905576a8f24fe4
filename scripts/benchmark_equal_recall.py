#!/usr/bin/env python
"""Time `refine` against torchvision's RPN at equal recall. Needs `pip install ".[benchmark]"`, and an idle machine.

`fpn`, which has torchvision's network and losses, sets the recall to reach. It and a `refine` of half its size are
trained into RUNS, unless those runs exist.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from benchmarks import peer
from benchmarks.in_process import run_peer_proposals
from benchmarks.processes import time_processes
from benchmarks.timing import measure_seconds, time_contenders
from benchmarks.workload import Workload, write_random_weights

import rpn_cli
from rpn_cli.runtime.device import resolve_device

# Both lists ascend in cost, and the first that reaches the recall is timed.
INFERENCE_SETTINGS: list[dict[str, Any]] = [
    *({"refine_passes": 1, "refine_top_k": count, "top_k_per_level": count // 2} for count in (250, 500, 1000, 2000)),
    {},
]
SHORT_RUNS = [round(60 * 1.5**power) for power in range(12)]  # in steps of two images, at 0.8 of the size


@click.command(help=__doc__)
@click.argument("train", type=click.Path(exists=True, path_type=Path))
@click.argument("val", type=click.Path(exists=True, path_type=Path))
@click.argument("runs", type=click.Path(file_okay=False, path_type=Path))
@click.option("--backbone", default="resnet18", show_default=True)
@click.option("--size", default=320, show_default=True, help="Of `fpn` and torchvision.")
@click.option("--batch-size", "batch", default=4, show_default=True)
@click.option("--epochs", default=4, show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(train: Path, val: Path, runs: Path, backbone: str, size: int, batch: int, epochs: int, repeats: int) -> None:
    train_model = partial(rpn_cli.train, train, resume=True, backbone=backbone, batch_size=batch, epochs=epochs)
    fpn = rpn_cli.load(train_model(out=runs / "fpn", recipe="fpn", size=size))
    refine = train_model(out=runs / "refine", recipe="refine", size=size // 2)
    target_recall = _measure_recall(val, fpn, "fpn")
    with tempfile.TemporaryDirectory() as temporary_directory:
        weights, device = write_random_weights(Path(temporary_directory), backbone), resolve_device("auto").type
        workload = Workload(Path(temporary_directory), train, device, backbone, size, batch, 24, weights)
        _compare_proposal_speed(replace(workload, annotations=val), Path(refine), target_recall, repeats)
        _compare_training_time(workload, val, target_recall[0], fpn.recipe.steps * batch)


def _measure_recall(val: Path, model: Any, name: str) -> tuple[float, float]:
    recall = rpn_cli.evaluate(val, model=model, top_k=[100, 1000])["ar"]["coco"]
    at_100, at_1000 = (recall[max_detections]["all"] for max_detections in ("100", "1000"))
    print(f"{name}: AR@100 {100 * at_100:.1f}, AR@1000 {100 * at_1000:.1f}", flush=True)
    return at_100, at_1000


def _list_eager_peers(workload: Workload) -> list[str]:
    return [name for name in peer.list_variants(workload.device, workload.precision) if "compiled" not in name]


def _compare_proposal_speed(workload: Workload, refine: Path, target_recall: tuple[float, float], repeats: int) -> None:
    for settings in INFERENCE_SETTINGS:
        model = rpn_cli.load(refine, **settings)
        at_100, at_1000 = _measure_recall(workload.annotations, model, f"refine at half the size, {settings}")
        if at_100 >= target_recall[0] and at_1000 >= target_recall[1]:
            break
    else:
        print("At half the size, refine does not reach fpn's recall.")
        return
    files = workload.load_peer_dataset()
    contenders: dict[str, Callable[[], object]] = {
        name: partial(run_peer_proposals, workload, workload.create_peer(name), files)
        for name in _list_eager_peers(workload)
    }
    times = time_contenders({"rpn": lambda: list(model.stream(files.paths)), **contenders}, repeats)
    rpn_speed, peer_speed = len(files.paths) / times.pop("rpn"), len(files.paths) / min(times.values())
    print(
        f"Proposals: {rpn_speed:.1f} images/s against torchvision's {peer_speed:.1f}, "
        f"or {rpn_speed / peer_speed:.1f}x\n",
        flush=True,
    )


def _compare_training_time(workload: Workload, val: Path, target_recall: float, full_run_image_count: int) -> None:
    """rpn is timed as a full process. torchvision's time is scaled from its speed over a few steps."""
    for steps in SHORT_RUNS:
        run = workload.directory / str(steps)
        options = f"--backbone {workload.backbone} --size {round(0.8 * workload.size)} --batch-size 2 --steps {steps}"
        command = [sys.executable, "-m", "rpn_cli", "train", workload.annotations, "--out", run, *options.split()]
        rpn_seconds = measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))
        if _measure_recall(val, run, f"refine after {rpn_seconds:.1f} s of {options}")[0] >= target_recall:
            break
    else:
        print("No short run of refine reaches fpn's AR@100.")
        return
    speed = max(
        metrics["images/s"] for metrics in time_processes("train", workload, _list_eager_peers(workload), 1).values()
    )
    peer_seconds = full_run_image_count / speed
    print(
        f"Training: {rpn_seconds:.1f} s against torchvision's {peer_seconds:,.0f} s, "
        f"or {peer_seconds / rpn_seconds:.0f}x"
    )


if __name__ == "__main__":
    main()
