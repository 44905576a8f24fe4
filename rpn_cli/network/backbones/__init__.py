"""The backbones, by the family that their description names."""

from pkgutil import resolve_name

from rpn_cli.network.backbones.base import Backbone
from rpn_cli.recipe import Recipe

# Resolved lazily, since timm is slow to import and the ResNets do not need it.
FAMILIES = {"resnet": "resnet:ResNet", "timm": "timm_backbones:StagedBackbone", "dinov2": "timm_backbones:DinoV2"}


def build_backbone(recipe: Recipe) -> Backbone:
    return resolve_name(f"{__name__}.{FAMILIES[recipe.backbone_description.family]}")(recipe)
