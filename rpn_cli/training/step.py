"""One training step: accumulate the gradient over micro-batches and ranks, then update the weights.

A step never synchronizes with the host. Before the first one, dry runs on empty batches fit the micro-batch size to the
memory and compile the common shapes. Nothing is compiled later, since that would delay the response to a stop signal.
"""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rpn_cli.backends import create_backend
from rpn_cli.errors import RpnError, is_out_of_memory
from rpn_cli.inference.inputs import build_network_inputs
from rpn_cli.methods import get_method
from rpn_cli.network.network import Network
from rpn_cli.runtime.device import get_free_memory, resolve_compute_dtype, upload_tensors
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import Batch, BatchDataset
from rpn_cli.training.solver import compute_learning_rate, create_optimizer

log = logging.getLogger(__name__)

# For devices that page instead of running out of memory. More pixels would cost memory and gain no speed.
_DEFAULT_MICRO_BATCH_PIXELS = 1_500_000
_GPU_HEADROOM = 0.15  # fraction of the free memory, for fragmentation
# One static graph for each shape, the same with and without DistributedDataParallel.
_COMPILER_SETTINGS = {"recompile_limit": 256, "accumulated_recompile_limit": 4096, "optimize_ddp": False}
_MIN_LOSS_SCALE = 1e-3


class GradientAccumulator:
    """`micro_batch_count` is per step. If it is None, a micro-batch has up to `max_micro_batch_pixels`."""

    def __init__(
        self, network: Network, device: torch.device, micro_batch_count: int | None = None, compiled: bool = False
    ) -> None:
        self.network, self.micro_batch_count, self.compiled = network, micro_batch_count, compiled
        self.max_micro_batch_pixels, self._world_size = _DEFAULT_MICRO_BATCH_PIXELS, 1
        self.backend = create_backend(device, resolve_compute_dtype(network.recipe, device), traced=compiled)
        criterion = self.backend.optimize_for_training(get_method(network.recipe).criterion(network))
        self.loss_names = criterion.names
        self._module: nn.Module = torch.compile(criterion, dynamic=False) if compiled else criterion  # type: ignore[assignment]

    def distribute(self, distributed: DistributedContext) -> None:
        if distributed.size > 1:
            self._module = DistributedDataParallel(self._module, gradient_as_bucket_view=True)
            self._world_size = distributed.size

    def get_micro_batch_size(self, batch: Batch) -> int:
        """By pixel count, since a batch that mixes portrait and landscape images has the largest padded size."""
        image_count, max_size = len(batch.windows), max(1, self.max_micro_batch_pixels // math.prod(batch.padded))
        micro_batch_count = self.micro_batch_count or math.ceil(image_count / max_size)
        return math.ceil(image_count / micro_batch_count)

    def accumulate(self, batch: Batch, scale: Callable[[Tensor], Tensor] = lambda loss: loss) -> Tensor:
        """Add the scaled loss's gradient to the parameters' `grad`. Returns this rank's term of each loss."""
        losses, count = [], self.get_micro_batch_size(batch)
        for start in range(0, len(batch.windows), count):
            indices = slice(start, start + count)
            with self._sync_gradients_if(indices.stop >= len(batch.windows)):
                losses.append(self._run_micro_batch(batch, indices, scale))
        return torch.stack(losses).sum(dim=0)

    def _run_micro_batch(self, batch: Batch, indices: slice, scale: Callable[[Tensor], Tensor]) -> Tensor:
        recipe, device, (width, height) = self.network.recipe, self.backend.device, batch.padded
        inputs = build_network_inputs(recipe, batch.windows[indices], batch.sizes[indices], (width, height), device)
        targets = upload_tensors((tensor[indices] for tensor in batch.targets.values()), device)
        with self.backend.autocast():
            losses = self._module(inputs, dict(zip(batch.targets, targets)))
        # Each rank holds a term of one sum, and DistributedDataParallel averages them.
        scale(losses.sum() * self._world_size).backward()
        return losses.detach()

    def _sync_gradients_if(self, is_last_micro_batch: bool) -> AbstractContextManager[object]:
        module = self._module
        return (
            module.no_sync()
            if isinstance(module, DistributedDataParallel) and not is_last_micro_batch
            else nullcontext()
        )


def build_gradient_accumulator(
    network: Network,
    batches: BatchDataset,
    device: torch.device,
    distributed: DistributedContext,
    micro_batch_count: int | None,
    compiled: bool,
) -> GradientAccumulator:
    """Falls back to eager execution if `compiled` is set and torch.compile fails, as it does without a C compiler."""
    accumulator = GradientAccumulator(network, device, micro_batch_count)
    if micro_batch_count is None and get_free_memory(device) is not None:
        largest_batch = batches.create_empty_batch(batches.sampler.get_largest_shape())
        accumulator.max_micro_batch_pixels = len(largest_batch.windows) * math.prod(largest_batch.padded)
        _fit_micro_batch_size(accumulator, [largest_batch])
        accumulator.max_micro_batch_pixels = min(distributed.gather(accumulator.max_micro_batch_pixels))
    if compiled:
        accumulator = _compile_accumulator(
            accumulator, [batches.create_empty_batch(shape) for shape in batches.sampler.get_common_shapes()]
        )
    accumulator.distribute(distributed)
    return accumulator


def _compile_accumulator(eager: GradientAccumulator, empty_batches: list[Batch]) -> GradientAccumulator:
    accumulator = GradientAccumulator(eager.network, eager.backend.device, eager.micro_batch_count, compiled=True)
    accumulator.max_micro_batch_pixels = eager.max_micro_batch_pixels
    try:
        with torch._dynamo.config.patch(_COMPILER_SETTINGS):
            _fit_micro_batch_size(accumulator, empty_batches)
    except torch._dynamo.exc.TorchDynamoException as error:
        log.warning("Training without torch.compile, which failed here: %s", str(error).strip().splitlines()[0])
        return eager
    return accumulator


def _fit_micro_batch_size(accumulator: GradientAccumulator, empty_batches: list[Batch]) -> None:
    """Halve `max_micro_batch_pixels` until all `empty_batches` fit in memory."""
    while failed_batch := next((batch for batch in empty_batches if not _try_dry_run(accumulator, batch)), None):
        image_count = accumulator.get_micro_batch_size(failed_batch)
        if image_count == 1:
            raise RpnError("GPU out of memory at 1 image per micro-batch. Use a smaller `size`, `tile` or `backbone`.")
        if accumulator.micro_batch_count:
            raise RpnError(f"GPU out of memory at {image_count} images per micro-batch. Increase or omit `accumulate`.")
        accumulator.max_micro_batch_pixels = math.ceil(image_count / 2) * math.prod(failed_batch.padded)
        torch.cuda.empty_cache()


def _try_dry_run(accumulator: GradientAccumulator, batch: Batch) -> bool:
    """Run forwards and backwards, with no effect on the weights, while `_GPU_HEADROOM` is reserved."""
    device, reserved_bytes = accumulator.backend.device, 0
    if (free_bytes := get_free_memory(device)) and accumulator.get_micro_batch_size(batch) > 1:
        # The optimizer's state and DistributedDataParallel's buckets are not allocated yet.
        weight_bytes = sum(weight.nbytes for weight in accumulator.network.parameters() if weight.requires_grad)
        reserved_bytes = 3 * weight_bytes + int(_GPU_HEADROOM * free_bytes)
    try:
        _reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
        accumulator.accumulate(batch)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        accumulator.network.zero_grad()
    return True


class StepRunner:
    def __init__(self, accumulator: GradientAccumulator) -> None:
        self.accumulator, self.recipe, self.backend = accumulator, accumulator.network.recipe, accumulator.backend
        self.parameters = {
            name: weight for name, weight in accumulator.network.named_parameters() if weight.requires_grad
        }
        self.optimizer = create_optimizer(self.recipe, self.parameters, self.backend.dtype)
        self.scaler = torch.amp.GradScaler(self.backend.device.type, enabled=self.backend.dtype == torch.float16)

    def run_step(self, batch: Batch, step: int) -> Tensor:
        """Return this rank's term of each loss, followed by the gradient norm, on the device."""
        with torch.compiler.set_stance("eager_on_recompile") if self.accumulator.compiled else nullcontext():
            losses = self.accumulator.accumulate(batch, self.scaler.scale)
        norm = self._update_weights(compute_learning_rate(self.recipe, step))
        self.optimizer.zero_grad()
        return torch.cat([losses, norm[None]])

    def _update_weights(self, lr: float) -> Tensor:
        """Returns the norm of the gradient."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([weight.grad for weight in self.parameters.values() if weight.grad is not None])
        if self.recipe.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.recipe.clip_norm, norm)
        if self.scaler.is_enabled():
            # The scaler skips a step whose gradient overflows, and halves its scale. Only its collapse is an error.
            scale = self.scaler.scale(torch.ones_like(norm))
            norm = torch.zeros_like(norm).where(scale > _MIN_LOSS_SCALE, math.nan)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return norm
