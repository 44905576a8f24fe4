"""Backbones from timm: staged models such as ConvNeXt, and DINOv2, whose blocks all have one stride."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from rpn_cli.errors import is_out_of_memory
from rpn_cli.network.backbones.base import Backbone
from rpn_cli.network.backbones.norms import FrozenBatchNorms, use_group_norms
from rpn_cli.network.layers import CellNorm
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.timm_models import create_backbone_error, create_meta_model, create_timm_model

_TRACE_SIZE = (96, 160)  # odd multiples of 32, which expose restrictions on the input size
_PATCH, _STRIDE, _STEM_WIDTH = 14, 16, 32  # of DINOv2


class AutogradTrace:
    """The connections of a model's layers, read from the autograd graph of one forward pass.

    `run` calls `model` with gradients enabled, and returns its feature maps.
    """

    def __init__(self, model: nn.Module, run: Callable[[], list[Tensor]]) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._calls: list[tuple[nn.Module, Any, Any]] = []  # each layer, with the nodes of its input and its output
        layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
        self.has_batch_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        hooks = [layer.register_forward_hook(self._record_call) for layer in layers]
        self.feature_maps = run()
        for hook in hooks:
            hook.remove()

    def _record_call(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._calls.append((layer, inputs[0].grad_fn, output.grad_fn))

    def find_conv_norm_pairs(self) -> dict[str, str]:
        """Map the name of each convolution whose only consumer is a batch norm to the name of that norm."""
        consumer_counts, calls = _count_consumers(self.feature_maps), Counter(layer for layer, _, _ in self._calls)
        single_calls = [call for call in self._calls if calls[call[0]] == 1]
        conv_by_output = {
            output: layer
            for layer, _, output in single_calls
            if _is_foldable_convolution(layer) and consumer_counts[output] == 1
        }
        norms = [(layer, source) for layer, source, _ in single_calls if isinstance(layer, nn.BatchNorm2d)]
        return {
            self._names[conv_by_output[source]]: self._names[norm] for norm, source in norms if source in conv_by_output
        }


def find_upstream_parameters(feature_maps: Iterable[Tensor]) -> set[Tensor]:
    """Return the parameters that `feature_maps` depend on."""
    return {node.variable for node in _count_consumers(feature_maps) if hasattr(node, "variable")}


def _count_consumers(feature_maps: Iterable[Tensor]) -> Counter[Any]:
    """Count the consumers of each autograd node that `feature_maps` depend on."""
    consumer_counts: Counter[Any] = Counter()
    pending: list[Any] = [feature_map.grad_fn for feature_map in feature_maps]
    while pending:
        if node := pending.pop():
            consumer_counts[node] += 1
            if consumer_counts[node] == 1:
                pending += [source for source, _ in node.next_functions]
    return consumer_counts


def _is_foldable_convolution(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros"


class StagedBackbone(Backbone):
    """A timm model with feature maps at strides 4 to 32, such as ConvNeXt.

    If pretrained, its batch norms and first `frozen_stages` stages are frozen. Otherwise it uses GroupNorm.
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        description = recipe.backbone_description
        self.architecture, indices = description.architecture, description.feature_indices[: recipe.feature_map_count]
        self.model = create_timm_model(description, features_only=True, out_indices=list(indices))
        if any(isinstance(module, nn.Conv3d) for module in self.model.modules()):
            raise create_backbone_error(
                self.architecture, "torch miscomputes the gradients of its 3D convolutions on small maps"
            )
        self.is_nhwc = getattr(self.model, "output_fmt", None) == "NHWC"
        # Where no norm ends a stage, as in ConvNeXt, one map's values can be a hundred times another's.
        self.norm = CellNorm()
        for module in self.model.modules():  # a resumed run could not reproduce their random masks
            if isinstance(module, nn.Dropout | nn.Dropout2d):
                module.p = 0.0
            elif isinstance(module, DropPath):
                module.drop_prob = 0.0

        self.pretrained_keys = list(self.model.state_dict())
        trace = self._trace_forward(recipe)
        if recipe.pretrained:
            self.batch_norms = FrozenBatchNorms(self.model, trace.find_conv_norm_pairs())
        else:
            use_group_norms(self.model)
        self._freeze_parameters(
            recipe, self._trace_forward(recipe).feature_maps if trace.has_batch_norms else trace.feature_maps
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [
            feature_map if self.is_nhwc else feature_map.movedim(1, 3) for feature_map in self.model(images)
        ]
        return [self.norm(feature_map).movedim(3, 1) for feature_map in feature_maps]

    def load_pretrained(self, state: dict[str, Tensor]) -> None:
        # timm's feature extractors either join the names of nested layers with "_", or hold the model as `model`.
        flattened = {
            key.replace(".", "_"): tensor for key, tensor in convert_to_timm_keys(state, self.architecture).items()
        }
        matches = {key: flattened.get(key.removeprefix("model.").replace(".", "_")) for key in self.pretrained_keys}
        converted = self.batch_norms.convert_state_dict(
            {key: tensor for key, tensor in matches.items() if tensor is not None}
        )
        self.model.load_state_dict({key: converted[key] for key in self.model.state_dict()})

    def _trace_forward(self, recipe: Recipe) -> AutogradTrace:
        """Trace a forward pass in training mode on two images, of which the second is all NaN."""
        images = torch.ones(2, 3, *_TRACE_SIZE)
        images[1] = torch.nan
        try:
            trace = AutogradTrace(self.model, lambda: self(images))
        except (AssertionError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise create_backbone_error(self.architecture, "it takes only images of certain sizes") from error
        description = recipe.backbone_description
        for feature_map, width, stride in zip(trace.feature_maps, description.widths, description.strides):
            if feature_map.shape[1:] != (width, *(side // stride for side in _TRACE_SIZE)):
                raise create_backbone_error(
                    self.architecture, f"its feature map at stride {stride} does not cover the image cell by cell"
                )
        return trace

    def _freeze_parameters(self, recipe: Recipe, feature_maps: list[Tensor]) -> None:
        """Set `requires_grad`. Unused parameters are frozen too, since DDP waits for every trainable one's gradient."""
        if feature_maps[-1][0].isnan().any():
            raise create_backbone_error(
                self.architecture, "its norms make an image's results depend on the rest of the batch"
            )
        trained = find_upstream_parameters(feature_maps)
        if recipe.pretrained and not recipe.backbone_description.has_parallel_branches:
            trained -= find_upstream_parameters(feature_maps[: recipe.frozen_stages])
        for weight in self.parameters():
            weight.requires_grad_(weight in trained)


class DinoV2(Backbone):
    """DINOv2, with one feature map from the end of each quarter of the blocks. If pretrained, it is frozen.

    The two finest maps are upsampled, and summed with the outputs of three convolutions of the image.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        description = recipe.backbone_description
        self.architecture = description.architecture
        model: Any = create_timm_model(description, dynamic_img_size=True)
        depth = len(model.blocks)
        self.blocks = [depth * (quarter + 1) // 4 - 1 for quarter in range(recipe.feature_map_count)]
        model.prune_intermediate_layers(self.blocks, prune_norm=True)
        self.model = model.requires_grad_(not recipe.pretrained)

        first, second = description.widths[:2]
        self.stem = _build_downsample_block(3, _STEM_WIDTH)
        self.details = nn.ModuleList(
            [_build_downsample_block(_STEM_WIDTH, first), _build_downsample_block(first, second)]
        )
        self.projections = nn.ModuleList(nn.Conv2d(model.embed_dim, width, 1) for width in (first, second))
        self.upsamples = nn.ModuleList(nn.Upsample(scale_factor=factor, mode="bilinear") for factor in (4, 2))
        self.norm = CellNorm()

    def forward(self, images: Tensor) -> list[Tensor]:
        rows, columns = (side // _STRIDE for side in images.shape[2:])
        resized = F.interpolate(images, (rows * _PATCH, columns * _PATCH), mode="bilinear")  # one patch per cell
        tokens = self.model.forward_intermediates(resized, self.blocks, output_fmt="NLC", intermediates_only=True)
        feature_maps = [self.norm(feature_map).unflatten(1, (rows, columns)).movedim(3, 1) for feature_map in tokens]
        detail = self.stem(images)
        for level, (downsample, project, upsample) in enumerate(zip(self.details, self.projections, self.upsamples)):
            detail = downsample(detail)
            feature_maps[level] = upsample(project(feature_maps[level])) + detail
        return [*feature_maps[:3], *(F.avg_pool2d(feature_map, 2) for feature_map in feature_maps[3:])]

    def load_pretrained(self, state: dict[str, Tensor]) -> None:
        converted = convert_to_timm_keys(state, self.architecture)
        self.model.load_state_dict({key: converted[key] for key in self.model.state_dict()})


def _build_downsample_block(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(8, outputs), nn.ReLU())


def convert_to_timm_keys(state: dict[str, Tensor], architecture: str) -> dict[str, Tensor]:
    """Convert `state` to timm's keys, also from the original authors'. Raises `KeyError` for a larger model's.

    timm's loader is not used, because it accepts missing weights whenever the classifier is omitted.
    """
    model = create_meta_model(architecture)
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        state = convert(dict(state), model)
    model_keys = model.state_dict().keys()
    # Any classifier is accepted, but the indexed blocks must have no key that this model lacks.
    stages = {key.partition(".")[0] for key in model_keys if re.search(r"\.\d+\.", key) and "head" not in key}
    if unknown := [key for key in state if key not in model_keys and key.partition(".")[0] in stages]:
        raise KeyError(unknown[0])
    return state
