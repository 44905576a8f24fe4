"""The images and labels of an export, validated against the requirements of the format's consumer."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from rpn_cli.api.options import PathLike, parse_paths
from rpn_cli.data.categories import find_category_indices
from rpn_cli.data.dataset import Dataset, keep_boxes
from rpn_cli.data.findings import log_findings
from rpn_cli.data.headers import read_header
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.load import load_dataset, load_images, load_labels, require_labels
from rpn_cli.data.options import DataOptions
from rpn_cli.errors import RpnError
from rpn_cli.files import resolve_path
from rpn_cli.formats.base import DirectoryFormat, FileFormat
from rpn_cli.formats.writing import get_format
from rpn_cli.outputs import select_existing_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportData:
    dataset: Dataset
    files: ImageFiles
    paths: list[Path]  # these two as in `formats.base.ExportImages`
    orientations: dict[int, int]
    inputs: list[Path | str | bytes]  # the label files, declarations and category lists that no output may replace


def open_export_data(
    data: PathLike | Sequence[PathLike], options: DataOptions, format_name: str, categories: Sequence[str] | None
) -> ExportData:
    """`categories` are the model's if labelled boxes are to be added, and None otherwise."""
    data_paths, spec = parse_paths("data", data), get_format(format_name)
    needs_every_image = isinstance(spec, FileFormat) and spec.needs_every_image
    if categories is None:
        dataset, files = load_images(data_paths, unlisted=not needs_every_image, **options)
    else:
        dataset, files = load_dataset(data_paths, **options)
        require_labels(dataset)
        dataset = dataset if options.get("categories") else _select_categories(dataset, categories)
    log_findings(dataset)
    if needs_every_image and dataset.label_format == "coco":
        _validate_complete(dataset, data_paths, options, format_name)
    as_stored = np.flatnonzero(~files.applies_exif).tolist() if spec.applies_exif else []
    orientations = {
        index: value for index in as_stored if (value := read_header(files.get_path(index)).orientation) > 1
    }
    if isinstance(spec, FileFormat) and spec.ground_truth_setting and categories is not None:
        log.warning(f"{format_name} adds the labelled boxes itself, so turn off {spec.ground_truth_setting} there.")
    if isinstance(spec, FileFormat) and orientations:
        log.warning(
            f"{format_name} is read with EXIF applied, so the proposals refer to the upright images. The labels of "
            f"{len(orientations):,} images do not, such as {dataset.describe_image(min(orientations))}."
        )
    roots = [*filter(None, [options.get("images")]), *data_paths, *(path.parent for path in data_paths)]
    # A repeated export may find its own label files in the dataset. `write_label_files` protects all others.
    label_files = [] if isinstance(spec, DirectoryFormat) and categories is None else dataset.label_files.tolist()
    inputs: list[Path | str | bytes] = [
        dataset.path,
        *dataset.declarations,
        *label_files,
        *select_existing_files(options.get("categories")),
    ]
    return ExportData(dataset, files, _restore_links(files, roots), orientations, inputs)


def _select_categories(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """A category withheld from the model must not reach the second stage. An imported model has no `names`."""
    if not names:
        return dataset
    keep = np.isin(dataset.categories, find_category_indices(dataset, names))
    if not keep.any():
        raise RpnError(
            f"`add_ground_truth` adds the categories that the model was trained on, such as {names[0]!r}, and "
            f"{dataset.path} has no box of them. Name the ones to add with `categories`."
        )
    if excluded_count := np.count_nonzero(~keep & ~dataset.crowd):
        log.info(f"Excluded {excluded_count:,} labelled boxes of categories that the model was not trained on.")
    return keep_boxes(dataset, keep)


def _validate_complete(dataset: Dataset, data_paths: list[Path], options: DataOptions, format_name: str) -> None:
    rule = f"{format_name} needs exactly one entry for each image of its annotation file"
    if len(dataset.label_files) > 1:
        raise RpnError(f"{rule}, and {dataset.path} has several such files. Give one, or choose a `split`.")
    if any(finding.kind == "image-missing" for finding in dataset.findings):
        raise RpnError(f"{rule}, and `skip_missing=True` excludes some. Restore them, or remove their records.")
    if options.get("limit") == len(dataset):
        extended, _ = load_images(data_paths, unlisted=False, **(options | {"limit": len(dataset) + 1}))
        if len(extended) > len(dataset):
            raise RpnError(f"{rule}, and `limit` excludes some. Export them all, or choose another `format`.")
    if dataset.split and dataset.declarations:  # a split list may select a subset of one annotation file
        path = Path(os.fsdecode(dataset.label_files[0]))
        if len(load_labels(path)) > len(dataset):
            raise RpnError(f"{rule}, and `split` selects a subset of {path}. Omit it, or choose another `format`.")


def _restore_links(files: ImageFiles, roots: Sequence[Path]) -> list[Path]:
    """Spell the resolved image paths through the symbolic links in `roots`."""
    spellings: dict[str, str] = {}
    for root in dict.fromkeys(roots):
        spellings.setdefault(f"{resolve_path(root)}{os.sep}", f"{os.path.normpath(root.absolute())}{os.sep}")

    @cache
    def restore_directory(directory: str) -> Path:
        real = next((real for real in spellings if f"{directory}{os.sep}".startswith(real)), None)
        return Path(directory if real is None else spellings[real] + directory[len(real) :])

    split_paths = map(os.path.split, map(os.fsdecode, files.paths.tolist()))
    return [restore_directory(directory) / name for directory, name in split_paths]
