"""The scored boxes of a batch, in fixed shapes.

Shapes: B images, N boxes. A dropped box keeps its index, with the score `DROPPED`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rpn_cli.network.coding import clip_boxes, decode_boxes

DROPPED = -torch.inf


class Candidates(NamedTuple):
    boxes: Tensor  # [B, N, 4]
    log_scores: Tensor  # [B, N]: logarithms, which unlike scores do not round to a tie near 1

    def gather_rows(self, order: Tensor) -> "Candidates":
        return Candidates(
            self.boxes.take_along_dim(order[..., None], dim=1), self.log_scores.take_along_dim(order, dim=1)
        )

    def select_top(self, count: int) -> "Candidates":
        return self.gather_rows(self.log_scores.argsort(dim=1, descending=True, stable=True)[:, :count])

    def apply_keep_mask(self, keep: Tensor) -> "Candidates":
        return Candidates(self.boxes, self.log_scores.where(keep, DROPPED))

    def clip_to_images(self, sizes: Tensor) -> "Candidates":
        """Clip to images of `sizes` [B, 2], and drop the boxes whose area becomes 0."""
        boxes = clip_boxes(self.boxes, sizes)
        return Candidates(boxes, self.log_scores).apply_keep_mask((boxes[..., 2:] > boxes[..., :2]).all(dim=-1))


def select_top_candidates(logits: Tensor, deltas: Tensor, anchors: Tensor, count: int) -> Candidates:
    """The top `count` of `logits` [B, N], in descending order, decoded from `deltas` [B, N, 4] and `anchors` [N, 4]."""
    logits, order = logits.topk(min(count, logits.shape[1]), dim=1)
    return Candidates(
        decode_boxes(deltas.take_along_dim(order[..., None], dim=1), anchors[order]), F.logsigmoid(logits)
    )


def concatenate_candidates(chunks: list[Candidates]) -> Candidates:
    return Candidates(*(torch.cat(tensors, dim=1) for tensors in zip(*chunks)))
