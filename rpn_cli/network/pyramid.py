"""The levels that the head reads: dense for inference, or only around sampled cells for training.

Shapes: B images, S samples per image, N samples in all, K taps of the head's kernel, C channels.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rpn_cli.network.cells import CellTable, get_kernel_taps
from rpn_cli.network.layers import flatten_conv_weight
from rpn_cli.recipe import Recipe

_FULL_BLOCK_COUNT = 16


class Pyramid(nn.Module):
    """P2 to P6, where P6 is every second cell of P5. Without laterals, the one level is the backbone's last output."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        widths = recipe.backbone_description.widths[: recipe.feature_map_count]
        inputs = widths if recipe.features == "pyramid" else ()
        self.width = width = recipe.pyramid_width if inputs else widths[-1]
        laterals = [nn.Conv2d(channels, width, 1) for channels in inputs]
        outputs = [nn.Conv2d(width, width, 3, padding=1) for _ in inputs if recipe.output_convs]
        for conv in (*laterals, *outputs):
            self.initialise_weight(conv.weight)
            nn.init.zeros_(conv.get_parameter("bias"))
        self.laterals, self.outputs = nn.ModuleList(laterals), nn.ModuleList(outputs)
        self.upsample = nn.Upsample(scale_factor=2.0)

    def initialise_weight(self, weight: Tensor) -> None:
        nn.init.kaiming_uniform_(weight, a=1)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """The features: top-down sums of `feature_maps`, finest first, before the output convolutions."""
        sums = [lateral(feature_map) for lateral, feature_map in zip(self.laterals, feature_maps)]
        for level in reversed(range(len(sums) - 1)):
            sums[level].add_(self.upsample(sums[level + 1]))
        return sums or feature_maps[-1:]

    def compute_levels(self, features: list[Tensor]) -> list[Tensor]:
        feature_maps = [conv(feature_map) for conv, feature_map in zip(self.outputs, features)] or features
        return [*feature_maps, feature_maps[-1][..., ::2, ::2]] if self.laterals else feature_maps

    def compute_patches(self, table: CellTable, anchor_coordinates: Tensor, kernel: int) -> Tensor:
        """`[B, S, K, C]`: the cells of `compute_levels` around `anchor_coordinates` [B, S, 4], from `table`."""
        level, row, column, _ = anchor_coordinates.unbind(-1)
        map_index = level.clamp(max=len(table.heights) - 1)[..., None]
        step = 1 + level[..., None] - map_index  # 2 on P6, which reads every second cell of P5
        y, x = (cell * step for cell in get_kernel_taps(row, column, kernel))
        rows = table.get_row_indices(map_index, y, x)
        if not self.outputs:
            return table.read_rows(rows)
        inputs = table.get_row_indices(map_index[..., None], *get_kernel_taps(y, x, 3))
        outputs = self._convolve_samples(table, map_index.flatten(), inputs.flatten(0, 1)).unflatten(0, level.shape)
        # The head pads each level with zeros, so a cell outside must lose the bias too.
        return outputs * table.is_inside(rows)[..., None]

    def _convolve_samples(self, table: CellTable, map_index: Tensor, rows: Tensor) -> Tensor:
        """`[N, K, C]`: the output convolution of each sample's level, applied to the cells at `rows` [N, K, 9].

        The sample count per level varies, but shapes must be static. So samples are assigned to a fixed number of equal
        blocks, each of one level, and one batched product applies each block's weights.
        """
        block_size = math.ceil(len(map_index) / _FULL_BLOCK_COUNT)
        slot, block_level = _assign_slots(map_index, len(self.outputs), block_size)
        block_count = len(block_level)

        shape = block_count * block_size, *rows.shape[1:]
        empty = table.get_zero_row_indices(torch.arange(math.prod(shape), device=rows.device).view(shape))
        inputs = table.read_rows(empty.index_copy(0, slot, rows)).view(block_count, -1, 9 * self.width)

        convs: list[Any] = list(self.outputs)
        weights = torch.stack([flatten_conv_weight(conv.weight) for conv in convs]).index_select(0, block_level)
        biases = torch.stack([conv.bias for conv in convs]).index_select(0, block_level)
        outputs = torch.baddbmm(biases[:, None], inputs, weights.mT)
        return outputs.view(block_count * block_size, -1, self.width).index_select(0, slot)


def _assign_slots(level: Tensor, level_count: int, block_size: int) -> tuple[Tensor, Tensor]:
    """The slot of each sample, given its `level` [N], and the level of each block of slots."""
    level_mask = level[:, None] == torch.arange(level_count, device=level.device)
    block_counts = (level_mask.sum(0) + block_size - 1) // block_size
    block_ends = block_counts.cumsum(0)
    first_slot = (block_ends - block_counts) * block_size  # of each level
    index_in_level = (level_mask.cumsum(0) * level_mask).sum(1) - 1

    block = torch.arange(_FULL_BLOCK_COUNT + level_count - 1, device=level.device)  # plus partly filled blocks
    block_level = (block[:, None] >= block_ends[:-1]).sum(1)
    return first_slot[level] + index_in_level, block_level
