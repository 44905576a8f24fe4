"""Split and validate the keyword arguments of API calls."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta

from rpn_cli.data.options import DataOptions
from rpn_cli.errors import RpnError
from rpn_cli.recipe.overrides import convert_value

PathLike = str | os.PathLike[str]
Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


def validate_argument(name: str, value: Any, hint: Any) -> Any:
    """Convert `value` to the type `hint`. None, for an omitted argument, is returned unchanged."""
    try:
        return None if value is None else convert_value(value, hint)
    except msgspec.ValidationError as error:
        raise RpnError(f"Bad value {value!r} for `{name}`: {error}.") from error


def parse_path(name: str, value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise RpnError(f"`{name}` is a path, not a {type(value).__name__}.")
    return Path(value)


def parse_paths(name: str, value: PathLike | Sequence[PathLike]) -> list[Path]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [parse_path(name, path) for path in values]


def parse_optional_path(name: str, value: PathLike | None) -> Path | None:
    return None if value is None else parse_path(name, value)


def split_keywords(
    keywords: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> tuple[DataOptions, dict[str, Any]]:
    """Return the data options and the recipe settings. `settings` can hold keys that the call's parameters shadow."""
    provided = {key: value for key, value in keywords.items() if value is not None}
    data = {key: provided.pop(key) for key in DataOptions.__annotations__ if key in provided}
    if "images" in data:
        data["images"] = parse_path("images", data["images"])
    if "limit" in data:
        data["limit"] = validate_argument("limit", data["limit"], Count)
    return cast(DataOptions, data), merge_settings(provided, settings)


def merge_settings(keywords: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    provided = {key: value for key, value in keywords.items() if value is not None}
    for key in provided.keys() & (settings or {}).keys():
        raise RpnError(f"{key} is given both on its own and in `settings`.")
    return {**provided, **(settings or {})}
