"""The native model file: a safetensors file with a JSON header."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import safetensors

from rpn_cli.errors import RpnError
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.network.backbones import FAMILIES
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.backbones import RESNETS, BackboneDescription
from rpn_cli.recipe.overrides import apply_settings
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.model import (
    MODEL_HEADER_KEY,
    PIXEL_ORDER,
    CheckpointOverrides,
    Model,
    WeightFormat,
    build_model_header,
    build_network_from_state_dict,
)
from rpn_cli.weights.tensor_file import read_tensors, write_tensors


def write_model(model: Model, path: Path, **extra_header: Any) -> None:
    write_tensors(path, MODEL_HEADER_KEY, model.network.state_dict(), build_model_header(model) | extra_header)


def read_model(path: Path) -> Model:
    tensors, header = read_tensors(path, MODEL_HEADER_KEY)
    try:
        network = build_network_from_state_dict(_read_recipe(header, path), tensors)
        value_range = header["value_range"] and tuple(header["value_range"])
        best_f1 = ProposalFilter(**header["best_f1"]) if header.get("best_f1") else None
        categories, training_images = tuple(header["categories"]), header.get("training_images", "")
        return Model(network, value_range, categories, header["step"], best_f1, training_images=training_images)
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise RpnError(f"{path} is corrupt: its weights do not match its recipe.") from error


def _read_recipe(header: dict[str, Any], path: Path) -> Recipe:
    """Return the recipe with its stored backbone description. Without one, the backbone is looked up by name."""
    if "backbone" not in header:
        return apply_settings(Recipe(), header["recipe"], str(path))
    try:
        description = msgspec.convert(header["backbone"], BackboneDescription)
    except msgspec.ValidationError as error:
        raise RpnError(f"{path} has an invalid backbone description: {error}.") from error
    family, architecture = description.family, description.architecture
    if family not in FAMILIES or (family == "resnet" and architecture not in RESNETS):
        raise RpnError(f"{path} has the {family} backbone {architecture}, which needs a newer release of rpn.")
    return apply_settings(Recipe(backbone=architecture, stored_backbone=description), header["recipe"], str(path))


def read_saved_step(path: Path) -> int:
    return read_tensors(path, MODEL_HEADER_KEY)[1]["step"]


def _is_model_file(checkpoint: ForeignCheckpoint) -> bool:
    try:
        with safetensors.safe_open(checkpoint.path, "pt") as file:
            return MODEL_HEADER_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return checkpoint.path.suffix == ".safetensors"  # so that `read_model` reports the error


def _read_checkpoint(checkpoint: ForeignCheckpoint, overrides: CheckpointOverrides) -> Model:
    if overrides.config or PIXEL_ORDER in overrides.settings:
        raise RpnError(f"{checkpoint.path} holds its own settings, and takes no `config` or {PIXEL_ORDER}.")
    return read_model(checkpoint.path)


def _is_converted(path: Path) -> bool:
    """Whether `convert` wrote the file. It must not replace a model that training wrote."""
    return bool(read_tensors(path, MODEL_HEADER_KEY)[1].get("converted"))


FORMAT = WeightFormat(
    (".safetensors",), _is_model_file, _read_checkpoint, partial(write_model, converted=True), _is_converted
)
