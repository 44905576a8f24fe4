"""Plots of training and of recall."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.average_precision import RECALL_POINTS
from rpn_cli.evaluation.evaluator import AREAS, IOU_THRESHOLDS, RecallEvaluator
from rpn_cli.evaluation.summary import REPORTED_IOUS
from rpn_cli.files import MARKER, atomic_write
from rpn_cli.outputs import write_with_checksum
from rpn_cli.report.tables import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def plot_curves(metrics: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Losses, learning rate and, where the run has any, validation recall, from the lines of `metrics.jsonl`."""
    training = [line for line in metrics if "lr" in line]
    recalls = {line["step"]: line["validation"]["ar"]["coco"] for line in metrics if "validation" in line}
    steps = [line["step"] for line in training]
    figure, (loss_axes, lr_axes, *recall_axes) = _create_subplots(3 if recalls else 2)
    for name in (key for key in training[0] if key.startswith("loss_")) if training else ():
        loss_axes.plot(steps, [line[name] for line in training], label=name)
    loss_axes.set(title="Losses", xlabel="Step", ylim=(0, None))
    lr_axes.plot(steps, [line["lr"] for line in training], label="lr")
    lr_axes.set(title="Learning rate", xlabel="Step", yscale="log")
    for axes in recall_axes:
        for max_detections in next(iter(recalls.values())):
            axes.plot(
                list(recalls),
                [100 * ar[max_detections]["all"] for ar in recalls.values()],
                "o-",
                label=f"AR@{max_detections}",
            )
        axes.set(title="Validation AR (coco definition), %", xlabel="Step", xlim=(0, None), ylim=(0, None))
    _save_figure(figure, path, "training")


def plot_recall(dataset: Dataset, evaluators: Mapping[str, RecallEvaluator], path: Path) -> None:
    """Plot `coco` recall against `max_detections` and IoU, and any optional metrics. `evaluators` is keyed by source.

    Several sources have one curve each. A single source has one for each object size, `max_detections` or IoU.
    """
    first = next(iter(evaluators.values()))
    plot_functions = [_plot_recall_by_max_detections, _plot_recall_by_iou]
    if first.ranking:
        plot_functions.append(partial(_plot_precision_recall, dataset))
    if first.unseen:
        plot_functions.append(_plot_unseen_recall)
    figure, all_axes = _create_subplots(len(plot_functions))
    for plot, axes in zip(plot_functions, all_axes):
        for source, evaluator in evaluators.items():
            plot(axes, evaluator, source if len(evaluators) > 1 else None)
        axes.set_ylim(bottom=0)
    _save_figure(figure, path, "recall")


def _plot_recall_by_max_detections(axes: Any, evaluator: RecallEvaluator, source: str | None) -> None:
    counts = _get_log_spaced_counts(evaluator.detection_limits[-1])
    for index, area in enumerate(["all"] if source else AREAS):
        recalls = [evaluator.compute_average_recall("coco", count, area) for count in counts]
        if None not in recalls:
            axes.plot(counts, 100 * np.array(recalls), label=source or area, color=None if source else f"C{index}")
    _format_count_axis(axes, "Average recall (coco definition), %")


def _plot_recall_by_iou(axes: Any, evaluator: RecallEvaluator, source: str | None) -> None:
    for max_detections in evaluator.detection_limits[-1:] if source else evaluator.detection_limits:
        if (recall := evaluator.compute_recall("coco", max_detections)) is not None:
            axes.plot(IOU_THRESHOLDS, 100 * recall, "o-", label=source or f"top {max_detections}")
    title = (
        f"Recall (coco definition), top {evaluator.detection_limits[-1]}, %"
        if source
        else "Recall (coco definition), %"
    )
    axes.set(title=title, xlabel="IoU threshold", ylim=(0, 102))


def _plot_precision_recall(dataset: Dataset, axes: Any, evaluator: RecallEvaluator, source: str | None) -> None:
    precision = evaluator.compute_precision(dataset, evaluator.detection_limits[-1])
    for iou in ["0.5"] if source else REPORTED_IOUS:
        axes.plot(100 * RECALL_POINTS, 100 * precision[REPORTED_IOUS[iou]], label=source or f"IoU {iou}")
    if not source and evaluator.top_proposals and (best := evaluator.search_best_f1(dataset).best):
        label = f"best F1, after NMS at {best.nms}" if best.nms else "best F1"
        axes.plot(100 * best.recall, 100 * best.precision, "ko", label=label)
    title = "Precision at IoU 0.5, %" if source else "Precision, %"
    axes.set(title=title, xlabel="Recall, %", xlim=(0, 102), ylim=(0, 102))


def _plot_unseen_recall(axes: Any, evaluator: RecallEvaluator, source: str | None) -> None:
    assert evaluator.unseen
    counts = _get_log_spaced_counts(unseen.MAX_PROPOSALS)
    axes.plot(counts, 100 * np.array([*map(evaluator.unseen.compute_average_recall, counts)]), label=source or "unseen")
    _format_count_axis(axes, "Average recall of unseen objects, %")


def _get_log_spaced_counts(max_count: int) -> list[int]:
    return np.unique(np.geomspace(1, max_count, 19).round().astype(int)).tolist()


def _format_count_axis(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="Proposals per image", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")


def _create_subplots(count: int) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    figure = Figure((4.6 * count, 3.6), dpi=110, layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def _save_figure(figure: "Figure", path: Path, kind: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        _add_legend(axes)
    with (write_with_checksum if kind == "recall" else atomic_write)(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), metadata={"Creator": f"{MARKER} ({kind})"})


def _add_legend(axes: Any) -> None:
    """Show the labels literally. By default, matplotlib hides one that starts with `_`, and parses `$` as math."""
    if lines := list(axes.lines):
        legend = axes.legend(lines, ["?"] * len(lines), fontsize="small")
        legend.set_in_layout(False)  # a long name must not squeeze the panel
        for line, text in zip(lines, legend.get_texts()):
            text.set(text=escape_control_characters(line.get_label()), parse_math=False, usetex=False)
