"""Methods by the recipe's `head`. Each defines a network, targets, a loss and a selector, in reference torch."""

from rpn_cli.methods.base import Method
from rpn_cli.methods.classic import CLASSIC
from rpn_cli.methods.refine import REFINE
from rpn_cli.recipe import Recipe

METHODS: dict[str, Method] = {"classic": CLASSIC, "refine": REFINE}


def get_method(recipe: Recipe) -> Method:
    return METHODS[recipe.head]
