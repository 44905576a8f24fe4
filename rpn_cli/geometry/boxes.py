"""Box arithmetic. Boxes are `[..., 4]` xyxy in continuous pixels unless a name says `xywh`."""

from collections.abc import Callable

import numpy as np


def xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    xywh = boxes.copy()
    for axis in 0, 1:  # NumPy is several times faster on a column than on rows of 2
        xywh[..., axis + 2] -= boxes[..., axis]
    return xywh


# The conversion from each box format to xywh.
TO_XYWH: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "xywh": lambda boxes: boxes,
    "corners": xyxy_to_xywh,
    "centres": lambda boxes: np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:]], axis=-1),
    "yxyx": lambda boxes: xyxy_to_xywh(boxes[..., [1, 0, 3, 2]]),
    "inclusive-corners": lambda boxes: xyxy_to_xywh(boxes) + np.array([0, 0, 1, 1]),
}
BOX_FORMAT_DESCRIPTIONS = {
    "xywh": "x, y, width, height",
    "corners": "corners (x1, y1, x2, y2)",
    "centres": "centres (centre x, centre y, width, height)",
    "yxyx": "corners with y first (y1, x1, y2, x2)",
    "inclusive-corners": "corners that are the last pixels inside",
}


def get_wh(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def get_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection area. The arguments broadcast."""
    width, height = (
        np.minimum(first[..., axis + 2], second[..., axis + 2]) - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The arguments broadcast: pass `[N, 1, 4]` and `[M, 4]` for all pairs."""
    intersection = compute_intersection(first, second)
    return intersection / (compute_area(first) + compute_area(second) - intersection)


def clip_boxes(boxes: np.ndarray, size: tuple[int, int] | np.ndarray) -> np.ndarray:
    """Clip `boxes` to `size` (width, height), which is `[2]` or has one row per box."""
    return np.clip(boxes, 0, np.tile(size, 2))


def has_same_aspect_ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether image sizes [..., 2] have the same aspect ratio, up to rounding to integer pixels."""
    difference = np.abs(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])
    return difference <= np.maximum(first, second).max(axis=-1)
