"""maskrcnn-benchmark's checkpoints and YAML configs. Its x2 and y2 are inclusive, so 1 less than the native."""

import re

import numpy as np

from rpn_cli.errors import RpnError
from rpn_cli.geometry.anchors import compute_anchor_wh
from rpn_cli.recipe import Recipe
from rpn_cli.weights.checkpoint import ForeignCheckpoint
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
from rpn_cli.weights.model import CheckpointOverrides, Model, WeightFormat
from rpn_cli.weights.sources import YAML_NAMES

LAYOUT = KeyLayout(
    lambda name: f"backbone.body.{name if name.startswith('layer') else f'stem.{name}'}",
    [f"backbone.fpn.fpn_inner{level}" for level in range(1, 5)],
    [f"backbone.fpn.fpn_layer{level}" for level in range(1, 5)],
    [f"rpn.head.{name}" for name in ("conv", "cls_logits", "bbox_pred")],
    ("backbone.", "rpn."),
)
_MEAN, _STD = (102.9801, 115.9465, 122.7717), (1, 1, 1)
_FIXED_SETTINGS = {"maskrcnn_anchors": True, "anchor_offset": 0.5}
_CONFIGURABLE_SETTINGS = {**ANCHORS, **get_pixel_settings(True, _MEAN, _STD), "stride_in_1x1": True}
_DEFAULTS = Conventions(_FIXED_SETTINGS | _CONFIGURABLE_SETTINGS, epsilon=0)
_TRAINING_PATHS = {
    "positive_iou": "MODEL.RPN.FG_IOU_THRESHOLD",
    "negative_iou": "MODEL.RPN.BG_IOU_THRESHOLD",
    "samples": "MODEL.RPN.BATCH_SIZE_PER_IMAGE",
    "positive_fraction": "MODEL.RPN.POSITIVE_FRACTION",
    "ignore_border": "MODEL.RPN.STRADDLE_THRESH",
}
_ZOO_NAME = re.compile(r"e2e_(faster|mask|keypoint)_rcnn_R_(50|101)_(FPN|C4)_1x\.pth")


def _read_conventions(config: Config, architecture: Recipe) -> Conventions:
    """The defaults are those of its `config/defaults.py`."""
    config.require_values({
        "MODEL.RESNETS.RES5_DILATION": 1,
        "MODEL.FPN.USE_RELU": False,
        "MODEL.RPN.RPN_HEAD": "SingleConvRPNHead",
        "MODEL.RPN.ANCHOR_STRIDE": list(architecture.strides),
        "MODEL.RPN.MIN_SIZE": 0,
    })  # fmt: skip
    get, pyramid = config.get, architecture.features == "pyramid"
    body = get("MODEL.BACKBONE.CONV_BODY", "R-50-C4")
    if not (depth := re.fullmatch(r"R-(\d+)-FPN" if pyramid else r"R-(\d+)-C4", body)):
        raise UnsupportedModelError(f"its config is of the backbone {body}, which its weights are not")
    listed = get("MODEL.RPN.ANCHOR_SIZES", ANCHORS["anchor_sizes"])
    sizes = [size if isinstance(size, list) else [size] for size in listed] if pyramid else [listed]
    defaults = {
        "INPUT.MIN_SIZE_TEST": 800,
        "INPUT.MAX_SIZE_TEST": 1333,
        "MODEL.RPN.PRE_NMS_TOP_N_TEST": 6000,
        "MODEL.RPN.NMS_THRESH": 0.7,
        **({"MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 2000} if pyramid else {"MODEL.RPN.POST_NMS_TOP_N_TEST": 1000}),
    }
    selection, assumed = get_selection_settings([*map(get, defaults)], [*defaults.values()])
    bgr = get("INPUT.TO_BGR255", True)  # otherwise pixels are RGB, from 0 to 1
    mean, std = (
        [value * (1 if bgr else 255) for value in values]
        for values in (get("INPUT.PIXEL_MEAN", _MEAN), get("INPUT.PIXEL_STD", _STD))
    )
    settings = {
        **_FIXED_SETTINGS,
        **get_anchor_settings(architecture, sizes, get("MODEL.RPN.ASPECT_RATIOS", ANCHORS["anchor_ratios"])),
        **get_pixel_settings(bgr, mean, std),
        "stride_in_1x1": get("MODEL.RESNETS.STRIDE_IN_1X1", True),
        **selection,
    }
    training = read_training_settings(config, _TRAINING_PATHS)
    return Conventions(settings, int(depth[1]), epsilon=0, training=training, assumed=assumed)


_FRAMEWORK = Framework(
    "maskrcnn-benchmark",
    [LAYOUT],
    _DEFAULTS,
    tuple(_CONFIGURABLE_SETTINGS),
    lambda checkpoint: _DEFAULTS if _ZOO_NAME.fullmatch(checkpoint.path.name) else None,
    ConfigReader(YAML_NAMES, parse_yacs_config, _read_conventions),
)


def matches_checkpoint(checkpoint: ForeignCheckpoint) -> bool:
    """Also checks the stem's key, since the head has the same keys as torchvision's."""
    return _FRAMEWORK.matches_checkpoint(checkpoint) and bool(
        checkpoint.find_prefixes(LAYOUT.get_key("backbone.conv1.weight"))
    )


def read_checkpoint(checkpoint: ForeignCheckpoint, overrides: CheckpointOverrides) -> Model:
    """Read the model, and validate its anchors against those that the checkpoint stores for each level."""
    model = _FRAMEWORK.read(checkpoint, overrides)
    state = checkpoint.get_state_dict(LAYOUT.get_key("head.logits.weight"))
    for level, expected_wh in enumerate(compute_anchor_wh(model.network.recipe)):
        xyxy = state.get(f"rpn.anchor_generator.cell_anchors.{level}")
        if xyxy is not None:
            stored_wh = (xyxy[:, 2:] - xyxy[:, :2] + 1).tolist()
            if len(stored_wh) != len(expected_wh) or not np.allclose(
                sorted(stored_wh), sorted(expected_wh.tolist()), atol=1
            ):
                raise RpnError(f"{checkpoint.path} was trained with other anchors: level {level + 1} had {stored_wh}.")
    return model


FORMAT = WeightFormat(matches_checkpoint=matches_checkpoint, read=read_checkpoint)
