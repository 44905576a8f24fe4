"""3x3 convolutions on a CPU with a quarter of the multiplications, by Winograd's F(4x4, 3x3) algorithm.

Each 6x6 patch of the input and each kernel are transformed so that the patch's 4x4 outputs follow from 36 products
per pair of channels instead of 144. torch's CPU kernels multiply at nearly the hardware's peak rate, so doing
fewer multiplications is the only way to be faster. Results differ from torch's by rounding:
a relative error of a few 1e-6 in float32.

Shapes: B images, C input channels, O output channels. Feature maps are `[B, C, H, W]`, channels last.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The one-dimensional transforms, for the interpolation points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016).
_TRANSFORMS = {
    "input": [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    "kernel": [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    "output": [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
}
_BIAS_INDEX = 7  # the product at points (1, 1), which has coefficient 1 in every output
_PATCHES_PER_STRIP = 128


def convolve_by_winograd(feature_map: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Like `F.conv2d` with a 3x3 kernel, stride 1 and padding 1."""
    return _WinogradFunction.apply(feature_map, weight, bias)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feature_map: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(feature_map, weight)
        # Detach, since autograd forbids in-place changes to a view that a custom function returns.
        return apply_kernels(feature_map, transform_kernels(weight), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (feature_map, weight), needs_gradient = ctx.saved_tensors, ctx.needs_input_grad
        return (
            apply_kernels(gradient, transform_kernels(weight.flip(2, 3)).mT, None) if needs_gradient[0] else None,
            _compute_weight_gradient(feature_map, gradient) if needs_gradient[1] else None,
            gradient.sum(dim=(0, 2, 3)) if needs_gradient[2] else None,
        )


def transform_kernels(weight: Tensor) -> Tensor:
    """`[36, C, O]`, from `weight` [O, C, 3, 3]."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_get_2d_transform("kernel", weight.dtype) @ taps).view(36, *weight.shape[:2]).mT


def apply_kernels(feature_map: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the output of `transform_kernels`. Supports no gradients."""
    image_count, _, height, width = feature_map.shape
    result = feature_map.new_empty(image_count, height, width, kernels.shape[2])
    for image_slice, rows in _iterate_strips(feature_map):
        products = (
            _transform_patches(_get_1d_transform("input", feature_map.dtype), feature_map[image_slice], rows) @ kernels
        )
        if bias is not None:
            products[_BIAS_INDEX] += bias
        # One small product per patch stays in the cache, and parallelizes better than one large product.
        blocks = _get_2d_transform("output", feature_map.dtype) @ products.transpose(0, 1)
        _copy_blocks(blocks, result[image_slice, rows])
    return result.permute(0, 3, 1, 2)


def _compute_weight_gradient(feature_map: Tensor, gradient: Tensor) -> Tensor:
    total = feature_map.new_zeros(36, gradient.shape[1], feature_map.shape[1])
    for image_slice, rows in _iterate_strips(feature_map):
        total.baddbmm_(
            _transform_patches(_get_1d_transform("output", feature_map.dtype).T, gradient[image_slice], rows).mT,
            _transform_patches(_get_1d_transform("input", feature_map.dtype), feature_map[image_slice], rows),
        )
    return (
        (_get_2d_transform("kernel", feature_map.dtype).T @ total.flatten(1))
        .view(3, 3, *total.shape[1:])
        .permute(2, 3, 0, 1)
    )


def _iterate_strips(feature_map: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield image and row slices of strips that fit the cache. Each strip has complete rows of patches."""
    rows, columns = (math.ceil(length / 4) for length in feature_map.shape[2:])
    image_count = max(1, _PATCHES_PER_STRIP // (rows * columns))
    step = math.ceil(rows / math.ceil(rows * columns / _PATCHES_PER_STRIP))
    for first, top in product(range(0, len(feature_map), image_count), range(0, rows, step)):
        yield slice(first, first + image_count), slice(4 * top, 4 * min(rows, top + step))


def _transform_patches(transform: Tensor, feature_map: Tensor, rows: slice) -> Tensor:
    """`[36, patches, C]`: `transform` [6, patch_size] applied to both axes of patches at stride 4."""
    (_, channels, height, width), patch_size = feature_map.shape, transform.shape[1]
    margin = (patch_size - 4) // 2
    top, bottom = rows.start - margin, rows.stop + margin
    padding = 0, 0, margin, margin + -width % 4, max(0, -top), max(0, bottom - height)
    strip = F.pad(feature_map[:, :, max(0, top) : bottom].permute(0, 2, 3, 1), padding)
    vertical = (transform @ strip.flatten(2).unfold(1, patch_size, 4).mT).unflatten(
        3, (-1, channels)
    )  # [B, rows, 6, W, C]
    horizontal = vertical.unfold(3, patch_size, 4).permute(2, 5, 0, 1, 3, 4).reshape(6, patch_size, -1)
    return (transform @ horizontal).view(36, -1, channels)


def _copy_blocks(blocks: Tensor, strip: Tensor) -> None:
    """Copy `blocks` [patches, 16, O] into `strip` [B, H, W, O], cropped to H and W."""
    image_count, height, width, channels = strip.shape
    cells = blocks.view(image_count, math.ceil(height / 4), -1, 4, 4, channels).transpose(2, 3)
    if height % 4 or width % 4:
        strip.copy_(cells.flatten(3, 4).flatten(1, 2)[:, :height, :width])
    else:
        strip.view(cells.shape).copy_(cells)


@cache
def _get_1d_transform(name: str, dtype: torch.dtype) -> Tensor:
    return torch.tensor(_TRANSFORMS[name], dtype=dtype)


@cache
def _get_2d_transform(name: str, dtype: torch.dtype) -> Tensor:
    """The Kronecker product that applies transform `name` to both axes."""
    transform = _get_1d_transform(name, torch.float64)
    return torch.kron(transform, transform).to(dtype)
