"""Helpers that tests share."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from rpn_cli.cli.main import main
from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.geometry.targets import ImageTargets
from rpn_cli.inference.inputs import get_level_anchors
from rpn_cli.methods import get_method
from rpn_cli.network.network import NetworkInputs
from rpn_cli.recipe import RECIPES
from rpn_cli.training.data_loader import stack_targets
from rpn_cli.training.step import GradientAccumulator, StepRunner

CPU = torch.device("cpu")
ALLOCATION_FAILURES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("FIND was unable to find an engine to execute this computation"),
]


def create_small_recipe(name="fpn", **settings):
    small = {"backbone": "resnet18", "pyramid_width": 16, "size": 64, "batch_size": 2, "precision": "float32"}
    return replace(RECIPES[name][0], **small | settings)


def create_random_network(recipe, seed=0):
    """Random weights with finite activations, outputs that differ, and biases that would expose a padding mistake."""
    torch.manual_seed(seed)
    network = get_method(recipe).network(recipe)
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if name.endswith((".bias", ".shift")):
                tensor.normal_(std=0.1)
            elif name.endswith(".scale"):
                tensor.uniform_(0.5, 0.9)
        network.head.logits.weight.mul_(10)
    return network


def sample_boxes(rng, count, size, smallest=1.0):
    """xyxy boxes inside an image of `size`, with log-uniform widths and heights."""
    wh = np.exp(rng.uniform(np.log(smallest), np.log(size), (count, 2)))
    origins = rng.random((count, 2)) * (size - wh)
    return np.concatenate([origins, origins + wh], axis=1)


def create_image_targets(size, boxes=(), crowds=()):
    return ImageTargets(size, np.reshape(boxes, (-1, 4)).astype(float), np.reshape(crowds, (-1, 4)).astype(float))


def build_batch_targets(recipe, padded, image_targets, dtype=torch.float32):
    rng, grid = np.random.default_rng(0), AnchorGrid(recipe, padded)
    targets = stack_targets(
        image_targets, [get_method(recipe).build_targets(recipe, grid, image, rng) for image in image_targets], 10, 2
    )
    return {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in targets.items()}


def build_inputs(recipe, images, image_targets=None):
    padded = images.shape[3], images.shape[2]
    sizes = images.new_tensor([image.size for image in image_targets] if image_targets else [padded] * len(images))
    return NetworkInputs(images, sizes, get_level_anchors(recipe, padded, CPU))


def create_criterion(network):
    return get_method(network.recipe).criterion(network)


def create_selector(network):
    return get_method(network.recipe).selector(network)


def create_step_runner(recipe):
    return StepRunner(GradientAccumulator(create_random_network(recipe), CPU))


def remove_flags(options, *flags):
    """The words of `options`, less those flags and their values, since a flag cannot be given twice."""
    words = split_arguments(options)
    for flag in flags:
        index = next(
            position
            for position in range(len(words) - 1)
            if words[position] == flag or words[position + 1].startswith(f"{flag}=")
        )
        del words[index : index + 2]
    return [Path(word) if " " in word else word for word in words]


def split_arguments(arguments):
    """Strings are split at spaces; paths and numbers are not."""
    return [
        word for argument in arguments for word in (argument.split() if isinstance(argument, str) else [str(argument)])
    ]


def run_rpn(*arguments, code=0):
    result = CliRunner().invoke(main, split_arguments(arguments), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def get_error_line(*arguments):
    """Run a command that must fail, and return its error line."""
    result = CliRunner().invoke(main, split_arguments(arguments), catch_exceptions=False)
    last = result.stderr.splitlines()[-1]
    assert result.exit_code in (1, 2) and last.startswith("Error: "), result.output
    return last


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def compute_max_weight_difference(first, second):
    """The largest difference between two runs' last weights."""
    first, second = (load_file(run / "last.safetensors") for run in (first, second))
    return max((first[key] - second[key]).abs().max().item() for key in first)


def build_command(*arguments, launcher=()):
    """The argv of an `rpn` subprocess. `launcher` holds torchrun's options."""
    torchrun = ["-m", "torch.distributed.run", *split_arguments(launcher)] if launcher else []
    return [sys.executable, *torchrun, "-m", "rpn_cli", *split_arguments(arguments)]


def run_process(*arguments, launcher=(), check=True):
    result = subprocess.run(build_command(*arguments, launcher=launcher), capture_output=True, text=True, timeout=300)
    assert not (check and result.returncode), result.stderr
    return result


def add_step_hook(monkeypatch, action):
    """Call `action(step_runner, step)` ahead of each training step."""
    original = StepRunner.run_step

    def run_step(step_runner, batch, step_index):
        action(step_runner, step_index)
        return original(step_runner, batch, step_index)

    monkeypatch.setattr(StepRunner, "run_step", run_step)
