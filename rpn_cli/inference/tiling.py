"""Merge the candidates of an image's views into its proposals, in its own pixels and rounded once."""

import numpy as np

from rpn_cli.geometry.boxes import get_wh, xyxy_to_xywh
from rpn_cli.geometry.nms import apply_nms
from rpn_cli.geometry.views import View, compute_interior_mask
from rpn_cli.inference.inputs import Size
from rpn_cli.network.candidates import Candidates
from rpn_cli.proposals import CORNER_STEP, NO_PROPOSALS, SCORE_DECIMALS, Proposals

_PRE_NMS_FACTOR = 4  # each scale contributes this multiple of `top_k` to the NMS
_RESERVED_FRACTION = 0.1  # of `top_k`, for each scale


def merge_views(image_size: Size, views: list[tuple[View, Candidates]], top_k: int, nms_iou: float) -> Proposals:
    """Each view's candidates are in its own pixels and best first."""
    if not views:
        return NO_PROPOSALS
    per_view = []
    for view, candidates in views:
        boxes, log_scores = (tensor.double().numpy() for tensor in candidates)
        boxes = np.round(view.to_image(boxes) / CORNER_STEP) * CORNER_STEP
        keep = (
            np.isfinite(log_scores) & (get_wh(boxes) > 0).all(axis=1) & compute_interior_mask(view, image_size, boxes)
        )
        per_view.append((boxes[keep], log_scores[keep], np.full(keep.sum(), view.scale[0])))
    boxes, log_scores, scales = (np.concatenate(arrays) for arrays in zip(*per_view))
    order = np.argsort(-log_scores, kind="stable")
    if len(views) > 1:
        order = order[_select_across_tiles(boxes[order], scales[order], top_k, nms_iou)]
    return Proposals(xyxy_to_xywh(boxes[order]), np.exp(log_scores[order]).round(SCORE_DECIMALS))


def _select_across_tiles(boxes: np.ndarray, scales: np.ndarray, top_k: int, nms_iou: float) -> np.ndarray:
    """The ascending indices of the `boxes` to keep, which are those of all views and best first.

    The finest scale has by far the most views, and its near duplicates alone can fill `top_k`. So each scale has a
    reserved fraction, without which the large objects would be lost.
    """
    keep = np.flatnonzero(_rank_within_scale(scales) < _PRE_NMS_FACTOR * top_k)
    keep = keep[apply_nms(boxes[keep], nms_iou)]
    is_unreserved = _rank_within_scale(scales[keep]) >= _RESERVED_FRACTION * top_k
    reserved_first = np.argsort(is_unreserved, kind="stable")
    return np.sort(keep[reserved_first[:top_k]])


def _rank_within_scale(scales: np.ndarray) -> np.ndarray:
    is_member = scales[:, None] == np.unique(scales)
    return (is_member.cumsum(axis=0) - 1)[is_member]
