#!/usr/bin/env python
"""Train on generated 4000x3000 photos of 20-pixel and huge objects, with `rpn check`'s advice and without."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 4000, 3000
KINDS = {"tiny": 1, "huge": 2}


def draw_photos(directory: Path, name: str, count: int, seed: int) -> Path:
    """A noisy background with a huge object in each half and 40 tiny ones, among dark ellipses that are not objects."""
    rng = np.random.default_rng(seed)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(count):
        background = rng.integers([50, 70, 40], [110, 130, 90], (HEIGHT // 25, WIDTH // 25, 3), np.uint8)
        photo = Image.fromarray(background).resize((WIDTH, HEIGHT))
        draw = ImageDraw.Draw(photo)
        for x, y in rng.integers([WIDTH, HEIGHT], size=(400, 2)).tolist():
            draw.ellipse([x, y, x + 20, y + 20], fill=tuple(rng.integers(30, 120, 3).tolist()))
        objects = []
        for left in (0, WIDTH // 2):
            size = rng.integers(700, 1700, 2)
            objects.append(("huge", rng.integers([left, 0], [left + WIDTH // 2, HEIGHT] - size), size))
        objects += [("tiny", rng.integers([WIDTH - 22, HEIGHT - 22]), rng.integers(18, 23, 2)) for _ in range(40)]
        for kind, origin, size in objects:
            colour = rng.permutation([255, *rng.integers(256, size=2)]) // (1 if kind == "tiny" else 1.6)
            draw.rectangle([*origin.tolist(), *(origin + size - 1).tolist()], fill=tuple(colour.astype(int).tolist()))
            box = [*origin.tolist(), *size.tolist()]
            annotations.append({"image_id": image_id, "category_id": KINDS[kind], "bbox": box})
        photo.save(directory / f"{name}-{image_id}.jpg", quality=90)
        images.append({"id": image_id, "file_name": f"{name}-{image_id}.jpg"})
    categories = [{"id": index, "name": kind} for kind, index in KINDS.items()]
    path = directory / f"{name}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def run_rpn(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "rpn_cli", *map(str, arguments)], text=True)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", default=250, show_default=True, help="With the advice.")
@click.option("--default-steps", default=100, show_default=True, help="Without it, when a step has 3x the pixels.")
def main(directory: Path, steps: int, default_steps: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    training, validation = draw_photos(directory, "train", 16, seed=0), draw_photos(directory, "val", 5, seed=1)
    report = json.loads(run_rpn("check", training, "--json"))
    print(f"The default anchors reach {report['coverage']:.0%} of the objects. The advice: {report['advice']}")
    for name, length, flags in (("advised", steps, report["advice"]["flags"]), ("default", default_steps, "")):
        options = f"--backbone resnet18 --steps {length} --batch-size 2 --resume {flags}".split()
        run_rpn("train", training, *options, "--out", directory / name)
        run_rpn("export-proposals", validation, "--model", directory / name, "--out", directory / f"{name}.npz")
        for kind in KINDS:
            scored = run_rpn(
                "eval-recall", validation, "--proposals", directory / f"{name}.npz", "--categories", kind, "--json"
            )
            print(f"{name}, {kind}: recall {json.loads(scored)['recall_at_iou']['coco']}", flush=True)


if __name__ == "__main__":
    main()
