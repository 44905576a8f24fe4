"""The CPU backend."""

import torch
from torch import nn

from rpn_cli.backends.cpu.convolution import select_inference_conv, select_training_conv
from rpn_cli.backends.cpu.nms import CpuNms
from rpn_cli.backends.cpu.onednn import CpuLinear, has_linear_operator
from rpn_cli.backends.cpu.resnet import FusedBlock, StemPooling, is_stem_pooling
from rpn_cli.backends.portable import FoldedConv, PortableBackend, is_folded_block
from rpn_cli.network.nms import Nms


class CpuBackend(PortableBackend):
    def swap_module(self, module: nn.Module, training: bool) -> nn.Module:
        if isinstance(module, Nms):
            return CpuNms()
        if is_stem_pooling(module):
            return StemPooling(module)
        if type(module) is nn.Linear and has_linear_operator():
            return CpuLinear(module, self.dtype if self.mixes_precision and not training else None)
        if is_folded_block(module) and not training:
            return FusedBlock(module)
        return super().swap_module(module, training)

    def select_conv_class(self, conv: nn.Conv2d, dtype: torch.dtype, training: bool) -> type[FoldedConv]:
        return (select_training_conv if training else select_inference_conv)(conv, dtype)
