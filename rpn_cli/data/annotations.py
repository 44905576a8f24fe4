"""The values that pass between the steps of reading a dataset."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rpn_cli.data.dataset import Dataset, select_images
from rpn_cli.data.findings import Findings
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.locate import ImageMatches
from rpn_cli.data.paths import get_stem

DEFAULT_CATEGORY = "object"
MAX_ID_DIGITS = 15  # exact in every JSON parser


@dataclass(slots=True)
class ImageRecord:
    name: str  # relative to the dataset's directory, if it is in it
    files: tuple[str, ...]  # absolute: none if the image is missing, and several if it is ambiguous
    label_file: str | None  # absolute
    splits: tuple[str, ...] = ()
    id: int | str = ""
    is_labelled: bool = True  # true without a `label_file` means background
    annotation: Any = None  # the image's element of a COCO, CVAT or Label Studio file
    excluded_label_file: str | None = None  # a prediction, or in another format: the image is not background
    was_background: bool = False  # `is_labelled` before `excluded_label_file` cleared it


def assign_ids(records: Sequence[ImageRecord], stems: Sequence[str] = (), *, strip_zeros: bool = False) -> None:
    """An id is the image's stem if that is unique, else its name. Ids are integers if all stems are."""
    stems = stems or [get_stem(record.name) for record in records]
    are_digits = all(stem.isascii() and stem.isdigit() and len(stem) <= MAX_ID_DIGITS for stem in stems)
    are_integers = are_digits and (strip_zeros or all(stem == str(int(stem)) for stem in stems))
    ids: Sequence[int | str] = [int(stem) for stem in stems] if are_integers else stems
    counts = Counter(ids)
    for record, image_id in zip(records, ids):
        record.id = image_id if counts[image_id] == 1 else record.name


class MissingImage(NamedTuple):
    reference: str  # the YOLO label file, or the line of a split list
    splits: tuple[str, ...]


@dataclass
class ResolvedDataset:
    """The label files, images and splits that were selected. No box has been parsed."""

    path: Path  # as the user passed it
    label_format: str
    image_directory: str  # where images are searched
    findings: Findings = field(default_factory=Findings)
    records: list[ImageRecord] = field(default_factory=list)  # for COCO, only if they override `coco_files`
    coco_files: dict[str, str] = field(default_factory=dict)  # absolute path: split, or ""
    declarations: list[str] = field(default_factory=list)  # the files that were followed
    class_names: dict[int, str] = field(default_factory=dict)
    keypoint_value_count: int = 0
    missing_splits: dict[str, str] = field(default_factory=dict)  # declared: the error message
    unlabelled_splits: dict[str, str] = field(default_factory=dict)  # likewise
    missing_images: list[MissingImage] = field(default_factory=list)
    unlisted_images: Callable[[], list[str]] = list  # absolute: candidates that the labels may not list
    images_option: Path | None = None

    def list_splits(self, include_unlabelled: bool = False) -> list[str]:
        """A declared split that cannot be read is listed, so that no other split replaces it.

        Only a missing test split beside a validation split is not: Roboflow always declares one.
        """
        splits = {name for item in self.records if item.is_labelled or include_unlabelled for name in item.splits}
        splits |= {*filter(None, () if self.records else self.coco_files.values()), *self.unlabelled_splits}
        has_val = "val" in map(get_split_role, [*splits, *self.missing_splits])
        splits |= {
            name for name in self.missing_splits if include_unlabelled or not has_val or get_split_role(name) != "test"
        }
        return sorted(splits)


@dataclass(frozen=True)
class ReadRequest:
    splits: Sequence[str] = ()  # empty selects all of the data
    limit: int | None = None
    box_format: str | None = None
    crowds: str | None = None
    unlabelled: str | None = None
    skip_missing: bool = False
    needs_labels: bool = True  # false also selects the unlabelled images
    is_check: bool = False  # parse every segmentation, which is slow
    is_legacy: bool = False  # see `load_legacy_dataset`

    def includes(self, splits: tuple[str, ...]) -> bool:
        return not self.splits or any(split in self.splits for split in splits)


@dataclass(frozen=True)
class Annotations:
    """`dataset` has the declared sizes and the files' raw box values, including the invalid boxes."""

    dataset: Dataset
    describe_box: Callable[[int], str]  # the file and position, for messages
    locate_images: Callable[[Findings], ImageMatches]  # deferred: scoring a proposal file needs no images
    image_splits: Sequence[tuple[str, ...]]  # [I]
    box_format: str = "xywh"
    is_format_assumed: bool = False  # the label format specifies it, but some tools write another
    rotations: np.ndarray | None = None  # [N]: degrees about the box's centre
    outlines: np.ndarray | None = None  # [N, 4]: the xywh bounding box of the segmentation, or NaN

    def select_images(self, indices: np.ndarray) -> "Annotations":
        """`indices` must be ascending."""
        rows = np.flatnonzero(np.isin(self.dataset.get_image_indices(), indices))

        def locate_images(findings: Findings) -> ImageMatches:
            located = self.locate_images(findings)
            return [located[index] for index in indices.tolist()]

        return replace(
            self,
            dataset=select_images(self.dataset, indices),
            describe_box=lambda row: self.describe_box(rows[row]),
            locate_images=locate_images,
            image_splits=[self.image_splits[index] for index in indices.tolist()],
            rotations=None if self.rotations is None else self.rotations[rows],
            outlines=None if self.outlines is None else self.outlines[rows],
        )
