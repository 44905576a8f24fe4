"""Several processes under torchrun, over gloo and the loopback interface."""

import json
import socket
import subprocess

import numpy as np
import pytest

from tests.support import build_command, compute_max_weight_difference, read_metrics, run_process, run_rpn

SGD = "--set optimizer=sgd --lr 0.001 --steps 4 --batch-size 3"


def build_torchrun_options(processes, *extra):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--master-addr 127.0.0.1 --master-port", probe.getsockname()[1], "--nproc-per-node", processes, *extra]


def test_two_machines_and_accumulation_train_the_same_weights(shapes, small, tmp_path):
    """Three images a step, so the second process has an empty slot, and at times only the image without boxes."""
    options = ["train", shapes, *small, SGD, "--val", shapes]
    run_rpn(*options, "--out", tmp_path / "one")
    run_rpn(*options, "--accumulate 2 --out", tmp_path / "accumulated")
    run_rpn("train", shapes, *small, SGD.replace("--steps 4", "--steps 1"), "--out", tmp_path / "first step")
    launcher, arguments = build_torchrun_options(1, "--nnodes 2"), [*options, "--accumulate 2 --out", tmp_path / "two"]
    with subprocess.Popen(
        build_command(*arguments, launcher=[*launcher, "--node-rank 1"]), stdout=subprocess.PIPE
    ) as second:
        try:
            assert "finished" in run_process(*arguments, launcher=[*launcher, "--node-rank 0"]).stdout
            assert second.communicate(timeout=120)[0] == b"" and second.returncode == 0
        finally:
            second.terminate()  # or a failure of the first would leave it waiting

    assert compute_max_weight_difference(tmp_path / "one", tmp_path / "first step") > 1e-4
    for name in ("accumulated", "two"):
        assert compute_max_weight_difference(tmp_path / "one", tmp_path / name) < 1e-6
        for line, reference in zip(read_metrics(tmp_path / name), read_metrics(tmp_path / "one"), strict=True):
            assert line.get("loss_objectness", 0) == pytest.approx(reference.get("loss_objectness", 0), rel=1e-5)
            assert line.get("validation") == reference.get("validation")


def test_a_process_without_images_changes_no_recall(shapes, trained):
    options = ["eval-recall", shapes, "--limit 2 --json --device cpu --model", trained]
    assert json.loads(run_process(*options, launcher=build_torchrun_options(3)).stdout) == json.loads(
        run_rpn(*options).stdout
    )


def test_two_processes_export_the_same_file(shapes, trained, tmp_path):
    options = ["export-proposals", shapes, "--top-k 50 --device cpu --model", trained, "--out"]
    run_rpn(*options, tmp_path / "one.npz")
    run_process(*options, tmp_path / "two.npz", launcher=build_torchrun_options(2))
    one, two = np.load(tmp_path / "one.npz"), np.load(tmp_path / "two.npz")
    np.testing.assert_array_equal(one["offsets"], two["offsets"])
    np.testing.assert_allclose(one["boxes"], two["boxes"], atol=1 / 16)


def test_a_loss_that_is_not_finite_on_one_process_stops_all(shapes, small, tmp_path):
    script = tmp_path / "nan_loss.py"
    script.write_text("""
import os
from rpn_cli.cli.main import main
from rpn_cli.methods.classic import ClassicCriterion as Criterion
forward = Criterion.forward
Criterion.forward = lambda *arguments: forward(*arguments) * (float("nan") if os.environ["RANK"] == "1" else 1)
main()
""")
    arguments = build_command("train", shapes, *small, "--out", tmp_path / "run", launcher=build_torchrun_options(2))
    index = arguments.index("rpn_cli")
    arguments[index - 1 : index + 1] = [str(script)]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode and "Error: The loss is not finite at step 1" in result.stderr
    assert not (tmp_path / "run" / "last.safetensors").exists()


def test_the_process_group_is_initialized_again_after_an_error(tmp_path):
    script = tmp_path / "twice.py"
    script.write_text("""
import contextlib, torch
from rpn_cli.errors import RpnError
from rpn_cli.runtime.distributed import init_distributed
with contextlib.suppress(RpnError), init_distributed(torch.device("cpu")):
    raise RpnError
with init_distributed(torch.device("cpu")) as distributed:
    assert distributed.gather(distributed.rank) == [0, 1]
""")
    arguments = [*build_command(launcher=build_torchrun_options(2))[:-2], str(script)]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
