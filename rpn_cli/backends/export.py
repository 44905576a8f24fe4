"""The torch.export backend: one graph for any image size, built from the reference network and its selector."""

import copy
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rpn_cli.backends.portable import FoldedConv, PortableBackend
from rpn_cli.errors import RpnError, describe_root_cause, is_out_of_memory
from rpn_cli.geometry.anchors import compute_anchor_wh
from rpn_cli.methods import get_method
from rpn_cli.network.candidates import DROPPED
from rpn_cli.network.layers import get_conv_geometry
from rpn_cli.network.network import Head, Network, NetworkInputs
from rpn_cli.proposals import CORNER_STEP
from rpn_cli.recipe import Recipe

Substitutes = dict[Any, Callable[..., Tensor]]

_PADDING_VALUE = -1e4  # the lowest logit; as the delta of an empty anchor, it decodes to an empty box


class ExportBackend(PortableBackend):
    """Appends `padding_rows` rows, paired with empty anchors, to each level's outputs.

    A level then has at least `top_k_per_level` boxes for any image size, so every shape after the head is static.
    """

    def __init__(self, padding_rows: int) -> None:
        super().__init__(torch.device("cpu"))
        self.padding_rows = padding_rows

    def to_device[M: nn.Module](self, module: M) -> M:
        return module.to(self.device)  # the runtime selects the memory layout

    def swap_module(self, module: nn.Module, training: bool) -> nn.Module:
        if isinstance(module, Head):
            module.register_forward_hook(lambda _head, _inputs, outputs: tuple(map(self._pad_rows, outputs)))
        swapped = super().swap_module(module, training)
        conv = _convert_to_conv2d(swapped) if isinstance(swapped, FoldedConv) else swapped
        # a fixed memory layout, which determines the kernel and so the rounding
        if isinstance(conv, nn.Conv2d):
            conv.register_forward_pre_hook(lambda _conv, inputs: inputs[0].contiguous())
        return conv

    def _pad_rows(self, values: Tensor) -> Tensor:
        padding = values.new_full((values.shape[0], self.padding_rows, *values.shape[2:]), _PADDING_VALUE)
        return torch.cat([values, padding], dim=1)


def _convert_to_conv2d(folded: FoldedConv) -> nn.Conv2d:
    """An `nn.Conv2d` with only the folded weights, so that an exported file omits the unfolded ones."""
    conv = nn.Conv2d(**get_conv_geometry(folded.conv), device="meta")
    conv.weight = nn.Parameter(folded.weight.contiguous(), requires_grad=False)
    conv.bias = None if folded.bias is None else nn.Parameter(folded.bias, requires_grad=False)
    return conv


class FunctionSubstitutionMode(TorchFunctionMode):
    """A context that replaces each torch function in `substitutes` by an equivalent one."""

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.substitutes.get(func, func)(*args, **kwargs or {})


@contextmanager
def patch_timm_same_padding() -> Iterator[None]:
    """timm computes TensorFlow's "same" padding with a float `ceil`, on which the exporter does not terminate."""

    def compute_same_padding(length: int, kernel: int, stride: int, dilation: int) -> int:
        cell_count = (length + stride - 1) // stride
        return max((cell_count - 1) * stride + (kernel - 1) * dilation + 1 - length, 0)

    padding: Any = sys.modules.get("timm.layers.padding")
    with ExitStack() as stack:
        if padding:
            stack.callback(setattr, padding, "get_same_padding", padding.get_same_padding)
            padding.get_same_padding = compute_same_padding
        yield


def _take_along_dim(values: Tensor, indices: Tensor, dim: int) -> Tensor:
    """`Tensor.take_along_dim` would specialize the graph to the length of `values`."""
    shape = list(values.shape)
    shape[dim] = indices.shape[dim]
    return values.gather(dim, indices.expand(shape))


def _compute_log_sigmoid(logits: Tensor) -> Tensor:
    """The exporter's log(sigmoid(x)) would round the highest scores to ties, and the lowest to -inf."""
    return -F.softplus(-logits)


def _sum_weighted_rows(
    rows: Tensor, table: Tensor, *, per_sample_weights: Tensor, mode: str, **_defaults: Any
) -> Tensor:
    """`embedding_bag` for bags of one size. The exporter's is a loop over the bags."""
    assert mode == "sum"
    gathered = table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return (per_sample_weights[:, None] @ gathered)[:, 0]


def _argsort_by_topk(values: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """`argsort` by `topk`, which is stable in ONNX."""
    return values.topk(values.shape[dim], dim, largest=descending).indices


def _clamp_with_float_bounds(values: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """The exporter fails where one bound is an integer and the other is not."""
    bounds = (float(bound) if isinstance(bound, int) and values.is_floating_point() else bound for bound in (min, max))
    return torch.clamp(values, *bounds)


DYNAMIC_SHAPE_SUBSTITUTES: Substitutes = {Tensor.take_along_dim: _take_along_dim}
ONNX_SUBSTITUTES: Substitutes = DYNAMIC_SHAPE_SUBSTITUTES | {
    F.logsigmoid: _compute_log_sigmoid,
    F.embedding_bag: _sum_weighted_rows,
    Tensor.clamp: _clamp_with_float_bounds,
    Tensor.argsort: _argsort_by_topk,
}


class EndToEndModule(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.recipe = recipe = network.recipe
        self.padding_rows = recipe.top_k_per_level
        self.selector = ExportBackend(self.padding_rows).optimize_for_inference(get_method(recipe).selector(network))
        backbone, half_wh = recipe.backbone_description, torch.from_numpy(compute_anchor_wh(recipe)).float() / 2
        self.pad_multiple, self.strides = backbone.pad_multiple, recipe.strides
        self.mean, self.std = (nn.Buffer(torch.tensor(values)) for values in (backbone.pixel_mean, backbone.pixel_std))
        self.cell_anchors = nn.Buffer(torch.cat([-half_wh, half_wh], dim=-1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """xyxy boxes `[N, 4]` in the pixels of `image` ([H, W, 3] uint8), and scores `[N]`, by descending score."""
        original_size = torch.stack(
            [image.new_full((), image.shape[axis], dtype=torch.long) for axis in (1, 0)]
        ).double()
        size = (original_size * self._compute_scale(original_size)).round().clamp(min=1)
        blocks = (size / self.pad_multiple).ceil()
        padded_size = [self.pad_multiple * _convert_to_size(count) for count in blocks.unbind()]
        original_size, size = original_size.float(), size.float()

        anchors = tuple(self._generate_anchors(level, padded_size) for level in range(len(self.strides)))
        [boxes], [log_scores] = self.selector(
            NetworkInputs(self._preprocess_image(image, original_size, size, padded_size), size[None], anchors)
        )

        boxes = (boxes * (original_size / size).repeat(2) / CORNER_STEP).round() * CORNER_STEP
        keep = (log_scores > DROPPED) & (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        indices = keep.nonzero()[:, 0]
        return boxes.index_select(0, indices), log_scores.exp().index_select(0, indices)

    def _compute_scale(self, size: Tensor) -> Tensor:
        """The last of `compute_view_scales`, at which one view covers the full image."""
        recipe, shorter, longer = self.recipe, size[0].minimum(size[1]), size[0].maximum(size[1])
        if recipe.tile:
            return (size.new_tensor(recipe.tile) / longer).clamp(max=1)
        by_shorter = size.new_tensor(recipe.size) / shorter
        by_longer = size.new_tensor(recipe.size * recipe.long_side) / longer
        return by_shorter.minimum(by_longer)

    def _preprocess_image(self, image: Tensor, original_size: Tensor, size: Tensor, padded_size: list[int]) -> Tensor:
        """`[1, 3, H, W]`: resized, normalised and padded."""
        for axis in (0, 1):
            image = _resample_axis(image.transpose(0, 1), original_size[axis], size[axis], padded_size[axis])
        column_mask, row_mask = (torch.arange(padded_size[axis]) < size[axis] for axis in (0, 1))
        normalised = ((image - self.mean) / self.std).permute(2, 0, 1).contiguous()
        return (normalised * (row_mask[:, None] & column_mask))[None]

    def _generate_anchors(self, level: int, padded_size: list[int]) -> Tensor:
        """The anchors of `level` in `AnchorGrid` order, followed by `padding_rows` empty anchors."""
        stride, lines = self.strides[level], []
        for length in padded_size:
            cell_count = (length + stride - 1) // stride
            step = length // cell_count if self.recipe.torchvision_anchors else stride
            lines.append((torch.arange(cell_count, dtype=torch.float32) + self.recipe.anchor_offset) * step)
        x, y = lines[0][None, :, None, None], lines[1][:, None, None, None]
        is_x = torch.tensor([1.0, 0.0, 1.0, 0.0])
        anchors = x * is_x + y * (1 - is_x) + self.cell_anchors[level]  # [rows, columns, A, 4]
        return F.pad(anchors.flatten(0, 2), (0, 0, 0, self.padding_rows))


def _convert_to_size(count: Tensor) -> int:
    size = count.long().item()
    torch._check(size >= 1)
    return size  # type: ignore[return-value]


def _resample_axis(image: Tensor, original_length: Tensor, length: Tensor, padded_size: int) -> Tensor:
    """Resize axis 0 to `length` (bilinear, antialiased), round to integers, and pad it to `padded_size`.

    ONNX's Resize has an `antialias` attribute, but OpenVINO silently ignores it.
    """
    step = original_length / length
    support = step.clamp(min=1)
    centres = (torch.arange(padded_size, dtype=torch.float32)[:, None] + 0.5) * step
    sources = (centres - support + 0.5).floor() + torch.arange(_convert_to_size((2 * support).ceil()))  # [padded, taps]
    weights = (1 - (sources + 0.5 - centres).abs() / support).clamp(min=0) * (
        (sources >= 0) & (sources < original_length)
    )
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-6)
    lines = F.embedding(sources.clamp(min=0).minimum(original_length - 1).long(), image.flatten(1))
    return (torch.bmm(weights[:, None], lines.float()) + 0.5).floor().view(padded_size, image.shape[1], 3)


@contextmanager
def handle_export_errors(recipe: Recipe) -> Iterator[None]:
    """Silence the exporters' warnings and logs, and raise `RpnError` with only the root cause of a failure."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))
        for logger in map(logging.getLogger, ("torch", "torch.export", "torch.onnx", "onnx_ir", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        except Exception as error:  # the exporters raise many exception types
            if isinstance(error, OSError) or is_out_of_memory(error):
                raise
            raise RpnError(
                f"torch cannot export this {recipe.backbone} for images of any size ({describe_root_cause(error)})."
            ) from error


def export_program(network: Network, substitutes: Substitutes) -> torch.export.ExportedProgram:
    """Export the `EndToEndModule` of `network`, with dynamic height and width."""
    module = EndToEndModule(copy.deepcopy(network).requires_grad_(False))
    height, width = torch.export.Dim("height", min=1), torch.export.Dim("width", min=1)
    example = torch.zeros(48, 80, 3, dtype=torch.uint8)
    with torch.no_grad(), FunctionSubstitutionMode(substitutes), patch_timm_same_padding():
        return torch.export.export(module, (example,), dynamic_shapes=({0: height, 1: width},), strict=False)
