"""CUDA's backend: cuDNN's convolutions, and NMS that does not synchronize with the host."""

from torch import nn

from rpn_cli.backends.cuda.nms import TritonNms
from rpn_cli.backends.portable import PortableBackend
from rpn_cli.network.nms import Nms


class CudaBackend(PortableBackend):
    def swap_module(self, module: nn.Module, training: bool) -> nn.Module:
        return TritonNms() if isinstance(module, Nms) else super().swap_module(module, training)
