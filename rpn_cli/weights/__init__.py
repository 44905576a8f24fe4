"""Model files: the native format, other frameworks' checkpoints, and exported programs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rpn_cli.errors import RpnError
from rpn_cli.weights import model_file, programs
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks import detectron2, maskrcnn_benchmark, mmdet, torchvision
from rpn_cli.weights.model import PIXEL_ORDER, CheckpointOverrides, Model, WeightFormat
from rpn_cli.weights.sources import find_model_file

# The first format that matches a file reads it.
WEIGHT_FORMATS: dict[str, WeightFormat] = {
    "rpn": model_file.FORMAT,
    "onnx": programs.ONNX_FORMAT,
    "pt2": programs.PT2_FORMAT,
    "detectron2": detectron2.FORMAT,
    "mmdet": mmdet.FORMAT,
    "maskrcnn-benchmark": maskrcnn_benchmark.FORMAT,
    "torchvision": torchvision.FORMAT,
}


@torch.inference_mode(False)  # otherwise the weights would be inference tensors
def load_model(source: str | Path, overrides: CheckpointOverrides | None = None) -> Model:
    """Load a model from a file in a readable format, a run directory, a hub URI, or the name `coco`."""
    checkpoint = ForeignCheckpoint(find_model_file(source))
    if any(
        not weight_format.read and checkpoint.path.suffix in weight_format.suffixes
        for weight_format in WEIGHT_FORMATS.values()
    ):
        raise RpnError(f"{checkpoint.path} is for other runtimes. Give the model that it was converted from.")
    for weight_format in WEIGHT_FORMATS.values():
        if weight_format.read and weight_format.matches_checkpoint(checkpoint):
            return weight_format.read(checkpoint, overrides or CheckpointOverrides())
    readable = ", ".join(name for name, weight_format in WEIGHT_FORMATS.items() if weight_format.read)
    raise RpnError(f"{checkpoint.path} is not a model file: it holds no RPN's weights under the keys of {readable}.")


def drop_pixel_order(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without `pixel_order`, which `load_model` consumes and a recipe does not have."""
    return {key: value for key, value in settings.items() if key != PIXEL_ORDER}
