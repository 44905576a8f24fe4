"""The network: backbone, pyramid and head.

Shapes: B images, S sampled anchors per image, N anchors of a level, A anchors per cell, K taps, C channels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpn_cli.network.backbones import build_backbone
from rpn_cli.network.cells import CellTable
from rpn_cli.network.layers import OutputLayer, flatten_conv_weight, promote_to_float32
from rpn_cli.network.pyramid import Pyramid
from rpn_cli.recipe import Recipe


class NetworkInputs(NamedTuple):
    images: Tensor  # [B, 3, H, W], normalised and padded
    sizes: Tensor  # [B, 2]: widths and heights without the padding
    anchors: tuple[Tensor, ...]  # [N, 4] for each level


class NetworkOutputs(NamedTuple):
    features: list[Tensor]  # [B, C, H, W], finest first
    logits: tuple[Tensor, ...]  # [B, N] for each level
    deltas: tuple[Tensor, ...]  # [B, N, 4] for each level


class Head(nn.Module):
    """Shared by all levels: a convolution, then a logit and four deltas for each anchor of a cell."""

    def __init__(self, recipe: Recipe, channels: int) -> None:
        super().__init__()
        width = recipe.head_width or channels
        self.conv = nn.Conv2d(channels, width, recipe.head_kernel, padding=recipe.head_kernel // 2)
        self.logits = OutputLayer(width, recipe.anchors_per_cell)
        self.deltas = OutputLayer(width, 4 * recipe.anchors_per_cell)
        for layer in (self.conv, self.logits, self.deltas):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, H * W * A]` and deltas `[B, H * W * A, 4]` of one level `[B, C, H, W]`."""
        logits, deltas = self.predict_from_hidden(self.conv(level).permute(0, 2, 3, 1).flatten(1, 2))
        return logits.flatten(1), deltas.flatten(1, 2)

    def predict_sampled(self, patches: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, S]` and deltas `[B, S, 4]` of anchor `shapes` [B, S] at the centres of `patches` [B, S, K, C]."""
        logits, deltas = self.predict_from_hidden(
            F.linear(patches.flatten(2), flatten_conv_weight(self.conv.weight), self.conv.bias)
        )
        shape_mask = shapes[..., None] == torch.arange(logits.shape[-1], device=shapes.device)
        return (logits * shape_mask).sum(2), (deltas * shape_mask[..., None]).sum(2)

    def predict_from_hidden(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[..., A]` and deltas `[..., A, 4]` from the convolution's output `[..., C]`, which it overwrites."""
        hidden = promote_to_float32(hidden.relu_())
        return self.logits(hidden), self.deltas(hidden).unflatten(-1, (-1, 4))


class Network(nn.Module):
    def __init__(self, recipe: Recipe, pyramid: type[Pyramid] = Pyramid, head: type[Head] = Head) -> None:
        super().__init__()
        self.recipe = recipe
        self.backbone = build_backbone(recipe)
        self.pyramid = pyramid(recipe)
        self.head = head(recipe, self.pyramid.width)

    def forward(self, images: Tensor) -> NetworkOutputs:
        return self.predict_dense(self.extract_features(images))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        return self.pyramid(self.backbone(images))

    def predict_dense(self, features: list[Tensor]) -> NetworkOutputs:
        """The head's outputs for every anchor."""
        logits, deltas = zip(*[self.head(level) for level in self.pyramid.compute_levels(features)])
        return NetworkOutputs(features, logits, deltas)

    def predict_sampled(self, table: CellTable, anchor_coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """The logits `[B, S]` and deltas `[B, S, 4]` of `predict_dense` at `anchor_coordinates` [B, S, 4]."""
        return self.head.predict_sampled(
            self.pyramid.compute_patches(table, anchor_coordinates, self.recipe.head_kernel), anchor_coordinates[..., 3]
        )
