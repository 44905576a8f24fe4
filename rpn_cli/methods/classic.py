"""The RPN of Faster R-CNN (Ren et al., 2015) and of feature pyramids (Lin et al., 2017)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rpn_cli.geometry.anchors import AnchorGrid, label_anchors
from rpn_cli.geometry.boxes import compute_iou
from rpn_cli.geometry.targets import (
    POSITIVE,
    UNUSED,
    AnchorTargets,
    ImageTargets,
    build_anchor_targets,
    sample_negatives,
    select_positives,
)
from rpn_cli.methods.base import BatchTargets, Criterion, Method, Selector
from rpn_cli.network.candidates import Candidates
from rpn_cli.network.cells import CellTable
from rpn_cli.network.coding import encode_boxes
from rpn_cli.network.network import Network, NetworkInputs
from rpn_cli.recipe import Recipe


def build_classic_targets(
    recipe: Recipe, grid: AnchorGrid, image_targets: ImageTargets, rng: np.random.Generator
) -> AnchorTargets:
    """An anchor is positive by its IoU with a box, and regresses to the box that it overlaps most."""
    positive, near = label_anchors(grid, image_targets.boxes, recipe.positive_iou, recipe.negative_iou)
    shuffled = rng.permutation(np.flatnonzero(positive))
    positives = shuffled[select_positives(recipe, grid, image_targets, shuffled)]
    box_indices = (
        compute_iou(grid.get_boxes(positives)[:, None], image_targets.boxes).argmax(axis=1) if len(positives) else []
    )

    def draw_indices(count: int) -> np.ndarray:
        return rng.choice(len(grid), count, replace=False)

    negatives = sample_negatives(recipe, grid, image_targets, near, recipe.samples - len(positives), draw_indices)
    return build_anchor_targets(recipe, grid, positives, image_targets.boxes[box_indices], negatives)


class ClassicCriterion(Criterion):
    """Cross-entropy on the sampled anchors' objectness, and smooth L1 on the positives' deltas."""

    names = ("loss_objectness", "loss_rpn_box_reg")

    def forward(self, inputs: NetworkInputs, targets: BatchTargets) -> Tensor:
        network, recipe = self.network, self.network.recipe
        logits, deltas = network.predict_sampled(
            CellTable(network.extract_features(inputs.images)), targets["anchor_coordinates"]
        )

        positive, used = targets["labels"] == POSITIVE, targets["labels"] != UNUSED
        objectness_loss = F.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        target_deltas = encode_boxes(targets["boxes"], targets["anchors"]).to(deltas.dtype)
        box_loss = F.smooth_l1_loss(deltas, target_deltas, beta=recipe.box_loss_beta, reduction="none").sum(dim=-1)
        return (
            torch.stack([(objectness_loss * used).sum(), (box_loss * positive).sum()])
            / recipe.samples
            / recipe.batch_size
        )


class ClassicSelector(Selector):
    """Ranks the boxes that are decoded from the anchors, without a second stage."""

    def forward(self, inputs: NetworkInputs) -> Candidates:
        return self.rank_candidates(self.decode_proposals(inputs, self.network(inputs.images), self.ranked_count))


CLASSIC = Method(Network, build_classic_targets, ClassicCriterion, ClassicSelector)
