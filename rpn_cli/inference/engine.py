"""An engine computes scored boxes for batches of views. `NetworkEngine` does so with an rpn network."""

import logging
import math
from typing import Protocol

import torch

from rpn_cli.backends import create_backend
from rpn_cli.errors import RpnError, is_out_of_memory
from rpn_cli.geometry.views import View, compute_padded_size, list_inference_views
from rpn_cli.inference.batching import Crop
from rpn_cli.inference.inputs import Size, build_network_inputs
from rpn_cli.methods import get_method
from rpn_cli.network.candidates import Candidates
from rpn_cli.network.network import Network
from rpn_cli.runtime.device import configure_device, get_free_memory, resolve_compute_dtype

log = logging.getLogger(__name__)

_GPU_BYTES_PER_PIXEL, _MAX_GPU_BATCH_SIZE = 2000, 16
# On a CPU, batching gains only for small views, where it reduces Python's fraction of the time.
_CPU_BATCH_BYTES, _MAX_CPU_BATCH_SIZE = 800_000, 4  # bytes of one input channel
# Each concurrent batch holds its own feature maps, and all share the GIL.
_MAX_CONCURRENT_PIXELS, _MAX_CONCURRENCY = 4_500_000, 8


class Engine(Protocol):
    """What `Proposer` needs of a model. `Proposer` does the decoding, batching, ordering and merging."""

    device: torch.device
    batch_size: int
    max_concurrency: int  # calls of `run_batch` that may run at once on a CPU
    top_k: int  # this and `nms_iou` apply when several views of an image are merged
    nms_iou: float

    def list_views(self, image_size: Size) -> list[View]:
        """The windows of an image to run on, each with its input size."""

    def get_padded_size(self, view: View) -> Size:
        """Views share a batch only if this is equal."""

    def run_batch(self, crops: list[Crop]) -> list[Candidates]:
        """Each crop's candidates: on the CPU, in its view's pixels, best first."""


class NetworkEngine:
    """After an out-of-memory error it continues with smaller micro-batches."""

    def __init__(self, network: Network, device: torch.device, batch_size: int | None = None) -> None:
        self.recipe, self.device = network.recipe, device
        self.top_k, self.nms_iou = self.recipe.top_k, self.recipe.nms_iou
        self.backend = create_backend(device, resolve_compute_dtype(self.recipe, device))
        view_pixels = self.recipe.tile**2 or 1.7 * self.recipe.size**2
        self.batch_size = self.micro_batch_size = batch_size or self._estimate_batch_size(view_pixels)
        self.max_concurrency = clamp_count(_MAX_CONCURRENT_PIXELS / (self.batch_size * view_pixels), _MAX_CONCURRENCY)
        self.selector = self.backend.optimize_for_inference(get_method(self.recipe).selector(network))
        # The outputs may be finite regardless, since a fused ReLU turns NaN into 0.
        if not torch.stack([weight.detach().sum() for weight in network.parameters()]).isfinite().all():
            raise RpnError("The model's weights are not finite.")

    def list_views(self, image_size: Size) -> list[View]:
        return list_inference_views(self.recipe, image_size)

    def get_padded_size(self, view: View) -> Size:
        return compute_padded_size(self.recipe, view.size)

    def run_batch(self, crops: list[Crop]) -> list[Candidates]:
        results: list[Candidates] = []
        while micro_batch := crops[len(results) : len(results) + self.micro_batch_size]:
            try:
                results += self._run_micro_batch(micro_batch)
            except (MemoryError, RuntimeError) as error:
                if len(micro_batch) == 1 or not is_out_of_memory(error):
                    raise
                self.micro_batch_size = math.ceil(len(micro_batch) / 2)
                log.info("Out of memory. Continuing with %d images per batch.", self.micro_batch_size)
        return results

    def _estimate_batch_size(self, view_pixels: float) -> int:
        if (free_bytes := get_free_memory(self.device)) is not None:
            return clamp_count(free_bytes / _GPU_BYTES_PER_PIXEL / view_pixels, _MAX_GPU_BATCH_SIZE)
        max_batch_size = _MAX_CPU_BATCH_SIZE if self.device.type == "cpu" else 1
        return clamp_count(_CPU_BATCH_BYTES / (view_pixels * self.backend.dtype.itemsize), max_batch_size)

    @torch.no_grad()
    def _run_micro_batch(self, crops: list[Crop]) -> list[Candidates]:
        windows, sizes = [crop.window for crop in crops], [crop.view.size for crop in crops]
        with configure_device(self.device, self.backend.dtype):  # without cuDNN's tuning: there are too many shapes
            inputs = build_network_inputs(self.recipe, windows, sizes, self.get_padded_size(crops[0].view), self.device)
            with self.backend.autocast():
                boxes, log_scores = (tensor.cpu() for tensor in self.selector(inputs))
        if boxes.isnan().any() or log_scores.isnan().any():
            is_float16 = self.backend.dtype == torch.float16
            advice = ' It overflows in float16: use `precision="float32"`.' if is_float16 else ""
            raise RpnError(f"The model's outputs are not finite.{advice}")
        return list(map(Candidates, boxes, log_scores))


def clamp_count(count: float, max_count: int) -> int:
    """Round `count` down, into the range from 1 to `max_count`."""
    return max(1, min(max_count, int(count)))
