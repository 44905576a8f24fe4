"""Small layers, with distinct classes so that a backend can recognise them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def get_conv_geometry(conv: nn.Conv2d) -> dict[str, Any]:
    """The constructor arguments of `conv` that define its shape."""
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    return {name: getattr(conv, name) for name in names}


class ConvNorm(nn.Conv2d):
    """A convolution without a bias, and the frozen batch norm after it as a scale and a shift for each channel."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(**get_conv_geometry(conv), bias=False, device="meta")
        self.weight = conv.weight
        # Frozen parameters rather than buffers, which DistributedDataParallel would broadcast at every step.
        self.scale = nn.Parameter(torch.ones(conv.out_channels), requires_grad=False)
        self.shift = nn.Parameter(torch.zeros(conv.out_channels), requires_grad=False)

    def forward(self, feature_map: Tensor) -> Tensor:
        return super().forward(feature_map) * self.scale[:, None, None] + self.shift[:, None, None]


class CellNorm(nn.Module):
    """Normalises each cell of `[..., C]` to zero mean and unit variance, independently of other cells."""

    def forward(self, cells: Tensor) -> Tensor:
        return F.layer_norm(cells, cells.shape[-1:])


class OutputLayer(nn.Linear):
    """Outputs logits or box offsets in float32. Half precision would tie thousands of logits and quantize boxes."""


def promote_to_float32(values: Tensor) -> Tensor:
    """Cast `values` to at least float32, the input dtype of `OutputLayer`."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def flatten_conv_weight(weight: Tensor) -> Tensor:
    """`[C_out, K * C_in]`: a convolution's weight as a linear map of the cells at its K taps."""
    return weight.movedim(1, 3).flatten(1)
