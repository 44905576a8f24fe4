"""The two-stage network. Norms and small initial weights speed up the first stage's convergence.

The second stage, `Refiner`, pools features aligned to a box, corrects the box, and predicts its IoU.

Shapes: B images, N boxes, G x G sample points per box, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpn_cli.network.cells import CellTable
from rpn_cli.network.coding import get_centres_and_wh
from rpn_cli.network.layers import CellNorm, OutputLayer, promote_to_float32
from rpn_cli.network.network import Head, Network
from rpn_cli.network.pyramid import Pyramid
from rpn_cli.recipe import Recipe

# With a normalised hidden layer, these let the scores become confident within a short run.
_GAIN, _PRIOR_LOGIT = 4.0, -2.0

_GRID_SIZE = 5
_CONTEXT_SCALE = 1.3  # the sample grid covers the box scaled by this, to include both sides of each edge
_CELLS_PER_BOX = 6  # a box reads the coarsest level on which it spans at least this many cells
_HIDDEN_WIDTH = 256
_EDGE_STEP = 0.1  # of the box's width or height, per unit of output
_REFINER_PRIOR_LOGIT = -2.0


class NormalisedPyramid(Pyramid):
    """Each cell is normalised before and after its lateral."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.norm = CellNorm()
        coarser_levels = len(self.laterals) - 1 if recipe.top_down_convs else 0
        self.top_down = nn.ModuleList(nn.Conv2d(self.width, self.width, 3, padding=1) for _ in range(coarser_levels))
        for conv in self.top_down:
            self.initialise_weight(conv.get_parameter("weight"))
            nn.init.zeros_(conv.get_parameter("bias"))

    def initialise_weight(self, weight: Tensor) -> None:
        nn.init.normal_(weight, std=0.01)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        sums = [
            self._normalise_cells(conv(self._normalise_cells(feature_map)))
            for conv, feature_map in zip(self.laterals, feature_maps)
        ]
        for level in reversed(range(1, len(sums))):
            if self.top_down:
                sums[level] = sums[level] + self._normalise_cells(self.top_down[level - 1](sums[level].relu()))
            sums[level - 1].add_(self.upsample(sums[level]), alpha=0.5)
        return [feature_map.relu_() for feature_map in sums]

    def _normalise_cells(self, feature_map: Tensor) -> Tensor:
        return self.norm(feature_map.movedim(1, 3)).movedim(3, 1)


class NormalisedHead(Head):
    def __init__(self, recipe: Recipe, channels: int) -> None:
        super().__init__(recipe, channels)
        self.norm = CellNorm()

    def predict_from_hidden(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = super().predict_from_hidden(self.norm(hidden))
        return _GAIN * logits + _PRIOR_LOGIT, deltas


class Refiner(nn.Module):
    def __init__(self, channels: int, finest_stride: int) -> None:
        super().__init__()
        self.finest_stride = finest_stride
        self.features = nn.Linear(_GRID_SIZE**2 * channels, _HIDDEN_WIDTH)
        self.shape = nn.Linear(4, _HIDDEN_WIDTH)
        hidden = nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH)
        self.hidden = nn.Sequential(
            nn.LayerNorm(_HIDDEN_WIDTH), nn.ReLU(), hidden, nn.LayerNorm(_HIDDEN_WIDTH), nn.ReLU()
        )
        self.outputs = OutputLayer(_HIDDEN_WIDTH, 5)
        # Behind a norm, smaller weights learn faster at the same learning rate.
        for layer, std in ((self.features, 0.005), (hidden, 0.005), (self.outputs, 0.003)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, table: CellTable, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Corrected boxes `[B, N, 4]` and logits `[B, N]`, for `boxes` [B, N, 4] that have an area."""
        _, wh = get_centres_and_wh(boxes)
        octave = (wh / (_CELLS_PER_BOX * self.finest_stride)).log2().mean(dim=-1)
        level = octave.nan_to_num().floor().clamp(0, len(table.heights) - 1)  # a valid index even after divergence
        log_width, log_height = (wh / 64).log().unbind(-1)
        shape = torch.stack([log_width, log_height, log_width - log_height, octave - level], dim=-1)

        aligned = pool_aligned_features(table, boxes, level.long(), self.finest_stride)
        outputs = self.outputs(promote_to_float32(self.hidden(self.features(aligned) + self.shape(shape))))
        outward = (outputs[..., 1:] * _EDGE_STEP).clamp(-0.49, 2)  # so that opposite edges cannot cross
        return boxes + outward * torch.cat([-wh, wh], dim=-1), outputs[..., 0] + _REFINER_PRIOR_LOGIT


def pool_aligned_features(table: CellTable, boxes: Tensor, level: Tensor, finest_stride: int) -> Tensor:
    """`[B, N, G * G * C]`: bilinear samples on a grid over each box, from its `level` [B, N].

    This is RoIAlign with one sample per bin. torchvision's takes one level at a time, which would make shapes vary.
    The boxes' axis comes last throughout, since vector instructions need a long last axis.
    """
    centre, wh = (pair.mT.contiguous()[:, :, None] for pair in get_centres_and_wh(boxes))  # [B, xy, 1, N]
    bin_centres = (torch.arange(_GRID_SIZE, device=boxes.device, dtype=boxes.dtype) + 0.5) / _GRID_SIZE
    in_pixels = centre + wh * ((bin_centres - 0.5) * _CONTEXT_SCALE)[:, None]  # [B, xy, G, N]
    stride = finest_stride * 2**level
    in_cells = (in_pixels / stride[:, None, None])[..., None, :]

    neighbours = in_cells.floor() + torch.arange(2, device=boxes.device)[:, None]  # [B, xy, G, 2, N]
    x, y = neighbours.long().unbind(1)
    x_weight, y_weight = (1 - (neighbours - in_cells).abs()).unbind(1)

    # Both become [B, G rows, G columns, 2, 2, N], and then four neighbours for each point of each box.
    rows = table.get_row_indices(level[:, None, None, None, None], y[:, :, None, :, None], x[:, None, :, None])
    weights = (y_weight[:, :, None, :, None] * x_weight[:, None, :, None]).to(table.cells.dtype)
    rows, weights = (values.movedim(-1, 1).reshape(-1, 4) for values in (rows, weights))
    return F.embedding_bag(rows, table.cells, per_sample_weights=weights, mode="sum").view(*level.shape, -1)


class RefineNetwork(Network):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, NormalisedPyramid, NormalisedHead)
        self.refiner = Refiner(self.pyramid.width, recipe.strides[0])
