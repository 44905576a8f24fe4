"""Seeded weight initialization that neither reads nor writes torch's global generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SAMPLING_FUNCTIONS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli, torch.multinomial),
    *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.random_, Tensor.exponential_, Tensor.log_normal_),
    # A mode intercepts these initializers as a whole, and is disabled for the tensor methods that they call.
    *(nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_),
}


class _LocalGeneratorMode(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SAMPLING_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


def use_local_generator(seed: int) -> TorchFunctionMode:
    """A context in which the current thread samples the values that follow `torch.manual_seed(seed)`.

    They come from a local generator, so other threads are unaffected.
    """
    return _LocalGeneratorMode(torch.Generator(torch.get_default_device()).manual_seed(seed))
