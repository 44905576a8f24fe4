"""The Triton kernels, as far as a CPU can take them: run by Triton's interpreter, and compiled for real cards."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from rpn_cli.backends import CudaBackend
from rpn_cli.backends.cuda import nms
from rpn_cli.network.nms import Nms
from tests.support import CPU, build_inputs, create_random_network, create_selector, create_small_recipe, sample_boxes

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("rpn_cli.backends.cuda.kernels")


def compare_with_torchvision():
    for seed, count in enumerate([1, 31, 32, 33, 64, 150]):
        rng = np.random.default_rng(seed)
        rows = [sample_boxes(rng, count, (60, 60), smallest=15) for _ in range(2)]
        boxes = torch.from_numpy(np.stack(rows)).float().round()  # so that some IoUs lie right on the threshold
        chain = torch.tensor([0.0, 0, 20, 20]) + torch.arange(40)[:, None] * torch.tensor([2.5, 0, 2.5, 0])
        boxes[0, :40] = chain[:count]
        boxes[-1, 5::7] = 0  # as dropped boxes are
        threshold = (0.5, 0.75)[seed % 2]
        for row, keep, max_overlaps in zip(
            boxes, kernels.compute_keep_mask(boxes, threshold), kernels.compute_max_overlaps(boxes)
        ):
            assert torch.equal(keep.nonzero()[:, 0], torchvision.ops.nms(row, -torch.arange(float(count)), threshold))
            torch.testing.assert_close(
                max_overlaps, torchvision.ops.box_iou(row, row).nan_to_num().tril(-1).amax(dim=1)
            )

    network = create_random_network(create_small_recipe("refine", top_k=20, top_k_per_level=40, refine_top_k=70))
    inputs = build_inputs(network.recipe, torch.randn(2, 3, 64, 64))
    with torch.no_grad():
        actual, expected = (
            CudaBackend(CPU).optimize_for_inference(create_selector(network))(inputs),
            create_selector(network)(inputs),
        )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert all(kernel.is_verified and not kernel.is_rejected for kernel in nms.KERNELS.values())


def test_in_the_interpreter_they_equal_torchvision_and_the_reference_selection():
    """Triton reads the switch when it is imported, so this takes a process of its own."""
    program = "from tests.backends.test_cuda_kernels import *; compare_with_torchvision()"
    options = {"env": os.environ | {"TRITON_INTERPRET": "1"}, "cwd": Path(__file__).parents[2], "timeout": 300}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("mark_suppressed", {"BLOCK_SIZE": 64}),
        ("resolve_keep_mask", {"WORD_CAPACITY": 64}),
        ("find_max_overlaps", {"BLOCK_SIZE": 64}),
    ],
)
def test_they_compile_for_ampere_and_hopper(name, constants, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {"boxes": "*fp32", "max_overlaps": "*fp32", "suppression_bits": "*i32", "keep": "*i8", "threshold": "fp32"}
    types |= {"box_count": "i32", "word_count": "i32", **dict.fromkeys(constants, "constexpr")}
    kernel = getattr(kernels, name)
    source = triton.compiler.ASTSource(kernel, {key: types[key] for key in kernel.arg_names}, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), kernels.EXACT_ROUNDING)
    assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"].startswith(b"\x7fELF")


def raise_compiler_error(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(raise_compiler_error, "C compiler"), (lambda boxes, _: boxes[..., 0] < 0, "first result differs")],
)
def test_a_kernel_that_fails_or_differs_falls_back_to_the_reference_nms(kernel, reason, monkeypatch, caplog):
    monkeypatch.setitem(nms.KERNELS, "compute_keep_mask", nms.VerifiedKernel("compute_keep_mask"))
    monkeypatch.setattr(kernels, "compute_keep_mask", kernel)
    boxes = torch.from_numpy(sample_boxes(np.random.default_rng(0), 50, (60, 60), smallest=15)).float()[None]
    for _ in range(2):
        assert torch.equal(nms.TritonNms().compute_keep_mask(boxes, 0.5), Nms().compute_keep_mask(boxes, 0.5))
    assert caplog.text.count(reason) == 1
