"""Parse, validate and apply overrides of a recipe's settings."""

import difflib
import os
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, get_type_hints

import msgspec

from rpn_cli.errors import RpnError
from rpn_cli.recipe.settings import Recipe, list_keys

SETTINGS = {key: hint for key, hint in get_type_hints(Recipe, include_extras=True).items() if key in list_keys(Recipe)}


def describe_setting(key: str) -> str:
    return SETTINGS[key].__metadata__[-1]


def convert_value(value: Any, hint: Any) -> Any:
    """Convert `value`, which may be a string, path or NumPy value, to `hint`. Raises `msgspec.ValidationError`."""
    native = os.fspath(value) if isinstance(value, os.PathLike) else value
    return msgspec.convert(native.tolist() if hasattr(native, "tolist") else native, hint, strict=False)


def parse_setting(key: str, value: Any, source: str = "Settings") -> Any:
    """Convert `value` to the type of the setting `key`."""
    try:
        return convert_value(
            _parse_text(value, getattr(Recipe, key)) if isinstance(value, str) else value, SETTINGS[key]
        )
    except (ValueError, msgspec.ValidationError) as error:
        raise RpnError(f"{source}: bad value {value!r} for {key}: {error}. ({describe_setting(key)}.)") from error


def _parse_text(text: str, default: object) -> object:
    """Parse floats like .5 and lists without brackets, which msgspec's JSON syntax rejects."""
    if isinstance(default, tuple):
        items = text.strip("[]")
        return [float(item) for item in items.split(",")] if items else []
    return float(text) if isinstance(default, float) else text


def apply_settings(recipe: Recipe, settings: Mapping[str, Any], source: str = "Settings") -> Recipe:
    """Return `recipe` with `settings` applied. `source` is the prefix of error messages."""
    parsed = {}
    for key, value in settings.items():
        if key not in SETTINGS:
            matches = difflib.get_close_matches(key, SETTINGS, n=1)
            hint = f"Did you mean {matches[0]}?" if matches else "`rpn recipe fpn` lists them."
            raise RpnError(f"{source}: there is no setting {key!r}. {hint}")
        parsed[key] = parse_setting(key, value, source)
    if parsed.get("epochs") and parsed.get("steps"):
        raise RpnError(f"{source}: give epochs or steps, not both.")
    if parsed.get("epochs"):
        parsed["steps"] = 0
    return replace(recipe, **parsed)


def apply_user_settings(recipe: Recipe, settings: Mapping[str, Any], source: str = "Settings") -> Recipe:
    """Like `apply_settings`, but raise if a changed setting has no effect."""
    changed = apply_settings(recipe, settings, source)
    for key, reason in changed.get_unused_settings().items():
        if getattr(changed, key) != getattr(recipe, key):
            raise RpnError(f"{source}: {key} has no effect while {reason}. Leave it out.")
    if changed.top_k != recipe.top_k:
        validate_top_k(changed, SETTINGS, source)
    return changed


def validate_top_k(recipe: Recipe, keys: Container[str], source: str = "Settings") -> None:
    """Raise if a setting in `keys` caps an image's proposals below `recipe.top_k`."""
    if required := {key: value for key, value in recipe.get_limits_for(recipe.top_k).items() if key in keys}:
        limits = " and ".join(f"{key}={getattr(recipe, key)}" for key in required)
        raise RpnError(
            f"{source}: top_k={recipe.top_k} is capped by {limits}. Lower top_k, or give `settings={required}`."
        )
