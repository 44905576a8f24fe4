from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rpn_cli.backends.cpu import CpuBackend
from rpn_cli.backends.cpu.convolution import DepthwiseConv, convolve_by_matmul
from rpn_cli.backends.cpu.onednn import CpuLinear, OneDnnConv, has_conv_operators, has_linear_operator
from rpn_cli.backends.cpu.resnet import FusedBlock
from rpn_cli.backends.cpu.winograd import convolve_by_winograd
from rpn_cli.network.layers import ConvNorm
from tests.support import CPU, create_random_network, create_small_recipe


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def assert_outputs_and_gradients_close(function, reference, feature_map, weight, tolerance):
    inputs = [
        tensor.requires_grad_() for tensor in (feature_map, weight, torch.randn(len(weight), dtype=feature_map.dtype))
    ]
    actual, expected = function(*inputs).relu_(), reference(*inputs).relu()
    upstream = torch.randn_like(expected) * (expected > 0.01)
    results = [(value, *torch.autograd.grad(value, inputs, upstream)) for value in (actual, expected)]
    for actual, expected in zip(*results):
        assert actual.shape == expected.shape and (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("seed", range(24))
def test_winograd_equals_torchs_convolution(seed):
    torch.manual_seed(seed)
    images, inputs, outputs, height, width = np.random.default_rng(seed).integers(1, [5, 9, 9, 120, 120]).tolist()
    dtype, tolerance = ((torch.float64, 1e-12), (torch.float32, 2e-5))[seed % 2]
    feature_map, weight = (
        torch.randn(images, inputs, height, width, dtype=dtype),
        torch.randn(outputs, inputs, 3, 3, dtype=dtype),
    )
    assert_outputs_and_gradients_close(
        convolve_by_winograd, lambda *args: F.conv2d(*args, padding=1), feature_map, weight, tolerance
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (2000, 3), (64, 64), (65, 130)])
def test_winograd_at_extreme_shapes(size):
    feature_map, weight = torch.randn(3, 2, *size).double(), torch.randn(2, 2, 3, 3).double()
    assert_outputs_and_gradients_close(
        convolve_by_winograd, lambda *args: F.conv2d(*args, padding=1), feature_map, weight, 1e-12
    )


@pytest.mark.parametrize("kernel", [1, 3, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_matmul_equals_torchs_convolution(kernel, stride):
    feature_map, weight = torch.randn(2, 5, 9, 12).double(), torch.randn(4, 5, kernel, kernel).double()
    assert_outputs_and_gradients_close(
        lambda *args: convolve_by_matmul(*args, stride),
        lambda *args: F.conv2d(*args, stride, kernel // 2),
        feature_map,
        weight,
        1e-12,
    )


CONV_ARGUMENTS = [
    *({"kernel_size": kernel, "stride": stride, "padding": kernel // 2} for kernel in (1, 3, 7) for stride in (1, 2)),
    {"kernel_size": 3, "padding": 1, "groups": 2},
    {"kernel_size": 3, "padding": 2, "dilation": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": (1, 2)},
    {"kernel_size": 2, "stride": 2},
    {"kernel_size": (1, 3), "padding": (0, 1)},
]


@pytest.mark.parametrize("size", [(31, 24), (4, 5)])
@pytest.mark.parametrize("arguments", CONV_ARGUMENTS, ids=str)
def test_every_implementation_equals_a_convolution_and_its_norm(size, arguments):
    conv = torch.nn.Conv2d(6, 4, **arguments, bias=False).double()
    reference, feature_map = ConvNorm(conv).double(), torch.randn(2, 6, *size).double().requires_grad_()
    expected = conv(feature_map) * reference.scale.normal_()[:, None, None] + reference.shift.normal_()[:, None, None]
    training, inference = (
        CpuBackend(CPU).optimize_for_training(reference),
        CpuBackend(CPU).optimize_for_inference(reference),
    )
    for actual in (
        reference(feature_map),
        training(feature_map),
        training(feature_map.detach()),
        inference(feature_map.detach()),
    ):
        torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    gradients = [
        torch.autograd.grad(value.square().sum(), [feature_map, conv.weight])
        for value in (training(feature_map), expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("arguments", [*CONV_ARGUMENTS, {"kernel_size": 3, "padding": "same"}], ids=str)
def test_an_inference_convolution_accepts_changing_input_shapes(arguments, dtype, tolerance):
    conv, backend = torch.nn.Conv2d(16, 32, **arguments), CpuBackend(CPU, dtype)
    optimized = backend.optimize_for_inference(conv)
    for shape in [(1, 4, 5), (2, 4, 5), (1, 5, 4), (1, 70, 60), (1, 3, 3), (1, 9, 9), (1, 4, 5)]:
        feature_map = torch.randn(shape[0], 16, *shape[1:])
        with torch.no_grad(), backend.autocast():
            actual = optimized(feature_map)
        assert actual.dtype == dtype and (actual - conv(feature_map)).norm() <= tolerance * conv(feature_map).norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_fused_blocks_equal_the_reference_resnet(name, dtype, tolerance):
    reference, backend = (
        create_random_network(create_small_recipe("fpn", backbone=name)).backbone,
        CpuBackend(CPU, dtype),
    )
    images, optimized = torch.randn(2, 3, 96, 128), backend.optimize_for_inference(reference)
    with torch.no_grad(), backend.autocast():
        feature_maps = optimized(images)
    assert isinstance(optimized.layer1[0], FusedBlock)
    for actual, expected in zip(feature_maps, reference(images), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (31, 24)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kernel", [5, 7])
def test_a_depthwise_convolution_has_torchs_gradients(size, dtype, tolerance, kernel):
    conv, backend = torch.nn.Conv2d(24, 24, kernel, padding=kernel // 2, groups=24), CpuBackend(CPU, dtype)
    feature_map, upstream = torch.randn(3, 24, *size, requires_grad=True), torch.randn(3, 24, *size)
    optimized = backend.optimize_for_training(conv)
    with backend.autocast():
        actual = optimized(feature_map)
    results = [
        (out, *torch.autograd.grad(out, [feature_map, *conv.parameters()], upstream))
        for out in (actual, conv(feature_map))
    ]
    assert isinstance(optimized, DepthwiseConv)
    for actual, expected in zip(*results):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("shape", [(3, 5), (200, 5), (2, 9, 11, 5), (70, 1)])
@pytest.mark.parametrize("outputs", [1, 12])
def test_a_linear_layer_has_torchs_gradients(shape, outputs, monkeypatch):
    def apply_linear(values, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, values)

    # On most processors it would otherwise compare `F.linear` with itself.
    monkeypatch.setattr("rpn_cli.backends.cpu.onednn.MKL_IS_SLOW", torch.backends.mkldnn.is_available())
    layer = CpuLinear(torch.nn.Linear(shape[-1], outputs), None)
    assert_outputs_and_gradients_close(
        apply_linear, F.linear, torch.randn(shape), torch.randn(outputs, shape[-1]), 1e-5
    )


@pytest.mark.parametrize("size", [(2, 2), (16, 24), (7, 10)])
def test_the_stems_pooling_equals_torchs(size):
    reference, feature_map = (
        torch.nn.MaxPool2d(3, 2, 1),
        torch.randn(2, 5, *size).contiguous(memory_format=torch.channels_last),
    )
    actual = CpuBackend(CPU).optimize_for_inference(reference)(feature_map)
    assert actual.equal(reference(feature_map)) and actual.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_torch_has_the_private_onednn_operators():
    assert has_conv_operators() and has_linear_operator()


def test_torch_has_the_private_size_check_that_export_calls():
    with pytest.raises(RuntimeError):
        torch._check(False)


@pytest.mark.parametrize(
    ("operator", "replacement"),
    [
        ("_convolution_pointwise", None),
        ("_convolution_pointwise_", None),
        ("_convolution_pointwise_", SimpleNamespace()),  # without the overload `binary`
        ("_reorder_convolution_weight", None),
    ],
)
def test_a_missing_conv_operator_falls_back_to_public_operators(operator, replacement, monkeypatch):
    names = ("_convolution_pointwise", "_convolution_pointwise_", "_reorder_convolution_weight")
    operators = {name: getattr(torch.ops.mkldnn, name, None) for name in names} | {operator: replacement}
    namespace = SimpleNamespace(**{name: value for name, value in operators.items() if value is not None})
    monkeypatch.setattr(torch.ops, "mkldnn", namespace)
    monkeypatch.setattr("rpn_cli.backends.cpu.convolution.ONEDNN_DTYPES", [torch.float32])

    reference, images = create_random_network(create_small_recipe()).backbone, torch.randn(1, 3, 32, 64)
    optimized = CpuBackend(CPU).optimize_for_inference(reference)
    assert not any(isinstance(module, OneDnnConv) for module in optimized.modules())
    with torch.no_grad():
        for actual, expected in zip(optimized(images), reference(images), strict=True):
            assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_a_missing_linear_operator_keeps_the_reference_module(monkeypatch):
    monkeypatch.delattr(torch, "mkldnn_convolution")
    monkeypatch.setattr("rpn_cli.backends.cpu.onednn.MKL_IS_SLOW", True)
    reference, values, backend = torch.nn.Linear(5, 3), torch.randn(200, 5), CpuBackend(CPU)
    for optimized in (backend.optimize_for_training(reference), backend.optimize_for_inference(reference)):
        assert type(optimized) is torch.nn.Linear and optimized(values).equal(reference(values))
