"""Loader processes: how they start from a user's script, and that they end with it."""

import signal
import subprocess
import sys

import psutil
import pytest
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")

SCRIPT = """
import multiprocessing, os, signal, time
import rpn_cli
from rpn_cli.training import data_loader
data_loader.START_METHOD = {start_method!r}
print("script ran", flush=True)
{patch}
run = rpn_cli.train(
    {data!r}, out="run", backbone="resnet18", weights="none", recipe="fpn", pyramid_width=16, size=32, samples=32,
    steps=2, workers=1, device="cpu",
)
print("finished", run.finished, "signal", run.signal, "start method", multiprocessing.get_start_method(allow_none=True))
"""
# Runs in the parent as soon as a worker process exists, which is before a spawned one has imported anything.
AFTER_WORKER_START = """
start = multiprocessing.process.BaseProcess.start
def start_and_signal(process):
    start(process)
    print("worker", process.pid, flush=True)
    {statement}
multiprocessing.process.BaseProcess.start = start_and_signal
"""


def test_torch_has_the_private_method_that_shuts_workers_down():
    assert callable(_MultiProcessingDataLoaderIter._shutdown_workers)


@pytest.fixture
def run_script(shapes, tmp_path):
    def run(start_method, from_stdin=False, patch=""):
        script = SCRIPT.format(start_method=start_method, data=str(shapes), patch=patch)
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, "-" if from_stdin else "script.py"]
        options = {"capture_output": True, "text": True, "timeout": 120, "start_new_session": True}
        return subprocess.run(command, input=script, cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize(("start_method", "from_stdin"), [("fork", True), ("spawn", False)])
def test_a_script_without_a_main_guard_trains_and_leaves_the_start_method_unset(start_method, from_stdin, run_script):
    process = run_script(start_method, from_stdin)
    assert process.stdout == "script ran\nfinished True signal 0 start method None\n", process.stderr


@pytest.mark.parametrize(("start_method", "signal_number"), [("fork", signal.SIGTERM), ("spawn", signal.SIGINT)])
def test_a_signal_during_worker_startup_saves_and_stops(start_method, signal_number, run_script, tmp_path):
    process = run_script(start_method, patch=AFTER_WORKER_START.format(statement=f"os.killpg(0, {signal_number:d})"))
    assert f"finished False signal {signal_number:d}" in process.stdout, process.stderr
    assert "Traceback" not in process.stderr and (tmp_path / "run" / "state.safetensors").exists()


def test_a_worker_exits_when_its_parent_is_killed_during_startup(run_script):
    """`run_script` waits for the end of the output, whose pipes the worker inherits."""
    process = run_script("fork", patch=AFTER_WORKER_START.format(statement="os.kill(os.getpid(), signal.SIGKILL)"))
    assert process.returncode == -signal.SIGKILL
    worker_pid = int(process.stdout.split()[-1])
    workers = [worker for worker in psutil.process_iter() if worker.pid == worker_pid]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=2)[1])
