"""CPU convolution modules, and the selection of the fastest one for a layer."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpn_cli.backends.cpu.onednn import MKL_IS_SLOW, ONEDNN_DTYPES, OneDnnConv, has_conv_operators
from rpn_cli.backends.cpu.winograd import apply_kernels, convolve_by_winograd, transform_kernels
from rpn_cli.backends.portable import FoldedConv
from rpn_cli.network.cells import CellTable, get_kernel_taps
from rpn_cli.network.layers import flatten_conv_weight

_FULL_PRECISION = (torch.float32, torch.float64)  # in bfloat16, direct convolution is faster
# Below these cell counts per channel, transforming the kernels at every call costs more than Winograd saves. The
# threshold is lower with a backward pass, because torch's is slow.
_MIN_CELLS_PER_CHANNEL_WITH_BACKWARD, _MIN_CELLS_PER_CHANNEL = 1, 4
# Transformed kernels are 4 times as large. Below this cell count, reading them costs more than Winograd saves.
_MIN_CELLS_FOR_FIXED_KERNELS = 48
_MIN_DEPTHWISE_KERNEL_SIZE = 5  # torch's gradient is fast for smaller kernels


def select_training_conv(conv: nn.Conv2d, dtype: torch.dtype) -> type[FoldedConv]:
    if _is_large_depthwise(conv):
        return DepthwiseConv
    if _supports_winograd(conv, dtype):
        return WinogradConv
    return StridedConv if _is_standard_conv(conv) and conv.stride[0] > 1 and dtype in _FULL_PRECISION else FoldedConv


def select_inference_conv(conv: nn.Conv2d, dtype: torch.dtype) -> type[FoldedConv]:
    onednn = dtype in ONEDNN_DTYPES and not isinstance(conv.padding, str) and has_conv_operators()
    if _supports_winograd(conv, dtype) and not (onednn and MKL_IS_SLOW):
        return FixedWinogradConv
    if onednn:
        return OneDnnConv
    return (
        PointwiseConv
        if _is_standard_conv(conv) and conv.kernel_size[0] == 1 and dtype in _FULL_PRECISION
        else FoldedConv
    )


def _is_square_and_centred(conv: nn.Conv2d) -> bool:
    kernel, stride = conv.kernel_size[0], conv.stride[0]
    square = conv.kernel_size == (kernel, kernel) and conv.stride == (stride, stride)
    centred = kernel % 2 == 1 and conv.padding == (kernel // 2, kernel // 2)
    return square and centred and conv.dilation == (1, 1)


def _is_standard_conv(conv: nn.Conv2d) -> bool:
    return _is_square_and_centred(conv) and conv.groups == 1


def _is_large_depthwise(conv: nn.Conv2d) -> bool:
    depthwise = conv.groups == conv.in_channels == conv.out_channels
    large = conv.kernel_size[0] >= _MIN_DEPTHWISE_KERNEL_SIZE
    return depthwise and large and _is_square_and_centred(conv) and conv.stride[0] == 1


def _supports_winograd(conv: nn.Conv2d, dtype: torch.dtype) -> bool:
    return _is_standard_conv(conv) and conv.kernel_size[0] == 3 and conv.stride[0] == 1 and dtype in _FULL_PRECISION


class WinogradConv(FoldedConv):
    def forward(self, feature_map: Tensor) -> Tensor:
        min_cells_per_channel = (
            _MIN_CELLS_PER_CHANNEL_WITH_BACKWARD if feature_map.requires_grad else _MIN_CELLS_PER_CHANNEL
        )
        if feature_map[:, 0].numel() < min_cells_per_channel * feature_map.shape[1]:
            return super().forward(feature_map)
        return convolve_by_winograd(feature_map, self.weight, self.bias)


class FixedWinogradConv(FoldedConv):
    @cached_property
    def kernels(self) -> Tensor:
        return transform_kernels(self.weight).contiguous()

    def forward(self, feature_map: Tensor) -> Tensor:
        if feature_map[0, 0].numel() < _MIN_CELLS_FOR_FIXED_KERNELS:
            return super().forward(feature_map)
        return apply_kernels(feature_map, self.kernels, self.bias)


class StridedConv(FoldedConv):
    """A strided convolution as a matrix product, since torch's backward pass is slowest for stride > 1."""

    def forward(self, feature_map: Tensor) -> Tensor:
        if not feature_map.requires_grad:
            return super().forward(feature_map)
        # Clone, since an in-place ReLU on a view would cost autograd several copies.
        return convolve_by_matmul(feature_map, self.weight, self.bias, self.conv.stride[0]).clone(
            memory_format=torch.channels_last
        )


class PointwiseConv(FoldedConv):
    """A 1x1 convolution as a matrix product. The rounding of `F.conv2d` would depend on the thread count."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return convolve_by_matmul(feature_map, self.weight, self.bias, self.conv.stride[0])


def convolve_by_matmul(feature_map: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """The convolution as one matrix product, with a row of taps for each output cell."""
    kernel = weight.shape[-1]
    if kernel == 1:
        rows = feature_map.movedim(1, 3)[:, ::stride, ::stride].contiguous()
    else:  # `unfold` would have a slow backward pass
        table, map_index = (
            CellTable([feature_map], zero_rows=1),
            torch.zeros(len(feature_map), 1, 1, 1, dtype=torch.long),
        )
        y, x = (torch.arange(0, length, stride) for length in feature_map.shape[2:])
        rows = table.read_rows(table.get_row_indices(map_index, *get_kernel_taps(y[:, None], x, kernel))).flatten(3)
    return F.linear(rows, flatten_conv_weight(weight), bias).movedim(3, 1)


class DepthwiseConv(FoldedConv):
    """For training. torch's weight gradient of a depthwise convolution costs many forward passes."""

    def forward(self, feature_map: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else feature_map.dtype
        bias = self.bias
        return _DepthwiseFunction.apply(
            feature_map.to(dtype), self.weight.to(dtype), None if bias is None else bias.to(dtype)
        )


class _DepthwiseFunction(torch.autograd.Function):
    """Computes the input gradient and the weight gradient as forward convolutions."""

    @staticmethod
    def forward(ctx: Any, feature_map: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(feature_map, weight)
        return F.conv2d(feature_map, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (feature_map, weight), (needs_input, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        padding = weight.shape[-1] // 2
        return (
            F.conv2d(gradient, weight.flip(2, 3), padding=padding, groups=len(weight)) if needs_input else None,
            _compute_weight_gradient(feature_map, gradient, padding) if needs_weight else None,
            gradient.sum((0, 2, 3)) if needs_bias else None,
        )


def _compute_weight_gradient(feature_map: Tensor, gradient: Tensor, padding: int) -> Tensor:
    """Convolve each channel of each image with that channel's output gradient as the kernel."""
    image_count, channels, height, width = feature_map.shape
    planes = feature_map.permute(2, 3, 0, 1).reshape(1, height, width, -1).movedim(3, 1)
    kernels = gradient.reshape(-1, 1, height, width)
    per_image = F.conv2d(planes, kernels, padding=padding, groups=len(kernels))
    return per_image.view(image_count, channels, 1, *per_image.shape[2:]).sum(0)
