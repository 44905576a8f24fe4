"""Device-independent optimizations with standard operators: norm folding, channels-last and mixed precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from rpn_cli.backends.base import Backend
from rpn_cli.network.layers import CellNorm, ConvNorm, OutputLayer, get_conv_geometry
from rpn_cli.network.nms import Nms

# Autocast would round `OutputLayer` to half precision, and promote the other two to float32.
_OUTSIDE_AUTOCAST = (OutputLayer, CellNorm, nn.Upsample)


class PortableBackend(Backend):
    def to_device[M: nn.Module](self, module: M) -> M:
        return super().to_device(module).to(memory_format=torch.channels_last)

    def swap_module(self, module: nn.Module, training: bool) -> nn.Module:
        if isinstance(module, nn.Conv2d) and type(module) in (nn.Conv2d, ConvNorm) and module.padding_mode == "zeros":
            dtype = self.dtype if self.mixes_precision else module.weight.dtype
            return self.select_conv_class(module, dtype, training)(module, None if training else dtype)
        if self.mixes_precision and isinstance(module, _OUTSIDE_AUTOCAST):
            return _OutsideAutocast(module, self.device.type)
        return _ExportableNms() if isinstance(module, Nms) else module

    def select_conv_class(self, conv: nn.Conv2d, dtype: torch.dtype, training: bool) -> type["FoldedConv"]:
        """Return the implementation of `conv` for `dtype`."""
        return FoldedConv


def is_folded_block(module: nn.Module) -> bool:
    """Whether `module` is a ResNet block whose frozen norms are part of its convolutions."""
    return isinstance(module, BasicBlock | Bottleneck) and isinstance(module.bn1, nn.Identity)


class FoldedConv(nn.Module):
    """A convolution with its frozen norm, if any, folded into the weights, which is cheaper than scaling the output.

    With `fixed_dtype`, the weights are folded and cast once instead of at each call.
    """

    def __init__(self, conv: nn.Conv2d, fixed_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.conv = conv
        vars(self).update(get_conv_geometry(conv))  # some timm models read these attributes
        self.fixed_parameters: tuple[Tensor, Tensor | None] | None = None
        if fixed_dtype:
            self.fixed_parameters = (
                self.weight.to(fixed_dtype),
                None if self.bias is None else self.bias.to(fixed_dtype),
            )

    @property
    def weight(self) -> Tensor:
        if self.fixed_parameters:
            return self.fixed_parameters[0]
        conv = self.conv
        return conv.weight * conv.scale[:, None, None, None] if isinstance(conv, ConvNorm) else conv.weight

    @property
    def bias(self) -> Tensor | None:
        if self.fixed_parameters:
            return self.fixed_parameters[1]
        return self.conv.shift if isinstance(self.conv, ConvNorm) else self.conv.bias

    def forward(self, feature_map: Tensor) -> Tensor:
        conv = self.conv
        return F.conv2d(feature_map, self.weight, self.bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class _OutsideAutocast(nn.Module):
    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__()
        self.module, self.device_type = module, device_type

    def forward(self, values: Tensor) -> Tensor:
        with torch.autocast(self.device_type, enabled=False):
            return self.module(values)


class _ExportableNms(Nms):
    def compute_image_keep_mask(self, boxes: Tensor, threshold: float) -> Tensor:
        """An exported NMS asserts that it keeps at least 2 boxes, so append 2 empty boxes, which it always keeps."""
        return super().compute_image_keep_mask(F.pad(boxes, (0, 0, 0, 2)), threshold)[:-2]
