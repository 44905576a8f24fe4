"""Convert a model to another framework's checkpoint and config."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks.layout import (
    KeyLayout,
    StateDict,
    convert_to_standard_form,
    get_ratio_major_order,
    reorder_anchors,
)
from rpn_cli.weights.model import METADATA_KEY, Model

_JITTER_SIZE_COUNT = 9


def require_classic_rpn(recipe: Recipe, title: str, *incompatibilities: str | None) -> None:
    for incompatibility in filter(None, (*_iterate_incompatibilities(recipe), *incompatibilities)):
        raise RpnError(
            f"This model cannot be converted to {title}: {incompatibility}. To run it elsewhere, convert it to ONNX. "
            "To train a detector on its boxes, write them to a proposal file with `rpn export-proposals`."
        )


def _iterate_incompatibilities(recipe: Recipe) -> Iterator[str]:
    if recipe.head != "classic":
        yield f"its RPN has no counterpart of the {recipe.head} head"
    if recipe.backbone_description.family != "resnet":
        yield f"it has no counterpart of the backbone {recipe.backbone}"
    if recipe.features == "c5":
        yield "its RPN reads a pyramid or C4, and this one reads C5"
    if recipe.head_kernel > 3:
        yield f"its RPN has a 3x3 convolution, and head_kernel is {recipe.head_kernel}"
    if recipe.soft_nms:
        yield "its RPN has no equivalent soft NMS, which `soft_nms=False` disables"
    if recipe.tile:
        yield "it does not cut images into tiles, which `tile=0` disables"


def find_rounding_incompatibility(recipe: Recipe) -> str | None:
    """Return the incompatibility, if any, with a framework that defines anchors by size and ratio."""
    rounded = recipe.torchvision_anchors or recipe.maskrcnn_anchors
    return "it cannot round anchors as these weights expect" if rounded else None


def build_framework_state_dict(model: Model, layout: KeyLayout, sizes_first: bool) -> StateDict:
    recipe, state = model.network.recipe, convert_to_standard_form(model.network)
    if not sizes_first:
        state = reorder_anchors(state, get_ratio_major_order(len(recipe.level_sizes[0]), len(recipe.anchor_ratios)))
    return {layout.get_key(key): tensor for key, tensor in state.items()}


def get_resnet_depth(recipe: Recipe) -> int:
    return int(recipe.backbone_description.architecture.removeprefix("resnet"))


def get_max_size(recipe: Recipe) -> int:
    return round(recipe.size * recipe.long_side)


def list_training_sizes(recipe: Recipe) -> list[int]:
    """Shorter sides across the recipe's scale jitter, without `size` itself."""
    scales = np.geomspace(recipe.min_scale, recipe.max_scale, _JITTER_SIZE_COUNT)
    return sorted({max(1, round(recipe.size * scale)) for scale in scales.tolist()} - {recipe.size})


def save_checkpoint(content: dict[str, Any], model: Model, title: str, path: Path) -> None:
    metadata = {"for": title, "categories": list(model.categories), "value_range": model.value_range}
    metadata["training_images"] = model.training_images
    torch.save(content | {METADATA_KEY: metadata}, path)


def create_checkpoint_predicate(title: str) -> Callable[[Path], bool]:
    return lambda path: ForeignCheckpoint(path).get_entry(METADATA_KEY, "for") == title


def append_signature(text: str, comment: str = "# {}") -> bytes:
    """Append a line with the digest of `text`, which `is_signed` accepts until the file is edited."""
    return f"{text}{comment.format(_compute_signature(text.encode()))}\n".encode()


def is_signed(path: Path) -> bool:
    *lines, last = path.read_bytes().splitlines(keepends=True)
    return _compute_signature(b"".join(lines)).encode() in last


def _compute_signature(content: bytes) -> str:
    return f"Written by rpn convert ({hashlib.sha256(content).hexdigest()[:12]})."
