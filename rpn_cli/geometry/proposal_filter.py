"""Filter proposals by `min_score`, `nms` and `top_k`."""

from dataclasses import dataclass

import numpy as np

from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.geometry.nms import apply_nms
from rpn_cli.proposals import Proposals


@dataclass(frozen=True)
class ProposalFilter:
    min_score: float = 0.0
    nms: float | None = None  # the IoU threshold of an additional NMS over all levels, views and categories
    top_k: int | None = None

    def __call__(self, proposals: Proposals) -> Proposals:
        proposals = proposals.top(int(np.count_nonzero(proposals.scores >= self.min_score)))
        if self.nms is None:
            return proposals.top(self.top_k)
        return proposals.select(apply_nms(xywh_to_xyxy(proposals.boxes), self.nms)).top(self.top_k)
