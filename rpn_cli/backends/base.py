"""The backend interface: which modules to replace for training and for inference."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Backend:
    """The reference backend, which replaces no module.

    An optimized module is a copy that shares the original's parameters, which move to `device`. Parameter names differ
    in the copy, so save and load through the original.
    """

    device: torch.device
    dtype: torch.dtype = torch.float32  # of convolutions and matrix products

    def optimize_for_training[M: nn.Module](self, module: M) -> M:
        return _copy_and_swap(self.to_device(module), partial(self.swap_module, training=True)).train()

    @torch.no_grad()
    def optimize_for_inference[M: nn.Module](self, module: M) -> M:
        """The result supports no gradients, and must be rebuilt after the weights change."""
        return _copy_and_swap(self.to_device(module), partial(self.swap_module, training=False)).eval()

    def autocast(self) -> torch.autocast:
        """The context manager in which an optimized module must run."""
        # The cache would reuse a weight that was cast under `no_grad` in a call that requires gradients.
        return torch.autocast(self.device.type, self.dtype, enabled=self.mixes_precision, cache_enabled=False)

    @property
    def mixes_precision(self) -> bool:
        return self.dtype in (torch.bfloat16, torch.float16)

    def to_device[M: nn.Module](self, module: M) -> M:
        return module.to(self.device)

    def swap_module(self, module: nn.Module, training: bool) -> nn.Module:
        """Return the replacement for `module`, whose children are already replaced."""
        return module


def _copy_and_swap[M: nn.Module](module: M, swap: Callable[[nn.Module], nn.Module]) -> M:
    def swap_recursively(parent: nn.Module) -> Any:
        for name, child in list(parent.named_children()):
            parent.add_module(name, swap_recursively(child))
        return swap(parent)

    shared_tensors = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return swap_recursively(copy.deepcopy(module, shared_tensors))
