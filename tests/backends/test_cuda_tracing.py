"""The CUDA path on tensors that have a device, a shape and a dtype but no values, so that it needs no driver.

An operation on tensors of two devices raises, and so does anything that would synchronize with the host.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rpn_cli.backends import BACKENDS, CudaBackend
from rpn_cli.backends.cuda import nms
from rpn_cli.data.load import load_dataset
from rpn_cli.inference import inputs as inputs_module
from rpn_cli.methods import classic as classic_loss
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training import step as step_module
from rpn_cli.training.data_loader import BatchDataset
from rpn_cli.training.step import GradientAccumulator, StepRunner
from tests.support import create_random_network, create_selector, create_small_recipe

CUDA, META = torch.device("cuda", 0), torch.device("meta")
pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


class ForbidBlockingCopies(TorchDispatchMode):
    """Fake tensors reject reading a value, but allow a copy between devices, which synchronizes as well."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[0] if func is torch.ops.aten._to_copy.default else args[1]
            is_async_upload = source.is_cpu and (kwargs or {}).get("non_blocking")
            assert source.device == result.device or is_async_upload, f"blocking copy from {source.device}"
        return result


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replaces the calls that need a driver: streams, capability queries, Triton and the autograd engine."""

    def upload(tensors, device):
        return [tensor.to(device, non_blocking=True) for tensor in tensors]

    def move_parameters(_backend, network):
        """`Module.to` cannot turn a real parameter into a fake one."""
        for module in network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(weight.detach().to(CUDA), weight.requires_grad))
        return network

    monkeypatch.setattr(CudaBackend, "to_device", move_parameters)
    for module in (inputs_module, step_module):
        monkeypatch.setattr(module, "upload_tensors", upload)
    monkeypatch.setattr(step_module, "resolve_compute_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setitem(nms.KERNELS, "compute_keep_mask", lambda _reference, boxes, _threshold: boxes[..., 0] > 0)
    monkeypatch.setitem(nms.KERNELS, "compute_max_overlaps", lambda _reference, boxes: boxes[..., 0])

    @contextmanager
    def enter():
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield

    yield enter
    inputs_module.get_level_anchors.cache_clear()
    inputs_module._get_constant_tensor.cache_clear()


def create_network_and_batch(recipe_name, shapes, **settings):
    recipe = create_small_recipe(recipe_name, samples=32, steps=10, lr=0.001, **settings)
    return create_random_network(recipe), BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext())[1]


def run_second_step(network, batch, monkeypatch):
    """The first step may upload constants."""

    def fill_gradients(_loss):
        for weight in step_runner.parameters.values():
            weight.grad = torch.zeros_like(weight)

    monkeypatch.setattr(torch.Tensor, "backward", fill_gradients)
    step_runner = StepRunner(GradientAccumulator(network, CUDA))
    step_runner.run_step(batch, 1)
    with ForbidBlockingCopies():
        return step_runner.run_step(batch, 2)


@pytest.mark.parametrize(("recipe_name", "loss_count"), [("fpn", 2), ("refine", 4)])
def test_a_step_stays_on_the_device_without_synchronizing(recipe_name, loss_count, shapes, fake_cuda, monkeypatch):
    network, batch = create_network_and_batch(recipe_name, shapes)
    with fake_cuda():
        values = run_second_step(network, batch, monkeypatch)
    assert (values.device, values.dtype, values.shape) == (CUDA, torch.float32, (loss_count + 1,))


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        (lambda deltas: deltas * torch.ones(4), "same device"),
        (lambda deltas: deltas * deltas.sum().item(), "local_scalar_dense"),
        (lambda deltas: deltas[deltas > 0], "index|nonzero"),
        (lambda deltas: deltas.cpu().to(deltas.device), "blocking copy"),
    ],
)
def test_a_cpu_tensor_or_a_synchronization_is_detected(defect, message, shapes, fake_cuda, monkeypatch):
    network, batch = create_network_and_batch("fpn", shapes)
    encode = classic_loss.encode_boxes
    monkeypatch.setattr(classic_loss, "encode_boxes", lambda *boxes: defect(encode(*boxes)))
    with fake_cuda(), pytest.raises((RuntimeError, AssertionError), match=message):
        run_second_step(network, batch, monkeypatch)


@pytest.mark.parametrize("recipe_name", ["fpn", "refine"])
def test_proposals_stay_on_the_device_without_synchronizing(recipe_name, shapes, fake_cuda):
    network, batch = create_network_and_batch(recipe_name, shapes, top_k=50)
    backend = CudaBackend(CUDA, torch.bfloat16)
    with fake_cuda(), torch.no_grad():
        selector = backend.optimize_for_inference(create_selector(network))
        for context in (nullcontext(), ForbidBlockingCopies()):  # the first call may upload constants
            with context, backend.autocast():
                inputs = inputs_module.build_network_inputs(
                    network.recipe, batch.windows, batch.sizes, batch.padded, CUDA
                )
                boxes, log_scores = selector(inputs)
    assert (boxes.device, boxes.dtype, boxes.shape) == (CUDA, torch.float32, (2, 50, 4))
    assert (log_scores.device, log_scores.dtype) == (CUDA, torch.float32)


@pytest.mark.parametrize("recipe_name", ["fpn", "refine"])
def test_the_backward_pass_reaches_every_weight_on_meta(recipe_name, shapes, monkeypatch):
    network, batch = create_network_and_batch(recipe_name, shapes)
    monkeypatch.setitem(BACKENDS, "meta", CudaBackend)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta device
    GradientAccumulator(network, META).accumulate(batch)
    assert all(weight.grad.is_meta for weight in network.parameters() if weight.requires_grad)
