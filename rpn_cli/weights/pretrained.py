"""Resolve, download and load pretrained backbone weights."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpn_cli.errors import RpnError
from rpn_cli.network.network import Network
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.backbones import RESNETS, scale_to_pixel_values
from rpn_cli.recipe.groups import describe_backbone
from rpn_cli.recipe.overrides import apply_settings
from rpn_cli.weights.checkpoint import read_state_dict
from rpn_cli.weights.hub import fetch_pinned_file, get_sibling_uri, is_hub_uri, parse_hub_uri
from rpn_cli.weights.sources import HUB_FILE

if TYPE_CHECKING:
    from huggingface_hub.utils import HfUri

_STATISTICS = ("pixel_mean", "pixel_std")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar", ".npz", ".torch")


def is_hub_name(weights: str) -> bool:
    """Whether `weights` is a hub URI, or a `USER/NAME` that is not a local path."""
    if is_hub_uri(weights):
        return True
    path = Path(weights)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights) or path.suffix in _FILE_SUFFIXES or path.exists():
        return False
    return weights.startswith("timm/") or not path.parent.is_dir()


def pin_backbone_settings(recipe: Recipe, resumed_settings: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with explicit `weights` and pixel statistics, independent of later changes to timm or the hub.

    `resumed_settings` are those of the resumed run, if any. Their pinned values are kept.
    """
    if recipe.backbone in RESNETS and not is_hub_name(recipe.weights):
        return recipe
    if resumed_settings.get("backbone") == recipe.backbone:
        unset_keys = [key for key in _STATISTICS if not getattr(recipe, key)]
        unset_keys += ["weights"] if recipe.weights == "imagenet" and is_hub_name(resumed_settings["weights"]) else []
        recipe = apply_settings(recipe, {key: resumed_settings[key] for key in unset_keys if key in resumed_settings})
    description, weights = recipe.backbone_description, recipe.weights
    mean, std = description.pixel_mean, description.pixel_std
    if weights == "imagenet":
        weights = _get_default_repository(recipe)
    elif is_hub_name(weights) and weights != description.repository:
        if recipe.backbone != description.architecture:
            raise RpnError(f"`backbone` and `weights` name different weights: {recipe.backbone} and {weights}.")
        if not (recipe.pixel_mean and recipe.pixel_std):
            mean, std = _fetch_pixel_statistics(weights, description.architecture)
    statistics = {"pixel_mean": recipe.pixel_mean or mean, "pixel_std": recipe.pixel_std or std}
    return apply_settings(recipe, {"backbone": description.architecture, "weights": weights, **statistics}, weights)


def load_backbone_weights(network: Network) -> None:
    """Initialize the backbone from the recipe's `weights`."""
    recipe = network.recipe
    if not recipe.pretrained:
        return
    if recipe.weights == "imagenet":
        path = fetch_pinned_file(_get_weights_uri(_get_default_repository(recipe)))
    elif is_hub_name(recipe.weights):
        path = fetch_pinned_file(_get_weights_uri(recipe.weights))
    else:
        path = Path(recipe.weights)
    state = read_state_dict(path)
    try:
        network.backbone.load_pretrained(state)
    except (KeyError, RuntimeError) as error:
        raise RpnError(f"{path} does not hold the weights of a {recipe.backbone} under its standard keys.") from error


def _get_weights_uri(name: str) -> "HfUri":
    uri = parse_hub_uri(name)
    return replace(uri, path_in_repo=uri.path_in_repo or HUB_FILE)


def _get_default_repository(recipe: Recipe) -> str:
    if not (repository := recipe.backbone_description.repository):
        raise RpnError(f'timm has no weights for {recipe.backbone} on the hub. Give `weights`, or `weights="none"`.')
    return repository


def _fetch_pixel_statistics(repository: str, architecture: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the pixel mean and standard deviation from a repository's timm config, which is parsed as plain JSON."""
    if repository.startswith(f"timm/{architecture}."):  # timm caches no config.json for the weights in its own table
        with suppress(RpnError):
            if (description := describe_backbone(repository.removeprefix("timm/"))).repository == repository:
                return description.pixel_mean, description.pixel_std
    config_path = fetch_pinned_file(get_sibling_uri(_get_weights_uri(repository), "config.json"))
    try:
        config = json.loads(config_path.read_bytes())
        if (declared := config["architecture"]) != architecture:
            raise RpnError(f"{repository} holds a {declared}, not a {architecture}. Give that as `backbone`.")
        statistics = config.get("pretrained_cfg", config)
        return scale_to_pixel_values(statistics["mean"]), scale_to_pixel_values(statistics["std"])
    except (KeyError, TypeError, ValueError) as error:
        raise RpnError(f"{repository} does not hold a model in timm's format, so it cannot be `weights`.") from error
