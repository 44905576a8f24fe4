"""NMS by Triton kernels. Triton needs a C compiler at run time, so a kernel is trusted only once it has worked."""

import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rpn_cli.errors import is_out_of_memory
from rpn_cli.network.nms import Nms

log = logging.getLogger(__name__)


@dataclass
class VerifiedKernel:
    """A function of `kernels.py`. If it fails, or its first result differs, `reference` replaces it."""

    name: str
    is_verified: bool = False
    is_rejected: bool = False

    def __call__(self, reference: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.is_rejected:
            return reference(*arguments)
        try:
            result = getattr(importlib.import_module("rpn_cli.backends.cuda.kernels"), self.name)(*arguments)
            if not self.is_verified:
                torch.testing.assert_close(result, reference(*arguments), msg="its first result differs")
                self.is_verified = True
            return result
        except Exception as error:  # Triton's errors have no common class, and it may not be installed
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            log.warning("Using the slower reference NMS, since the Triton kernel %s failed here: %s", self.name, reason)
            self.is_rejected = True
            return reference(*arguments)


KERNELS = {name: VerifiedKernel(name) for name in ("compute_keep_mask", "compute_max_overlaps")}


class TritonNms(Nms):
    def compute_keep_mask(self, boxes: Tensor, threshold: float) -> Tensor:
        return KERNELS["compute_keep_mask"](super().compute_keep_mask, boxes, threshold)

    def compute_max_overlaps(self, boxes: Tensor) -> Tensor:
        return KERNELS["compute_max_overlaps"](super().compute_max_overlaps, boxes)
