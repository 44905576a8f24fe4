"""Training and exporting as whole processes, from JPEG files. Run as a module, this is one such process."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from benchmarks.timing import get_peak_megabytes
from rpn_cli.cli.main import main
from rpn_cli.cli.startup import import_torch, use_huge_pages

if TYPE_CHECKING:  # it imports torch, which a contender's process must not do yet
    from benchmarks.workload import Workload

Metrics = dict[str, float]
StepCallback = Callable[[int], None]  # takes the completed step


def time_processes(task: str, workload: "Workload", contenders: list[str], repeats: int) -> dict[str, Metrics]:
    """Each contender's median metrics. `task` is "train" or "export"."""

    def run(contender: str) -> Metrics:
        paths = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(__file__).parents[2]), *sys.path])
        start_time = time.time()
        process = subprocess.run(
            [sys.executable, "-m", __name__, task, contender, str(start_time)],
            input=pickle.dumps(workload),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": paths},
        )
        if process.returncode:
            raise SystemExit(f"{contender} failed:\n{process.stderr.decode()}")
        return {**json.loads(process.stdout.splitlines()[-1]), "whole process, s": time.time() - start_time}

    rounds = [{contender: run(contender) for contender in contenders} for _ in range(repeats)]
    return {
        contender: {key: statistics.median(metrics[contender][key] for metrics in rounds) for key in keys}
        for contender, keys in rounds[0].items()
    }


def _time_training(workload: "Workload", contender: str, start_time: float, out: Path) -> Metrics:
    """The speed counts from the end of the warm-up, in which a GPU meets, tunes and compiles each shape."""
    import torch

    warmup_steps, times = workload.steps // 2 if workload.device == "cuda" else 1, {}

    def record_step(step: int) -> None:
        if step in (1, warmup_steps, workload.steps):
            workload.synchronize()
            times[step] = time.time()
        if step == 1 and workload.device == "cuda":
            torch.cuda.reset_peak_memory_stats()  # rpn's dry run reserves memory on purpose

    (_train_rpn if contender.startswith("rpn") else _train_peer)(workload, contender, record_step, out)
    speed = (workload.steps - warmup_steps) * workload.batch / (times[workload.steps] - times[warmup_steps])
    return {"images/s": speed, "first step done, s": times[1] - start_time}


def _train_rpn(workload: "Workload", contender: str, record_step: StepCallback, out: Path) -> None:
    from rpn_cli.training.step import StepRunner

    def run_timed_step(step_runner: StepRunner, batch: Any, step: int, untimed: Any = StepRunner.run_step) -> Any:
        if "compiled" in contender and not step_runner.accumulator.compiled:
            raise SystemExit("torch.compile does not work here.")
        values = untimed(step_runner, batch, step)
        record_step(step)
        return values

    options = {"recipe": contender.split()[1], "batch-size": workload.batch, "lr": 2e-5, "out": out}
    options["set"] = f"precision={workload.precision}"
    options |= {key: getattr(workload, key) for key in ("backbone", "weights", "size", "steps", "device")}
    with patch.object(StepRunner, "run_step", run_timed_step):
        _run_rpn(["train", workload.annotations, *(["--compile"] if "compiled" in contender else [])], options)


def _train_peer(workload: "Workload", contender: str, record_step: StepCallback, out: Path) -> None:
    import torch

    from benchmarks.workload import create_peer_dataset
    from rpn_cli.training.data_loader import GroupedBatchSampler
    from rpn_cli.training.train import MIN_STEPS_FOR_CUDNN_BENCHMARK

    setup, peer = workload.create_setup("fpn"), workload.create_peer(contender)
    torch.backends.cudnn.benchmark = workload.steps >= MIN_STEPS_FOR_CUDNN_BENCHMARK
    sampler = GroupedBatchSampler(setup.recipe, setup.splits.train.dataset.sizes)  # the same batches as rpn's
    indices = [sampler.get_image_indices(step).tolist() for step in range(1, workload.steps + 1)]
    for step, batch in enumerate(
        create_peer_dataset(*setup.splits.train).load_batches(indices, workload.workers, workload.device), 1
    ):
        peer.step(batch)
        record_step(step)
    torch.save([peer.network.state_dict(), peer.optimizer.state_dict()], out / "checkpoint.pth")


def _time_export(workload: "Workload", contender: str, _start_time: float, out: Path) -> Metrics:
    from benchmarks.in_process import get_model_path, run_peer_proposals

    if contender.startswith("rpn"):
        options = {"model": get_model_path(workload, contender.split()[1]), "device": workload.device}
        _run_rpn(
            ["export-proposals", workload.annotations, "--limit", workload.steps * workload.batch],
            options | {"out": out / "boxes.json"},
        )
    else:
        proposals = run_peer_proposals(workload, workload.create_peer(contender), workload.load_peer_dataset())
        rows = [{"image_id": index, "bbox": box} for index, boxes in enumerate(proposals) for box in boxes.tolist()]
        (out / "boxes.json").write_text(json.dumps(rows))
    return {}


def _run_rpn(arguments: list[Any], options: dict[str, Any]) -> None:
    main([*map(str, arguments), *(f"--{key}={value}" for key, value in options.items())], standalone_mode=False)


def _main(task: str, contender: str, start_time: str) -> None:
    use_huge_pages()  # as our commands do, and for the peer too
    if contender.startswith("rpn"):
        import_torch()  # the command would, but the workload comes first
    import torch

    workload = pickle.load(sys.stdin.buffer)
    with tempfile.TemporaryDirectory(dir=workload.directory) as out:
        metrics = {"train": _time_training, "export": _time_export}[task](
            workload, contender, float(start_time), Path(out)
        )
    metrics["peak memory, MB"] = get_peak_megabytes()
    if workload.device == "cuda":
        metrics["peak GPU memory, MB"] = torch.cuda.max_memory_allocated() / 2**20
    print(json.dumps(metrics))


if __name__ == "__main__":
    _main(*sys.argv[1:])
