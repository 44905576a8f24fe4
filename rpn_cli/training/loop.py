"""The training loop: steps, checkpoints and validation."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpn_cli.errors import RpnError
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.checkpoint import write_checkpoint
from rpn_cli.training.data_loader import Batch, BatchDataset
from rpn_cli.training.metric_logger import MetricLogger
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.signals import StopRequest
from rpn_cli.training.solver import compute_learning_rate
from rpn_cli.training.step import StepRunner
from rpn_cli.training.validation import Validator
from rpn_cli.weights.model import Model
from rpn_cli.weights.model_file import write_model

log = logging.getLogger(__name__)

_LOG_INTERVAL_STEPS = 10
_CHECKPOINT_INTERVAL_SECONDS = 300
# The losses are means, and those of an untrained network sum to less than 15, so this limit suits any data.
_MAX_STABLE_LOSS = 100.0
_MAX_SPIKE_STEPS = 5
_MAX_UNREADABLE_FRACTION = 0.01


class DivergenceError(RpnError):
    """Training has diverged, so the current weights must not be saved."""


class LossMonitor:
    """Detects divergence and counts unreadable images. All ranks see the same values, so they raise together."""

    def __init__(self, batches: BatchDataset, distributed: DistributedContext, dtype: torch.dtype) -> None:
        self.batches, self.distributed, self.dtype = batches, distributed, dtype
        self._pending: dict[int, Tensor] = {}
        self._spike_step_count = 0  # consecutive steps whose total loss exceeds `_MAX_STABLE_LOSS`
        self.unreadable: set[str] = set()

    @property
    def is_loss_stable(self) -> bool:
        """False while the last reduced total loss exceeds `_MAX_STABLE_LOSS`."""
        return not self._spike_step_count

    def is_local_loss_stable(self) -> bool:
        """`is_loss_stable`, including this rank's pending steps. Does not communicate with other ranks."""
        return self.is_loss_stable and all(values[:-1].sum() <= _MAX_STABLE_LOSS for values in self._pending.values())

    def record_losses(self, step: int, values: Tensor) -> None:
        """`values` is the result of `StepRunner.run_step`."""
        self._pending[step] = values

    def reduce_losses(self) -> np.ndarray:
        """Return the pending `[steps, losses]`, summed over the ranks. Synchronizes with the device."""
        steps = list(self._pending)
        local_values = torch.stack(list(self._pending.values())).cpu().numpy()
        values = np.asarray(sum(self.distributed.gather(local_values)), np.float64)
        self._pending.clear()
        for step, (*losses, gradient_norm) in zip(steps, values):
            total = sum(losses)
            if not np.isfinite(total + gradient_norm):
                reason = f"The {'gradient' if np.isfinite(total) else 'loss'} is not finite"
                # With too high a learning rate, a loss spike comes first. A float16 overflow has no such precursor.
                raise self.build_divergence_error(
                    step, reason, overflow=self.dtype == torch.float16 and not self._spike_step_count
                )
            self._spike_step_count = self._spike_step_count + 1 if total > _MAX_STABLE_LOSS else 0
            if self._spike_step_count >= _MAX_SPIKE_STEPS or (
                self._spike_step_count and step == self.batches.recipe.steps
            ):
                raise self.build_divergence_error(step, f"The loss has diverged to {total:.3g}")
        return values[:, :-1]

    def build_divergence_error(self, step: int, reason: str, overflow: bool = False) -> DivergenceError:
        images = ", ".join(self.batches.dataset.file_names[self.batches.sampler.get_image_indices(step)][:16])
        remedy = "Start a new run, in another `out`, with a lower `lr`."
        if overflow:
            remedy = (
                'A value has most likely exceeded the range of float16. Add `precision="float32"` and `resume=True`.'
            )
        lr = compute_learning_rate(self.batches.recipe, step)
        return DivergenceError(
            f"{reason} at step {step}, with learning rate {lr:.3g}, on {images}. "
            f"Any earlier checkpoint is unchanged. {remedy}"
        )

    def record_unreadable(self, messages: list[str]) -> None:
        for message in sorted(set(messages) - self.unreadable):
            self.unreadable.add(message)
            log.warning("%s Training skips it.", message)
        image_count = len(self.batches.dataset)
        if len(self.unreadable) > min(image_count // 2, max(2, _MAX_UNREADABLE_FRACTION * image_count)):
            raise RpnError(
                f"{len(self.unreadable)} of {image_count} images cannot be read. `rpn check` lists them. "
                "Restore the files and continue with `resume=True`, or remove them and start a run in another `out`."
            )


class _StepFlags(NamedTuple):
    """Conditions after a step. Signals, clocks and file errors differ between ranks, which must all act alike."""

    stop: bool
    save: bool
    unreadable: list[str]


@dataclass
class TrainingLoop:
    model: Model
    step_runner: StepRunner
    loss_monitor: LossMonitor
    validator: Validator | None
    metric_logger: MetricLogger
    directory: RunDirectory
    distributed: DistributedContext
    stop: StopRequest
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        self.step = self.model.step  # the last completed step

    def run(self, batches: Iterator[Batch]) -> bool:
        """Return True at the last step, or False at a stop request. Saves the completed steps unless they diverged."""
        self._saved_step, self._saved_at = self.step, time.monotonic()
        try:
            # The run may have been killed between a checkpoint and its validation.
            finished = self._validate_if_due() and self._run_steps(batches)
        except DivergenceError:
            raise
        except Exception:
            self._save_after_error()
            raise
        self.metric_logger.draw_curves()
        return finished

    def _run_steps(self, batches: Iterator[Batch]) -> bool:
        last_teacher_step, last_step = self.step_runner.recipe.teacher_steps, self.step_runner.recipe.steps
        for step, batch in enumerate(batches, self.step + 1):
            if step == last_teacher_step + 1:  # loading this batch included the teacher's labelling
                self.metric_logger.restart_clock()
            self.loss_monitor.record_losses(step, self.step_runner.run_step(batch, step))
            self.step = step

            flags = self._reduce_flags(batch)
            self.loss_monitor.record_unreadable(flags.unreadable)
            should_save = (
                flags.stop or flags.save or step in (last_teacher_step, last_step) or self._is_validation_due()
            )
            should_log = should_save or step == 1 or step % _LOG_INTERVAL_STEPS == 0
            if should_log or self.step_runner.backend.device.type == "cpu":  # on a GPU, this synchronizes
                self.metric_logger.update_progress(self.loss_monitor.reduce_losses())
            self.metric_logger.bar.update()
            if should_log:
                self.metric_logger.log_training(step)

            if should_save and self.loss_monitor.is_loss_stable:
                self._save_checkpoint()
                if (flags.stop and step < last_step) or not self._validate_if_due():
                    return False
                self._saved_at = time.monotonic()
                self.metric_logger.restart_clock()
        return self.step == last_step

    def _reduce_flags(self, batch: Batch) -> _StepFlags:
        local_flags = _StepFlags(self.stop.is_due(), self._is_checkpoint_due(), batch.unreadable)
        stops, saves, unreadable = zip(*self.distributed.gather(local_flags))
        return _StepFlags(any(stops), any(saves), [message for messages in unreadable for message in messages])

    def _is_checkpoint_due(self) -> bool:
        if self.checkpoint_every:
            return self.step % self.checkpoint_every == 0
        return time.monotonic() > self._saved_at + _CHECKPOINT_INTERVAL_SECONDS

    def _is_validation_due(self) -> bool:
        return bool(self.validator and self.validator.is_due(self.step))

    def _validate_if_due(self) -> bool:
        """Return False if a signal interrupted the validation."""
        if not self.validator or not self.validator.is_due(self.step) or self.validator.is_recorded(self.step):
            return True
        return self.validator.run(
            replace(self.model, step=self.step), self.metric_logger, lambda: bool(self.stop.signal)
        )

    def _save_checkpoint(self) -> None:
        if not self._are_weights_finite():
            raise self.loss_monitor.build_divergence_error(self.step, "The weights are not finite")
        self.distributed.run_on_main_process(self._write_checkpoint_files)

    def _save_after_error(self) -> None:
        """Uses no collective, as other ranks may have exited. A second exception must not mask the first."""
        if not self.distributed.is_main_process or self.step == self._saved_step:
            return
        with suppress(Exception):
            if self.loss_monitor.is_local_loss_stable() and self._are_weights_finite():
                self._write_checkpoint_files()
                log.info("Saved at step %d. Fix the error, then continue with `resume=True`.", self.step)

    def _write_checkpoint_files(self) -> None:
        """The checkpoint includes the weights, so one atomic rename commits it."""
        self.directory.verify_lock()
        write_checkpoint(self.directory.state_file, self.step_runner, self.step)
        write_model(replace(self.model, step=self.step), self.directory.last)
        self._saved_step = self.step

    def _are_weights_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self.step_runner.parameters.values()]).all())
