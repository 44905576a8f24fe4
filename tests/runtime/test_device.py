"""Device selection and the launcher environment, with torch's CUDA queries mocked."""

import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.device import get_default_worker_count, resolve_compute_dtype, resolve_device, set_cudnn_flags
from rpn_cli.runtime.distributed import validate_distinct_gpus
from rpn_cli.runtime.launch import LaunchInfo, read_launch_info

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
TORCHRUN = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def fail_if_called(*_):
    raise AssertionError("this must not be called")


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(capability=(9, 0), built_for=CUDA_13, **environment):
        results = {"device_count": 2, "is_available": True, "get_device_capability": capability}
        for name, result in (results | {"get_arch_list": built_for, "get_device_name": "Some GPU"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
        monkeypatch.setattr(torch.cuda, "set_device", fail_if_called)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return install_mocks


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 1), (13, 0)])
def test_a_supported_gpu_is_selected_and_not_made_current(mock_gpus, capability):
    mock_gpus(capability)
    assert resolve_device("auto") == torch.device("cuda:0")
    assert resolve_device("cuda:1") == resolve_device(torch.device("cuda", 1)) == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("capability", "built_for", "expected_message"),
    [((7, 0), CUDA_13, r"sm_70.*cu126"), ((6, 1), CUDA_13, "cu126"), ((12, 0), ["sm_50", "sm_90"], r"sm_120.*cu130")],
)
def test_an_unsupported_gpu_names_the_wheel(mock_gpus, capability, built_for, expected_message):
    mock_gpus(capability, built_for)
    with pytest.raises(RpnError, match=expected_message):
        resolve_device("auto")


def test_an_old_driver_is_named_instead_of_falling_back_to_the_cpu(mock_gpus, monkeypatch):
    def warn_about_old_driver():
        warnings.warn("The NVIDIA driver on your system is too old (found version 12020). Please update.", stacklevel=1)
        return False

    mock_gpus()
    monkeypatch.setattr(torch.cuda, "is_available", warn_about_old_driver)
    with pytest.raises(RpnError, match=r'too old \(found version 12020\).*cu126.*device="cpu"'):
        resolve_device("auto")


def test_the_cpu_device_does_not_query_cuda(monkeypatch):
    for name in ("device_count", "is_available", "init"):
        monkeypatch.setattr(torch.cuda, name, fail_if_called)
    assert resolve_device("cpu") == resolve_device(torch.device("cpu")) == torch.device("cpu")


def test_the_callers_current_gpu_is_selected(mock_gpus, monkeypatch):
    mock_gpus()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert resolve_device("cuda") == resolve_device("auto") == torch.device("cuda:1")


def test_under_torchrun_each_rank_selects_a_distinct_gpu(mock_gpus):
    mock_gpus(**TORCHRUN)
    assert resolve_device("cuda") == torch.device("cuda:1") and read_launch_info() == LaunchInfo(1, 2, 2)
    context_with_peer_on_gpu_0 = SimpleNamespace(gather=lambda local: [(*local[:-1], 0), local])
    validate_distinct_gpus(context_with_peer_on_gpu_0, resolve_device("cuda"))
    with pytest.raises(RpnError, match="several processes on one GPU"):
        validate_distinct_gpus(context_with_peer_on_gpu_0, resolve_device("cuda:0"))


@pytest.mark.parametrize(
    ("environment", "expected_message"),
    [
        ({"WORLD_SIZE": "4"}, "RANK is not set"),
        ({"WORLD_SIZE": "4", "RANK": "0"}, "MASTER_ADDR is not set"),
        ({"WORLD_SIZE": "four"}, "non-negative integer"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "srun has started 8 tasks"),
    ],
)
def test_an_incomplete_launcher_environment_is_rejected(mock_gpus, environment, expected_message):
    mock_gpus(**environment)
    with pytest.raises(RpnError, match=expected_message):
        read_launch_info()


@pytest.mark.parametrize(("environment", "size"), [(TORCHRUN, 2), ({"WORLD_SIZE": "1"}, 1)])
def test_slurms_tasks_may_run_torchrun_or_be_independent(mock_gpus, environment, size):
    mock_gpus(SLURM_STEP_NUM_TASKS="2", **environment)
    assert read_launch_info().size == size


def test_a_device_is_resolved_under_any_launcher(mock_gpus):
    mock_gpus(**TORCHRUN | {"MASTER_ADDR": "", "SLURM_STEP_NUM_TASKS": "8"})
    assert get_default_worker_count(resolve_device("cuda:1")) >= 1


@pytest.mark.parametrize(("in_hardware", "in_onednn"), [(True, True), (True, False), (False, True)])
def test_a_cpu_takes_bfloat16_only_where_onednn_has_the_instructions(in_hardware, in_onednn, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": in_hardware})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: in_onednn, raising=False)
    expected = torch.bfloat16 if in_hardware and in_onednn else torch.float32
    assert resolve_compute_dtype(Recipe(), torch.device("cpu")) == expected


def test_float32_disables_tf32_and_the_flags_are_restored_in_any_order(monkeypatch):
    def get_cudnn_flags():
        cudnn = torch.backends.cudnn
        return cudnn.allow_tf32, cudnn.conv.fp32_precision == "tf32", cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with set_cudnn_flags(torch.bfloat16, tune=False):
        assert get_cudnn_flags() == (True, True, False)
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(set_cudnn_flags(torch.float32, tune=True))
        second.enter_context(set_cudnn_flags(torch.float32, tune=False))
        first.close()
        assert get_cudnn_flags() == (False, False, False)
    assert get_cudnn_flags() == (True, True, True)
