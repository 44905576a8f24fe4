"""Builds torchvision's `FasterRCNN` around an RPN from `rpn convert --to torchvision`. It needs torchvision alone."""

from collections import OrderedDict
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, IntermediateLayerGetter
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes
from torchvision.ops import FrozenBatchNorm2d


def faster_rcnn(path: str | PathLike[str], num_classes: int, **options: Any) -> FasterRCNN:
    """Load the backbone and the RPN from `path`, and add a new second stage. `options` are passed to `FasterRCNN`."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    state, settings = checkpoint["model"], checkpoint["settings"]
    head_width, width = state["rpn.head.conv.0.0.weight"].shape[:2]
    anchors = TrainedAnchors(settings)
    stored_options = {
        "min_size": (*settings["training_sizes"], settings["size"]),  # inference uses the last one
        "max_size": settings["size"] * settings["long_side"],
        "image_mean": [value / 255 for value in settings["pixel_mean"]],
        "image_std": [value / 255 for value in settings["pixel_std"]],
        "rpn_anchor_generator": anchors,
        "rpn_head": _build_head(width, head_width, anchors.num_anchors_per_location()[0]),
        "rpn_pre_nms_top_n_test": settings["top_k_per_level"],
        "rpn_post_nms_top_n_test": settings["top_k"],
        "rpn_nms_thresh": settings["nms_iou"],
        "rpn_fg_iou_thresh": settings["positive_iou"],
        "rpn_bg_iou_thresh": settings["negative_iou"],
        "rpn_batch_size_per_image": settings["samples"],
        "rpn_positive_fraction": settings["positive_fraction"],
    }
    model = FasterRCNN(_build_backbone(settings, width), num_classes, **stored_options | options)
    model.transform = AntialiasedTransform(model.transform)
    model.load_state_dict(model.roi_heads.state_dict(prefix="roi_heads.") | state)
    return model


class AntialiasedTransform(GeneralizedRCNNTransform):
    """Resizes as the RPN's training did. torchvision does not antialias, and truncates the size instead of rounding."""

    def __init__(self, base: GeneralizedRCNNTransform) -> None:
        super().__init__(
            base.min_size, base.max_size, base.image_mean, base.image_std, base.size_divisible, base.fixed_size
        )
        self._skip_resize = base._skip_resize

    def resize(self, image: Tensor, target: dict[str, Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor] | None]:
        if self.training and self._skip_resize:
            return image, target
        shape = list(image.shape[-2:])
        min_size = self.torch_choice(self.min_size) if self.training else self.min_size[-1]
        scale = min(min_size / min(shape), self.max_size / max(shape))
        size = list(self.fixed_size[::-1]) if self.fixed_size else [max(1, round(side * scale)) for side in shape]
        image = nn.functional.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        return image, target and target | {"boxes": resize_boxes(target["boxes"], shape, size)}


class TrainedAnchors(AnchorGenerator):
    """The anchors that the weights were trained with. torchvision's own would round their sides and their strides."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.strides = settings["strides"]
        sizes = torch.tensor(settings["anchor_sizes"]).view(len(self.strides), -1).tolist()
        super().__init__(sizes, [settings["anchor_ratios"]] * len(self.strides))
        self.rounds_strides = settings["torchvision_anchors"]
        half_wh = torch.tensor(settings["anchor_sides"]) / 2
        centres = settings["anchor_offset"] * torch.tensor(self.strides)[:, None, None]
        self.cell_anchors = list(torch.cat([centres - half_wh, centres + half_wh], dim=-1))

    def grid_anchors(self, grid_sizes: list[list[int]], strides: list[list[Tensor]]) -> list[Tensor]:
        exact = [[torch.full_like(pair[0], stride)] * 2 for pair, stride in zip(strides, self.strides)]
        return super().grid_anchors(grid_sizes, strides if self.rounds_strides else exact)


def _build_backbone(settings: dict[str, Any], width: int) -> nn.Module:
    norm = partial(nn.GroupNorm, 32) if settings["group_norm"] else FrozenBatchNorm2d
    resnet = get_model(settings["backbone"], norm_layer=norm)
    stages = {f"layer{index + 1}": str(index) for index in range(4)}
    for first, *_ in map(resnet.get_submodule, stages if settings["stride_in_1x1"] else ()):
        first.conv1.stride, first.conv2.stride = first.conv2.stride, first.conv1.stride
    for name in () if settings["group_norm"] else ("conv1", *list(stages)[: settings["frozen_stages"]]):
        resnet.get_submodule(name).requires_grad_(False)
    if len(settings["strides"]) == 1:
        backbone: Any = nn.Sequential(OrderedDict(body=IntermediateLayerGetter(resnet, {"layer3": "0"})))
        backbone.out_channels = width
        return backbone
    widths = [resnet.inplanes // 2**halvings for halvings in (3, 2, 1, 0)]
    return BackboneWithFPN(resnet, stages, widths, width)


def _build_head(width: int, head_width: int, anchors: int) -> RPNHead:
    head = RPNHead(head_width, anchors)
    head.conv[0][0] = nn.Conv2d(width, head_width, 3, padding=1)
    return head
