"""Detectron2's checkpoints, with their YAML configs."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from rpn_cli.recipe import Recipe
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks import exporting
from rpn_cli.weights.frameworks.config import (
    ANCHORS,
    Config,
    Conventions,
    UnsupportedModelError,
    get_anchor_settings,
    get_pixel_settings,
    get_selection_settings,
    parse_yacs_config,
    read_training_settings,
)
from rpn_cli.weights.frameworks.importing import ConfigReader, Framework
from rpn_cli.weights.frameworks.layout import KeyLayout
from rpn_cli.weights.model import Model, WeightFormat
from rpn_cli.weights.sources import YAML_NAMES

TITLE = "Detectron2"

_MEAN, _STD = (103.53, 116.28, 123.675), (1, 1, 1)
_DEFAULTS = {**ANCHORS, **get_pixel_settings(True, _MEAN, _STD), "stride_in_1x1": True}
_SELECTION_DEFAULTS = {
    "INPUT.MIN_SIZE_TEST": 800,
    "INPUT.MAX_SIZE_TEST": 1333,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 6000,
    "MODEL.RPN.NMS_THRESH": 0.7,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 1000,
}
_TRAINING_PATHS = {
    "iou_thresholds": "MODEL.RPN.IOU_THRESHOLDS",
    "samples": "MODEL.RPN.BATCH_SIZE_PER_IMAGE",
    "positive_fraction": "MODEL.RPN.POSITIVE_FRACTION",
    "box_loss_beta": "MODEL.RPN.SMOOTH_L1_BETA",
    "ignore_border": "MODEL.RPN.BOUNDARY_THRESH",
    "frozen_stages": "MODEL.BACKBONE.FREEZE_AT",
}
_RESNET_NAMES = {
    r"^(conv|bn)1": r"stem.\g<0>",
    r"^layer(\d)": lambda match: f"res{int(match[1]) + 1}",
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
}


def _map_resnet_name(prefix: str, name: str) -> str:
    for pattern, replacement in _RESNET_NAMES.items():
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return prefix + name


def build_layout(pyramid: bool = True) -> KeyLayout:
    return KeyLayout(
        partial(_map_resnet_name, "backbone.bottom_up." if pyramid else "backbone."),
        [f"backbone.fpn_lateral{level}" for level in range(2, 6)],
        [f"backbone.fpn_output{level}" for level in range(2, 6)],
        [f"proposal_generator.rpn_head.{name}" for name in ("conv", "objectness_logits", "anchor_deltas")],
        ("backbone.", "proposal_generator."),
    )


def _get_feature_names(recipe: Recipe) -> tuple[str, list[str], list[str]]:
    """Return the backbone builder's name, the ResNet's feature names, and the levels that the head reads."""
    if recipe.features == "pyramid":
        return "build_resnet_fpn_backbone", ["res2", "res3", "res4", "res5"], ["p2", "p3", "p4", "p5", "p6"]
    return "build_resnet_backbone", ["res4"], ["res4"]


def _get_zoo_conventions(checkpoint: ForeignCheckpoint) -> Conventions | None:
    """Return the defaults for a model zoo file, since every supported zoo model uses them."""
    is_from_zoo = checkpoint.get_entry("__author__") == "Detectron2 Model Zoo"
    return Conventions(_DEFAULTS, frozen_norms=True, sizes_first=True) if is_from_zoo else None


def _read_conventions(config: Config, architecture: Recipe) -> Conventions:
    """The defaults are those of Detectron2's `config/defaults.py`."""
    backbone, _, levels = _get_feature_names(architecture)
    config.require_values({
        "MODEL.BACKBONE.NAME": backbone,
        "MODEL.RESNETS.RES5_DILATION": 1,
        "MODEL.FPN.FUSE_TYPE": "sum",
        "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
        "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 0,
        "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
        "MODEL.RPN.HEAD_NAME": "StandardRPNHead",
        "MODEL.RPN.IN_FEATURES": levels,
    })  # fmt: skip
    get = config.get
    sizes = _wrap_per_level(get("MODEL.ANCHOR_GENERATOR.SIZES", ANCHORS["anchor_sizes"]))
    ratios, *others = _wrap_per_level(get("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", ANCHORS["anchor_ratios"]))
    if any(other != ratios for other in others):
        raise UnsupportedModelError("its levels have different anchor ratios")
    if (order := get("INPUT.FORMAT", "BGR")) not in ("BGR", "RGB"):
        raise UnsupportedModelError(f"it reads {order} pixels")
    selection, assumed = get_selection_settings([*map(get, _SELECTION_DEFAULTS)], [*_SELECTION_DEFAULTS.values()])
    settings = {
        **get_anchor_settings(architecture, sizes, ratios),
        "anchor_offset": get("MODEL.ANCHOR_GENERATOR.OFFSET", 0),
        **get_pixel_settings(order == "BGR", get("MODEL.PIXEL_MEAN", _MEAN), get("MODEL.PIXEL_STD", _STD)),
        "stride_in_1x1": get("MODEL.RESNETS.STRIDE_IN_1X1", True),
        **selection,
    }
    dx, dy, dw, dh = (1 / weight for weight in get("MODEL.RPN.BBOX_REG_WEIGHTS", (1, 1, 1, 1)))
    if (norm := get("MODEL.RESNETS.NORM", "FrozenBN")) != "GN" and "BN" not in norm:
        raise UnsupportedModelError(f"its ResNet has the norm {norm!r}")
    training = read_training_settings(config, _TRAINING_PATHS)
    if thresholds := training.pop("iou_thresholds", None):
        training |= {"negative_iou": thresholds[0], "positive_iou": thresholds[-1]}
    if "frozen_stages" in training:
        training["frozen_stages"] -= 1  # Detectron2 counts the stem
    return Conventions(
        settings,
        get("MODEL.RESNETS.DEPTH"),
        frozen_norms=norm != "GN",
        sizes_first=True,
        delta_scales=(dx, dy, dw, dh),
        training=training,
        assumed=assumed,
    )


def _wrap_per_level(values: Any) -> Any:
    return values if isinstance(values[0], list) else [values]


def _build_config(recipe: Recipe, weights: str) -> dict[str, Any]:
    """Build a complete config over Detectron2's defaults. The ROI heads serve META_ARCHITECTURE GeneralizedRCNN."""
    backbone, longest = recipe.backbone_description, exporting.get_max_size(recipe)
    name, feature_maps, levels = _get_feature_names(recipe)
    model = {
        "META_ARCHITECTURE": "ProposalNetwork",
        "WEIGHTS": weights,
        "PIXEL_MEAN": list(backbone.pixel_mean),
        "PIXEL_STD": list(backbone.pixel_std),
        "BACKBONE": {"NAME": name, "FREEZE_AT": 1 + recipe.frozen_stages if recipe.pretrained else 0},
        "RESNETS": {
            "DEPTH": exporting.get_resnet_depth(recipe),
            "RES2_OUT_CHANNELS": backbone.widths[0],
            "NORM": "FrozenBN" if recipe.pretrained else "GN",
            "STRIDE_IN_1X1": recipe.stride_in_1x1,
            "OUT_FEATURES": list(feature_maps),
        },
        "FPN": {"IN_FEATURES": list(feature_maps), "OUT_CHANNELS": recipe.pyramid_width},
        "ANCHOR_GENERATOR": {
            "SIZES": [list(sizes) for sizes in recipe.level_sizes],
            "ASPECT_RATIOS": [list(recipe.anchor_ratios)],
            "OFFSET": recipe.anchor_offset,
        },
        "RPN": {
            "IN_FEATURES": list(levels),
            "CONV_DIMS": [recipe.head_width or -1],
            "NMS_THRESH": recipe.nms_iou,
            "PRE_NMS_TOPK_TEST": recipe.top_k_per_level,
            "POST_NMS_TOPK_TEST": recipe.top_k,
            "IOU_THRESHOLDS": [recipe.negative_iou, recipe.positive_iou],
            "BATCH_SIZE_PER_IMAGE": recipe.samples,
            "POSITIVE_FRACTION": recipe.positive_fraction,
            "SMOOTH_L1_BETA": recipe.box_loss_beta,
            "BOUNDARY_THRESH": 0 if recipe.ignore_border else -1,
            "PRE_NMS_TOPK_TRAIN": 2000,
            "POST_NMS_TOPK_TRAIN": 1000,
        },
        "ROI_HEADS": {"NAME": "StandardROIHeads", "IN_FEATURES": levels[:4]},
        "ROI_BOX_HEAD": {"NAME": "FastRCNNConvFCHead", "NUM_FC": 2, "POOLER_RESOLUTION": 7},
    }
    sizes = {
        "MIN_SIZE_TRAIN": sorted([*exporting.list_training_sizes(recipe), recipe.size]),
        "MAX_SIZE_TRAIN": longest,
        "MIN_SIZE_TEST": recipe.size,
    }
    return {"VERSION": 2, "MODEL": model, "INPUT": {"FORMAT": "RGB", **sizes, "MAX_SIZE_TEST": longest}}


def write_checkpoint(model: Model, path: Path) -> None:
    recipe = model.network.recipe
    offset_incompatibility = "it takes no anchor_offset of 1" if recipe.anchor_offset == 1 else None
    exporting.require_classic_rpn(
        recipe, TITLE, exporting.find_rounding_incompatibility(recipe), offset_incompatibility
    )
    config = yaml.safe_dump(_build_config(recipe, path.name), sort_keys=False, default_flow_style=None, width=120)
    state = exporting.build_framework_state_dict(model, build_layout(recipe.features == "pyramid"), sizes_first=True)
    exporting.save_checkpoint({"model": state, "config": config}, model, TITLE, path)
    path.with_suffix(".yaml").write_bytes(exporting.append_signature(config))


_CONFIG_READER = ConfigReader(
    YAML_NAMES, parse_yacs_config, _read_conventions, lambda checkpoint: checkpoint.get_entry("config")
)
_LAYOUTS = build_layout(), build_layout(pyramid=False)
_FRAMEWORK = Framework(
    TITLE, _LAYOUTS, Conventions(_DEFAULTS, sizes_first=True), tuple(_DEFAULTS), _get_zoo_conventions, _CONFIG_READER
)
FORMAT = WeightFormat(
    (".pth",),
    _FRAMEWORK.matches_checkpoint,
    _FRAMEWORK.read,
    write_checkpoint,
    exporting.create_checkpoint_predicate(TITLE),
    sidecar_suffix=".yaml",
)
