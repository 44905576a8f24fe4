"""Map a classic ResNet RPN to and from another framework's keys.

The intermediate "standard form" has the native module names, unfolded batch norms, and 1x1 convolutions as output
layers. Shapes: A anchors per cell, C channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rpn_cli.network.backbones.resnet import ResNet
from rpn_cli.network.network import Network

StateDict = dict[str, Tensor]

NORM_EPSILON = 1e-5
OUTPUT_LAYERS = ("head.logits", "head.deltas")


@dataclass(frozen=True)
class KeyLayout:
    """A framework's name for each module."""

    resnet: Callable[[str], str]  # takes the module's name in torchvision's ResNet
    laterals: Sequence[str]
    outputs: Sequence[str]
    head: Sequence[str]  # the convolution, the logits and the deltas
    prefixes: tuple[str, ...]  # the prefixes under which every tensor is the RPN's

    def get_module_name(self, standard_name: str) -> str:
        component, _, name = standard_name.partition(".")
        if component == "backbone":
            return self.resnet(name)
        if component == "head":
            return self.head[("conv", "logits", "deltas").index(name)]
        kind, _, level = name.partition(".")
        return getattr(self, kind)[int(level)]

    def get_key(self, standard_name: str) -> str:
        module, _, tensor = standard_name.rpartition(".")
        return f"{self.get_module_name(module)}.{tensor}"


def convert_to_standard_form(network: Network) -> StateDict:
    """Return the standard state dict. A 1x1 head kernel is zero-padded, and absent output convs are identities."""
    assert isinstance(network.backbone, ResNet)
    recipe, state = network.recipe, dict(network.state_dict())
    for conv, norm in network.backbone.norm_after.items():
        scale, shift = (state.pop(f"backbone.{conv}.{name}") for name in ("scale", "shift"))
        statistics = {"running_mean": torch.zeros_like(scale), "running_var": torch.full_like(scale, 1 - NORM_EPSILON)}
        for name, tensor in {"weight": scale, "bias": shift, **statistics}.items():
            state[f"backbone.{norm}.{name}"] = tensor
    for layer in OUTPUT_LAYERS:
        state[f"{layer}.weight"] = state[f"{layer}.weight"][..., None, None]
    state["head.conv.weight"] = _pad_to_3x3(state["head.conv.weight"])
    for level in () if recipe.output_convs else range(len(network.pyramid.laterals)):
        state[f"pyramid.outputs.{level}.weight"] = _pad_to_3x3(torch.eye(recipe.pyramid_width)[..., None, None])
        state[f"pyramid.outputs.{level}.bias"] = torch.zeros(recipe.pyramid_width)
    return {key: tensor.detach().cpu().contiguous() for key, tensor in state.items()}


def _pad_to_3x3(weight: Tensor) -> Tensor:
    return F.pad(weight, [1] * 4) if weight.shape[-1] == 1 else weight


def load_standard_form(network: Network, state: StateDict, epsilon: float) -> None:
    assert isinstance(network.backbone, ResNet)
    native = {key: tensor.flatten(1) if tensor.dim() > 1 and key.startswith(OUTPUT_LAYERS) else tensor
           for key, tensor in state.items()}  # fmt: skip
    if network.recipe.pretrained:
        resnet = {key.removeprefix("backbone."): native.pop(key) for key in state if key.startswith("backbone.")}
        network.backbone.load_pretrained(resnet, epsilon)
        native |= network.backbone.state_dict(prefix="backbone.")
    network.load_state_dict(native)


def get_ratio_major_order(sizes: int, ratios: int) -> Tensor:
    """Return `[A]`: the native indices of a cell's anchors, in ratio-major order."""
    return torch.arange(sizes * ratios).view(sizes, ratios).T.flatten()


def reorder_anchors(state: StateDict, order: Tensor) -> StateDict:
    """Anchor i of the result is anchor `order[i]` of `state`."""
    keys = [f"{layer}.{name}" for layer in OUTPUT_LAYERS for name in ("weight", "bias")]
    return state | {key: state[key].unflatten(0, (len(order), -1))[order].flatten(0, 1) for key in keys}
