"""`rpn_cli.convert`"""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from rpn_cli.api.load import load
from rpn_cli.api.options import PathLike, merge_settings, parse_optional_path, parse_path
from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write, is_stream, resolve_path
from rpn_cli.inference.parity_check import COMPARED_BOX_COUNT, MATCH_IOU, create_reference_runner, measure_agreement
from rpn_cli.outputs import GeneratedFilePredicate, check_output
from rpn_cli.weights import WEIGHT_FORMATS, load_model
from rpn_cli.weights.frameworks.exporting import append_signature, is_signed
from rpn_cli.weights.model import Model, WeightFormat
from rpn_cli.weights.model_card import render_model_card
from rpn_cli.weights.pretrained import is_hub_name

log = logging.getLogger(__name__)

_MIN_AGREEMENT = 0.8  # a model with nearly tied scores loses 0.1 to rounding alone


@dataclass(frozen=True)
class Conversion:
    format: str
    files: tuple[Path, ...]  # the model's first, then any config and card
    agreement: float  # the fraction of the model's best 100 boxes that the file gives too, at IoU 0.9


def convert(
    model: PathLike,
    *,
    out: PathLike,
    to: str | None = None,
    config: PathLike | None = None,
    card: PathLike | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Conversion:
    """`rpn convert`. Other keywords are inference settings, like `size`, or settings that a checkpoint lacks."""
    out, config, card = parse_path("out", out), parse_optional_path("config", config), parse_optional_path("card", card)
    name, weight_format = _select_format(to, out)
    outputs = _list_outputs(weight_format, out, card)
    loaded = load(model, config=config, device="cpu", settings=merge_settings(keywords, settings))
    for path, is_generated in outputs.items():
        check_output(
            path,
            is_generated=is_generated,
            inputs=filter(None, [loaded.path, loaded.model.config]),
            overwrite=overwrite,
        )

    assert weight_format.write
    exported = _strip_local_path(loaded.model)
    threshold_mismatch = exported.best_f1 and loaded.describe_threshold_mismatch()
    if threshold_mismatch:
        exported = replace(exported, best_f1=None)
    with TemporaryDirectory() as temporary_directory:
        temporary_path = Path(
            temporary_directory,
            out.name if out.suffix in weight_format.suffixes else out.name + weight_format.suffixes[0],
        )
        weight_format.write(exported, temporary_path)
        agreement = measure_agreement(
            loaded.model.network,
            weight_format.runner(temporary_path)
            if weight_format.runner
            else create_reference_runner(load_model(temporary_path).network),
        )
        if agreement < _MIN_AGREEMENT:
            raise RpnError(
                f"As {name}, the model gives only {agreement:.0%} of its best {COMPARED_BOX_COUNT} boxes at "
                f"IoU {MATCH_IOU}, so nothing was written."
            )
        temporary_paths = {
            out: temporary_path,
            **(
                {
                    out.with_suffix(weight_format.sidecar_suffix): temporary_path.with_suffix(
                        weight_format.sidecar_suffix
                    )
                }
                if weight_format.sidecar_suffix
                else {}
            ),
        }
        if card:
            temporary_paths[card] = Path(temporary_directory, "card")
            temporary_paths[card].write_bytes(
                append_signature(render_model_card(exported, out.name) + "\n", "<!-- {} -->")
            )
        for path in outputs:
            with atomic_write(path) as file, temporary_paths[path].open("rb") as source:
                shutil.copyfileobj(source, file)
    if threshold_mismatch:
        log.warning(f"{out} has no stored threshold, since the model's was fitted with {threshold_mismatch}.")
    _warn_of_limits(loaded.model, name, weight_format)
    return Conversion(name, tuple(outputs), agreement)


def _strip_local_path(model: Model) -> Model:
    """Reduce a local `weights` path to its file name, since a converted file may be published."""
    recipe = model.network.recipe
    if is_hub_name(recipe.weights):
        return model
    return model.with_recipe(replace(recipe, weights=PureWindowsPath(recipe.weights).name))


def _select_format(to: str | None, out: Path) -> tuple[str, WeightFormat]:
    writable = {name: weight_format for name, weight_format in WEIGHT_FORMATS.items() if weight_format.write}
    matches = [name for name, weight_format in writable.items() if out.suffix in weight_format.suffixes]
    if to is None and (len(matches) != 1 or writable[matches[0]].sidecar_suffix):
        raise RpnError(
            f"The name {out.name} does not determine the format. Give `to`: {', '.join(matches or writable)}."
        )
    if (name := to or matches[0]) not in writable:
        raise RpnError(f"Bad value {to!r} for `to`: choose among {', '.join(writable)}.")
    if name not in matches and not is_stream(out):
        raise RpnError(
            f"The name of a file for {name} ends in {' or '.join(writable[name].suffixes)}, and {out} does not."
        )
    return name, writable[name]


def _list_outputs(weight_format: WeightFormat, out: Path, card: Path | None) -> dict[Path, GeneratedFilePredicate]:
    """Map each output path to its predicate. A stream gets no sidecar file; its checkpoint embeds the config."""
    outputs = {out: weight_format.is_generated}
    if weight_format.sidecar_suffix and not is_stream(out):
        outputs[out.with_suffix(weight_format.sidecar_suffix)] = is_signed
    if card and not weight_format.read:
        raise RpnError("A `card` is for a file that rpn can load from the hub. Write a .safetensors file.")
    if card and resolve_path(card) in map(resolve_path, outputs):
        raise RpnError(f"`card` and `out` must differ; both are {card}.")
    return outputs | ({card: is_signed} if card else {})


def _warn_of_limits(model: Model, name: str, weight_format: WeightFormat) -> None:
    tile = model.network.recipe.tile
    if tile and not weight_format.read:
        log.warning(
            f"The model works on tiles, and this file is for one tile of up to {tile} x {tile} pixels. It shrinks a "
            "larger image to fit, so cut such an image into overlapping tiles and merge their boxes."
        )
    if model.value_range and name != "rpn":
        black, white = model.value_range
        log.warning("The file takes 8-bit pixels. Scale 16-bit images so that %d is 0 and %d is 255.", black, white)
