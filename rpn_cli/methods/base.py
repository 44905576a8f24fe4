"""The method interface: the network, per-image targets, batch losses and proposal selection."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.geometry.targets import AnchorTargets, ImageTargets
from rpn_cli.network.candidates import Candidates, select_top_candidates
from rpn_cli.network.network import Network, NetworkInputs, NetworkOutputs
from rpn_cli.network.nms import Nms
from rpn_cli.recipe import Recipe

# A method's `AnchorTargets`, stacked over the images, plus the zero-padded `objects` and `crowds` [B, G, 4].
BatchTargets = dict[str, Tensor]


class Criterion(nn.Module, ABC):
    """The network and its losses as one module: the unit that is compiled and distributed.

    Each loss is a sum over images divided by a constant, so micro-batch losses add up to the batch loss for any split.
    Every parameter contributes to the losses, with or without boxes, so all processes build the same graph.
    """

    names: ClassVar[tuple[str, ...]]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    @abstractmethod
    def forward(self, inputs: NetworkInputs, targets: BatchTargets) -> Tensor:
        """One value for each of `names`."""


class Selector(nn.Module, ABC):
    """The network, and the steps from its outputs to a ranked list of boxes."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.recipe, self.nms = network, network.recipe, Nms()
        # Soft NMS changes the ranking, so it needs more boxes than are kept.
        self.ranked_count = 2 * self.recipe.top_k if self.recipe.soft_nms else self.recipe.top_k

    @abstractmethod
    def forward(self, inputs: NetworkInputs) -> Candidates:
        """The `top_k` candidates of each image, by descending score."""

    def decode_proposals(self, inputs: NetworkInputs, outputs: NetworkOutputs, count: int) -> Candidates:
        """Decode each level's best anchors, suppress within the level, and take the best `count` of all."""
        levels = [
            select_top_candidates(logits, deltas, anchors, self.recipe.top_k_per_level).clip_to_images(inputs.sizes)
            for logits, deltas, anchors in zip(outputs.logits, outputs.deltas, inputs.anchors)
        ]
        return self.nms.suppress_per_level(levels, self.recipe.nms_iou, count)

    def rank_candidates(self, candidates: Candidates) -> Candidates:
        if self.recipe.soft_nms:
            candidates = self.nms.apply_soft_nms(candidates.select_top(self.ranked_count))
        return candidates.select_top(self.recipe.top_k)


@dataclass(frozen=True)
class Method:
    network: Callable[[Recipe], Network]
    # Runs in the data loader, and returns fixed shapes.
    build_targets: Callable[[Recipe, AnchorGrid, ImageTargets, np.random.Generator], AnchorTargets]
    criterion: type[Criterion]
    selector: type[Selector]
