"""`rpn_cli.load`"""

from collections.abc import Mapping
from typing import Any

import torch

from rpn_cli.api.options import (
    Count,
    CountOrZero,
    PathLike,
    merge_settings,
    parse_optional_path,
    parse_path,
    validate_argument,
)
from rpn_cli.api.predictor import Predictor
from rpn_cli.runtime.device import resolve_device
from rpn_cli.weights import drop_pixel_order, load_model
from rpn_cli.weights.model import CheckpointOverrides
from rpn_cli.weights.sources import find_model_file


def load(
    model: PathLike,
    *,
    config: PathLike | None = None,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Predictor:
    """Load a run directory, a model file or `"coco"`. Other keywords change its inference settings, like `size`."""
    batch_size, workers = (
        validate_argument("batch_size", batch_size, Count),
        validate_argument("workers", workers, CountOrZero),
    )
    resolved_device = resolve_device(device)
    path = find_model_file(model if isinstance(model, str) else parse_path("model", model))
    overrides = CheckpointOverrides(parse_optional_path("config", config), merge_settings(keywords, settings))
    loaded = Predictor(load_model(path, overrides), path, resolved_device, batch_size, workers)
    return loaded.with_settings(drop_pixel_order(overrides.settings))
