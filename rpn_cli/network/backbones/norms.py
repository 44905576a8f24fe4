"""Replacements for batch norms, which would make an image's results depend on its batch."""

import torch
from torch import Tensor, nn

from rpn_cli.network.layers import ConvNorm

_MAX_GROUPS = 32


class FrozenNorm(nn.Module):
    """A frozen batch norm that has no convolution to be folded into. Its parameters are those of `ConvNorm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels), requires_grad=False)
        self.shift = nn.Parameter(torch.zeros(channels), requires_grad=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return torch.addcmul(self.shift[:, None, None], feature_maps, self.scale[:, None, None])


def fold_batch_norm(state: dict[str, Tensor], norm: str, eps: float) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of the batch norm named `norm` in `state`."""
    scale = state[f"{norm}.weight"].float() * (state[f"{norm}.running_var"].float() + eps).rsqrt()
    return scale, state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale


class FrozenBatchNorms:
    """Freezes the batch norms of `model`, and converts state dicts that contain them."""

    def __init__(self, model: nn.Module, norm_after: dict[str, str]) -> None:
        self.eps = {name: norm.eps for name, norm in _list_batch_norms(model)}
        self.conv_before = {norm: conv for conv, norm in norm_after.items()}
        for name, norm in _list_batch_norms(model):
            if conv := self.conv_before.get(name):
                model.set_submodule(conv, ConvNorm(model.get_submodule(conv)))  # type: ignore[arg-type]
            _replace_norm(model, name, nn.Identity() if conv else FrozenNorm(norm.num_features))

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `state` with the scale and shift of each frozen norm added."""
        state = dict(state)
        for norm, eps in self.eps.items():
            scale, shift = fold_batch_norm(state, norm, eps)
            conv = self.conv_before.get(norm)
            layer = conv or f"{norm}.0"
            bias = state.get(f"{conv}.bias", 0) if conv else 0
            state |= {f"{layer}.scale": scale, f"{layer}.shift": shift + scale * bias}
        return state


def use_group_norms(model: nn.Module) -> None:
    """Replace batch norms by GroupNorm. A group has at least two channels, so a 1x1 map has a variance."""
    for name, norm in _list_batch_norms(model):
        channels = norm.num_features
        divisors = [count for count in range(1, min(_MAX_GROUPS, channels // 2) + 1) if channels % count == 0]
        group_norm = nn.GroupNorm(max(divisors, default=1), channels)
        if norm.affine:  # the last norm of a block may be zero-initialized
            group_norm.weight = norm.weight
        _replace_norm(model, name, group_norm)


def _list_batch_norms(model: nn.Module) -> list[tuple[str, nn.BatchNorm2d]]:
    return [(name, module) for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]


def _replace_norm(model: nn.Module, name: str, norm: nn.Module) -> None:
    """Replace the module `name` by `norm`, and keep the activation that many of timm's batch norms contain."""
    activation = getattr(model.get_submodule(name), "act", nn.Identity())
    model.set_submodule(name, nn.Sequential(norm, activation))
