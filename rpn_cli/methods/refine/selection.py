"""Proposal selection: the first stage's top boxes, refined `refine_passes` times and scored by both stages."""

import torch.nn.functional as F

from rpn_cli.methods.base import Selector
from rpn_cli.methods.refine.network import RefineNetwork
from rpn_cli.network.candidates import Candidates
from rpn_cli.network.cells import CellTable
from rpn_cli.network.coding import clip_keeping_area
from rpn_cli.network.network import NetworkInputs

_FIRST_STAGE_EXPONENT = 0.5  # the exponent of the first stage's score in the final one
# Refined boxes converge on their objects. Before soft NMS, only near-duplicates above this IoU are suppressed.
_DUPLICATE_IOU = 0.9


class RefineSelector(Selector):
    network: RefineNetwork

    def forward(self, inputs: NetworkInputs) -> Candidates:
        recipe, outputs = self.recipe, self.network(inputs.images)
        boxes, first_log_scores = self.decode_proposals(inputs, outputs, recipe.refine_top_k)

        table = CellTable(outputs.features)
        for _ in range(recipe.refine_passes):
            boxes, logits = self.network.refiner(table, clip_keeping_area(boxes, inputs.sizes))
        log_scores = _FIRST_STAGE_EXPONENT * first_log_scores + F.logsigmoid(logits)

        refined = Candidates(boxes, log_scores).clip_to_images(inputs.sizes).select_top(recipe.refine_top_k)
        top = self.rank_candidates(self.nms(refined, _DUPLICATE_IOU if recipe.soft_nms else recipe.nms_iou))
        return Candidates(top.boxes, recipe.score_power * top.log_scores)
