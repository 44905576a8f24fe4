#!/usr/bin/env python
"""Check that rpn works on this machine's GPU, in a few minutes and with no downloads."""

import copy
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from benchmarks.workload import write_random_weights

from rpn_cli.backends.cuda.nms import KERNELS
from rpn_cli.cli.demo import DEMO_TRAINING
from rpn_cli.cli.main import main as rpn
from rpn_cli.data.shapes import draw_shapes
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import Proposer
from rpn_cli.proposals import Proposals
from rpn_cli.runtime.device import configure_device, resolve_compute_dtype, resolve_device
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import BatchDataset
from rpn_cli.training.job import Job
from rpn_cli.training.step import GradientAccumulator, StepRunner, build_gradient_accumulator
from rpn_cli.training.train import RunSetup

CPU = torch.device("cpu")


class CheckResult(NamedTuple):
    measurement: str
    passed: bool


class Checks:
    """The checks of one recipe. Later ones use the run that `check_learning` trains."""

    def __init__(self, directory: Path, device: torch.device, recipe: str) -> None:
        self.directory, self.device, self.recipe = directory / recipe, device, recipe
        self.train_data = draw_shapes(self.directory, "train", 500, seed=1)
        self.val_data = draw_shapes(self.directory, "val", 40, seed=2)

    def list_checks(self, include_compile: bool) -> list[Callable[[], CheckResult]]:
        checks = [self.check_learning, self.check_resuming, self.check_losses, self.check_proposals]
        checks += [self.check_mixed_precision_gradients] + [self.check_compiled_losses] * include_compile
        return checks + [self.check_nms_kernels] * (self.device.type == "cuda")

    def check_learning(self) -> CheckResult:
        return self._train("uninterrupted")

    def check_resuming(self) -> CheckResult:
        """A GPU's sums are not deterministic, so this run must be as good as the uninterrupted one, not equal to it."""
        try:
            self._train("resumed", "--max-time", "0.001s")
        except SystemExit:
            return self._train("resumed", "--resume")
        return CheckResult("the run did not stop", False)

    def check_losses(self) -> CheckResult:
        setup, values = self._set_up_trained_model(), []
        network = setup.create_model(load_weights=True).network
        for device in (CPU, self.device):
            with configure_device(device, torch.float32):
                values.append(
                    StepRunner(GradientAccumulator(copy.deepcopy(network), device))
                    .run_step(_create_batches(setup)[1], 1)
                    .cpu()
                )
        error = (values[1] / values[0] - 1).abs().max().item()
        return CheckResult(f"losses and gradient norm differ from the CPU's by {error:.2%} at most", error < 0.02)

    def check_proposals(self) -> CheckResult:
        setup = self._set_up_trained_model()
        network, files = setup.create_model(load_weights=True).network, setup.splits.train.files
        readers = [files.read(index, None).copy for index in range(16)]
        expected, actual = (
            list(Proposer(NetworkEngine(network, device)).stream(readers)) for device in (CPU, self.device)
        )
        fraction = _compute_agreement(expected, actual, 0.5)
        return CheckResult(f"{fraction:.1%} of the best boxes lie within half a pixel of the CPU's", fraction > 0.95)

    def check_mixed_precision_gradients(self) -> CheckResult:
        """With frozen norms, on both kinds of ResNet block."""
        similarities = []
        for backbone in ("resnet18", "resnet50"):
            gradients = []
            for precision in ("float32", "auto"):
                with self._create_step_runner(backbone=backbone, precision=precision) as (step_runner, batches):
                    step_runner.accumulator.accumulate(batches[1])
                    weights = step_runner.accumulator.network.backbone.parameters()
                    gradients.append([weight.grad.flatten() for weight in weights if weight.grad is not None])
            similarities += [
                torch.cosine_similarity(expected, actual, 0, 1e-30).item()
                for expected, actual in zip(*gradients, strict=True)
            ]
        lowest = min(similarities)
        return CheckResult(f"each backbone gradient has a cosine of {lowest:.3f} or more to float32's", lowest > 0.8)

    def check_compiled_losses(self) -> CheckResult:
        values = []
        for precision in ("float32", "auto"):
            with self._create_step_runner(compiled=precision == "auto", precision=precision) as (step_runner, batches):
                values.append(step_runner.run_step(batches[1], 1)[:2].cpu())
        if not step_runner.accumulator.compiled:
            return CheckResult("torch.compile failed, so training would run without it", False)
        error = (values[1] / values[0] - 1).abs().max().item()
        return CheckResult(f"the first stage's losses differ from float32's by {error:.2%} at most", error < 0.05)

    def check_nms_kernels(self) -> CheckResult:
        """Each was compared with the reference NMS at its first call."""
        verified = [name for name, kernel in KERNELS.items() if kernel.is_verified]
        rejected = [name for name, kernel in KERNELS.items() if kernel.is_rejected]
        measurement = f"{verified or 'none'} equal the reference NMS, and {rejected or 'none'} failed"
        return CheckResult(measurement, bool(verified) and not rejected)

    @contextmanager
    def _create_step_runner(self, compiled: bool = False, **settings: Any) -> Iterator[tuple[StepRunner, BatchDataset]]:
        setup = self._set_up_frozen_norms(**settings)
        network, batches = setup.create_model(load_weights=True).network, _create_batches(setup)
        with configure_device(self.device, resolve_compute_dtype(setup.recipe, self.device)):
            accumulator = build_gradient_accumulator(network, batches, self.device, DistributedContext(), 2, compiled)
            yield StepRunner(accumulator), batches

    def _set_up_frozen_norms(self, backbone: str = "resnet18", **settings: Any) -> RunSetup:
        """As a run from ImageNet weights has them."""
        weights = str(write_random_weights(self.directory, backbone))
        settings |= {"backbone": backbone, "weights": weights, "size": 128, "batch_size": 4}
        return RunSetup.from_job(Job(self.val_data, self.directory, self.recipe, settings))

    def _set_up_trained_model(self) -> RunSetup:
        """In float32 and at the images' own size, since the CPU rounds what it resizes to bytes."""
        settings, run = {"precision": "float32", "size": 128, "batch_size": 4}, self.directory / "uninterrupted"
        return RunSetup.from_job(Job(self.val_data, self.directory, settings=settings, init_from=str(run)))

    def _train(self, run_name: str, *options: str) -> CheckResult:
        run = self.directory / run_name
        data = [str(self.train_data), "--val", str(self.val_data), "--out", str(run), "--device", str(self.device)]
        rpn(["train", *data, "--recipe", self.recipe, *DEMO_TRAINING.split(), *options], standalone_mode=False)
        last_line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        recall = last_line["validation"]["recall_at_iou"]["coco"]["100"]["0.5"]
        return CheckResult(f"recall at IoU 0.5 is {recall:.2f}", recall > 0.9)


def _create_batches(setup: RunSetup) -> BatchDataset:
    return BatchDataset(setup.recipe, *setup.splits.train, None, DistributedContext())


def _compute_agreement(expected: list[Proposals], actual: list[Proposals], tolerance: float) -> float:
    """The fraction of each image's best 50 `expected` boxes that `actual` has within `tolerance` pixels."""
    pairs = zip(expected, actual, strict=True)
    distances = [np.abs(first.boxes[:50, None] - second.boxes).max(axis=2).min(axis=1) for first, second in pairs]
    return float(np.mean(np.concatenate(distances) <= tolerance))


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
@click.option("--recipe", "recipes", multiple=True, default=["fpn", "refine"], show_default=True)
@click.option("--compile/--no-compile", "include_compile", default=True, help="Check torch.compile, the slowest part.")
def main(device: str, recipes: tuple[str, ...], include_compile: bool) -> None:
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA device.")
    outcomes = []
    with tempfile.TemporaryDirectory() as directory:
        for recipe in recipes:
            for check in Checks(Path(directory), resolve_device(device), recipe).list_checks(include_compile):
                measurement, passed = check()
                outcomes.append(passed)
                name = check.__name__.removeprefix("check_").replace("_", " ")
                print(f"{'ok' if passed else 'FAILED':7}{recipe} {name}: {measurement}", flush=True)
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
