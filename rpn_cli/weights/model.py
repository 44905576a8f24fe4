"""`Model`, a network with its metadata, and `WeightFormat`, the interface of a model file format."""

import copy
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from rpn_cli.backends.export import FunctionSubstitutionMode
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.methods import get_method
from rpn_cli.network.network import Network
from rpn_cli.recipe import RECIPES, Recipe
from rpn_cli.runtime.seeding import use_local_generator
from rpn_cli.version import __version__
from rpn_cli.weights.checkpoint import ForeignCheckpoint

MODEL_HEADER_KEY = "rpn-model"  # the key of the header in a file's metadata
METADATA_KEY = "rpn_cli"  # the key of this package's entry in another framework's checkpoint
PIXEL_ORDER = "pixel_order"  # an override that is folded into the weights, not a recipe setting

Propose = Callable[[np.ndarray], np.ndarray]  # maps an image, [H, W, 3] uint8, to its xyxy proposals


@dataclass(frozen=True)
class Model:
    network: Network
    value_range: tuple[int, int] | None = None  # the values of 16-bit images that become black and white
    categories: tuple[str, ...] = ()  # the categories that it or its `init_from` was trained on
    step: int = 0  # of its run
    best_f1: ProposalFilter | None = None  # the threshold and the NMS that gave these weights' best F1 in validation
    config: Path | None = None  # the other framework's config that declared its settings
    # Content digests of the images that it or its `init_from` was trained on; see `data.duplicates.encode_digests`.
    training_images: str = field(default="", repr=False)

    def with_recipe(self, recipe: Recipe) -> "Model":
        """Return a model that shares these weights and has `recipe`."""
        network = copy.copy(self.network)
        network.recipe = recipe
        return replace(self, network=network)

    def get_raised_limits(self, proposal_count: int, explicit: Collection[str]) -> dict[str, int]:
        """The limits below `proposal_count`, each raised to it unless the user set it.

        The user set those in `explicit`, and a stored candidate limit whose value no named recipe has. A stored `top_k`
        only truncates the output, so it is raised.
        """
        recipe = self.network.recipe
        limits = recipe.get_limits_for(proposal_count)
        for key in limits:
            is_default = any(getattr(named, key) == getattr(recipe, key) for named, _ in RECIPES.values())
            if key in explicit or not (is_default or key == "top_k"):
                limits[key] = getattr(recipe, key)
        return limits


@dataclass(frozen=True)
class CheckpointOverrides:
    """The user's config and settings for a checkpoint. Only settings that it does not declare are applied."""

    config: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightFormat:
    suffixes: tuple[str, ...] = ()  # of the files that it writes
    matches_checkpoint: Callable[[ForeignCheckpoint], bool] = lambda _checkpoint: False
    read: Callable[[ForeignCheckpoint, CheckpointOverrides], Model] | None = None
    write: Callable[[Model, Path], None] | None = None  # into an empty directory
    is_generated: Callable[[Path], bool] = lambda _path: False  # whether `write` wrote a file
    sidecar_suffix: str | None = None  # of a second, signed file that `write` writes
    runner: Callable[[Path], Propose] | None = None  # for a file that is a program, which `read` cannot load


def describe_cap(recipe: Recipe, proposal_count: int) -> dict[str, Any] | None:
    """A summary's `capped` entry, or None if `recipe` allows `proposal_count` proposals per image."""
    limits = recipe.get_proposal_limits()
    settings = [key for key, limit in limits.items() if limit < proposal_count]
    return {"proposals": min(limits.values()), "settings": settings} if settings else None


def build_model_header(model: Model) -> dict[str, Any]:
    return {
        "recipe": asdict(model.network.recipe),
        "backbone": asdict(model.network.recipe.backbone_description),
        "value_range": model.value_range,
        "categories": model.categories,
        "step": model.step,
        "best_f1": model.best_f1 and {"min_score": model.best_f1.min_score, "nms": model.best_f1.nms},
        "training_images": model.training_images,
    }


def build_export_metadata(model: Model) -> str:
    """The metadata of an exported program, as JSON."""
    interface = {
        "producer": f"rpn-cli {__version__}",
        "input": "image: uint8 RGB [height, width, 3], EXIF-transposed, of any size",
        "outputs": "boxes: [count, 4] x1, y1, x2, y2 in the image's pixels; scores: [count], from 0 to 1. Best first.",
    }
    return json.dumps(interface | build_model_header(model))


def create_network(recipe: Recipe) -> Network:
    """Create a network with random weights, seeded by `recipe.seed`."""
    with use_local_generator(recipe.seed):
        return get_method(recipe).network(recipe).float()  # regardless of the default dtype


def build_network_from_state_dict(recipe: Recipe, tensors: Mapping[str, Tensor]) -> Network:
    """Build a network with the weights `tensors`. Skips random initialization, which would take most of the time."""
    sampling_functions = (
        nn.init.kaiming_uniform_,
        nn.init.normal_,
        nn.init.uniform_,
        Tensor.normal_,
        Tensor.uniform_,
        Tensor.erfinv_,
    )
    substitutions = dict.fromkeys(sampling_functions, lambda tensor, *_args, **_options: tensor.detach().zero_())
    with FunctionSubstitutionMode(substitutions):
        network = create_network(recipe)
    network.load_state_dict(tensors)
    return network
