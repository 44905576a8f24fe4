"""Import another framework's checkpoint. Its pixel order and box coding are folded into the weights.

Keys and shapes determine the architecture, but not the anchors, the pixel format or the position of strides. With
wrong values the weights would load and give poor boxes, so those values come from a config, the framework's model
zoo, or the user.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.overrides import apply_settings, parse_setting
from rpn_cli.weights.checkpoint import ForeignCheckpoint
from rpn_cli.weights.frameworks.config import (
    SELECTION_SETTINGS,
    Config,
    Conventions,
    UnreadableConfigError,
    UnsupportedModelError,
    read_config_text,
)
from rpn_cli.weights.frameworks.layout import (
    KeyLayout,
    StateDict,
    convert_to_standard_form,
    get_ratio_major_order,
    load_standard_form,
    reorder_anchors,
)
from rpn_cli.weights.model import METADATA_KEY, PIXEL_ORDER, CheckpointOverrides, Model, create_network

log = logging.getLogger(__name__)

_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}  # by stage 3's blocks
_IGNORED_BUFFERS = ("num_batches_tracked", "cell_anchors")
STEM, LOGITS = "backbone.conv1.weight", "head.logits.weight"


def infer_architecture(state_dict: StateDict, layout: KeyLayout) -> Recipe:
    """Return a recipe with the settings that the keys and shapes of `state_dict` determine."""

    def has_key(key: str) -> bool:
        return layout.get_key(key) in state_dict

    blocks = next(block for block in range(len(state_dict)) if not has_key(f"backbone.layer3.{block}.conv1.weight"))
    if not (depth := _DEPTHS.get((blocks, has_key("backbone.layer3.0.conv3.weight")))):
        raise UnsupportedModelError("its backbone is not a ResNet")
    if not has_key("head.conv.weight"):
        raise UnsupportedModelError("its head has several convolutions")
    architecture = Recipe(
        backbone=f"resnet{depth}", weights="imagenet" if has_key("backbone.bn1.running_var") else "none"
    )
    head_width, width = state_dict[layout.get_key("head.conv.weight")].shape[:2]
    if has_key("pyramid.laterals.0.weight"):
        levels: dict[str, object] = {"pyramid_width": width}
    elif not has_key("backbone.layer4.0.conv1.weight"):
        levels = {"features": "c4", "top_k_per_level": 6000}
    else:
        raise UnsupportedModelError("its head reads neither a standard feature pyramid nor C4")
    return apply_settings(architecture, {**levels, "head_width": 0 if head_width == width else head_width})


def import_model(
    path: Path, state_dict: StateDict, layout: KeyLayout, architecture: Recipe, conventions: Conventions
) -> Model:
    if conventions.depth and f"resnet{conventions.depth}" != architecture.backbone:
        raise RpnError(f"{path} holds a {architecture.backbone}, but its config is of a resnet{conventions.depth}.")
    settings = dict(conventions.settings) | ({"weights": "imagenet"} if conventions.frozen_norms else {})
    if (pixel_order := settings.pop(PIXEL_ORDER)) not in ("rgb", "bgr"):
        raise RpnError(f"{PIXEL_ORDER} is rgb or bgr, not {pixel_order!r}.")
    declared_sizes = parse_setting("anchor_sizes", settings["anchor_sizes"], str(path))
    size_order, settings["anchor_sizes"] = _sort_anchor_sizes(declared_sizes, len(architecture.strides))
    recipe = _apply_training_settings(apply_settings(architecture, settings, str(path)), conventions.training, path)
    if (anchors := len(state_dict[layout.get_key(LOGITS)])) != recipe.anchors_per_cell:
        raise RpnError(
            f"{path} scores {anchors} anchors in a cell, but anchor_sizes {list(declared_sizes)} and anchor_ratios "
            f"{list(recipe.anchor_ratios)} make {recipe.anchors_per_cell} on each of its {len(recipe.strides)} levels."
        )
    network = create_network(recipe)
    state = _extract_standard_form(state_dict, layout, convert_to_standard_form(network))

    sizes, ratios = len(size_order), len(recipe.anchor_ratios)
    source_indices = (
        torch.arange(anchors) if conventions.sizes_first else get_ratio_major_order(sizes, ratios).argsort()
    )
    state = reorder_anchors(state, source_indices.view(sizes, ratios)[size_order].flatten())
    scales, shifts = torch.tensor([conventions.delta_scales, conventions.delta_shifts]).repeat(1, anchors)
    state["head.deltas.weight"] = state["head.deltas.weight"] * scales[:, None, None, None]
    state["head.deltas.bias"] = state["head.deltas.bias"] * scales + shifts
    if pixel_order == "bgr":
        state[STEM] = state[STEM].flip(1)
    load_standard_form(network, state, conventions.epsilon)
    return Model(network)


def _apply_training_settings(recipe: Recipe, settings: Mapping[str, Any], path: Path) -> Recipe:
    """An unsupported value does not affect inference, so it is reported and its default is kept."""
    thresholds = {key: settings[key] for key in settings.keys() & {"negative_iou", "positive_iou"}}
    for group in (thresholds, *({key: settings[key]} for key in settings if key not in thresholds)):
        try:
            recipe = apply_settings(recipe, group)
        except RpnError:
            if recipe.pretrained or "frozen_stages" not in group:
                defaults = {key: getattr(recipe, key) for key in group}
                log.warning(f"{path} was trained with {group}, which is unsupported. Fine-tuning uses {defaults}.")
    return recipe


def _sort_anchor_sizes(sizes: tuple[float, ...], levels: int) -> tuple[list[int], Sequence[float]]:
    """Return the permutation that sorts a level's sizes, and `sizes` with each level permuted by it."""
    if len(sizes) % levels:
        return [], sizes  # the recipe rejects them
    by_level = torch.tensor(sizes, dtype=torch.float64).view(levels, -1)
    order = by_level[0].argsort(stable=True)
    return order.tolist(), by_level[:, order].flatten().tolist()


def _extract_standard_form(state_dict: StateDict, layout: KeyLayout, expected: StateDict) -> StateDict:
    """Return `state_dict` under the keys of `expected`. Raises for an extra layer, which would change the boxes."""
    state, keys = {}, {layout.get_key(key): key for key in expected}
    for source_key, key in keys.items():
        tensor = state_dict.get(source_key)
        if tensor is None and ".running_" in key:  # old files of Detectron2 have none
            tensor = torch.full_like(expected[key], key.endswith("var"))
        if tensor is None or tensor.shape != expected[key].shape:
            raise UnsupportedModelError(
                f"its {source_key} is missing, or is not that of a standard ResNet, pyramid and head"
            )
        state[key] = tensor.float()
    for key in state_dict.keys() - keys.keys():
        if key.startswith(layout.prefixes) and not any(word in key for word in _IGNORED_BUFFERS):
            raise UnsupportedModelError(f"it has a layer that a standard ResNet, pyramid and head lack, with {key}")
    return state


_OPTIONAL_OVERRIDES = ("anchor_offset", "pixel_mean", "pixel_std", PIXEL_ORDER)  # accepted if no config exists


@dataclass(frozen=True)
class ConfigReader:
    """Finds and reads a framework's configs."""

    names: tuple[str, ...]  # of files next to a checkpoint; {} is its stem
    parse: Callable[[str, Path], Config]
    read_conventions: Callable[[Config, Recipe], Conventions]  # the recipe is the inferred architecture
    get_embedded_text: Callable[[ForeignCheckpoint], Any] = lambda _checkpoint: None  # stored in the checkpoint

    def list_candidates(self, checkpoint: ForeignCheckpoint) -> list[tuple[Path, str]]:
        """Return the path and text of each candidate config, in order of precedence."""
        path, text = checkpoint.path, self.get_embedded_text(checkpoint)
        sibling_paths = [path.with_name(name.format(path.stem)) for name in self.names]
        embedded = [(path, text)] if isinstance(text, str) else []
        return embedded + [(file, read_config_text(file)) for file in sibling_paths if file.is_file()]

    def read(self, file: Path, text: str, architecture: Recipe) -> Conventions:
        try:
            return replace(self.read_conventions(self.parse(text, file.parent), architecture), source=file)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise UnreadableConfigError(f"has an unexpected structure ({error!r})") from error


@dataclass(frozen=True)
class Framework:
    title: str
    layouts: Sequence[KeyLayout]
    defaults: Conventions
    required_keys: tuple[str, ...]  # the settings of `defaults` that a run may have changed
    read_file_conventions: Callable[[ForeignCheckpoint], Conventions | None]  # for a file that needs no config
    config_reader: ConfigReader | None = None

    def matches_checkpoint(self, checkpoint: ForeignCheckpoint) -> bool:
        return any(checkpoint.find_prefixes(layout.get_key(LOGITS)) for layout in self.layouts)

    def read(self, checkpoint: ForeignCheckpoint, overrides: CheckpointOverrides) -> Model:
        probes = (STEM, "backbone.bn1.weight", "pyramid.laterals.0.weight", "head.conv.weight", LOGITS)
        layout = max(
            (layout for layout in self.layouts if checkpoint.find_prefixes(layout.get_key(LOGITS))),
            key=lambda layout: sum(bool(checkpoint.find_prefixes(layout.get_key(key))) for key in probes),
        )
        state_dict = checkpoint.get_state_dict(layout.get_key(LOGITS))
        try:
            architecture = infer_architecture(state_dict, layout)
            declared, errors = self._read_conventions(checkpoint, overrides.config, architecture)
            conventions = self._apply_overrides(checkpoint.path, declared, errors, overrides, architecture)
            model = import_model(checkpoint.path, state_dict, layout, architecture, conventions)
        except UnsupportedModelError as error:
            raise RpnError(
                f"Cannot read the {self.title} checkpoint {checkpoint.path}: {error}. "
                "Write its proposals to a file with that framework, and score that file."
            ) from error
        assumed = conventions.assumed if declared else (*SELECTION_SETTINGS, *_OPTIONAL_OVERRIDES)
        _warn_of_assumed_settings(checkpoint.path, assumed, model.network.recipe, conventions, overrides)
        return _restore_metadata(replace(model, config=conventions.source), checkpoint)

    def _read_conventions(
        self, checkpoint: ForeignCheckpoint, config_path: Path | None, architecture: Recipe
    ) -> tuple[Conventions | None, list[str]]:
        """Return the declared conventions, or None and the error of each candidate config."""
        if not self.config_reader:
            if config_path:
                raise RpnError(
                    f"{checkpoint.path} is a checkpoint of {self.title}, which has no configs. Omit `config`."
                )
            return self.read_file_conventions(checkpoint), []
        errors = []
        for file, text in (
            [(config_path, read_config_text(config_path))]
            if config_path
            else self.config_reader.list_candidates(checkpoint)
        ):
            try:
                return self.config_reader.read(file, text, architecture), []
            except UnreadableConfigError as error:
                errors.append(f"{'The config in it' if file == checkpoint.path else file} {error}.")
        if config_path:
            raise RpnError(f"{errors[0]} Pass the full config, as {self.title} writes it into a run directory.")
        return self.read_file_conventions(checkpoint), errors

    def _apply_overrides(
        self,
        path: Path,
        declared: Conventions | None,
        errors: list[str],
        overrides: CheckpointOverrides,
        architecture: Recipe,
    ) -> Conventions:
        settings = (
            dict(declared.settings) if declared else {**self.defaults.settings, **dict.fromkeys(self.required_keys)}
        )
        if not architecture.has_bottlenecks:
            settings.pop("stride_in_1x1", None)
        undeclared_keys = [key for key, value in settings.items() if value is None]
        if missing := [key for key in undeclared_keys if key not in overrides.settings]:
            raise RpnError(self._describe_missing_settings(path, missing, errors))
        if not declared:
            undeclared_keys += overrides.settings.keys() & _OPTIONAL_OVERRIDES
        elif overrides.settings.get(PIXEL_ORDER, settings[PIXEL_ORDER]) != settings[PIXEL_ORDER]:
            raise RpnError(f"{path} is known to take {settings[PIXEL_ORDER]}. Leave out {PIXEL_ORDER}.")
        return replace(
            declared or self.defaults, settings=settings | {key: overrides.settings[key] for key in undeclared_keys}
        )

    def _describe_missing_settings(self, path: Path, missing: list[str], errors: list[str]) -> str:
        defaults = {"size": Recipe().size, **self.defaults.settings}
        remedy = "Give the values that it was trained with, and pixel_mean and pixel_std if they were not ImageNet's."
        if self.config_reader:
            remedy = (
                f"Put its config beside it as {self.config_reader.names[-1]}, convert it with `config`, "
                "or give the values that it was trained with."
            )
        formatted = " ".join(_format_setting(key, defaults[key]) for key in missing)
        summary = f"{path} is a checkpoint of {self.title} that does not declare its {', '.join(missing)}."
        return " ".join([summary, *errors, remedy, f"The defaults are: {formatted}"])


def _warn_of_assumed_settings(
    path: Path, keys: Sequence[str], recipe: Recipe, conventions: Conventions, overrides: CheckpointOverrides
) -> None:
    description = recipe.backbone_description
    values = vars(recipe) | {"pixel_mean": description.pixel_mean, "pixel_std": description.pixel_std}
    values |= {"long_side": round(recipe.long_side, 3), PIXEL_ORDER: conventions.settings[PIXEL_ORDER]}
    if assumed := [key for key in keys if key not in overrides.settings]:
        settings = " ".join(_format_setting(key, values[key]) for key in assumed)
        log.warning(f"{path} does not declare some settings. Override any of these assumed values: {settings}")


def _format_setting(key: str, value: Any) -> str:
    if key in (PIXEL_ORDER, "top_k"):  # `top_k` is also a keyword of some calls, with another meaning
        return f"`settings={json.dumps({key: value})}`"
    return f'`{key}="{",".join(map(str, value))}"`' if isinstance(value, tuple) else f"`{key}={value}`"


def _restore_metadata(model: Model, checkpoint: ForeignCheckpoint) -> Model:
    """Restore the metadata that `save_checkpoint` stored."""
    categories, value_range = (checkpoint.get_entry(METADATA_KEY, key) for key in ("categories", "value_range"))
    model = replace(model, training_images=checkpoint.get_entry(METADATA_KEY, "training_images") or "")
    return replace(model, categories=tuple(categories or ()), value_range=value_range and tuple(value_range))
