"""Report training metrics: the progress bar, `metrics.jsonl`, TensorBoard and the curves."""

import importlib.util
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rpn_cli.errors import RpnError
from rpn_cli.progress import ProgressBar
from rpn_cli.recipe import Recipe
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.solver import compute_learning_rate

log = logging.getLogger(__name__)

_TEXT_LOG_INTERVAL_SECONDS = 30


class MetricLogger:
    """Only the main process writes files."""

    def __init__(
        self,
        directory: RunDirectory,
        recipe: Recipe,
        loss_names: tuple[str, ...],
        step: int,
        is_main_process: bool,
        plot_curves: Callable[[list[dict[str, Any]], Path], None],
    ) -> None:
        self.plot_curves = plot_curves
        self.directory, self.recipe, self.loss_names, self.is_main_process = (
            directory,
            recipe,
            loss_names,
            is_main_process,
        )
        self.bar = ProgressBar(
            desc="Training", total=recipe.steps, initial=step, unit="step", disable=not is_main_process or None
        )
        self._summary_writer = None
        if is_main_process and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._summary_writer = SummaryWriter(str(directory.tensorboard), purge_step=step + 1)
        self._losses: list[np.ndarray] = []
        self._last_text_log_time, self._are_curves_current = -np.inf, False
        self.restart_clock()

    def restart_clock(self) -> None:
        """Exclude the time of saving, validation and labelling from `images_per_second`."""
        self._start_time = time.perf_counter()

    def update_progress(self, losses: np.ndarray) -> None:
        """Add `losses`, of shape `[steps, losses]`, to the running means that the progress bar shows."""
        self._losses.extend(losses)
        self.bar.set_postfix_str(self._format_metrics(self._compute_metrics()), refresh=False)

    def log_training(self, step: int) -> None:
        """Append a line to `metrics.jsonl` with the means since the previous line."""
        metrics = self._compute_metrics()
        self._write_line({"step": step, "lr": compute_learning_rate(self.recipe, step), **metrics})
        if self.bar.disable and time.monotonic() > self._last_text_log_time + _TEXT_LOG_INTERVAL_SECONDS:
            remaining_seconds = (self.recipe.steps - step) * self.recipe.batch_size / metrics["images_per_second"]
            log.info(
                "Step %d of %d: %s, %s left",
                step,
                self.recipe.steps,
                self._format_metrics(metrics),
                ProgressBar.format_interval(remaining_seconds),
            )
            self._last_text_log_time = time.monotonic()
        self._losses.clear()
        self.restart_clock()

    def log_validation(self, step: int, summary: dict[str, Any]) -> None:
        self._write_line({"step": step, "validation": summary})
        recalls = {f"AR@{max_detections}": bins["all"] for max_detections, bins in summary["ar"]["coco"].items()}
        self._write_scalars(step, recalls)
        text = ", ".join(f"{name} {100 * value:.1f}" for name, value in recalls.items())
        log.info("Step %d: %s (recall definition: coco)", step, text)

    def draw_curves(self) -> None:
        self.directory.verify_lock()
        try:
            if self.is_main_process and not self._are_curves_current:
                self.plot_curves(self.directory.read_metrics(), self.directory.curves_file)
                self._are_curves_current = True
        except RpnError as error:  # not fatal: on Windows, it occurs while a viewer has the file open
            log.warning("%s", error)

    def close(self) -> None:
        self.bar.close()
        if self._summary_writer:
            self._summary_writer.close()

    def _compute_metrics(self) -> dict[str, float]:
        speed = len(self._losses) * self.recipe.batch_size / (time.perf_counter() - self._start_time)
        return {**dict(zip(self.loss_names, np.mean(self._losses, axis=0).tolist())), "images_per_second": speed}

    def _format_metrics(self, metrics: dict[str, float]) -> str:
        losses = (f"{name.removeprefix('loss_')} {metrics[name]:.3f}" for name in self.loss_names)
        return f"{', '.join(losses)}, {metrics['images_per_second']:.3g} img/s"

    def _write_line(self, line: dict[str, Any]) -> None:
        if self.is_main_process:
            self.directory.append_metrics(line)
            self._are_curves_current = False
        self._write_scalars(line["step"], {name: value for name, value in line.items() if isinstance(value, float)})

    def _write_scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if self._summary_writer:
                self._summary_writer.add_scalar(name, value, step)
