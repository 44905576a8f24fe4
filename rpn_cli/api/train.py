"""`rpn_cli.train`"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta

from rpn_cli.api.options import (
    Count,
    CountOrZero,
    PathLike,
    parse_optional_path,
    parse_path,
    split_keywords,
    validate_argument,
)
from rpn_cli.errors import RpnError
from rpn_cli.evaluation.summary import Groups
from rpn_cli.report.plots import plot_curves
from rpn_cli.report.visualization import draw_batch
from rpn_cli.training.data_loader import Example
from rpn_cli.training.job import Job
from rpn_cli.training.train import RunVisualizers, TrainingResult, run_job

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Run(TrainingResult):
    """The result of `train`. As an `os.PathLike`, it is the run directory, so it can be passed as a model."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def train(
    data: PathLike,
    *,
    out: PathLike,
    val: PathLike | None = None,
    val_images: PathLike | None = None,
    val_split: str | None = None,
    val_fraction: float | None = None,
    group: Groups = (),
    seen: str | Sequence[str] = (),
    recipe: PathLike | None = None,
    init_from: PathLike | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    max_time: float | str | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    accumulate: int | None = None,
    compile: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Run:
    """`rpn train`. Other keywords are the data's options, like `categories`, and the recipe's settings, like `size`.

    A signal, or `max_time` in seconds or as "3.5h", ends the run early with a checkpoint. It is then not `finished`.
    """
    data_options, settings = split_keywords(keywords, settings)
    job = Job(
        parse_path("data", data),
        parse_path("out", out),
        recipe if isinstance(recipe, str) else parse_optional_path("recipe", recipe),
        settings,
        data_options,
        init_from=init_from if isinstance(init_from, str) else parse_optional_path("init_from", init_from),
        val=parse_optional_path("val", val),
        val_images=parse_optional_path("val_images", val_images),
        val_split=val_split,
        val_fraction=validate_argument("val_fraction", val_fraction, Annotated[float, Meta(gt=0, lt=1)]),
        groups=group,
        seen=seen,
        resume=resume,
        checkpoint_every=validate_argument("checkpoint_every", checkpoint_every, Count),
        max_time=validate_argument("max_time", _parse_duration(max_time), Annotated[float, Meta(gt=0)]),
        device=device,
        workers=validate_argument("workers", workers, CountOrZero),
        accumulate=validate_argument("accumulate", accumulate, Count),
        compile=compile,
    )
    return Run(**vars(run_job(job, RunVisualizers(plot_curves, _draw_batch))), path=job.out)


def _parse_duration(duration: float | str | None) -> float | None:
    if not isinstance(duration, str):
        return duration
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smhd])", duration)):
        raise RpnError(f"`max_time` is a number and a unit, like 90s, 45m, 3.5h or 2d, not {duration!r}.")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _draw_batch(examples: Sequence[Example], padded: tuple[int, int], path: Path) -> None:
    draw_batch([(example.window.numpy(), example.image_targets, example.targets) for example in examples], padded, path)
