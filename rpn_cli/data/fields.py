"""Parse single fields of an annotation file, in the variants that labelling tools write. No function raises.

JSON floats arrive unparsed, as bytes. `float` accepts those and quoted numbers alike.
"""

import math
import re
from typing import Any

import numpy as np
from pycocotools import mask

XywhBox = tuple[float, float, float, float]
Outline = tuple[float, float, float, float, float]
NO_BOX = (math.nan,) * 4
MAX_SIDE = 2**31
NAME_KEYS = ("file_name", "filename", "path", "coco_url", "url", "flickr_url")
START_KEYS = ("xmin ymin", "minx miny", "left top", "xtl ytl", "x0 y0", "x1 y1", "x y")
END_KEYS = ("xmax ymax", "maxx maxy", "right bottom", "xbr ybr", "x2 y2", "x1 y1")
CENTRE_KEYS = ("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre")
SIZE_KEYS = ("width height", "w h")
FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "none": False, "": False}
FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}
# Characters of 6 bits from "0" up. Those from "P" up have the continuation bit, so none may come last.
COMPRESSED_RLE = re.compile(r"(?:[P-o]{0,6}[0-O])+")


def parse_id(value: Any) -> int | str | None:
    """1.0 is the id 1. Ids are compared as text, so "1" names it too."""
    if type(value) is int or type(value) is str:
        return value
    if type(value) is bytes and math.isfinite(number := float(value)):
        return int(number) if number.is_integer() else str(number)
    return None


def parse_id_text(value: Any) -> str | None:
    identifier = parse_id(value)
    return None if identifier is None else str(identifier)


def parse_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def parse_flag(value: Any) -> bool | None:
    """None if `value` is not in `FLAGS`."""
    return FLAGS.get(str(parse_id(value) if type(value) is bytes else value).strip().lower())


def parse_box(value: Any) -> XywhBox:
    if type(value) is not list:
        return _parse_named_box(value) if type(value) is dict else NO_BOX
    try:
        x, y, width, height = value
        return float(x), float(y), float(width), float(height)
    except (TypeError, ValueError, OverflowError):
        return NO_BOX


def _parse_named_box(value: dict[str, Any]) -> XywhBox:
    """Parse a JSON object whose keys identify the box convention."""
    numbers = {key.lower().replace("_", ""): parse_number(number) for key, number in value.items()}

    def find_pair(spellings: tuple[str, ...]) -> list[float] | None:
        pairs = (spelling.split() for spelling in spellings)
        return next(([numbers[x], numbers[y]] for x, y in pairs if x in numbers and y in numbers), None)

    start, end, centre, size = map(find_pair, (START_KEYS, END_KEYS, CENTRE_KEYS, SIZE_KEYS))
    if start and size:
        return start[0], start[1], size[0], size[1]
    if start and end:
        return start[0], start[1], end[0] - start[0], end[1] - start[1]
    if centre and size:
        return centre[0] - size[0] / 2, centre[1] - size[1] / 2, size[0], size[1]
    return NO_BOX


def parse_size(width: Any, height: Any) -> tuple[int, int]:
    """Zeros unless both are valid."""
    width, height = parse_number(width), parse_number(height)
    return (round(width), round(height)) if 1 <= width < MAX_SIDE and 1 <= height < MAX_SIDE else (0, 0)


def get_file_name(image: dict[str, Any]) -> str:
    return next((image[key] for key in NAME_KEYS if image.get(key) and isinstance(image[key], str)), "")


def parse_outline(segmentation: Any) -> Outline | None:
    """The x, y, width, height and area of polygons or a run-length mask."""
    try:
        with np.errstate(all="ignore"):
            return _parse_mask(segmentation) if isinstance(segmentation, dict) else _parse_polygons(segmentation)
    except (TypeError, ValueError, OverflowError, LookupError):
        return None


def get_bounding_box(segmentation: Any) -> list[float] | None:
    outline = parse_outline(segmentation)
    return None if outline is None else list(outline[:4])


def _parse_polygons(polygons: Any) -> Outline:
    parts = polygons if isinstance(polygons[0], list) else [polygons]
    rings = [np.array(part, float).reshape(-1, 2) for part in parts if part]
    points = np.concatenate(rings)
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    area = sum(abs(x[:-1] @ y[1:] - x[1:] @ y[:-1] + x[-1] * y[0] - x[0] * y[-1]) for x, y in (r.T for r in rings)) / 2
    return left, top, right - left, bottom - top, float(area)


def _parse_mask(rle: dict[str, Any]) -> Outline | None:
    """Validates the size and the run lengths, which pycocotools does not."""
    height, width = (int(float(side)) for side in rle["size"])
    if min(height, width) < 1 or height * width >= 2**32:
        return None
    counts = rle["counts"] if isinstance(rle["counts"], str) else [int(float(run)) for run in rle["counts"]]
    encoded: Any = {"size": [height, width], "counts": counts}
    if isinstance(counts, list):
        if min(counts) < 0 or sum(counts) != height * width:
            return None
        encoded = mask.frPyObjects(encoded, height, width)
    elif not COMPRESSED_RLE.fullmatch(counts):
        return None
    x, y, width, height = mask.toBbox(encoded).tolist()
    return x, y, width, height, float(mask.area(encoded))
