"""MMDetection's checkpoints, with their Python configs. Most of version 3's zoo still holds version 2's configs."""

import pprint
import re
from pathlib import Path
from typing import Any

from rpn_cli.recipe import Recipe
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks import exporting
from rpn_cli.weights.frameworks.config import (
    ANCHORS,
    Config,
    Conventions,
    UnreadableConfigError,
    UnsupportedModelError,
    get_anchor_settings,
    get_pixel_settings,
    get_selection_settings,
    parse_python_config,
    read_training_settings,
)
from rpn_cli.weights.frameworks.importing import ConfigReader, Framework
from rpn_cli.weights.frameworks.layout import NORM_EPSILON, KeyLayout
from rpn_cli.weights.model import Model, WeightFormat
from rpn_cli.weights.sources import PYTHON_NAMES

TITLE = "MMDetection"

_DEFAULTS = {
    **ANCHORS,
    **get_pixel_settings(False, (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "stride_in_1x1": False,
}
_CAFFE = {**ANCHORS, **get_pixel_settings(True, (103.53, 116.28, 123.675), (1, 1, 1)), "stride_in_1x1": True}
_TRAINING_PATHS = {
    "positive_iou": "model.train_cfg.rpn.assigner.pos_iou_thr",
    "negative_iou": "model.train_cfg.rpn.assigner.neg_iou_thr",
    "samples": "model.train_cfg.rpn.sampler.num",
    "positive_fraction": "model.train_cfg.rpn.sampler.pos_fraction",
    "ignore_border": "model.train_cfg.rpn.allowed_border",
    "box_loss_beta": "model.rpn_head.loss_bbox.beta",
    "box_loss": "model.rpn_head.loss_bbox.type",
    "frozen_stages": "model.backbone.frozen_stages",
}
_MIN_POSITIVE_IOU = 1e-6  # a box's best anchor is positive at any IoU above 0
_ZOO_NAME = re.compile(
    r"(rpn|(faster|(cascade_)?mask|cascade)_rcnn)_r(50|101)(_caffe)?_fpn_\w+_coco_\d{8}\w*-(\w{8})\.pth"
)


def build_layout(head: str = "rpn_head", norm: str = "bn") -> KeyLayout:
    return KeyLayout(
        lambda name: f"backbone.{name.replace('bn', norm)}",
        [f"neck.lateral_convs.{level}.conv" for level in range(4)],
        [f"neck.fpn_convs.{level}.conv" for level in range(4)],
        [f"{head}.{name}" for name in ("rpn_conv", "rpn_cls", "rpn_reg")],
        ("backbone.", "neck.", f"{head}."),
    )


def _get_zoo_conventions(checkpoint: ForeignCheckpoint) -> Conventions | None:
    """Return the conventions of a model zoo file, whose name has its model, date and hash prefix."""
    name = _ZOO_NAME.fullmatch(checkpoint.path.name)
    if name and checkpoint.digest.startswith(name[6]):
        return Conventions(_CAFFE if name[5] else _DEFAULTS, int(name[4]))
    return None


def _get_embedded_config(checkpoint: ForeignCheckpoint) -> Any:
    return checkpoint.get_entry("meta", "cfg") or checkpoint.get_entry("meta", "config")


def _read_conventions(config: Config, architecture: Recipe) -> Conventions:
    config.require_values({
        "model.backbone.type": "ResNet",
        "model.backbone.strides": [1, 2, 2, 2][: architecture.feature_map_count],
        "model.backbone.dilations": [1] * architecture.feature_map_count,
        "model.backbone.avg_down": False,
        "model.backbone.conv_cfg.type": "Conv2d",
        "model.backbone.norm_cfg.num_groups": 32,
        "model.neck.type": "FPN",
        "model.neck.start_level": 0,
        "model.neck.num_outs": 5,
        "model.neck.add_extra_convs": False,
        "model.neck.conv_cfg.type": "Conv2d",
        "model.neck.act_cfg.type": None,
        "model.neck.upsample_cfg.mode": "nearest",
        "model.rpn_head.type": "RPNHead",
        "model.rpn_head.loss_cls.use_sigmoid": True,
        "model.rpn_head.bbox_coder.type": "DeltaXYWHBBoxCoder",
        "model.rpn_head.bbox_coder.add_ctr_clamp": False,
        "model.rpn_head.anchor_generator.type": "AnchorGenerator",
        "model.rpn_head.anchor_generator.strides": list(architecture.strides),
        "model.rpn_head.anchor_generator.centers": None,
    })  # fmt: skip
    get, steps = config.get, _read_test_pipeline(config)
    if isinstance(get("model.neck"), list):
        raise UnsupportedModelError("it has several necks")
    selection, assumed = _read_selection(config, steps)
    training = read_training_settings(config, _TRAINING_PATHS)
    if training.pop("box_loss", None) == "L1Loss":
        training["box_loss_beta"] = 0.0
    settings = {
        **_read_anchors(config, architecture),
        **_read_pixel_settings(config, steps),
        "stride_in_1x1": get("model.backbone.style") == "caffe",
        **selection,
    }
    scales, shifts = (
        tuple(float(get(f"model.rpn_head.bbox_coder.{name}", [default] * 4)[index]) for index in range(4))
        for name, default in (("target_stds", 1), ("target_means", 0))
    )
    return Conventions(
        settings,
        get("model.backbone.depth"),
        float(get("model.backbone.norm_cfg.eps", NORM_EPSILON)),
        sizes_first=not get("model.rpn_head.anchor_generator.scale_major", True),
        delta_scales=scales,
        delta_shifts=shifts,
        training=training,
        assumed=assumed,
    )


def _read_test_pipeline(config: Config) -> dict[str, Config]:
    """The test pipeline's steps by their type, with those that version 2 nests in another."""
    steps = config.get("test_dataloader.dataset.pipeline") or config.get("data.test.pipeline")
    steps = steps or config.get("test_pipeline", [])
    nested = [inner for step in steps for inner in Config(step).get("transforms", [])]
    return {step["type"]: Config(step) for step in (*steps, *nested)}


def _read_anchors(config: Config, architecture: Recipe) -> dict[str, Any]:
    get = Config(config.get("model.rpn_head.anchor_generator", {})).get
    if not get("ratios"):
        raise UnreadableConfigError("has no rpn_head.anchor_generator")
    count = get("scales_per_octave", 0)
    scales = get("scales") or [get("octave_base_scale") * 2 ** (step / count) for step in range(count)]
    bases, offset = get("base_sizes", architecture.strides), get("center_offset", 0)
    if offset and tuple(bases) != architecture.strides:
        raise UnsupportedModelError("its anchors' offset is not a fraction of their stride")
    sizes = [[float(base) * scale for scale in scales] for base in bases]
    return get_anchor_settings(architecture, sizes, get("ratios")) | {"anchor_offset": offset}


def _read_pixel_settings(config: Config, steps: dict[str, Config]) -> dict[str, Any]:
    """Return the pixel order and statistics. MMDetection loads images as BGR."""
    if preprocessor := config.get("model.data_preprocessor"):
        get = Config(preprocessor).get
        rgb = get("bgr_to_rgb") or get("rgb_to_bgr")
    elif "Normalize" in steps:
        get = steps["Normalize"].get
        rgb = get("to_rgb", True)
    else:
        raise UnreadableConfigError("does not say how pixels are normalised")
    return get_pixel_settings(not rgb, get("mean", [0, 0, 0]), get("std", [1, 1, 1]))


def _read_selection(config: Config, steps: dict[str, Config]) -> tuple[dict[str, Any], tuple[str, ...]]:
    get, empty = Config(config.get("model.test_cfg.rpn") or config.get("test_cfg.rpn", {})).get, Config({})
    if get("nms.type", "nms") != "nms" or get("min_bbox_size", 0) > 0:
        raise UnsupportedModelError("it selects boxes by more than standard NMS")
    resize = steps.get("Resize", empty)
    scale = resize.get("scale") or steps.get("MultiScaleFlipAug", empty).get("img_scale") or [0]
    if not resize.get("keep_ratio") or not isinstance(scale, list) or isinstance(scale[0], list):
        scale = [0]
    nms_iou = get("nms.iou_threshold") or get("nms_thr")
    top_k = get("max_per_img") or get("max_num")
    size_limits = (min(scale), max(scale)) if steps else (None, None)
    return get_selection_settings([*size_limits, get("nms_pre"), nms_iou, top_k], [800, 1333, 1000, 0.7, 1000])


def _build_config(recipe: Recipe, weights: str) -> dict[str, Any]:
    """Build a config for `init_detector` and `inference_detector`, with the model section for training."""
    backbone = recipe.backbone_description
    pixels = {"mean": list(backbone.pixel_mean), "std": list(backbone.pixel_std), "bgr_to_rgb": True}
    assigner = {
        "pos_iou_thr": recipe.positive_iou,
        "neg_iou_thr": recipe.negative_iou,
        "min_pos_iou": _MIN_POSITIVE_IOU,
    }
    sampler = {"num": recipe.samples, "pos_fraction": recipe.positive_fraction, "add_gt_as_proposals": False}
    training = {"assigner": {"type": "MaxIoUAssigner", **assigner}, "sampler": {"type": "RandomSampler", **sampler}}
    nms = {"type": "nms", "iou_threshold": recipe.nms_iou}
    model = {
        "type": "RPN",
        "data_preprocessor": {"type": "DetDataPreprocessor", **pixels, "pad_size_divisor": backbone.pad_multiple},
        **_build_layer_configs(recipe),
        "train_cfg": {
            "rpn": {**training, "allowed_border": 0 if recipe.ignore_border else -1, "pos_weight": -1, "debug": False}
        },
        "test_cfg": {
            "rpn": {"nms_pre": recipe.top_k_per_level, "max_per_img": recipe.top_k, "nms": nms, "min_bbox_size": 0}
        },
    }
    pipeline = [  # Pillow antialiases, as training did, and the default backend does not
        {"type": "LoadImageFromFile"},
        {
            "type": "Resize",
            "scale": (exporting.get_max_size(recipe), recipe.size),
            "keep_ratio": True,
            "backend": "pillow",
        },
        {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")},
    ]
    loader = {"dataset": {"type": "CocoDataset", "pipeline": pipeline}}
    return {"default_scope": "mmdet", "load_from": weights, "model": model, "test_dataloader": loader}


def _build_layer_configs(recipe: Recipe) -> dict[str, Any]:
    pyramid, feature_maps = recipe.features == "pyramid", recipe.feature_map_count
    widths = list(recipe.backbone_description.widths[:feature_maps])
    width = recipe.pyramid_width if pyramid else widths[-1]
    backbone = {
        "type": "ResNet",
        "depth": exporting.get_resnet_depth(recipe),
        "num_stages": feature_maps,
        "strides": (1, 2, 2, 2)[:feature_maps],
        "dilations": (1,) * feature_maps,
        "out_indices": (0, 1, 2, 3) if pyramid else (feature_maps - 1,),
        "frozen_stages": min(recipe.frozen_stages, feature_maps) if recipe.pretrained else -1,
        "norm_cfg": {"type": "BN", "requires_grad": False} if recipe.pretrained else {"type": "GN", "num_groups": 32},
        "style": "caffe" if recipe.stride_in_1x1 else "pytorch",
    }
    lowest, finest_stride = recipe.level_sizes[0], recipe.strides[0]
    anchors = {  # an anchor's size is its level's base times a scale, and its offset is a fraction of the base
        "type": "AnchorGenerator",
        "strides": list(recipe.strides),
        "base_sizes": [sizes[0] / lowest[0] * finest_stride for sizes in recipe.level_sizes],
        "scales": [size / finest_stride for size in lowest],
        "ratios": list(recipe.anchor_ratios),
        "center_offset": recipe.anchor_offset,
    }
    box_loss = {"type": "SmoothL1Loss", "beta": recipe.box_loss_beta} if recipe.box_loss_beta else {"type": "L1Loss"}
    head = {
        "type": "RPNHead",
        "in_channels": width,
        "feat_channels": recipe.head_width or width,
        "anchor_generator": anchors,
        "bbox_coder": {"type": "DeltaXYWHBBoxCoder", "target_means": [0.0] * 4, "target_stds": [1.0] * 4},
        "loss_cls": {"type": "CrossEntropyLoss", "use_sigmoid": True},
        "loss_bbox": box_loss,
    }
    neck = {"type": "FPN", "in_channels": widths, "out_channels": width, "num_outs": 5} if pyramid else None
    return {"backbone": backbone, "neck": neck, "rpn_head": head}


def _find_anchor_incompatibility(recipe: Recipe) -> str | None:
    steps = {tuple(round(size / sizes[0], 9) for size in sizes) for sizes in recipe.level_sizes}
    if len(steps) > 1:
        return "its levels' anchor sizes are multiples of one list, and these are not"
    sizes_in_strides = {sizes[0] / stride for sizes, stride in zip(recipe.level_sizes, recipe.strides)}
    if recipe.anchor_offset and len(sizes_in_strides) > 1:
        return "it offsets anchors only if their sizes follow the strides"
    return exporting.find_rounding_incompatibility(recipe)


def write_checkpoint(model: Model, path: Path) -> None:
    recipe = model.network.recipe
    exporting.require_classic_rpn(recipe, TITLE, _find_anchor_incompatibility(recipe))
    values = _build_config(recipe, path.name).items()
    config = "".join(f"{name} = {pprint.pformat(value, width=110, sort_dicts=False)}\n\n" for name, value in values)
    state = exporting.build_framework_state_dict(
        model, build_layout(norm="bn" if recipe.pretrained else "gn"), sizes_first=False
    )
    meta = {"cfg": config, "dataset_meta": {"classes": ["object"]}}
    exporting.save_checkpoint({"state_dict": state, "meta": meta}, model, TITLE, path)
    path.with_suffix(".py").write_bytes(exporting.append_signature(config))


_FRAMEWORK = Framework(
    TITLE,
    [build_layout(head, norm) for head in ("rpn_head", "bbox_head") for norm in ("bn", "gn")],
    Conventions(_DEFAULTS),
    tuple(_DEFAULTS),
    _get_zoo_conventions,
    ConfigReader(PYTHON_NAMES, parse_python_config, _read_conventions, _get_embedded_config),
)
FORMAT = WeightFormat(
    (".pth",),
    _FRAMEWORK.matches_checkpoint,
    _FRAMEWORK.read,
    write_checkpoint,
    exporting.create_checkpoint_predicate(TITLE),
    sidecar_suffix=".py",
)
