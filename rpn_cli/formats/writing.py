"""Selecting a format, and writing proposals in it."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write
from rpn_cli.formats import FORMATS
from rpn_cli.formats.base import GROUND_TRUTH_SCORE, DirectoryFormat, ExportImages, FileFormat
from rpn_cli.outputs import Inputs, check_output, write_label_files, write_with_checksum
from rpn_cli.proposals import Proposals, concatenate_proposals


def get_format(name: str) -> FileFormat | DirectoryFormat:
    return import_module(f"{__package__}.{name.replace('-', '_')}").FORMAT


def select_format(path: Path, name: str | None) -> str:
    """Validate the format `name`, or infer it from the suffix of `path`."""
    implied = (key for key in FORMATS if getattr(get_format(key), "suffix", None) == path.suffix.lower())
    selected = name or next(implied, "")
    if selected not in FORMATS:
        error = f"There is no format {name!r}" if name else f"The suffix of {path.name} does not imply a format"
        raise RpnError(f"{error}. Give `format` as one of: {', '.join(FORMATS)}.")
    return selected


def prepend_ground_truth(dataset: Dataset, index: int, proposals: Proposals) -> Proposals:
    """Insert the non-crowd boxes of image `index` before `proposals`."""
    rows = dataset.get_box_slice(index)
    boxes = dataset.boxes[rows][~dataset.crowd[rows]]
    return concatenate_proposals([Proposals(boxes, np.full(len(boxes), GROUND_TRUTH_SCORE)), proposals])


def write_proposals(
    path: Path,
    format_name: str,
    dataset: Dataset,
    image_paths: Sequence[Path],
    proposals: Iterable[Proposals],
    *,
    orientations: Mapping[int, int] | None = None,
    inputs: Inputs = (),
    overwrite: bool = False,
) -> None:
    """Stream one `Proposals` per image, in the dataset's order, to `path`. Validates before it consumes the first.

    `orientations` is as in `ExportImages`. The dataset, its images and the other `inputs` are never replaced.
    """
    spec = get_format(select_format(path, format_name))
    images = ExportImages(dataset, image_paths, orientations or {})
    inputs = chain([dataset.path], image_paths, inputs)
    indexed = zip(range(len(dataset)), proposals, strict=True)
    if isinstance(spec, DirectoryFormat):
        contents = (spec.encode(images, index, image) for index, image in indexed)
        write_label_files(path, dict(zip(spec.get_file_names(images, path), image_paths)), contents, inputs)
    else:
        check_output(path, inputs=inputs, overwrite=overwrite)
        with (write_with_checksum if spec.needs_checksum else atomic_write)(path) as file:
            spec.write(file, images, (image for _, image in indexed))
