#!/usr/bin/env python
"""Time rpn beside its peers. Needs `pip install ".[benchmark]"`, and an otherwise idle machine."""

import gc
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import torch
from benchmarks import exported, in_process, peer, reading, scoring
from benchmarks.processes import time_processes
from benchmarks.timing import time_contenders
from benchmarks.workload import KINDS, Workload, generate_dataset, write_random_weights

from rpn_cli.report.tables import format_table
from rpn_cli.runtime.device import resolve_device

TITLES = {
    "step": "One training step",
    "train": "`rpn train`, from JPEG files",
    "propose": "Proposals through the Python API, from files to boxes",
    "export": "`rpn export-proposals`, as a process",
    "onnx": "Converting to ONNX, and proposals from files to boxes in onnxruntime on the CPU",
    "loader": "The loader alone",
    "recall": "`coco` recall from arrays",
    "recall-command": "`rpn eval-recall --proposals`, as a process",
    "yolo": "Opening 100,000 images with YOLO labels, as a process",
    "voc": "Opening 100,000 images with VOC labels, as a process",
    "labelme": "Opening 100,000 images with LabelMe labels, as a process",
    "write": "Writing proposals",
    "help": "`rpn --help`",
}


@click.command(help=f"{__doc__}\n\nPARTS are any of {', '.join(TITLES)}. The default is all.")
@click.argument("parts", nargs=-1, type=click.Choice(list(TITLES)), metavar="[PARTS]...")
@click.option("--annotations", type=click.Path(exists=True, path_type=Path), help="Real data, instead of --kind.")
@click.option("--kind", type=click.Choice(list(KINDS)), default="coco", show_default=True, help="Generated data.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@click.option("--backbone", default="resnet50", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "float32"]), default="auto", show_default=True)
@click.option("--size", default=800, show_default=True)
@click.option("--batch-size", "batch", type=click.IntRange(1), help="[default: 16 on CUDA, 2 on a CPU]")
@click.option(
    "--steps", type=click.IntRange(2), help="Batches to train or propose.  [default: 600 on CUDA, 4 on a CPU]"
)
@click.option("--images", default=5000, show_default=True, help="For recall and writing, with 1,000 proposals each.")
@click.option("--repeats", default=3, show_default=True)
@click.option("--only", multiple=True, metavar="NAME", help='Only these contenders, like "rpn fpn".')
def main(parts: tuple[str, ...], images: int, repeats: int, only: tuple[str, ...], **options: Any) -> None:
    cuda = resolve_device(options["device"]).type == "cuda"
    device = "cuda" if cuda else "cpu"
    rpn_contenders = ["rpn fpn", "rpn refine", *(["rpn fpn compiled", "rpn refine compiled"] if cuda else [])]
    known = [*peer.list_variants(device, options["precision"]), *rpn_contenders]
    if set(only) - set(known):
        raise click.BadParameter(f"choose from {', '.join(map(repr, known))}.", param_hint="--only")
    contenders = list(only) or known
    hardware = (
        torch.cuda.get_device_name() if cuda else torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    )
    with tempfile.TemporaryDirectory() as scratch:
        batch, steps = options["batch"] or (16 if cuda else 2), options["steps"] or (600 if cuda else 4)
        annotations = options["annotations"] or generate_dataset(
            Path(scratch), options["kind"], max(128, batch * steps)
        )
        backbone, weights = options["backbone"], write_random_weights(Path(scratch), options["backbone"])
        size, precision = options["size"], options["precision"]
        workload = Workload(Path(scratch), annotations, device, backbone, size, batch, steps, weights, precision)
        print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        print(f"{workload.backbone}, size {workload.size}, batch {batch}, {steps} steps, {annotations.name}")
        for part in parts or TITLES:
            print(f"\n{TITLES[part]}", flush=True)
            print(_format_results(_run_benchmark(part, workload, contenders, images, repeats)), flush=True)
            gc.collect()
            torch.cuda.empty_cache()  # for the processes of a later part


def _run_benchmark(part: str, workload: Workload, contenders: list[str], images: int, repeats: int) -> in_process.Table:
    eager = [name for name in contenders if "compiled" not in name]
    match part:
        case "step":
            return in_process.time_training_step(workload, contenders, repeats)
        case "train":
            return time_processes(part, workload, contenders, repeats)
        case "propose":
            return in_process.time_proposals(workload, eager, repeats)
        case "export":
            for recipe in ("fpn", "refine"):
                in_process.get_model_path(workload, recipe)
            metrics = time_processes(part, workload, eager, repeats)
            return {name: {"s": row.pop("whole process, s"), **row} for name, row in metrics.items()}
        case "onnx":
            return exported.time_onnx_proposals(workload, eager, repeats)
        case "loader":
            return in_process.time_loader(workload, repeats)
        case "yolo" | "voc" | "labelme":
            return reading.time_label_loading(part, repeats)
        case "help":
            command = [sys.executable, "-m", "rpn_cli", "--help"]
            times = time_contenders(
                {"rpn": lambda: subprocess.run(command, check=True, capture_output=True)}, 3 * repeats
            )
        case _:
            measure = {"recall": scoring.time_recall_from_arrays, "recall-command": scoring.time_recall_command}
            times = measure.get(part, scoring.time_writing)(images, repeats)
    return {name: {"s": seconds} for name, seconds in times.items()}


def _format_results(metrics: in_process.Table) -> str:
    """The first metric is a time or a speed, and the ratio is that to the fastest peer."""
    if not metrics:
        return "None of these contenders takes part."
    columns = list(next(iter(metrics.values())))
    speeds = {name: row[columns[0]] ** (-1 if columns[0] == "s" else 1) for name, row in metrics.items()}
    best = max((speed for name, speed in speeds.items() if not name.startswith("rpn")), default=None)
    rows = [
        [name, f"{speeds[name] / best:.2f}x" if best else "", *(f"{value:.4g}" for value in row.values())]
        for name, row in metrics.items()
    ]
    return format_table([["", "ratio", *columns], *rows])


if __name__ == "__main__":
    main()
