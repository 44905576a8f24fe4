"""Collecting findings about a dataset, raising on the fatal ones, and logging the others."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rpn_cli.data.dataset import Dataset, Finding
from rpn_cli.data.options import FORMAT_NAMES
from rpn_cli.errors import RpnError

log = logging.getLogger(__name__)

MAX_EXAMPLES = 5
# Unless fatal, these count files that were not read.
EXCLUSION_KINDS = {"image-unlabelled", "image-unlisted", "image-missing", "label-without-image", "labels-unlisted"}
EXCLUSION_KINDS |= {"labels-in-several-formats", "labels-for-other-tasks", "predictions-excluded", "split-absent"}
EXCLUSION_KINDS |= {"file-skipped", "file-generated", "file-derived", "image-label-excluded"}
INFO_KINDS = {"unlabelled-as-background", "labels-for-other-tasks", "file-generated", "file-derived"}  # not warnings


class Findings(list[Finding]):
    def add(
        self,
        kind: str,
        message: str,
        cases: Sequence[Any] | np.ndarray,
        describe: Callable[[Any], str] = str,
        *,
        fatal: bool = False,
    ) -> None:
        """Does nothing without `cases`. Their count replaces `{images}`, `{boxes}`, `{files}` or `{entries}`."""
        if not (total := len(cases)):
            return
        for singular, plural in ("image", "images"), ("box", "boxes"), ("file", "files"), ("entry", "entries"):
            message = message.replace(f"{{{plural}}}", f"{total:,} {singular if total == 1 else plural}")
        self.append(Finding(kind, message, total, tuple(map(describe, cases[:MAX_EXAMPLES])), fatal))


def raise_if_fatal(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.fatal:
            raise RpnError(finding.format_line())


def log_findings(dataset: Dataset) -> None:
    """Log what was read, and each finding."""
    name = dataset.path.name or dataset.path
    if dataset.labelled:
        declarations = ", ".join(Path(path).name for path in dataset.declarations)
        source = f"{FORMAT_NAMES[dataset.label_format]} labels"
        source += f", following {declarations}" if declarations else ""
        source += f", split {dataset.split!r}" if dataset.split else ""
        log.info(f"{name}: Read {source}: {len(dataset):,} images, {np.count_nonzero(~dataset.crowd):,} boxes.")
    for finding in dataset.findings:
        log.log(logging.INFO if finding.kind in INFO_KINDS else logging.WARNING, f"{name}: {finding.format_line()}")
