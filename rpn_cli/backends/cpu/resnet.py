"""ResNet modules for CPU inference: blocks with ReLU and residual addition fused, and the stem's max pooling."""

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from rpn_cli.backends.cpu.onednn import OneDnnConv
from rpn_cli.backends.portable import is_folded_block


class FusedBlock(nn.Module):
    """May overwrite its input, except in a stage's first block, whose input the pyramid reads."""

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        assert is_folded_block(block), "`block` must have no separate norm layers"
        self.convs = nn.ModuleList(conv for name, conv in block.named_children() if name.startswith("conv"))
        self.downsample = block.downsample or nn.Identity()

    def forward(self, feature_map: Tensor) -> Tensor:
        *inner, last = self.convs
        shortcut = self.downsample(feature_map)
        for conv in inner:
            feature_map = (
                conv.apply_with_relu(feature_map) if isinstance(conv, OneDnnConv) else conv(feature_map).relu_()
            )
        total = (
            last.apply_with_shortcut(shortcut, feature_map)
            if isinstance(last, OneDnnConv)
            else last(feature_map).add_(shortcut)
        )
        return total.relu_()  # oneDNN's ReLU would turn NaN into 0, hiding an overflow


def is_stem_pooling(module: nn.Module) -> bool:
    settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    return type(module) is nn.MaxPool2d and [getattr(module, name) for name in settings] == [3, 2, 1, 1, False]


class StemPooling(nn.Module):
    def __init__(self, reference: nn.Module) -> None:
        super().__init__()
        self.reference = reference

    def forward(self, feature_map: Tensor) -> Tensor:
        if feature_map.requires_grad or feature_map.shape[2] % 2 or feature_map.shape[3] % 2:
            return self.reference(feature_map)
        return _pool_rows(_pool_rows(feature_map).mT).mT


def _pool_rows(feature_map: Tensor) -> Tensor:
    """The maximum of each even row and the odd rows on either side of it."""
    even, odd = feature_map[:, :, ::2], feature_map[:, :, 1::2]
    pooled = torch.maximum(even, odd)
    torch.maximum(pooled[:, :, 1:], odd[:, :, :-1], out=pooled[:, :, 1:])
    return pooled
