"""Describe and create timm models. Imported lazily, since timm imports torch."""

import difflib
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import timm
import torch

from rpn_cli.errors import RpnError
from rpn_cli.recipe.backbones import STRIDES, BackboneDescription, scale_to_pixel_values

# The documented default tags, which must not follow timm's defaults.
_TAGS = {"convnext_tiny": "in12k_ft_in1k", "vit_small_patch14_dinov2": "lvd142m"}
_DINOV2 = re.compile(r"vit_.*_patch14_.*dinov2")
_DINOV2_FINE_WIDTHS = (64, 128)


def describe_timm_model(name: str) -> BackboneDescription:
    architecture, config = _get_pretrained_config(name)
    if _DINOV2.fullmatch(architecture):
        width = _get_feature_info(architecture)[-1]["num_chs"]
        family, indices, widths = "dinov2", [], [*_DINOV2_FINE_WIDTHS, width, width]
    elif config.fixed_input_size:
        height, width = config.input_size[1:]
        raise create_backbone_error(architecture, f"it takes only images of {width} x {height} pixels")
    else:
        family, indices = "timm", get_feature_indices(architecture)
        widths = [_get_feature_info(architecture)[index]["num_chs"] for index in indices]
    untagged = timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    mean, std = scale_to_pixel_values(config.mean), scale_to_pixel_values(config.std)
    return BackboneDescription(
        family,
        architecture,
        tuple(widths),
        config.hf_hub_id,
        pixel_mean=mean,
        pixel_std=std,
        is_frozen=family == "dinov2",
        has_parallel_branches=architecture in timm.list_models(module="hrnet"),
        feature_indices=tuple(indices),
        num_classes=untagged.num_classes,
        fixed_input_size=untagged.input_size[1:] if untagged.fixed_input_size else None,
    )


def create_timm_model(description: BackboneDescription, **options: Any) -> Any:
    """Create the model from `description` alone, without reading timm's pretrained configurations."""
    if description.architecture not in timm.list_models():  # timm would download a name with `hf-hub:`
        raise RpnError(f"timm {timm.__version__} has no architecture {description.architecture!r}. Upgrade timm.")
    config: dict[str, Any] = {"num_classes": description.num_classes}
    if description.fixed_input_size:
        config |= {"fixed_input_size": True, "input_size": (3, *description.fixed_input_size)}
    return timm.create_model(description.architecture, pretrained_cfg=config, **options)


def get_feature_indices(architecture: str) -> list[int]:
    """Return the index of the model's last feature map at each of `STRIDES`."""
    index_of = {entry["reduction"]: index for index, entry in enumerate(_get_feature_info(architecture))}
    if not index_of.keys() >= set(STRIDES):
        raise create_backbone_error(
            architecture, f"its feature maps have strides {', '.join(map(str, index_of))}, not 4, 8, 16 and 32"
        )
    return [index_of[stride] for stride in STRIDES]


def create_meta_model(architecture: str, **options: Any) -> Any:
    """Create the model on the meta device, without allocating weights."""
    with torch.device("meta"):  # some layers ignore `device`, and would sample from the global generator
        return timm.create_model(architecture, device="meta", **options)


def create_backbone_error(architecture: str, reason: str) -> RpnError:
    return RpnError(f"{architecture} cannot be the `backbone`: {reason}. Try convnext_tiny or resnet50.")


@cache
def _get_feature_info(architecture: str) -> list[dict[str, Any]]:
    try:
        return create_meta_model(architecture, features_only=True).feature_info.info
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise create_backbone_error(architecture, "timm gives no feature maps of it") from error


def _get_pretrained_config(name: str) -> tuple[str, Any]:
    """Return the architecture and its config. Rejects `hf-hub:` and `local-dir:` names, which timm would open."""
    architecture, dot, tag = name.partition(".")
    if "/" in name or ":" in name:
        raise RpnError(
            f"Bad value {name!r} for `backbone`, which names an architecture, like convnext_tiny. "
            "Give a repository or a file as `weights`."
        )
    known = timm.list_models()
    if architecture not in known:
        hint = _suggest_name(architecture, known) or "Give resnet18, resnet34, resnet50 or any name from timm."
        raise RpnError(f"There is no `backbone` {architecture!r}. {hint}")
    tag = tag if dot else _TAGS.get(architecture, "")
    try:
        config = timm.get_pretrained_cfg(f"{architecture}.{tag}" if dot or tag else architecture)
    except RuntimeError:
        names = timm.list_pretrained(f"{architecture}.*")
        hint = _suggest_name(name, names) or "Leave the tag out."
        raise RpnError(f"timm has no weights tagged {tag!r} for the `backbone` {architecture}. {hint}") from None
    return architecture, config or timm.models.PretrainedCfg()


def _suggest_name(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"Did you mean {matches[0]}?" if matches else ""
