"""Losses of both stages: GIoU for the boxes, and cross-entropy against the box's IoU for the scores.

Shapes: B images, S samples per image, G objects. Each loss is summed over the images.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rpn_cli.geometry.targets import POSITIVE, UNUSED
from rpn_cli.methods.base import BatchTargets, Criterion
from rpn_cli.methods.refine.network import RefineNetwork
from rpn_cli.methods.refine.targets import POOL_SIZE
from rpn_cli.network.candidates import select_top_candidates
from rpn_cli.network.cells import CellTable
from rpn_cli.network.coding import (
    clip_keeping_area,
    compute_area,
    compute_giou,
    compute_intersection,
    compute_iou,
    decode_boxes,
    get_centres_and_wh,
)
from rpn_cli.network.network import NetworkInputs

_SCORE_WEIGHT, _BOX_WEIGHT = 2.0, 12.0  # of the first stage
_SECOND_BOX_WEIGHT, _EDGE_WEIGHT = 10.0, 0.5
_MIN_REGRESSION_IOU = 0.4  # below this IoU, a second-stage box has no box loss and a target score of 0
_BACKGROUND_IOU = 0.3  # below this IoU, a second-stage box is weighted as background
_REFINER_ITERATIONS = 2
_LABEL_CHUNK_SIZE = 1024


class RefineCriterion(Criterion):
    names = ("loss_objectness", "loss_rpn_box_reg", "loss_refine_score", "loss_refine_box")
    network: RefineNetwork

    def forward(self, inputs: NetworkInputs, targets: BatchTargets) -> Tensor:
        features = self.network.extract_features(inputs.images)
        table = CellTable(features)
        logits, deltas = self.network.predict_sampled(table, targets["anchor_coordinates"])
        predicted = decode_boxes(deltas, targets["anchors"])
        with torch.no_grad():
            boxes = self._sample_second_stage_boxes(inputs, features, predicted, targets)
        first = _compute_first_stage_losses(logits, predicted, targets)
        second = self._compute_second_stage_losses(table, boxes, inputs.sizes, targets)
        return torch.cat([first, second]) / self.network.recipe.batch_size

    def _sample_second_stage_boxes(
        self, inputs: NetworkInputs, features: list[Tensor], predicted: Tensor, targets: BatchTargets
    ) -> Tensor:
        """`[B, S, 4]`: the positives' predicted boxes, jittered objects, and a sample of the top proposals."""
        _, logits, deltas = self.network.predict_dense(features)
        pool = select_top_candidates(
            torch.cat(logits, dim=1), torch.cat(deltas, dim=1), torch.cat(inputs.anchors), POOL_SIZE
        )
        sampled_boxes, jittered = pool.gather_rows(targets["ranks"]).boxes, targets["jittered"]
        others = jittered.where(compute_area(jittered)[..., None] > 0, sampled_boxes)
        return predicted.where(targets["labels"][..., None] == POSITIVE, others)

    def _compute_second_stage_losses(
        self, table: CellTable, boxes: Tensor, sizes: Tensor, targets: BatchTargets
    ) -> Tensor:
        """Score and box losses over two passes, so that the refiner also learns from its own output."""
        has_image = (targets["labels"] != UNUSED).any(dim=1, keepdim=True)
        boxes, losses = clip_keeping_area(boxes, sizes), []
        overlap, closest = _match_objects(boxes, targets["objects"])
        for _ in range(_REFINER_ITERATIONS):
            weight = torch.where(overlap >= _BACKGROUND_IOU, 1.0, targets["background_weights"][:, 1:])
            corrected, logits = self.network.refiner(table, boxes)
            box_loss = _compute_box_loss(corrected, closest) * (overlap >= _MIN_REGRESSION_IOU)

            boxes = clip_keeping_area(corrected.detach(), sizes)
            overlap, closest = _match_objects(boxes, targets["objects"])
            target_score = ((overlap - _MIN_REGRESSION_IOU) / (1 - _MIN_REGRESSION_IOU)).clamp(0, 1)
            ignored = (target_score == 0) & _is_in_crowd(boxes, targets["crowds"]) & self.network.recipe.ignore_crowds
            score_loss = F.binary_cross_entropy_with_logits(logits, target_score, reduction="none") * (
                has_image & ~ignored
            )
            losses.append(torch.stack([(score_loss * weight).sum(), _SECOND_BOX_WEIGHT * box_loss.sum()]))
        return torch.stack(losses).sum(dim=0) / boxes.shape[1]


def _compute_first_stage_losses(logits: Tensor, boxes: Tensor, targets: BatchTargets) -> Tensor:
    """Score and box losses of the sampled anchors' `logits` [B, S] and predicted `boxes` [B, S, 4]."""
    positive, used = targets["labels"] == POSITIVE, targets["labels"] != UNUSED
    target_score = compute_iou(boxes.detach(), targets["boxes"]) * positive
    weight = torch.where(positive, 1.0, targets["background_weights"][:, :1]) * used
    score_loss = F.binary_cross_entropy_with_logits(logits, target_score, reduction="none") * weight
    box_loss = (1 - compute_giou(boxes, targets["boxes"])) * positive
    return torch.stack([_SCORE_WEIGHT * score_loss.sum(), _BOX_WEIGHT * box_loss.sum()]) / logits.shape[1]


def _compute_box_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """`[B, S]`: GIoU, and the L1 edge error in units of the target's width and height."""
    unit = get_centres_and_wh(target_boxes)[1].clamp(min=4).repeat(1, 1, 2)
    edge_error = ((boxes - target_boxes).abs() / unit).sum(dim=-1)
    return 1 - compute_giou(boxes, target_boxes) + _EDGE_WEIGHT * edge_error


def _match_objects(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU `[B, S]` with any of `objects` [B, G, 4], and that object `[B, S, 4]`."""
    overlaps, closest = [], []
    for chunk in objects.split(_LABEL_CHUNK_SIZE, dim=1):
        overlap, index = compute_iou(boxes[:, :, None], chunk[:, None]).max(dim=2)
        overlaps.append(overlap)
        closest.append(chunk.take_along_dim(index[..., None], dim=1))
    overlap, best_chunk = torch.stack(overlaps).max(dim=0)
    return overlap, torch.stack(closest).take_along_dim(best_chunk[None, ..., None], dim=0)[0]


def _is_in_crowd(boxes: Tensor, crowds: Tensor) -> Tensor:
    """`[B, S]`: which boxes lie more than half inside one of `crowds` [B, G, 4]."""
    intersections = [
        compute_intersection(boxes[:, :, None], chunk[:, None]).amax(dim=2)
        for chunk in crowds.split(_LABEL_CHUNK_SIZE, 1)
    ]
    return torch.stack(intersections).amax(dim=0) > compute_area(boxes) / 2
