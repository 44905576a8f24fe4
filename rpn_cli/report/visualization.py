"""Visualizations of proposals, of missed objects and false positives, and of a training batch."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles, UnreadableImage
from rpn_cli.data.value_range import ValueRange
from rpn_cli.evaluation.evaluator import RecallEvaluator
from rpn_cli.files import MARKER
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.geometry.targets import POSITIVE, AnchorTargets, ImageTargets
from rpn_cli.outputs import (
    VISUALIZATION_NAME,
    Inputs,
    check_output_directory,
    is_generated_file,
    write_with_checksum,
)
from rpn_cli.proposals import Proposals

# A colour has the same meaning in every visualization.
OBJECT_COLOUR, MISSED_COLOUR, CROWD_COLOUR = "#00e050", "#ff2020", "#30a0ff"
PROPOSAL_COLOUR, FALSE_POSITIVE_COLOUR, ANCHOR_COLOUR = "#ffd800", "#ff40ff", "#ffffff"
MAX_MISS_IMAGES = 20
_MIN_SIDE, _MAX_SIDE = 1000, 2000  # bounds on the longer side of a visualization
_GRID_CELL_SIDE = 560  # the longer side of an image in a grid
_MAX_GRID_IMAGES = 9
_FONT_SIZE = 14
_MISSES_LEGEND = (
    (MISSED_COLOUR, "missed object (best IoU)"),
    (FALSE_POSITIVE_COLOUR, "false positive (score)"),
    (OBJECT_COLOUR, "recalled object"),
    (CROWD_COLOUR, "crowd"),
)
_load_font = cache(ImageFont.load_default)


class Canvas:
    """`pixels` resized for viewing. Boxes are in the coordinates of an image of `size`."""

    def __init__(self, pixels: np.ndarray, size: tuple[int, int] | None = None, scale: float | None = None) -> None:
        width, height = size or (pixels.shape[1], pixels.shape[0])
        self.scale = scale or min(max(width, height, _MIN_SIDE), _MAX_SIDE) / max(width, height)
        self.image = Image.fromarray(pixels).resize((math.ceil(width * self.scale), math.ceil(height * self.scale)))
        self.draw = ImageDraw.Draw(self.image)

    def draw_boxes(self, xyxy: np.ndarray, colour: str, width: int = 2, labels: Sequence[str] = ()) -> None:
        line_scale = max(1, round(max(self.image.size) / _MAX_SIDE))  # keeps a large image legible when downscaled
        line_width, font_size = line_scale * width, line_scale * _FONT_SIZE
        # Pillow's time is proportional to a line's full length, including the part outside the image.
        clipped = np.clip(xyxy * self.scale, -2 * line_width, np.tile(self.image.size, 2) + 2 * line_width)
        for index, box in enumerate(clipped.tolist()):
            self.draw.rectangle(box, outline=colour, width=line_width)
            if labels:
                text_xy = max(box[0], 0) + 2, max(box[1] - font_size - 2, 0)
                self.draw.text(
                    text_xy, labels[index], "white", _load_font(font_size), stroke_width=2, stroke_fill="black"
                )

    def draw_scored_boxes(self, xyxy: np.ndarray, scores: np.ndarray, colour: str) -> None:
        self.draw_boxes(xyxy[::-1], colour, labels=[f"{score:.2f}" for score in scores[::-1]])


def draw_proposals(pixels: np.ndarray, proposals: Proposals, max_boxes: int | None) -> Image.Image:
    """Draw the top `max_boxes` of `proposals`, above a legend with both counts."""
    canvas, (boxes, scores) = Canvas(pixels), proposals.top(max_boxes)
    canvas.draw_scored_boxes(xywh_to_xyxy(boxes), scores, PROPOSAL_COLOUR)
    return _add_legend(
        canvas.image, [(PROPOSAL_COLOUR, f"top {len(scores):,} of {len(proposals.scores):,} proposals (score)")]
    )


def draw_boxes(pixels: np.ndarray, xyxy: np.ndarray, scores: np.ndarray) -> Image.Image:
    """A copy of uint8 RGB `pixels`, at their original size, with any number of boxes. The first are drawn on top."""
    canvas = Canvas(pixels, scale=1)
    canvas.draw_scored_boxes(xyxy, scores, PROPOSAL_COLOUR)
    return canvas.image


def check_misses_directory(directory: Path, files: ImageFiles, inputs: Inputs) -> list[Path]:
    """Raise if `draw_misses` must not write to `directory`. Returns the earlier visualizations that it replaces."""
    get_stems = cache(lambda: {_sanitize_stem(files.get_path(index)) for index in range(len(files))})

    def will_write(name: str) -> bool:
        match = VISUALIZATION_NAME.fullmatch(name)
        return bool(match and int(match[1]) <= MAX_MISS_IMAGES and match[2] in get_stems())

    is_generated = partial(is_visualization, kind="misses")
    return check_output_directory(directory, is_generated=is_generated, will_write=will_write, inputs=inputs)


def draw_misses(
    dataset: Dataset, files: ImageFiles, evaluator: RecallEvaluator, value_range: ValueRange | None, directory: Path
) -> tuple[int, list[str]]:
    """Draw the images with the most objects whose best IoU is below 0.5, and those with the most false positives.

    False positives are counted at the threshold and NMS of the best F1. Returns the number of images drawn, and an
    error message for each unreadable image.
    """
    best_iou, false_positives = (
        evaluator.get_best_ious(evaluator.detection_limits[-1]),
        evaluator.search_best_f1(dataset).false_boxes,
    )
    missed = (best_iou < 0.5) & ~dataset.crowd
    by_misses = dataset.sum_per_image(missed * (1.0 - best_iou))
    by_false_boxes = np.bincount(false_positives.image, minlength=len(dataset))
    drawn_count, errors = 0, []
    for index in _select_worst_images(by_misses, by_false_boxes):
        try:
            canvas = Canvas(files.read(index, value_range))
        except UnreadableImage as error:
            errors.append(str(error))
            continue
        rows, in_image = dataset.get_box_slice(index), false_positives.image == index
        xyxy, crowd, is_missed = xywh_to_xyxy(dataset.boxes[rows]), dataset.crowd[rows], missed[rows]
        canvas.draw_boxes(xyxy[crowd], CROWD_COLOUR, 1)
        canvas.draw_boxes(xyxy[~is_missed & ~crowd], OBJECT_COLOUR, 1)
        canvas.draw_scored_boxes(
            xywh_to_xyxy(false_positives.boxes[in_image]), false_positives.scores[in_image], FALSE_POSITIVE_COLOUR
        )
        canvas.draw_scored_boxes(xyxy[is_missed], best_iou[rows][is_missed], MISSED_COLOUR)
        drawn_count += 1
        image = _add_legend(canvas.image, _MISSES_LEGEND)
        save_visualization(image, directory / format_visualization_name(drawn_count, files.get_path(index)), "misses")
    return drawn_count, errors


def _select_worst_images(*measures: np.ndarray) -> list[int]:
    """Interleave the top image indices of each of `measures` [I], so that every kind of error is represented."""
    ranked = (
        np.argsort(-measure, kind="stable")[: min(MAX_MISS_IMAGES, np.count_nonzero(measure))].tolist()
        for measure in measures
    )
    interleaved = (index for indices in zip_longest(*ranked) for index in indices if index is not None)
    return list(dict.fromkeys(interleaved))[:MAX_MISS_IMAGES]


def draw_batch(
    examples: Sequence[tuple[np.ndarray, ImageTargets, AnchorTargets]], padded: tuple[int, int], path: Path
) -> None:
    """A batch as the network receives it: cropped, resized, flipped and padded."""
    scale, cells = _GRID_CELL_SIDE / max(padded), []
    for pixels, image_targets, targets in examples[:_MAX_GRID_IMAGES]:
        canvas = Canvas(pixels, image_targets.size, scale)
        canvas.draw_boxes(targets["anchors"][targets["labels"] == POSITIVE], ANCHOR_COLOUR, 1)
        canvas.draw_boxes(image_targets.crowds, CROWD_COLOUR)
        canvas.draw_boxes(image_targets.boxes, OBJECT_COLOUR)
        cells.append(Image.new("RGB", (math.ceil(padded[0] * scale), math.ceil(padded[1] * scale)), "grey"))
        cells[-1].paste(canvas.image)
    legend = [
        (OBJECT_COLOUR, "object"),
        (CROWD_COLOUR, "crowd"),
        (ANCHOR_COLOUR, "positive anchor"),
        ("grey", "padding"),
    ]
    save_visualization(_add_legend(build_image_grid(cells), legend), path, "batch")


def build_image_grid(images: Sequence[Image.Image], gap: int = 6) -> Image.Image:
    columns = math.ceil(math.sqrt(len(images)))
    width, height = (max(lengths) + gap for lengths in zip(*(image.size for image in images)))
    result = Image.new("RGB", (columns * width - gap, math.ceil(len(images) / columns) * height - gap))
    for index, image in enumerate(images):
        result.paste(image, (index % columns * width, index // columns * height))
    return result


def format_visualization_name(rank: int, source: Path) -> str:
    """A file name that is unique by `rank`, and that has no path separator for any `source`."""
    return f"{rank:04d}-{_sanitize_stem(source)}.jpg"


def _sanitize_stem(source: Path) -> str:
    return re.sub(r"[^\w.-]+", "_", source.stem)[:60]


def save_visualization(image: Image.Image, path: Path, kind: str = "proposals") -> None:
    with write_with_checksum(path) as file:
        image.save(file, "JPEG", quality=90, subsampling=0, comment=f"{MARKER} ({kind})")


def is_visualization(path: Path, kind: str = "proposals") -> bool:
    """Whether `save_visualization` wrote `path` under this name, and it is unchanged."""
    if not VISUALIZATION_NAME.fullmatch(path.name) or not is_generated_file(path):
        return False
    with Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment") in (f"{MARKER} ({kind})".encode(), f"{MARKER}: {kind}".encode())


def _add_legend(image: Image.Image, entries: Iterable[tuple[str, str]]) -> Image.Image:
    result = Image.new("RGB", (image.width, image.height + 2 * _FONT_SIZE))
    result.paste(image)
    draw, x = ImageDraw.Draw(result), 8.0
    for colour, text in entries:
        draw.text((x, image.height + _FONT_SIZE / 2), text, colour, font_size=_FONT_SIZE)
        x += draw.textlength(text, font_size=_FONT_SIZE) + 2 * _FONT_SIZE
    return result
