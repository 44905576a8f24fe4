"""A dataset's annotations as flat arrays, which loader processes share without copying, and subsets of them.

Shapes: I images, N boxes, C categories.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Finding(NamedTuple):
    """One kind of error, exclusion or warning about the data."""

    kind: str  # a stable name, such as "box-without-area"
    message: str  # one sentence with the problem, its count, and the action taken
    total: int
    examples: tuple[str, ...]  # a few files and ids
    fatal: bool = False  # training rejects the data

    def format_line(self) -> str:
        return " ".join(f"{self.message} First: {self.examples[0]}".splitlines())


class SplitSummary(NamedTuple):
    name: str
    images: int
    boxes: int  # without crowds


@dataclass(frozen=True)
class Dataset:
    """Usable boxes only, grouped by image, and in the file's order within an image."""

    path: Path  # the file or directory that was opened; for a list of images, their common directory
    image_ids: np.ndarray  # [I] str: each id as text
    id_is_number: np.ndarray  # [I] bool: the file wrote this id as a number
    file_names: np.ndarray  # [I] str, as the file wrote them
    sizes: np.ndarray  # [I, 2] int64: width, height; zeros where neither the file nor a header declares them
    offsets: np.ndarray  # [I + 1] int64: image i has the boxes offsets[i] to offsets[i + 1]
    boxes: np.ndarray  # [N, 4] float64: x, y, width, height, unclipped
    areas: np.ndarray  # [N] float64: the file's `area`, else width x height
    crowd: np.ndarray  # [N] bool: a crowd region, or an object flagged as ignored
    categories: np.ndarray  # [N] int: an index into the two tuples below
    category_ids: tuple[int | str, ...]  # [C], ascending, and never empty
    category_names: tuple[str, ...]  # [C]
    dropped: int = 0  # unusable boxes
    findings: tuple[Finding, ...] = ()
    label_format: str = "coco"  # "none" for images alone
    split: str | None = None  # the requested one
    splits: tuple[str, ...] = ()  # all that the data has
    split_summaries: tuple[SplitSummary, ...] = ()  # filled only for `check`
    declarations: tuple[str, ...] = ()  # the YAML, split lists and class list that were followed
    category_frequencies: tuple[str, ...] = ()  # [C] LVIS's "r", "c" or "f"; empty where the file has none
    label_files: np.ndarray = field(default_factory=lambda: np.zeros(0, bytes))  # absolute paths, as bytes
    ids_replaced: bool = False  # the image ids of several COCO files conflicted
    usually_upright: bool | None = None  # whether EXIF applies by default; set only by a run's split files

    @property
    def labelled(self) -> bool:
        return self.label_format != "none"

    def __len__(self) -> int:
        return len(self.image_ids)

    def get_image_id(self, index: int) -> int | str:
        """The id, with its type in the annotation file."""
        text = str(self.image_ids[index])
        return int(text) if self.id_is_number[index] else text

    def describe_image(self, index: int) -> str:
        """The file name and id, for messages."""
        return f"{self.file_names[index]} (image {self.image_ids[index]})".lstrip()

    def sum_per_image(self, values: np.ndarray) -> np.ndarray:
        """[I]: the sum of a value or flag [N] over each image's boxes."""
        return np.diff(np.concatenate([[0], np.cumsum(values)])[self.offsets])

    def get_box_slice(self, index: int) -> slice:
        """The rows of image `index` in the per-box arrays."""
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))

    def get_image_indices(self) -> np.ndarray:
        """[N]: the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))


def select_images(dataset: Dataset, indices: Sequence[int] | np.ndarray) -> Dataset:
    """The images at `indices`, in that order. `dropped` and `findings` still describe the full dataset."""
    selected = np.asarray(indices, np.int64)
    counts = np.diff(dataset.offsets)[selected]
    offsets = np.concatenate([[0], np.cumsum(counts)])
    rows = np.repeat(dataset.offsets[:-1][selected] - offsets[:-1], counts) + np.arange(offsets[-1])
    return replace(
        _select_box_rows(dataset, rows, offsets),
        image_ids=dataset.image_ids[selected],
        id_is_number=dataset.id_is_number[selected],
        file_names=dataset.file_names[selected],
        sizes=dataset.sizes[selected],
    )


def keep_boxes(dataset: Dataset, keep: np.ndarray) -> Dataset:
    """All images, with only the boxes where `keep` [N] is true."""
    rows = np.flatnonzero(keep)
    return _select_box_rows(dataset, rows, np.searchsorted(rows, dataset.offsets))


def _select_box_rows(dataset: Dataset, rows: np.ndarray, offsets: np.ndarray) -> Dataset:
    return replace(
        dataset,
        offsets=offsets.astype(np.int64),
        boxes=dataset.boxes[rows],
        areas=dataset.areas[rows],
        crowd=dataset.crowd[rows],
        categories=dataset.categories[rows],
    )


def compute_fingerprint(dataset: Dataset) -> str:
    """A hash of the ids, sizes, boxes and crowd flags. It excludes paths, so moving the data keeps it."""
    digest = hashlib.sha256(json.dumps(dataset.image_ids.tolist()).encode())
    for array in (dataset.sizes, dataset.offsets, dataset.boxes, dataset.crowd):
        digest.update(array.astype("<f8").tobytes())
    return digest.hexdigest()
