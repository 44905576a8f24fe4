"""Backends by device type. Each optimizes the reference network for speed, and preserves its results."""

import torch

from rpn_cli.backends.base import Backend
from rpn_cli.backends.cpu import CpuBackend
from rpn_cli.backends.cuda import CudaBackend
from rpn_cli.backends.portable import PortableBackend

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend, "mps": PortableBackend}


def create_backend(device: torch.device, dtype: torch.dtype, traced: bool = False) -> Backend:
    """`traced` is for torch.compile and torch.export, which need standard operators and select kernels themselves."""
    return (PortableBackend if traced else BACKENDS[device.type])(device, dtype)
