"""Every setting of a model and its training, in groups, and the named recipes."""

from rpn_cli.recipe.loading import DEFAULT_RECIPE, RECIPES
from rpn_cli.recipe.settings import DEFAULT_MAX_DETECTIONS, Recipe

__all__ = ["DEFAULT_MAX_DETECTIONS", "DEFAULT_RECIPE", "RECIPES", "Recipe"]
