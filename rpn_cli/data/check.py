"""Collect all findings of a dataset, including those that require decoding every image."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Unpack

import numpy as np

from rpn_cli.data.dataset import Dataset, Finding
from rpn_cli.data.findings import Findings
from rpn_cli.data.images import ImageFiles, UnreadableImage
from rpn_cli.data.load import build_no_boxes_finding, inspect_dataset
from rpn_cli.data.options import ReadingOptions
from rpn_cli.data.resolve import Data
from rpn_cli.data.value_range import ValueRange
from rpn_cli.progress import ProgressBar

MAX_DEFAULT_WORKERS = 16
IMAGES_PER_TASK = 8
MIN_THREADED_PIXELS = 128**2  # pixels; below it, threads only contend for the GIL


@dataclass(frozen=True)
class CheckResult:
    dataset: Dataset  # an image that could not be opened has its declared size, or zeros
    findings: tuple[Finding, ...]  # one of each kind, the fatal ones first
    value_range: ValueRange | None

    @property
    def ok(self) -> bool:
        """Whether training would accept the data."""
        return not any(finding.fatal for finding in self.findings)

    @property
    def counts(self) -> dict[str, int]:
        dataset = self.dataset
        return {
            "images": len(dataset),
            "boxes": int((~dataset.crowd).sum()),
            "crowd": int(dataset.crowd.sum()),
            "dropped": dataset.dropped,
            "empty_images": len(_find_empty_images(dataset)),
        }


def check_dataset(
    path: Data, images: Path | None = None, *, workers: int | None = None, **options: Unpack[ReadingOptions]
) -> CheckResult:
    """Raises only if `path` cannot be resolved or parsed. All other errors are returned as findings."""
    dataset, files = inspect_dataset(path, images, options, "check")
    findings = Findings(
        finding._replace(fatal=True) if finding.kind == "labels-not-read" else finding for finding in dataset.findings
    )
    value_range = files.estimate_value_range()
    message = "Found {images} truncated or corrupt after a valid header. Replace or remove such files."
    findings.add("image-damaged", message, _decode_all(files, value_range, workers), fatal=True)
    if value_range:
        message = f"Scaled {{images}} of 16 bits so that {value_range[0]} is black and {value_range[1]} is white."
        findings.add("image-16-bit", message, np.flatnonzero(files.is_high_bit_depth), dataset.describe_image)
    if dataset.labelled:
        if dataset.crowd.all():
            findings.append(build_no_boxes_finding(dataset))
        else:
            message = "Kept {images} without boxes, as background."
            findings.add("image-without-boxes", message, _find_empty_images(dataset), dataset.describe_image)
    return CheckResult(dataset, tuple(sorted(findings, key=lambda finding: not finding.fatal)), value_range)


def _find_empty_images(dataset: Dataset) -> np.ndarray:
    """The indices of the images without a non-crowd box."""
    return np.flatnonzero(dataset.sum_per_image(~dataset.crowd) == 0)


def _decode_all(files: ImageFiles, value_range: ValueRange | None, workers: int | None) -> list[str]:
    def find_error(index: int) -> str | None:
        try:
            files.read(index, value_range)
        except UnreadableImage as error:
            return str(error)
        return None

    indices = np.flatnonzero(files.paths != b"").tolist()
    cores = (os.cpu_count() or 1) if files.sizes.prod(axis=1).mean() > MIN_THREADED_PIXELS else 1
    threads = min(cores, MAX_DEFAULT_WORKERS) if workers is None else max(workers, 1)
    tasks = batched(indices, IMAGES_PER_TASK)
    # Threads are enough, since Pillow releases the GIL while it decodes.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        results = chain.from_iterable(pool.map(lambda task: list(map(find_error, task)), tasks))
        progress = ProgressBar(results, "Decoding", len(indices), leave=False, disable=None, unit="image")
        return [error for error in progress if error is not None]
