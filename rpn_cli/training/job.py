"""The configuration of a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rpn_cli.data.options import DataOptions
from rpn_cli.evaluation.summary import Groups


@dataclass(frozen=True)
class Job:
    """The arguments of `rpn_cli.train`."""

    data: Path
    out: Path
    recipe: str | Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    data_options: DataOptions = field(default_factory=DataOptions)
    init_from: str | Path | None = None
    val: Path | None = None
    val_images: Path | None = None
    val_split: str | None = None
    val_fraction: float | None = None
    groups: Groups = ()
    seen: str | Sequence[str] = ()
    resume: bool = False
    checkpoint_every: int | None = None
    max_time: float | None = None  # seconds
    device: str | torch.device = "auto"
    workers: int | None = None
    accumulate: int | None = None
    compile: bool | None = None
