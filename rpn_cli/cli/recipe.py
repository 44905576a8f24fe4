"""`rpn recipe`"""

import click

from rpn_cli.cli import options as shared


@shared.create_command("List the recipes, or print one.", example="rpn recipe refine > mine.toml")
@click.argument("name", required=False)
def recipe(name: str | None) -> None:
    """List the recipes, or print one as TOML to edit and pass to --recipe."""
    from rpn_cli.recipe import RECIPES
    from rpn_cli.recipe.loading import find_recipe, format_toml

    if name:
        click.echo(format_toml(find_recipe(name)), nl=False)
    else:
        click.echo("\n".join(f"{key:20}{summary}" for key, (_, summary) in RECIPES.items()))
