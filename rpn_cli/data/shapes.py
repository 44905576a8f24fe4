"""The demo's dataset: coloured shapes on a softly textured background."""

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from rpn_cli.files import atomic_write

SHAPES = ("rectangle", "ellipse", "triangle")
MAX_SHAPES = 4
SIZE_RANGE = (0.15, 0.55)  # of the image's shorter side
MAX_OVERLAP = 0.1  # of the smaller of two boxes
MAX_SAMPLING_ATTEMPTS = 20

XywhBox = tuple[int, int, int, int]  # x, y, width, height


def draw_shapes(directory: Path, name: str, count: int, seed: int, size: tuple[int, int] = (160, 128)) -> Path:
    """Write `count` images of `size` (width, height) to `directory/name`, and return their annotation file."""
    rng = np.random.default_rng(seed)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        image = _draw_background(size, rng)
        for box in _sample_boxes(size, rng):
            shape = int(rng.integers(len(SHAPES)))
            _draw_shape(image, SHAPES[shape], box, rng)
            record = {"id": len(annotations) + 1, "image_id": image_id, "category_id": shape + 1}
            annotations.append(record | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        file_name = f"{image_id:06d}.jpg"
        with atomic_write(directory / name / file_name) as file:
            image.save(file, "JPEG", quality=92)
        images.append({"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]})

    document = {
        "info": {"description": "Generated shapes"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": item_id, "name": shape} for item_id, shape in enumerate(SHAPES, start=1)],
    }
    path = directory / "annotations" / f"instances_{name}.json"
    with atomic_write(path) as file:
        file.write(json.dumps(document).encode())
    return path


def _draw_background(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    noise = rng.uniform(50, 110) + rng.normal(0, 10, (6, 8, 1)) + rng.normal(0, 4, (6, 8, 3))
    return Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def _sample_boxes(size: tuple[int, int], rng: np.random.Generator) -> list[XywhBox]:
    box_count = rng.integers(1, MAX_SHAPES + 1)
    boxes: list[XywhBox] = []
    for _ in range(MAX_SAMPLING_ATTEMPTS):
        width, height = (max(2, round(fraction * min(size))) for fraction in rng.uniform(*SIZE_RANGE, 2))
        box = int(rng.integers(size[0] - width + 1)), int(rng.integers(size[1] - height + 1)), width, height
        if all(_compute_overlap(box, other) <= MAX_OVERLAP for other in boxes):
            boxes.append(box)
        if len(boxes) == box_count:
            break
    return boxes


def _compute_overlap(a: XywhBox, b: XywhBox) -> float:
    width, height = (max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return width * height / min(a[2] * a[3], b[2] * b[3])


def _draw_shape(image: Image.Image, shape: str, box: XywhBox, rng: np.random.Generator) -> None:
    hue, saturation, value = rng.uniform((0, 0.5, 0.8), 1)
    colour = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))
    left, top, right, bottom = box[0], box[1], box[0] + box[2] - 1, box[1] + box[3] - 1  # Pillow includes both ends
    drawing = ImageDraw.Draw(image)
    if shape == "rectangle":
        drawing.rectangle((left, top, right, bottom), colour)
    elif shape == "ellipse":
        drawing.ellipse((left, top, right, bottom), colour)
    else:
        drawing.polygon([(left, bottom), (right, bottom), (int(rng.integers(left, right + 1)), top)], colour)
