"""Arithmetic on xyxy box tensors `[..., 4]`, and their coding as deltas (dx, dy, log dw, log dh)."""

import math

import torch
from torch import Tensor

_MAX_LOG_SIZE = math.log(1000 / 16)


def get_centres_and_wh(boxes: Tensor) -> tuple[Tensor, Tensor]:
    wh = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + wh / 2, wh


def encode_boxes(boxes: Tensor, references: Tensor) -> Tensor:
    (centre, wh), (reference_centre, reference_wh) = get_centres_and_wh(boxes), get_centres_and_wh(references)
    return torch.cat([(centre - reference_centre) / reference_wh, (wh / reference_wh).log()], dim=-1)


def decode_boxes(deltas: Tensor, references: Tensor) -> Tensor:
    reference_centre, reference_wh = get_centres_and_wh(references)
    centre, half_wh = (
        reference_centre + deltas[..., :2] * reference_wh,
        deltas[..., 2:].clamp(max=_MAX_LOG_SIZE).exp() * reference_wh / 2,
    )
    return torch.cat([centre - half_wh, centre + half_wh], dim=-1)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `boxes` [B, N, 4] to images of `sizes` [B, 2], as width and height."""
    return boxes.clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])


def clip_keeping_area(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Like `clip_boxes`, but width and height stay at least 1 pixel."""
    boxes = clip_boxes(boxes, sizes)
    start = boxes[..., :2].minimum(sizes[:, None] - 1)
    return torch.cat([start, boxes[..., 2:].maximum(start + 1)], dim=-1)


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    """The arguments broadcast, here and below."""
    width, height = (
        (first[..., i + 2].minimum(second[..., i + 2]) - first[..., i].maximum(second[..., i])).clamp(min=0)
        for i in (0, 1)
    )
    return width * height


def compute_intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    intersection = compute_intersection(first, second)
    return intersection, (compute_area(first) + compute_area(second) - intersection).clamp(min=1e-9)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    intersection, union = compute_intersection_and_union(first, second)
    return intersection / union


def compute_giou(first: Tensor, second: Tensor) -> Tensor:
    """IoU minus the uncovered fraction of the pair's bounding box. It has a gradient for disjoint boxes too."""
    intersection, union = compute_intersection_and_union(first, second)
    bounding_box = first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])
    bounding_area = compute_area(torch.cat(bounding_box, dim=-1)).clamp(min=1e-9)
    return intersection / union - (bounding_area - union) / bounding_area
