"""Select a device, its precision and its worker count, and copy tensors to and from it."""

import logging
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from threading import Lock

import torch
from torch import Tensor
from torch.backends import cudnn

from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.launch import get_local_rank, get_local_world_size

log = logging.getLogger(__name__)

_INSTALL_HINT = "See pytorch.org/get-started/locally"


def resolve_device(requested: str | torch.device) -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. The GPU is the current one, but under torchrun each process's own."""
    kind, _, index = str(requested).partition(":")
    if kind not in ("auto", "cpu", "mps", "cuda") or not (index or "0").isdecimal() or (kind == "auto" and index):
        raise RpnError(f"`device` takes auto, cpu, mps, cuda or cuda:N, not {requested!r}.")
    if kind == "auto":
        kind = "cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else "cpu"
        if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
            log.warning("This torch has no CUDA, so the GPU stays idle. Install a CUDA wheel. %s.", _INSTALL_HINT)
    if kind == "cuda":
        return _validate_cuda_device(int(index) if index else get_local_rank(_get_current_gpu_index()))
    if kind == "mps" and not torch.backends.mps.is_available():
        raise RpnError("There is no mps device here.")
    return torch.device(kind)


def _get_current_gpu_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # the query would initialize CUDA


def _validate_cuda_device(index: int) -> torch.device:
    if index >= (count := torch.cuda.device_count()):
        raise RpnError(f"There is no cuda:{index}; torch sees {count} CUDA devices.")
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch gives its reasons as warnings
        is_available = torch.cuda.is_available()
        capability = torch.cuda.get_device_capability(index) if is_available else None
    if capability is None:
        reason = "".join(f" ({str(warning.message).partition('. ')[0]})" for warning in caught[:1])
        raise _create_unusable_gpu_error(
            f"CUDA {torch.version.cuda} does not start{reason}. Update the driver, or install", "cu126"
        )
    if not torch.version.hip and not _supports_capability(capability):
        gpu = f"{torch.cuda.get_device_name(index)} (sm_{capability[0]}{capability[1]})"
        raise _create_unusable_gpu_error(
            f"this torch was not built for the {gpu}. Install", "cu126" if capability < (9, 0) else "cu130"
        )
    return torch.device("cuda", index)


def _supports_capability(capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its own generation, and PTX (`compute_`) on every later card."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _create_unusable_gpu_error(cause_and_verb: str, wheel: str) -> RpnError:
    return RpnError(
        f"There is a GPU, but {cause_and_verb} the {wheel} wheels of torch and torchvision. {_INSTALL_HINT}. "
        'To do without the GPU, use `device="cpu"`.'
    )


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton, NCCL and pinned memory use the thread's current GPU. The previous one is restored on exit."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def get_free_memory(device: torch.device) -> int | None:
    """The bytes that torch could still allocate on a GPU. Other devices page instead of failing, and have None."""
    if device.type != "cuda":
        return None
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def upload_tensors(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """On CUDA the copies use a separate stream, concurrently with the work that is already queued."""
    if device.type != "cuda":
        return [tensor.contiguous().to(device) for tensor in tensors]
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        copies = [tensor.contiguous().pin_memory().to(device, non_blocking=True) for tensor in tensors]
    compute_stream.wait_stream(copy_stream)
    for copy in copies:
        copy.record_stream(compute_stream)  # or its memory could be reused while the computation still reads it
    return copies


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def get_default_worker_count(device: torch.device) -> int:
    """A GPU needs several cores for decoding. On a CPU, decoding is a few percent of the network's time."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count //= get_local_world_size()
    return min(2, core_count // 8) if device.type == "cpu" else max(1, min(8, core_count - 1))


def resolve_compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Half precision only where the hardware has it."""
    if recipe.precision == "float32":
        return torch.float32
    if device.type == "cuda":
        with use_device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and _has_cpu_bfloat16() else torch.float32


def _has_cpu_bfloat16() -> bool:
    """oneDNN computes it, and may be missing or restricted to older instruction sets."""
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)  # private in torch
    return has_instructions and torch.backends.mkldnn.is_available() and is_supported()


class _CudnnFlag:
    """A global flag that threads may override and release in any order. The latest override is in effect."""

    def __init__(self, name: str, read: Callable[[], bool]) -> None:
        self._name, self._read, self._lock = name, read, Lock()
        self._overrides: dict[object, bool] = {}  # by holder, after the caller's own value

    @contextmanager
    def override(self, value: bool) -> Iterator[None]:
        holder = object()
        with self._lock:
            self._overrides = (self._overrides or {None: self._read()}) | {holder: value}
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                del self._overrides[holder]
                self._apply()
                if len(self._overrides) == 1:
                    self._overrides.clear()

    def _apply(self) -> None:
        if (value := next(reversed(self._overrides.values()))) != self._read():
            setattr(cudnn, self._name, value)


_TUNING = _CudnnFlag("benchmark", lambda: cudnn.benchmark)
# Reading `allow_tf32` raises once anyone has set a precision by its newer name. Setting it keeps both names in step.
_TF32 = _CudnnFlag("allow_tf32", lambda: cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@contextmanager
def set_cudnn_flags(dtype: torch.dtype, tune: bool) -> Iterator[None]:
    """Disables TF32 if `dtype` is float32. With `tune`, cuDNN times its algorithms for each new shape."""
    with ExitStack() as stack:
        stack.enter_context(_TUNING.override(tune))
        if dtype == torch.float32:
            stack.enter_context(_TF32.override(False))
        yield


@contextmanager
def configure_device(device: torch.device, dtype: torch.dtype, tune: bool = False) -> Iterator[None]:
    """The context in which a network runs on `device`."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(use_device(device))
            stack.enter_context(set_cudnn_flags(dtype, tune))
        yield
