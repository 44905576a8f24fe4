"""YOLO text files, one per image.

A row is class, centre x, centre y, width and height, normalised to the upright image.
Saved predictions may append a confidence, a track id, or both.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.paths import get_basename, get_directory, get_relative_path, normalize_name, read_text, walk_directory
from rpn_cli.files import resolve_path
from rpn_cli.formats.base import (
    BoxConvention,
    DirectoryFormat,
    ExportImages,
    InvalidFileError,
    ProposalFile,
    RawProposals,
    validate_unique_keys,
)
from rpn_cli.formats.image_matching import get_file_stem
from rpn_cli.geometry.boxes import clip_boxes, get_centres, get_wh, xywh_to_xyxy
from rpn_cli.outputs import read_source_images
from rpn_cli.proposals import Proposals

log = logging.getLogger(__name__)

_ROW_TEMPLATE = b"0 %.8f %.8f %.8f %.8f\n"


def get_file_names(images: ExportImages, directory: Path) -> list[str]:
    """Use Ultralytics' label paths if all are in `directory`, else mirror the images' subdirectories."""
    directory = Path(os.path.realpath(directory))
    label_paths = [_get_label_path(path) for path in images.paths]
    real_parents = {parent: Path(os.path.realpath(parent)) for parent in {path.parent for path in label_paths}}
    if not all(parent.is_relative_to(directory) for parent in real_parents.values()):
        real_parents, directory = {parent: parent for parent in real_parents}, Path(os.path.commonpath(real_parents))
    names = [(real_parents[path.parent].relative_to(directory) / path.name).as_posix() for path in label_paths]
    validate_unique_keys(names, images.paths, "YOLO names a label file after its image, without the suffix")
    return names


def _get_label_path(image: Path) -> Path:
    before, separator, after = str(image.absolute()).rpartition(f"{os.sep}images{os.sep}")
    return Path(f"{before}{os.sep}labels{os.sep}{after}" if separator else after).with_suffix(".txt")


def encode_rows(images: ExportImages, index: int, proposals: Proposals) -> bytes:
    """Rows are sorted by descending score. They omit the score, since Ultralytics rejects labels with six columns."""
    (boxes, _), size = images.transpose_upright(index, proposals)
    xyxy = clip_boxes(xywh_to_xyxy(boxes), np.array(size)) / np.tile(size, 2)
    rows = np.hstack([get_centres(xyxy), get_wh(xyxy)])
    rows = rows[(rows[:, 2:] > 0).all(axis=1)]
    return _ROW_TEMPLATE * len(rows) % tuple(rows.ravel().tolist())


def read_directory(directory: Path, dataset: Dataset) -> ProposalFile:
    """Parse only the files that are named after an image of `dataset`. The others become empty entries."""
    stems = {normalize_name(get_file_stem(name)) for name in dataset.file_names.tolist()}
    stems.update(map(normalize_name, dataset.image_ids.tolist()))
    root, tables = directory.as_posix(), {}
    for parent, basenames in walk_directory(root):
        for basename in sorted(name for name in basenames if name.lower().endswith(".txt")):
            name = get_relative_path(f"{parent}/{basename}", root)
            if normalize_name(basename[:-4]) in stems:
                tables[name] = _parse_rows(read_text(f"{parent}/{basename}"), name)
            elif basename != "classes.txt":
                tables[name] = np.zeros((0, 6))
    if not tables:
        raise InvalidFileError("it is a directory without YOLO .txt files")
    has_scores = _detect_score_column({name: table[:, 5] for name, table in tables.items() if len(table)})
    if has_scores:
        _validate_column_order(np.vstack(list(tables.values())))
    else:
        log.warning(f"The rows in {directory} have no confidence, so they are ranked in file order, first row first.")
    image_names = _infer_image_names(directory, tables, dataset)
    entries = [
        RawProposals(table[:, 1:5], table[:, 5] if has_scores else None, get_file_stem(name), image_names[name])
        for name, table in tables.items()
    ]
    return ProposalFile(entries, BoxConvention("centres", "normalised"))


def _infer_image_names(directory: Path, names: Iterable[str], dataset: Dataset) -> dict[str, str]:
    """Qualify each file name in `names` with its image's directory, which identifies the split.

    A manifest records that directory, and it applies to the unlisted files beside the listed ones too. Without a
    manifest, the split may be in the name of `directory` itself.
    """
    dataset_root = resolve_path(dataset.path if dataset.path.is_dir() else dataset.path.parent)
    groups, image_names = defaultdict(list), {}
    for name in names:
        groups[get_directory(name)].append(name)
    prefix, sources = _get_split_prefix(Path(os.path.normpath(directory.absolute()))), {}
    for subdirectory, group in groups.items():
        parent = resolve_path(directory / subdirectory)
        paths = {name: parent / get_basename(name) for name in group}
        if not any(path in sources for path in paths.values()):
            sources = read_source_images(parent)
        listed = {name: sources[path].parent for name, path in paths.items() if path in sources}
        # Directories above both the dataset and the images say nothing about the split.
        relative = {
            path: Path(os.path.relpath(path, dataset_root) if path.anchor == dataset_root.anchor else path).as_posix()
            for path in set(listed.values())
        }
        common = next(iter(relative)) if len(relative) == 1 else None
        for name in group:
            image_directory = listed.get(name, common)
            image_names[name] = (
                f"{relative[image_directory]}/{get_basename(name)}" if image_directory else prefix + name
            )
    return image_names


def _get_split_prefix(directory: Path) -> str:
    """Return "train/" for `train` or `train/labels`. Ultralytics' `detect/val/labels` names a command, not a split."""
    if directory.name == "labels" and directory.parent.parent.name != "detect":
        directory = directory.parent
    return f"{directory.name}/" if get_split_role(directory.name) else ""


def _parse_rows(text: str, name: str) -> np.ndarray:
    """[N, 6]: the class is ignored and may be a name, and the last column is NaN where a row has only five."""
    rows = []
    for line_number, line in enumerate(text.replace(",", ".").splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            if len(fields) not in (5, 6, 7) or (len(fields) == 7 and not float(fields[6]).is_integer()):
                raise ValueError
            rows.append((0, *map(float, [*fields, "nan"][1:6])))
        except ValueError:
            raise InvalidFileError(
                f"line {line_number} of {name} is not: class, centre x, centre y, width, height, and optionally a "
                "confidence and a track id, separated by spaces"
            ) from None
    return np.array(rows, np.float64).reshape(-1, 6)


def _detect_score_column(columns: dict[str, np.ndarray]) -> bool:
    """Whether the sixth columns, by file name, are confidences. Integers, some above 1, are track ids."""
    values = np.concatenate([np.zeros(0), *columns.values()])
    present = values[~np.isnan(values)]
    is_track_id = (present > 1).any() and not (present % 1).any()
    if is_track_id or (len(values) and not len(present)):
        return False
    for name, column in columns.items():
        if np.isnan(column).any():
            raise InvalidFileError(f"{name} has a row without a confidence, and other rows have one")
    return True


def _validate_column_order(table: np.ndarray) -> None:
    """Raise if many boxes cross the image border, and none would if the second column were the confidence."""
    as_read, shifted = (
        (np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 > 0.52).any(axis=1) for boxes in (table[:, 1:5], table[:, 2:6])
    )
    if as_read.sum() > max(2, len(table) / 5) and not shifted.any():
        raise InvalidFileError("its boxes fit their images only if the second column is the confidence; put that last")


FORMAT = DirectoryFormat(get_file_names, encode_rows, applies_exif=True)
