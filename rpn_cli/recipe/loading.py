"""The named recipes, each with its summary for `rpn recipe`, and recipe files in TOML."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from rpn_cli.errors import RpnError
from rpn_cli.recipe.groups import METHOD_SETTINGS
from rpn_cli.recipe.overrides import SETTINGS, apply_settings, apply_user_settings, describe_setting, validate_top_k
from rpn_cli.recipe.settings import Recipe, list_keys

FILE_VERSION = 1
DEFAULT_RECIPE = "refine"

_REFINE = Recipe(
    frozen_stages=2,
    pyramid_width=128,
    output_convs=False,
    head="refine",
    head_width=64,
    anchor_sizes=(16.0, 32.0, 64.0, 128.0, 256.0),
    top_down_convs=True,
    score_power=2 / 3,
    top_k_per_level=2000,
    soft_nms=True,
    optimizer="muon",
    backbone_lr=0.1,
    schedule="linear",
    clip_norm=1.0,
)
_PUBLISHED = Recipe(optimizer="sgd", weight_decay=1e-4)

RECIPES: dict[str, tuple[Recipe, str]] = {
    "refine": (_REFINE, "A lightweight first stage, and a second stage that refines its best boxes. The default."),
    "open-world": (
        replace(
            _REFINE, min_scale=0.75, max_scale=1.5, pasted_objects=1, background_weights=(0.2, 1.0), teacher_share=1 / 3
        ),
        "refine with self-training, to find kinds of object that were never labelled.",
    ),
    "fpn": (Recipe(), "The classic RPN on a feature pyramid, trained with AdamW."),
    "detectron2": (
        replace(_PUBLISHED, min_scale=0.8, box_loss_beta=0.0, warmup_steps=1000, ignore_crowds=False),
        "Detectron2's settings: SGD, scale jitter, L1 loss, crowds as background.",
    ),
    "maskrcnn-benchmark": (
        replace(_PUBLISHED, ignore_border=True, top_k_per_level=2000, top_k=2000),
        "maskrcnn-benchmark's settings: SGD, no anchors across the border, 2,000 proposals.",
    ),
    "single-level": (
        replace(_PUBLISHED, features="c4", top_k_per_level=6000),
        "The Faster R-CNN paper's RPN: SGD, no pyramid, every anchor on C4.",
    ),
}


def find_recipe(name_or_file: str | Path | None, allow_unused: bool = False) -> Recipe:
    """Return a named recipe, the default, or that of a TOML file, whose missing settings are those of `fpn`."""
    if name_or_file is None or name_or_file in RECIPES:
        return RECIPES[str(name_or_file or DEFAULT_RECIPE)][0]
    path = Path(name_or_file)
    if not path.is_file():
        raise RpnError(f"{name_or_file} is neither a recipe ({', '.join(RECIPES)}) nor a file.")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RpnError(f"{path} is not TOML in UTF-8: {error}.") from error
    is_generated = _pop_version(settings, path) or _has_settings_of_every_method(settings)
    if not settings:
        raise RpnError(f"{path} holds no settings.")
    # A generated file also lists unused settings. In any other file, an unused setting is a mistake.
    recipe = (apply_settings if allow_unused or is_generated else apply_user_settings)(Recipe(), settings, str(path))
    if not allow_unused and recipe.top_k > Recipe().top_k:
        validate_top_k(recipe, SETTINGS, str(path))
    return recipe


def _pop_version(settings: dict[str, Any], path: Path) -> int | None:
    version = settings.pop("version", None)
    if version is not None and (type(version) is not int or version < 1):
        raise RpnError(f"{path}: bad value {version!r} for version: expected {FILE_VERSION}.")
    if version and version > FILE_VERSION:
        raise RpnError(f"{path} has format version {version}, which needs a newer release of rpn.")
    return version


def _has_settings_of_every_method(settings: dict[str, Any]) -> bool:
    """True of the files that were generated before `version` existed. A recipe uses only one method's settings."""
    return all(settings.keys() & list_keys(group) for group in METHOD_SETTINGS.values())


def format_toml(recipe: Recipe) -> str:
    blocks = [
        f"# Format version. A file that has this key may list settings that are unused.\nversion = {FILE_VERSION}"
    ]
    for group in Recipe.__bases__:
        blocks.append(f"## {group.__doc__}")
        for key in list_keys(group):
            value = json.dumps(getattr(recipe, key), ensure_ascii=False)  # JSON's values are TOML's too
            blocks.append(f"# {describe_setting(key)}.\n{key} = {value}")
    return "\n\n".join(blocks) + "\n"
