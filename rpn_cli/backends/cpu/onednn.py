"""Convolutions for inference and linear layers that call oneDNN directly, through torch's private operators.

These are the operators that torch.compile emits for a CPU. `F.conv2d` reorders the weights at each call, and needs
another pass over memory for an addition or a ReLU. For a 1x1 kernel, its algorithm, and so its rounding, also depends
on the thread count.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpn_cli.backends.portable import FoldedConv

_CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
ONEDNN_DTYPES = {"AVX2": [torch.float32], "AVX512": [torch.float32, torch.bfloat16]}.get(_CPU_CAPABILITY, [])
# MKL, torch's float32 BLAS, does not use AVX-512 on AMD processors. oneDNN is twice as fast there.
MKL_IS_SLOW = _CPU_CAPABILITY == "AVX512" and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")

# The optimal weight layout depends on the input shape, and another shape's layout can be 100 times slower. So packed
# weights are cached per shape, for inputs small enough to benefit.
_MAX_CELLS_TO_PACK, _PACKED_CACHE_SIZE = 640, 4

_MIN_LINEAR_ROWS = 64  # below this, reordering the weights for oneDNN costs more than it saves


# Under `torch.ops.mkldnn`. They are private, so any torch release may remove them.
_CONV_OPERATORS = ("_convolution_pointwise.default", "_convolution_pointwise_.binary", "_reorder_convolution_weight")


def has_conv_operators() -> bool:
    """Whether torch has every operator that `OneDnnConv` calls."""
    try:
        attrgetter(*_CONV_OPERATORS)(torch.ops.mkldnn)
    except AttributeError:
        return False
    return True


def has_linear_operator() -> bool:
    """Whether torch has the undocumented operator that `CpuLinear` calls."""
    return hasattr(torch, "mkldnn_convolution")


class OneDnnConv(FoldedConv):
    def __init__(self, conv: nn.Conv2d, fixed_dtype: torch.dtype | None) -> None:
        super().__init__(conv, fixed_dtype)
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups

    @cached_property
    def _get_packed_weight(self) -> Callable[[torch.Size, int], Tensor]:
        return lru_cache(_PACKED_CACHE_SIZE)(partial(_pack_weight, self.weight, self._geometry))

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be pickled."""
        return {name: value for name, value in super().__getstate__().items() if name != "_get_packed_weight"}

    def forward(self, feature_map: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise.default(*self._build_arguments(feature_map), "none", [], "")

    def apply_with_relu(self, feature_map: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise.default(*self._build_arguments(feature_map), "relu", [], "")

    def apply_with_shortcut(self, shortcut: Tensor, feature_map: Tensor) -> Tensor:
        """`shortcut + self(feature_map)`, which may overwrite `shortcut`."""
        total = shortcut.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            total, *self._build_arguments(feature_map), "add", 1.0, None, [], ""
        )

    def _build_arguments(self, feature_map: Tensor) -> tuple[Any, ...]:
        weight, (image_count, _, height, width) = self.weight, feature_map.shape
        feature_map = feature_map.to(weight.dtype).contiguous(memory_format=torch.channels_last)
        if self.conv.groups == 1 and image_count * height * width <= _MAX_CELLS_TO_PACK * self.conv.stride[0] ** 2:
            weight = self._get_packed_weight(feature_map.shape, torch.get_num_threads())
        return feature_map, weight, self.bias, *self._geometry


def _pack_weight(weight: Tensor, geometry: tuple[Any, ...], shape: torch.Size, _thread_count: int) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)


class CpuLinear(nn.Module):
    """A linear layer that uses oneDNN where MKL is slow. These dominate ConvNeXt, transformers and the refiner.

    With `fixed_dtype`, the weights are cast once instead of at each call.
    """

    def __init__(self, linear: nn.Linear, fixed_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = (
            tensor.to(fixed_dtype) if fixed_dtype and tensor is not None else tensor
            for tensor in (linear.weight, linear.bias)
        )

    def forward(self, values: Tensor) -> Tensor:
        is_float32 = values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (MKL_IS_SLOW and is_float32 and values.shape[:-1].numel() >= _MIN_LINEAR_ROWS):
            return F.linear(values, self.weight, self.bias)
        return _LinearFunction.apply(values.flatten(0, -2), self.weight, self.bias).unflatten(0, values.shape[:-1])


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _apply_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (needs_rows, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _apply_linear(gradient, weight.T) if needs_rows else None,
            _apply_linear(gradient.T, rows.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of a matrix, as a 1x1 convolution of an image that has a cell for each row."""
    cells = rows.contiguous()[None, None].movedim(3, 1)
    outputs = torch.mkldnn_convolution(cells, weight[..., None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return outputs[0, :, 0].T.detach()  # autograd forbids in-place changes to a view created here
