"""Non-maximum suppression, hard and soft. Shapes: B images, N boxes, by descending score except for dropped ones."""

import torch
import torchvision
from torch import Tensor, nn

from rpn_cli.network.candidates import DROPPED, Candidates, concatenate_candidates
from rpn_cli.network.coding import compute_iou

SOFT_NMS_MIN_IOU = 0.5  # soft NMS does not change a score below this IoU
_ROW_CHUNK_SIZE = 250  # rows of the IoU matrix per iteration


class Nms(nn.Module):
    """A module without parameters, so that a backend can replace it."""

    def forward(self, candidates: Candidates, threshold: float) -> Candidates:
        """Drop each box that has IoU > `threshold` with a kept, higher-ranked box."""
        valid = candidates.log_scores != DROPPED
        return candidates.apply_keep_mask(self.compute_keep_mask(candidates.boxes * valid[..., None], threshold))

    def suppress_per_level(self, levels: list[Candidates], threshold: float, count: int) -> Candidates:
        """Apply NMS to each of `levels`, and return the top `count` of all."""
        return concatenate_candidates([self(level, threshold) for level in levels]).select_top(count)

    def apply_soft_nms(self, candidates: Candidates) -> Candidates:
        """Scale each score by 2 x (1 - its highest IoU with a higher-ranked box), where that lowers it.

        Near duplicates then rank behind other objects, yet still fill a large `top_k`.
        """
        factors = ((1 - self.compute_max_overlaps(candidates.boxes)) / (1 - SOFT_NMS_MIN_IOU)).clamp(1e-6, 1)
        return Candidates(candidates.boxes, candidates.log_scores + factors.log())

    def compute_keep_mask(self, boxes: Tensor, threshold: float) -> Tensor:
        """`[B, N]`: which of `boxes` [B, N, 4] greedy NMS keeps. Those without an area overlap nothing."""
        return torch.stack([self.compute_image_keep_mask(image, threshold) for image in boxes])

    def compute_image_keep_mask(self, boxes: Tensor, threshold: float) -> Tensor:
        descending_scores = torch.arange(boxes.shape[0], 0, -1, dtype=boxes.dtype, device=boxes.device)
        keep_indices = torchvision.ops.nms(boxes, descending_scores, threshold)
        return torch.zeros_like(descending_scores, dtype=torch.bool).index_fill(0, keep_indices, True)

    def compute_max_overlaps(self, boxes: Tensor) -> Tensor:
        """`[B, N]`: each box's highest IoU with a higher-ranked box. Below `SOFT_NMS_MIN_IOU`, a backend may give 0."""
        chunks = []
        for start in range(0, boxes.shape[1], _ROW_CHUNK_SIZE):
            end = start + _ROW_CHUNK_SIZE
            overlaps = compute_iou(boxes[:, start:end, None], boxes[:, None, :end])
            chunks.append(overlaps.tril_(start - 1).amax(dim=2))
        return torch.cat(chunks, dim=1)
