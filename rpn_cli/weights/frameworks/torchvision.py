"""The RPN of torchvision's Faster, Mask and Keypoint R-CNN, which have no configs."""

import logging
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection

from rpn_cli.geometry.anchors import compute_anchor_wh
from rpn_cli.runtime.seeding import use_local_generator
from rpn_cli.weights import sources
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks import exporting
from rpn_cli.weights.frameworks.config import ANCHORS, TRAINING_SETTINGS, Conventions
from rpn_cli.weights.frameworks.faster_rcnn import faster_rcnn
from rpn_cli.weights.frameworks.importing import Framework
from rpn_cli.weights.frameworks.layout import KeyLayout, get_ratio_major_order
from rpn_cli.weights.model import PIXEL_ORDER, Model, Propose, WeightFormat

log = logging.getLogger(__name__)

TITLE = "torchvision"

_DEFAULTS = Conventions({**ANCHORS, "torchvision_anchors": True, PIXEL_ORDER: "rgb"})
_OTHER_ZOO_HASHES = tuple(
    weights.COCO_V1.url.removesuffix(".pth").rpartition("-")[2]
    for weights in (detection.MaskRCNN_ResNet50_FPN_Weights, detection.KeypointRCNN_ResNet50_FPN_Weights)
)
# The settings that an exported file stores and that are read back.
_STORED_SETTINGS = (
    "anchor_sizes", "anchor_ratios", "anchor_offset", "torchvision_anchors", "maskrcnn_anchors", "pixel_mean",
    "pixel_std", "stride_in_1x1", "size", "long_side", "top_k_per_level", "nms_iou", "top_k",
)  # fmt: skip
_FIXED_SETTINGS = {"box_loss_beta": 1 / 9, "ignore_border": False}  # constants in its RPN


def build_layout(index: str = ".0") -> KeyLayout:
    """Older checkpoints lack the indices."""
    return KeyLayout(
        "backbone.body.{}".format,
        [f"backbone.fpn.inner_blocks.{level}{index}" for level in range(4)],
        [f"backbone.fpn.layer_blocks.{level}{index}" for level in range(4)],
        [f"rpn.head.conv{index}{index}", "rpn.head.cls_logits", "rpn.head.bbox_pred"],
        ("backbone.", "rpn."),
    )


def _read_conventions(checkpoint: ForeignCheckpoint) -> Conventions | None:
    if isinstance(stored := checkpoint.get_entry("settings"), dict) and stored.keys() >= set(_STORED_SETTINGS):
        training = {key: stored[key] for key in TRAINING_SETTINGS if key in stored}
        return Conventions({PIXEL_ORDER: "rgb", **{key: stored[key] for key in _STORED_SETTINGS}}, training=training)
    is_from_zoo = checkpoint.digest.startswith((sources.COCO_HASH, *_OTHER_ZOO_HASHES))
    return replace(_DEFAULTS, epsilon=0) if is_from_zoo else None  # the published weights were trained with epsilon 0


def write_checkpoint(model: Model, path: Path) -> None:
    recipe = model.network.recipe
    exporting.require_classic_rpn(recipe, TITLE)
    backbone, order = (
        recipe.backbone_description,
        get_ratio_major_order(len(recipe.level_sizes[0]), len(recipe.anchor_ratios)),
    )
    settings = {key: getattr(recipe, key) for key in (*_STORED_SETTINGS, *TRAINING_SETTINGS)} | {
        "backbone": backbone.architecture,
        "training_sizes": exporting.list_training_sizes(recipe),
        "strides": recipe.strides,
        "group_norm": not recipe.pretrained,
        "pixel_mean": backbone.pixel_mean,
        "pixel_std": backbone.pixel_std,
        "anchor_sides": compute_anchor_wh(recipe)[:, order.numpy()].tolist(),
    }
    state = exporting.build_framework_state_dict(model, build_layout(), sizes_first=False)
    exporting.save_checkpoint({"model": state, "settings": settings}, model, TITLE, path)
    builder = files(__package__).joinpath("faster_rcnn.py").read_text("utf-8")
    path.with_suffix(".py").write_bytes(exporting.append_signature(builder))
    for key, value in _FIXED_SETTINGS.items():
        if getattr(recipe, key) != value:
            log.warning(f"torchvision's RPN has no {key}. It trains as with {key}={round(value, 3) or value}.")


def create_runner(path: Path) -> Propose:
    """Run the file through the generated `faster_rcnn`, including its transform."""
    with use_local_generator(0):
        detector = faster_rcnn(path, num_classes=2, box_head=torch.nn.Identity()).eval()

    @torch.no_grad()
    def propose(image: np.ndarray) -> np.ndarray:
        images, _ = detector.transform([torch.from_numpy(image).permute(2, 0, 1) / 255])
        [boxes], _ = detector.rpn(images, detector.backbone(images.tensors))
        [result] = detector.transform.postprocess([{"boxes": boxes}], images.image_sizes, [image.shape[:2]])
        return result["boxes"].numpy()

    return propose


_FRAMEWORK = Framework(TITLE, [build_layout(), build_layout("")], _DEFAULTS, tuple(ANCHORS), _read_conventions)
FORMAT = WeightFormat(
    (".pth", ".pt"),
    _FRAMEWORK.matches_checkpoint,
    _FRAMEWORK.read,
    write_checkpoint,
    exporting.create_checkpoint_predicate(TITLE),
    sidecar_suffix=".py",
    runner=create_runner,
)
