"""`rpn_cli.check`"""

from collections.abc import Mapping, Sequence
from typing import Any

from rpn_cli.api.options import (
    CountOrZero,
    PathLike,
    parse_optional_path,
    parse_paths,
    split_keywords,
    validate_argument,
)
from rpn_cli.data.check import check_dataset
from rpn_cli.recipe.loading import find_recipe
from rpn_cli.recipe.overrides import apply_user_settings
from rpn_cli.report.data_report import build_data_report


def check(
    data: PathLike | Sequence[PathLike],
    *,
    recipe: PathLike | None = None,
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """`rpn check --json`. Other keywords are the data's options and the recipe's settings."""
    data_options, settings = split_keywords(keywords, settings)
    selected_recipe = apply_user_settings(
        find_recipe(recipe if isinstance(recipe, str) else parse_optional_path("recipe", recipe)), settings
    )
    workers = validate_argument("workers", workers, CountOrZero)
    return build_data_report(check_dataset(parse_paths("data", data), workers=workers, **data_options), selected_recipe)
