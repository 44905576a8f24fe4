"""Run a training job: resolve its recipe and data, create or restore the model, and run the loop."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.network.network import Network
from rpn_cli.recipe import DEFAULT_RECIPE, RECIPES, Recipe
from rpn_cli.recipe.loading import find_recipe
from rpn_cli.recipe.overrides import apply_settings, apply_user_settings
from rpn_cli.recipe.settings import RUN_SETTINGS
from rpn_cli.runtime.device import (
    configure_device,
    get_default_worker_count,
    resolve_compute_dtype,
    resolve_device,
    use_device,
)
from rpn_cli.runtime.distributed import DistributedContext, init_distributed
from rpn_cli.training.checkpoint import TrainingCheckpoint
from rpn_cli.training.data_loader import BatchDataset, Example, check_shared_memory, list_epoch_images
from rpn_cli.training.job import Job
from rpn_cli.training.loop import LossMonitor, TrainingLoop
from rpn_cli.training.metric_logger import MetricLogger
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.self_training import SelfTrainingLoader
from rpn_cli.training.signals import catch_stop_signals
from rpn_cli.training.splits import Splits, load_splits
from rpn_cli.training.step import StepRunner, build_gradient_accumulator
from rpn_cli.training.validation import Validator, find_best_validation
from rpn_cli.weights import drop_pixel_order, load_model
from rpn_cli.weights.model import CheckpointOverrides, Model, create_network
from rpn_cli.weights.model_file import read_model, read_saved_step, write_model
from rpn_cli.weights.pretrained import is_hub_name, load_backbone_weights, pin_backbone_settings
from rpn_cli.weights.sources import find_model_file

log = logging.getLogger(__name__)

# Compiling and cuDNN's autotuning cost time for each padded shape. Both thresholds are unmeasured estimates.
_MIN_IMAGES_FOR_COMPILE = 500_000
MIN_STEPS_FOR_CUDNN_BENCHMARK = 500


class RunVisualizers(NamedTuple):
    """The functions that write the visualizations of a run directory."""

    plot_curves: Callable[[Sequence[Mapping[str, Any]], Path], None]  # from the lines of `metrics.jsonl`
    draw_batch: Callable[[Sequence[Example], tuple[int, int], Path], None]  # from its examples and its padded size


@dataclass(frozen=True)
class TrainingResult:
    finished: bool
    step: int
    steps: int
    resumed_at: int
    signal: int  # the signal that stopped the run, or 0
    best: dict[str, Any] | None  # the line of `metrics.jsonl` that chose the best model
    unreadable: int  # the number of unreadable images that this call skipped, in training or validation


@torch.inference_mode(False)
@torch.enable_grad()
def run_job(job: Job, visualizers: RunVisualizers) -> TrainingResult:
    """Start or resume the run in `job.out`, and train until its last step or a stop request."""
    deadline = time.monotonic() + (job.max_time or math.inf)
    device, directory = resolve_device(job.device), RunDirectory(job.out)
    workers = get_default_worker_count(device) if job.workers is None else job.workers
    # This also disables MKL's dynamic thread count. Validation does the same, and a resumed run must round alike.
    torch.set_num_threads(torch.get_num_threads())

    with use_device(device), init_distributed(device) as distributed, ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))  # the caller's would affect the optimizer
        run_on_main_process = distributed.run_on_main_process

        # Resolve the recipe and the data, and lock the run directory. The first check fails before the data is read.
        run_on_main_process(lambda: directory.validate_no_overwrite(job.resume))
        setup = RunSetup.from_job(job)
        recipe, splits, resume_metadata = setup.recipe, setup.splits, setup.get_resume_metadata()
        run_on_main_process(lambda: stack.enter_context(directory.acquire_lock(resume_metadata, job.resume)))

        # Create the model, the batches of the remaining steps, and the validator.
        model, checkpoint = _create_or_restore_model(setup, directory, distributed)
        steps = range(model.step + 1, recipe.steps + 1)
        batches = BatchDataset(recipe, *splits.train, model.value_range, distributed)
        validator = None
        if splits.val:
            validator = Validator(job, recipe, splits, batches.sampler.steps_per_epoch, directory, device, distributed)
        check_shared_memory(batches, workers if steps else 0)

        # Build the step. The device is configured before the dry runs, since cuDNN caches its first plan for a shape.
        dtype = resolve_compute_dtype(recipe, device)
        stack.enter_context(configure_device(device, dtype, tune=len(steps) >= MIN_STEPS_FOR_CUDNN_BENCHMARK))
        is_long_cuda_run = device.type == "cuda" and len(steps) * len(batches.slots) >= _MIN_IMAGES_FOR_COMPILE
        compiled = bool(steps) and (is_long_cuda_run if job.compile is None else job.compile)
        accumulator = build_gradient_accumulator(model.network, batches, device, distributed, job.accumulate, compiled)
        step_runner = StepRunner(accumulator)
        if checkpoint:
            checkpoint.restore_optimizer(step_runner)
        if steps:
            _log_run_summary(setup, model, step_runner, batches, distributed.size, workers)

        # The run's files are written only now, so that an error above leaves no run behind.
        run_on_main_process(lambda: directory.write_run_files(resume_metadata, recipe, model.step))
        run_on_main_process(lambda: splits.save(job))
        run_on_main_process(lambda: _write_initial_outputs(directory, model, batches, visualizers))
        metric_logger = MetricLogger(
            directory, recipe, accumulator.loss_names, model.step, distributed.is_main_process, visualizers.plot_curves
        )
        stack.callback(metric_logger.close)

        # Train.
        stop = stack.enter_context(catch_stop_signals(deadline))
        loss_monitor = LossMonitor(batches, distributed, step_runner.backend.dtype)
        loader = SelfTrainingLoader(batches, model, device, distributed, workers, directory, stop)
        loop = TrainingLoop(
            model,
            step_runner,
            loss_monitor,
            validator,
            metric_logger,
            directory,
            distributed,
            stop,
            job.checkpoint_every,
        )
        with closing(loader.iterate_batches(steps.start)) as batch_iterator:
            finished = loop.run(batch_iterator)

        return TrainingResult(
            finished=finished,
            step=loop.step,
            steps=recipe.steps,
            resumed_at=model.step,
            signal=0 if finished else max(distributed.gather(stop.signal)),
            best=find_best_validation(directory),
            unreadable=len(loss_monitor.unreadable | (validator.unreadable if validator else set())),
        )


@dataclass(frozen=True)
class RunSetup:
    """A job with its files loaded and its defaults resolved."""

    job: Job
    recipe: Recipe
    splits: Splits
    parent: Model | None  # the model of `init_from`
    is_parent_missing: bool = False  # `parent` is the resumed run's last model, which has inherited the same metadata

    @classmethod
    def from_job(cls, job: Job) -> "RunSetup":
        parent, is_parent_missing, directory = None, False, RunDirectory(job.out)
        if job.init_from:
            try:
                parent_path = find_model_file(job.init_from)
            except RpnError:
                if not (directory.state_file.exists() and directory.last.exists()):
                    raise
                parent, is_parent_missing = read_model(directory.last), True
            else:  # a resumed run supplies the settings that a foreign checkpoint lacks
                parent = load_model(
                    parent_path, CheckpointOverrides(settings={**directory.read_resume_metadata(), **job.settings})
                )
            job = replace(job, settings=drop_pixel_order(job.settings))
        recipe = _resolve_recipe(job, parent)
        splits = load_splits(job, recipe.seed, parent.training_images if parent else "")
        recipe = recipe.resolve_defaults(len(list_epoch_images(recipe, splits.train.dataset.sizes)))
        return cls(job, recipe, splits, parent, is_parent_missing)

    def get_resume_metadata(self) -> dict[str, Any]:
        """The settings and digests that determine the weights, and must be equal on resume.

        Paths are excluded. So is `precision`, which also varies with the device.
        """
        recipe, ignored_keys = self.recipe, {"precision", *self.recipe.get_unused_settings()}
        resume_metadata = {key: value for key, value in asdict(recipe).items() if key not in ignored_keys}
        resume_metadata |= {"init_from": "given" if self.parent else "not given", **self.splits.resume_metadata}
        if recipe.weights not in ("imagenet", "none") and not is_hub_name(recipe.weights):
            resume_metadata["weights"] = "a file"
        name = self.job.recipe or (None if self.parent else DEFAULT_RECIPE)
        if name in RECIPES and not RunDirectory(self.job.out).read_resume_metadata():
            resume_metadata["recipe"] = name
        if self.parent and not self.is_parent_missing:
            resume_metadata["the digest of `init_from`"] = _hash_network(self.parent.network)
        elif not self.parent and resume_metadata["weights"] == "a file" and Path(recipe.weights).is_file():
            with Path(recipe.weights).open("rb") as file:
                resume_metadata["the digest of `weights`"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return resume_metadata

    def create_model(self, load_weights: bool) -> Model:
        network = create_network(self.recipe)
        if load_weights and self.parent:
            _copy_compatible_layers(network, self.parent.network)
        elif load_weights:
            load_backbone_weights(network)
        dataset, files = self.splits.train
        categories = [dataset.category_names[index] for index in np.unique(dataset.categories[~dataset.crowd])]
        value_range = files.estimate_value_range() or (self.parent.value_range if self.parent else None)
        categories = list(dict.fromkeys([*categories, *(self.parent.categories if self.parent else ())]))
        return Model(network, value_range, tuple(categories), training_images=self.splits.state.training_images)


def _resolve_recipe(job: Job, parent: Model | None) -> Recipe:
    """Fine-tuning keeps its parent's recipe unless another is named, and its parent's backbone in any case."""
    directory = RunDirectory(job.out)
    stored_metadata = directory.read_resume_metadata()
    recipe, backbone = find_recipe(job.recipe, allow_unused=bool(stored_metadata)), {}
    if parent:
        inherited = replace(parent.network.recipe, **{key: getattr(Recipe(), key) for key in RUN_SETTINGS})
        backbone_keys = "backbone", "weights", "pixel_mean", "pixel_std", "stride_in_1x1", "stored_backbone"
        backbone = {key: getattr(inherited, key) for key in backbone_keys}
        recipe = replace(recipe, **backbone) if job.recipe else inherited
    elif is_hub_name(recipe.weights) and job.settings.get("weights", recipe.weights) != recipe.weights:
        recipe = replace(recipe, pixel_mean=(), pixel_std=())  # a run's recipe file holds those of its own weights
    if stored_metadata:
        # A run's original command must keep working, even if the default or a named recipe has changed in a later
        # release, or if it sets a setting that has no effect.
        is_same_recipe = job.recipe is None or job.recipe == stored_metadata.get("recipe")
        recipe = find_recipe(directory.recipe_file) if is_same_recipe and directory.recipe_file.exists() else recipe
    recipe = (apply_settings if stored_metadata else apply_user_settings)(recipe, job.settings)
    for key, value in backbone.items():
        if getattr(recipe, key) != value and not stored_metadata:
            raise RpnError(f"`init_from` determines the backbone, whose {key} is {value}. Omit `{key}`.")
    return recipe if parent else pin_backbone_settings(recipe, stored_metadata)


def _hash_network(network: Network) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]


def _copy_compatible_layers(network: Network, parent: Network) -> None:
    """Copy each layer of `parent` whose shapes match, and log the names of the others."""
    state, parent_state = network.state_dict(), parent.state_dict()
    layer_by_key = {key: key.rpartition(".")[0] for key in state}
    incompatible_layers = {
        layer_by_key[key] for key in state if key not in parent_state or parent_state[key].shape != state[key].shape
    }
    if any(layer.startswith("backbone.") for layer in incompatible_layers):
        raise RpnError("The model of `init_from` lacks the last stage of the backbone, which this recipe needs.")
    network.load_state_dict(
        {key: state[key] if layer_by_key[key] in incompatible_layers else parent_state[key] for key in state}
    )
    if incompatible_layers:
        names = ", ".join(sorted(incompatible_layers))
        log.warning("These layers are incompatible with the model of `init_from` and are reinitialized: %s.", names)


def _create_or_restore_model(
    setup: RunSetup, directory: RunDirectory, distributed: DistributedContext
) -> tuple[Model, TrainingCheckpoint | None]:
    """Return the model, with the weights of the run's checkpoint if there is one, and that checkpoint."""
    resuming = directory.state_file.exists()
    if len(set(distributed.gather(resuming))) > 1:
        raise RpnError(f"To resume, every machine must see the same {directory.path}.")
    model = setup.create_model(load_weights=not resuming)
    if not resuming:
        return model, None
    checkpoint = TrainingCheckpoint.read(directory.state_file)
    checkpoint.restore_weights(model.network)
    if model.value_range and directory.last.exists():  # the range that the weights were trained with
        model = replace(model, value_range=read_model(directory.last).value_range)
    return replace(model, step=checkpoint.step), checkpoint


def _write_initial_outputs(
    directory: RunDirectory, model: Model, batches: BatchDataset, visualizers: RunVisualizers
) -> None:
    """Draw a new run's first batch, or rewrite the last model of a run that was killed just after a checkpoint."""
    if not model.step:
        examples, padded_size = batches.load_examples(1), batches.sampler.get_padded_size(1)
        visualizers.draw_batch(examples, padded_size, directory.batch_visualization)
    elif not directory.last.exists() or read_saved_step(directory.last) < model.step:
        write_model(model, directory.last)


def _log_run_summary(
    setup: RunSetup, model: Model, step_runner: StepRunner, batches: BatchDataset, world_size: int, workers: int
) -> None:
    recipe, backend, val = setup.recipe, step_runner.backend, setup.splits.val
    parameter_count = sum(weight.numel() for weight in step_runner.parameters.values())
    input_size = f"tiles of {recipe.tile}" if recipe.tile else f"size {recipe.size}"
    micro_batch_size = step_runner.accumulator.get_micro_batch_size(
        batches.create_empty_batch(batches.sampler.get_largest_shape())
    )
    lines = {
        "Training data": _format_counts(setup.splits.train.dataset),
        "Validation": val and _format_counts(val.dataset),
        "16-bit images": model.value_range and "{} is black and {} is white".format(*model.value_range),
        "Model": f"{recipe.backbone} from {setup.job.init_from or recipe.weights}, {input_size}, "
        f"{parameter_count / 1e6:.1f}M trainable parameters",
        "Schedule": f"{recipe.steps:,} steps of {recipe.batch_size} images "
        f"({recipe.steps / batches.sampler.steps_per_epoch:.3g} epochs), {recipe.optimizer} at learning rate "
        f"{recipe.lr:g}" + (f", resuming after step {model.step:,}" if model.step else ""),
        "Self-training": recipe.teacher_steps and f"the first {recipe.teacher_steps:,} steps train the teacher",
        "Hardware": f"{world_size} x {backend.device.type} in {str(backend.dtype).removeprefix('torch.')}, "
        f"{micro_batch_size} images per micro-batch, {workers} workers",
    }
    for name, line in lines.items():
        if line:
            log.info("%-14s %s", name, line)


def _format_counts(dataset: Dataset) -> str:
    empty_count = np.count_nonzero(dataset.sum_per_image(~dataset.crowd) == 0)
    return (
        f"{len(dataset):,} images ({empty_count:,} without boxes, kept), {(~dataset.crowd).sum():,} boxes, "
        f"{dataset.crowd.sum()} crowd regions, {dataset.dropped} dropped"
    )
