"""A model card: the README of a repository on the Hugging Face hub."""

import json
import re
import shlex
from collections.abc import Iterable

from rpn_cli.version import __version__
from rpn_cli.weights.model import Model
from rpn_cli.weights.sources import HUB_FILE

_CARD = """\
---
library_name: rpn-cli
pipeline_tag: object-detection
tags:
- region-proposals
- class-agnostic
---

# A region proposal network on {backbone}

It gives up to {top_k:,} scored boxes around the objects of an image, without naming them. Written by rpn-cli {version}.

## Use

Replace `USER/NAME` with this repository's name.

{usage}

`boxes` are x1, y1, x2, y2 in the image's pixels, best first. To measure its recall on your own labels:

{evaluation}

## The model

| Setting | Value |
|---|---|
{settings}

## Training data

{categories}
"""


def render_model_card(model: Model, file_name: str) -> str:
    recipe, source = model.network.recipe, "hf://USER/NAME" + (f"/{file_name}" if file_name != HUB_FILE else "")
    settings = {
        "Method": recipe.head,
        "Backbone": recipe.backbone,
        "Images": f"tiles of {recipe.tile} pixels" if recipe.tile else f"shorter side {recipe.size} pixels",
        "Anchor sizes": ", ".join(f"{size:g}" for size in recipe.anchor_sizes),
        "Anchor ratios": ", ".join(f"{ratio:g}" for ratio in recipe.anchor_ratios),
        "Training steps": model.step and f"{model.step:,}",
        "16-bit values that become black and white": model.value_range and "{} and {}".format(*model.value_range),
    }
    introduction = "It was trained on these categories, so its recall on them says nothing about unseen objects:\n\n"
    categories = (
        introduction + _format_code_block(model.categories) if model.categories else "Its file names no categories."
    )
    return _CARD.format(
        backbone=recipe.backbone,
        top_k=recipe.top_k,
        version=__version__,
        usage=_format_code_block(
            ["import rpn_cli", "", f'boxes, scores = rpn_cli.load({json.dumps(source)})("photo.jpg")'], "python"
        ),
        evaluation=_format_code_block([f"rpn eval-recall DATA --model {shlex.quote(source)}"], "sh"),
        settings="\n".join(f"| {name} | {value} |" for name, value in settings.items() if value),
        categories=categories,
    )


def _format_code_block(lines: Iterable[str], language: str = "text") -> str:
    """Return `lines` as a Markdown code block, in a fence longer than any run of backticks in them."""
    text = "\n".join(lines).encode(errors="replace").decode()
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
