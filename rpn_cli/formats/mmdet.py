"""MMDetection's proposal pickles: version 3's dict keyed by `directory/file name`, and version 2's list."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.formats.base import (
    BoxConvention,
    ExportImages,
    FileFormat,
    InvalidFileError,
    ProposalFile,
    RawProposals,
    apply_exif_note,
    convert_to_float32,
    validate_unique_keys,
)
from rpn_cli.formats.pickle_io import StreamedDict, dump_pickle
from rpn_cli.proposals import Proposals


def _get_key(path: Path, file_name: str) -> str:
    """MMDetection joins its image directory to the unnormalized `file_name`, and keeps the last two components."""
    if file_name.startswith("./") and file_name.count("/") == 1:
        return file_name
    return "/".join(os.path.normpath(path.absolute()).replace("\\", "/").split("/")[-2:]).removeprefix("/")


def write_file(file: BinaryIO, images: ExportImages, proposals: Iterable[Proposals]) -> None:
    keys = list(map(_get_key, images.paths, images.dataset.file_names.tolist()))
    validate_unique_keys(keys, images.paths, "The mmdet format identifies an image by its directory and file name")

    def generate_values() -> Iterator[dict[str, object]]:
        for index, image in enumerate(proposals):
            boxes, scores = convert_to_float32(images.transpose_upright(index, image)[0])
            yield {"bboxes": boxes, "scores": scores, **images.get_exif_note(index)}

    dump_pickle(StreamedDict(zip(keys, generate_values(), strict=True)), file)


def parse_dict(content: dict[Any, Any]) -> ProposalFile:
    entries = []
    for key, value in content.items():
        if not (isinstance(key, str) and isinstance(value, dict) and "bboxes" in value):
            raise InvalidFileError(f"it has neither Detectron2's 'boxes' nor, under {key!r}, MMDetection's 'bboxes'")
        entry = RawProposals(value["bboxes"], value.get("scores"), file_name=key)
        entries.append(apply_exif_note(entry, value.get("exif_turn")))
    return ProposalFile(entries, BoxConvention("corners"))


def parse_list(content: list[Any], dataset: Dataset) -> ProposalFile:
    """One array per image, in the annotation file's order, with the score as an optional fifth column."""
    if len(content) != len(dataset):
        raise InvalidFileError(
            f"it lists {len(content):,} images by position, and {len(dataset):,} are being scored; "
            "such a list matches only the full annotation file that it was computed for"
        )
    entries = []
    for image_id, value in zip(dataset.image_ids.tolist(), content):
        if not hasattr(value, "__array__"):
            raise InvalidFileError("it is a list, but not of one array per image")
        array = np.asarray(value)
        boxes, scores = (array[:, :4], array[:, 4]) if array.shape[1:] == (5,) else (array, None)
        entries.append(RawProposals(boxes, scores, image_id))
    return ProposalFile(entries, BoxConvention("corners"))


FORMAT = FileFormat(
    write_file, applies_exif=True, needs_every_image=True, ground_truth_setting="the sampler's add_gt_as_proposals"
)
