#!/usr/bin/env python
"""Measure rpn at the size of train2017, and kill a run repeatedly. Needs Linux, psutil and 15 GB of disk."""

import json
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
from benchmarks.scoring import sample_random_boxes
from benchmarks.timing import measure_seconds
from PIL import Image

from rpn_cli.data.shapes import draw_shapes
from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.geometry.targets import ImageTargets
from rpn_cli.methods import get_method
from rpn_cli.recipe import RECIPES

IMAGES, BOXES = 118_000, 860_000
SMALL = "--backbone resnet18 --weights none --set pyramid_width=16 --set samples=32 --device cpu"
_PEAK = "from benchmarks.timing import get_peak_megabytes; print(f'peak {get_peak_megabytes():.0f} MB')"


def measure_start_up(directory: Path) -> Iterator[str]:
    for fraction in (0.1, 1):
        path = _write_annotations(directory, int(IMAGES * fraction), int(BOXES * fraction))
        load = f"from rpn_cli.data.load import load_dataset; load_dataset(Path({str(path)!r}))"
        yield f"Loading {int(BOXES * fraction):,} boxes ({path.stat().st_size >> 20} MB): {_measure_program(load)}"
    start_time, metrics = time.perf_counter(), directory / "run" / "metrics.jsonl"
    with _start_training(path, metrics.parent, "--recipe fpn --size 32 --batch-size 64 --workers 2") as process:
        for lines in (1, 3, 6, 9):
            _wait_for_lines(process, metrics, lines)
            processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            memory = sum(child.memory_full_info().pss for child in processes) >> 20
            read = 64 * json.loads(metrics.read_text().splitlines()[-1])["step"]
            yield f"After {time.perf_counter() - start_time:.1f} s and {read:,} images, all processes hold {memory} MB"
        process.terminate()


def measure_crowded_image(_directory: Path) -> Iterator[str]:
    rng = np.random.default_rng(0)
    image_targets = ImageTargets(
        (1067, 800), xywh_to_xyxy(sample_random_boxes(rng, 5000)) * 800 / 480, np.zeros((0, 4))
    )
    for name in ("fpn", "refine"):
        recipe = RECIPES[name][0]
        label = partial(get_method(recipe).build_targets, recipe, AnchorGrid(recipe, (1344, 800)), image_targets, rng)
        seconds = measure_seconds(label)
        tracemalloc.start()
        label()
        yield f"Labelling 5,000 boxes for {name}: {seconds:.2f} s, peak {tracemalloc.get_traced_memory()[1] >> 20} MB"
        tracemalloc.stop()


def measure_export(directory: Path) -> Iterator[str]:
    path = _write_annotations(directory, IMAGES, 1)
    for name in ("npz", "coco"):
        write = f"""
from benchmarks.scoring import *
rng, dataset = np.random.default_rng(0), load_labels(Path({str(path)!r}))
scores = np.linspace(1, 0, 1000).round(7)
stream = (Proposals((sample_random_boxes(rng, 1000) * 16).round() / 16, scores) for _ in range({IMAGES}))
write_proposals(Path({str(directory / "out")!r}), {name!r}, dataset, [], stream)
"""
        yield f"Writing {IMAGES:,} x 1,000 proposals as {name}: {_measure_program(write)}"
        (directory / "out").unlink()


def check_resume_after_kills(directory: Path) -> Iterator[str]:
    """Checkpoints take most of these runs' time, so most kills interrupt a checkpoint."""
    path, rng = draw_shapes(directory, "train", 9, seed=0), random.Random(0)
    for recipe in ("fpn", "refine"):
        uninterrupted, killed = directory / f"{recipe}-straight", directory / f"{recipe}-killed"
        options = f"--size 64 --recipe {recipe} --steps 100 --resume"
        _wait_for_success(_start_training(path, uninterrupted, options))
        kill_count = 0
        for _ in range(20):
            with _start_training(path, killed, f"{options} --checkpoint-every 1") as process:
                assert process.stderr
                next((line for line in process.stderr if line.startswith(b"Hardware")), None)
                time.sleep(rng.uniform(0, 2.5))
                kill_count += process.poll() is None
                process.kill()
        _wait_for_success(_start_training(path, killed, options))
        same = (uninterrupted / "last.safetensors").read_bytes() == (killed / "last.safetensors").read_bytes()
        steps = [json.loads(line)["step"] for line in (killed / "metrics.jsonl").read_text().splitlines()]
        if not same or steps != sorted(set(steps)):
            raise click.ClickException(
                f"{recipe}: the killed run differs from the uninterrupted one, or repeats a line."
            )
        yield f"After {kill_count} kills, {recipe} ends with the same weights, and its {len(steps)} lines do not repeat"


def _write_annotations(directory: Path, images: int, boxes: int) -> Path:
    """With polygons as long as COCO's. The images are links to a few files."""
    rng = np.random.default_rng(0)
    for index in range(images):
        if (file := directory / f"{index}.jpg").exists():
            continue
        if index % 50_000:  # a file can have only so many links
            file.hardlink_to(directory / f"{index - 1}.jpg")
        else:
            Image.new("RGB", (640, 480)).save(file)
    records = [{"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480} for index in range(images)]
    polygon = json.dumps([rng.uniform(0, 480, 54).round(2).tolist()])
    rows = (
        f'{{"segmentation":{polygon},"id":{box_id},"image_id":{image},"category_id":1,"iscrowd":0,"bbox":{box}}}'
        for box_id, (image, box) in enumerate(
            zip(rng.integers(images, size=boxes).tolist(), sample_random_boxes(rng, boxes).round(2).tolist()), 1
        )
    )
    path = directory / f"{boxes}.json"
    path.write_text(f'{{"images":{json.dumps(records)},"annotations":[{",".join(rows)}]}}')
    return path


def _measure_program(code: str) -> str:
    start_time = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", f"from pathlib import Path\n{code}\n{_PEAK}"], cwd=Path(__file__).parent, text=True
    )
    return f"{time.perf_counter() - start_time:.1f} s, {output.strip()}"


def _start_training(annotations: Path, run: Path, options: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "rpn_cli", "train", str(annotations), "--out", str(run)]
    return subprocess.Popen(
        [*command, *f"{SMALL} {options}".split()], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def _wait_for_success(process: "subprocess.Popen[bytes]") -> None:
    stderr = process.communicate()[1]
    if process.returncode:
        raise click.ClickException(stderr.decode())


def _wait_for_lines(process: "subprocess.Popen[bytes]", metrics: Path, lines: int) -> None:
    while not metrics.exists() or metrics.read_text().count("\n") < lines:
        if process.poll() is not None:
            raise click.ClickException(process.communicate()[1].decode())
        time.sleep(0.1)


CHECKS = {
    "start-up": measure_start_up,
    "crowded": measure_crowded_image,
    "export": measure_export,
    "kills": check_resume_after_kills,
}


@click.command(help=__doc__)
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
def main(checks: tuple[str, ...]) -> None:
    for check in checks or CHECKS:
        with tempfile.TemporaryDirectory() as directory:
            for line in CHECKS[check](Path(directory)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
