"""What the format modules share: the types that they read into and write from, and EXIF transposition."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, BinaryIO, NamedTuple, TypedDict

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.headers import EXIF_FLIPS, invert_orientation
from rpn_cli.errors import RpnError
from rpn_cli.geometry.boxes import TO_XYWH, xywh_to_xyxy
from rpn_cli.proposals import Proposals

GROUND_TRUTH_SCORE = 2  # of boxes from `add_ground_truth`; above any model's score, so they sort first

Size = tuple[float, float]  # width, height


class InvalidFileError(Exception):
    """The message is a clause that follows the file's name."""


class RawProposals(NamedTuple):
    """One image's proposals as stored: unvalidated, in the file's order and box convention."""

    boxes: Any  # expected shape [N, 4]
    scores: Any  # expected shape [N], or None if the order is the rank
    image_id: str | None = None
    file_name: str | None = None
    size: Size | None = None  # of the image that the boxes refer to
    orientation: int = 1  # the EXIF orientation that rpn applied to the boxes and that the labels ignored

    @property
    def name(self) -> str:
        return self.file_name or str(self.image_id)

    def sort_by_score(self) -> tuple[np.ndarray, np.ndarray]:
        """Validate, and return float64 boxes [N, 4] and descending scores [N]. The sort is stable."""
        prefix = f"image {self.name} has"
        try:
            boxes = np.asarray(self.boxes, np.float64)
            scores = np.linspace(1, 0, len(boxes)) if self.scores is None else np.asarray(self.scores, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InvalidFileError(f"{prefix} boxes or scores that are not arrays of numbers") from None
        if not boxes.size:
            boxes = boxes.reshape(0, 4)
        if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
            raise InvalidFileError(f"{prefix} the shapes {boxes.shape} and {scores.shape}, not (N, 4) and (N,)")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise InvalidFileError(f"{prefix} a box or a score that is not finite")
        if (scores[:-1] >= scores[1:]).all():
            return boxes, scores
        order = np.argsort(-scores, kind="stable")
        return boxes.take(order, axis=0), scores[order]


class BoxConvention(NamedTuple):
    box_format: str  # a key of `TO_XYWH`
    scale: str | None = None  # a `proposal_scale`; None for `RawProposals.size`, else the labels' pixels


class ProposalOptions(TypedDict, total=False):
    """The options that declare a proposal file's conventions."""

    proposal_format: str | None  # a key of `TO_XYWH`
    proposal_scale: str | float | None  # see `format_check.parse_scale`
    proposal_ids: str | None  # a key of `image_matching.MATCHERS`


class ProposalFile(NamedTuple):
    entries: list[RawProposals]
    convention: BoxConvention


@dataclass(frozen=True)
class ExportImages:
    """The images that proposals are written for."""

    dataset: Dataset
    paths: Sequence[Path]  # as the user spelled them, with links unresolved
    orientations: Mapping[int, int] = field(default_factory=dict)  # image index -> EXIF orientation the labels ignore

    @property
    def has_declared_ids(self) -> bool:
        """Only a COCO file declares image ids. Other datasets are numbered when read."""
        return self.dataset.label_format == "coco" and self.dataset.path.is_file()

    def transpose_upright(self, index: int, proposals: Proposals) -> tuple[Proposals, Size]:
        """Transpose an image's proposals and size from the labels' frame to the EXIF-upright frame."""
        size = tuple(self.dataset.sizes[index].tolist())
        boxes, size = transpose_boxes(proposals.boxes, size, self.orientations.get(index, 1))
        return replace(proposals, boxes=boxes), size

    def get_exif_note(self, index: int) -> dict[str, list[int]]:
        """The field from which `apply_exif_note` recovers the labels' frame: orientation, stored width and height."""
        if index not in self.orientations:
            return {}
        return {"exif_turn": [self.orientations[index], *self.dataset.sizes[index].tolist()]}


@dataclass(frozen=True)
class FileFormat:
    write: Callable[[BinaryIO, ExportImages, Iterable[Proposals]], None]  # validates before it consumes proposals
    suffix: str | None = None  # that implies the format
    needs_checksum: bool = False  # outputs.py has no byte signature for it
    applies_exif: bool = False  # its consumer does, so `ExportImages.orientations` is filled
    needs_every_image: bool = False  # its consumer rejects a file for a subset of the annotations
    ground_truth_setting: str | None = None  # by which its consumer adds the labelled boxes itself


@dataclass(frozen=True)
class DirectoryFormat:
    """One file per image."""

    get_file_names: Callable[[ExportImages, Path], list[str]]  # relative to the output directory
    encode: Callable[[ExportImages, int, Proposals], bytes]
    applies_exif: bool = False


def transpose_boxes(boxes: np.ndarray, size: Size, orientation: int) -> tuple[np.ndarray, Size]:
    """Apply an EXIF `orientation` to xywh `boxes` [N, 4] and to their image's `size`."""
    if orientation == 1:
        return boxes, size
    if orientation >= 5:
        boxes, size = boxes[:, [1, 0, 3, 2]], (size[1], size[0])
    xy, wh = boxes[:, :2], boxes[:, 2:]
    return np.hstack([np.where(EXIF_FLIPS[orientation], size - xy - wh, xy), wh]), size


def apply_exif_note(entry: RawProposals, note: Any) -> RawProposals:
    match note:
        case None:
            return entry
        case [int(orientation), int(width), int(height)] if orientation in EXIF_FLIPS:
            size = (height, width) if orientation >= 5 else (width, height)
            return entry._replace(orientation=orientation, size=size)
    raise InvalidFileError(f"the `exif_turn` of image {entry.name} is corrupt")


def undo_exif_transpose(entry: RawProposals, box_format: str, label_size: Size) -> RawProposals:
    """Return to the labels' frame, unless `label_size` shows that the labels are upright by now."""
    assert entry.size
    if entry.orientation >= 5 and (entry.size[0] - entry.size[1]) * (label_size[0] - label_size[1]) > 0:
        return entry
    boxes, scores = entry.sort_by_score()
    boxes, size = transpose_boxes(TO_XYWH[box_format](boxes), entry.size, invert_orientation(entry.orientation))
    boxes = boxes if box_format == "xywh" else xywh_to_xyxy(boxes)
    return entry._replace(boxes=boxes, scores=scores, size=size, orientation=1)


def zip_entries(boxes: Sequence[Any], scores: Sequence[Any], ids: Iterable[object], names: Any) -> list[RawProposals]:
    """Combine parallel lists with one item per image. `names` may be None."""
    keys = list(map(str, ids))
    names = [None] * len(keys) if names is None else list(map(str, names))
    for kind, column in ("sets of boxes", boxes), ("sets of scores", scores), ("file names", names):
        if len(column) != len(keys):
            raise InvalidFileError(f"it has {len(keys):,} image ids for {len(column):,} {kind}")
    if len(set(keys)) != len(keys):
        raise InvalidFileError(f"it lists image {Counter(keys).most_common(1)[0][0]} more than once")
    return list(map(RawProposals, boxes, scores, keys, names))


def convert_to_float32(proposals: Proposals) -> tuple[np.ndarray, np.ndarray]:
    """xyxy boxes and scores, as the binary formats store them."""
    return xywh_to_xyxy(proposals.boxes).astype("<f4", order="C"), proposals.scores.astype("<f4")


def create_spool(file: BinaryIO) -> IO[bytes]:
    """Create a temporary file on the disk of `file`, since the default temporary directory may be in memory."""
    return TemporaryFile(dir=Path(file.name).parent if isinstance(file.name, str) else None)


def validate_unique_keys(keys: Iterable[str], images: Iterable[object], rule: str) -> None:
    """Raise if a consumer that identifies images by `keys` would confuse two of them."""
    images_by_key: dict[str, object] = {}
    for key, image in zip(keys, images):
        if key in images_by_key:
            raise RpnError(
                f"{rule}, and both {images_by_key[key]} and {image} are {key!r}. "
                "Rename one, or choose another `format`."
            )
        images_by_key[key] = image
