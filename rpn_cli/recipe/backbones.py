"""Backbone descriptions. Does not import torch or timm."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

STRIDES = (4, 8, 16, 32)

_Size = Annotated[int, Meta(ge=1, le=2**16)]
_Positive = Annotated[float, Meta(gt=0)]
_PerFeatureMap = Annotated[tuple[_Size, ...], Meta(min_length=4, max_length=4)]


@dataclass(frozen=True)
class BackboneDescription:
    """Everything needed to rebuild a backbone, except its code. Model files store these fields by name."""

    family: str  # its key in `network.backbones.FAMILIES`
    architecture: str  # its name without a tag
    widths: _PerFeatureMap  # channels of each feature map, finest first
    repository: str | None = None  # of its pretrained weights, on the Hugging Face hub
    strides: _PerFeatureMap = STRIDES  # pixels per cell of each feature map
    is_frozen: bool = False  # all pretrained weights are frozen, and only the added layers are trained
    has_parallel_branches: bool = False  # as in HRNet: every feature map depends on every stage
    pad_multiple: _Size = 32  # input width and height are padded to a multiple of this
    pixel_mean: Annotated[tuple[float, ...], Meta(min_length=3, max_length=3)] = (123.675, 116.28, 103.53)  # RGB
    pixel_std: Annotated[tuple[_Positive, ...], Meta(min_length=3, max_length=3)] = (58.395, 57.12, 57.375)
    feature_indices: tuple[int, ...] = ()  # timm's `out_indices` for `strides`
    # The constructor arguments that timm would otherwise take from its pretrained configuration.
    num_classes: Annotated[int, Meta(le=2**20)] = 1000  # the classifier is discarded, but consumes random numbers
    fixed_input_size: tuple[_Size, _Size] | None = None  # height and width of a ViT's position embedding


def _describe_resnet(depth: int, first_width: int) -> BackboneDescription:
    widths = tuple(first_width * 2**stage for stage in range(4))
    return BackboneDescription("resnet", f"resnet{depth}", widths, f"timm/resnet{depth}.tv_in1k")


RESNETS = {
    "resnet18": _describe_resnet(18, 64),
    "resnet34": _describe_resnet(34, 64),
    "resnet50": _describe_resnet(50, 256),
    "resnet101": _describe_resnet(101, 256),
    "resnet152": _describe_resnet(152, 256),
}


def scale_to_pixel_values(fractions: Iterable[float]) -> tuple[float, ...]:
    """Scale timm's pixel statistics from 0..1 to 0..255."""
    return tuple(round(255.0 * fraction, 6) for fraction in fractions)
