"""Options that several commands share. Each has the name of the API's keyword, and is passed on as it is."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rpn_cli.data.options import BOX_FORMATS, CROWD_MEANINGS, LABEL_FORMATS, UNLABELLED_POLICIES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

COUNT = click.IntRange(min=1)
DATA = click.Path(exists=True, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
NEW_DIRECTORY = click.Path(file_okay=False, path_type=Path)
MODEL_HELP = (
    "A run directory, a model file, coco (the pretrained model), hf://USER/NAME, or another project's checkpoint."
)


class Command(click.Command):
    """Rejects a repeated option, for which click would silently use the last value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, provided = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(provided).items():
            if count > 1 and isinstance(option, click.Option) and not option.multiple and not ctx.resilient_parsing:
                names = "/".join([*option.opts, *option.secondary_opts])
                raise click.UsageError(f"{names} is given {count} times. Give it once.", ctx)
        return super().parse_args(ctx, args)


def create_command(summary: str, example: str) -> Callable[[Callable[..., Any]], Command]:
    """`summary` is its line in `rpn --help`."""
    return click.command(cls=Command, short_help=summary, epilog=f"\b\nExample:\n  {example}")


def combine_options(*options: Decorator) -> Decorator:
    def apply_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _parse_settings(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        key = name.strip().replace("-", "_")
        if not equals:
            raise click.BadParameter(f"expected KEY=VALUE, not {pair!r}.")
        if key in settings:
            raise click.BadParameter(f"{key} is given twice.")
        settings[key] = value.strip()
    return settings


setting_options = combine_options(
    click.option("--size", type=int, metavar="N", help="Resize each image's shorter side to N pixels."),
    click.option("--tile", type=int, metavar="N", help="Work on N x N tiles at native resolution, for tiny objects."),
    click.option(
        "--set",
        "settings",
        multiple=True,
        callback=_parse_settings,
        metavar="KEY=VALUE",
        help="Change one setting of the recipe.",
    ),
)

recipe_option = click.option("--recipe", metavar="NAME|FILE", help="See `rpn recipe`.  [default: refine]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workers_option = click.option("--workers", type=click.IntRange(min=0), metavar="N", help="Workers that decode images.")
device_option = click.option(
    "--device", metavar="NAME", default="auto", show_default=True, help="auto, cpu, mps, cuda or cuda:N."
)

inference_options = combine_options(
    setting_options,
    device_option,
    click.option(
        "--batch-size", type=COUNT, metavar="N", help="Images per inference batch. It does not change the results."
    ),
    workers_option,
)

category_options = combine_options(
    click.option(
        "--seen",
        multiple=True,
        metavar="CATEGORIES",
        help="Also report the recall of all other categories, as OLN does.",
    ),
    click.option(
        "--group",
        multiple=True,
        metavar="NAME=CATEGORIES",
        help="Also report this group of categories, given as for --categories.",
    ),
)


add_data_options = combine_options(
    click.option("--split", metavar="NAME", help="A split of the dataset, such as train, val or test."),
    click.option(
        "--images", type=DIRECTORY, help="The directory of the images, if not where your labelling tool puts them."
    ),
    click.option(
        "--categories",
        multiple=True,
        metavar="NAMES|FILE",
        help="Keep only these categories' boxes: names with commas, a file, or voc, non-voc, coco-base, coco-novel, "
        "lvis-rare, lvis-common, lvis-frequent.",
    ),
    click.option("--limit", type=COUNT, metavar="N", help="Use only the first N images."),
    click.option("--rescale-boxes", is_flag=True, help="Scale the boxes of images that were resized after labelling."),
    click.option("--skip-missing", is_flag=True, help="Exclude labels whose image is missing."),
    click.option(
        "--unlabelled",
        type=click.Choice(UNLABELLED_POLICIES),
        help="Exclude the images without a label file, or read them as background.  "
        "[default: background in YOLO, up to a third of the images; else skip]",
    ),
    click.option(
        "--label-format",
        type=click.Choice(LABEL_FORMATS),
        help="Which labels to read, if a directory has several kinds.",
    ),
    click.option(
        "--box-format",
        type=click.Choice(BOX_FORMATS),
        metavar="NAME",
        help=f"The box format of the labels: {', '.join(BOX_FORMATS)}.  [default: that of the label format]",
    ),
    click.option(
        "--crowds",
        type=click.Choice(CROWD_MEANINGS),
        help="What COCO's iscrowd marks: regions to ignore, or single objects with a mask.",
    ),
)
