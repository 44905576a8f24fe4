"""Detectron2's proposal pickle, a dict of parallel lists, and its predecessor from Detectron."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from rpn_cli.errors import RpnError
from rpn_cli.formats.base import (
    BoxConvention,
    ExportImages,
    FileFormat,
    InvalidFileError,
    ProposalFile,
    apply_exif_note,
    convert_to_float32,
    create_spool,
    zip_entries,
)
from rpn_cli.formats.pickle_io import StreamedList, dump_pickle
from rpn_cli.proposals import Proposals

XYXY_ABS, XYWH_ABS = 0, 1  # values of Detectron2's BoxMode


def write_file(file: BinaryIO, images: ExportImages, proposals: Iterable[Proposals]) -> None:
    dataset, box_counts = images.dataset, []
    if dataset.ids_replaced:
        raise RpnError(
            f"Detectron2 identifies an image by its id, and the annotation files in {dataset.path} give one id to "
            "several images. Export each `split` separately."
        )
    with create_spool(file) as spool:  # buffers the scores while the boxes are written

        def generate_boxes() -> Iterator[np.ndarray]:
            for index, image in enumerate(proposals):
                boxes, scores = convert_to_float32(images.transpose_upright(index, image)[0])
                spool.write(scores.tobytes())
                box_counts.append(len(scores))
                yield boxes

        def generate_scores() -> Iterator[np.ndarray]:
            spool.seek(0)
            for box_count in box_counts:
                yield np.frombuffer(spool.read(4 * box_count), "<f4")

        content: dict[str, object] = {
            "ids": [dataset.get_image_id(index) for index in range(len(dataset))],
            "bbox_mode": XYXY_ABS,
            "boxes": StreamedList(generate_boxes()),
            "objectness_logits": StreamedList(generate_scores()),
        }
        if not images.has_declared_ids:
            content["file_names"] = dataset.file_names.tolist()
        if images.orientations:
            content["exif_turns"] = {index: images.get_exif_note(index)["exif_turn"] for index in images.orientations}
        dump_pickle(content, file)


def parse_dict(content: dict[str, Any]) -> ProposalFile:
    mode = content.get("bbox_mode", XYXY_ABS)
    if mode not in (XYXY_ABS, XYWH_ABS):
        raise InvalidFileError(f"its bbox_mode is {mode!r}, not {XYXY_ABS} (corners) or {XYWH_ABS} (xywh)")
    # Only Detectron saves a `cfg`, and its x2 and y2 are the last pixels inside the box.
    box_format = "xywh" if mode == XYWH_ABS else "inclusive-corners" if "cfg" in content else "corners"
    boxes, scores = _get_column(content, "boxes"), _get_column(content, "scores", "objectness_logits")
    names = _get_column(content, "file_names") if "file_names" in content else None
    entries = zip_entries(boxes, scores, _get_column(content, "indexes", "ids"), names)
    if isinstance(notes := content.get("exif_turns"), dict):
        entries = [apply_exif_note(entry, notes.get(index)) for index, entry in enumerate(entries)]
    return ProposalFile(entries, BoxConvention(box_format))


def _get_column(content: dict[str, Any], *keys: str) -> list[Any]:
    """The per-image list under the first of `keys` that `content` has."""
    column: Any = next((content[key] for key in keys if key in content), None)
    if hasattr(column, "__array__") and np.ndim(column):
        return list(np.asarray(column))
    if not isinstance(column, list | tuple):
        raise InvalidFileError(f"it has no list of {keys[-1]!r}")
    return list(column)


FORMAT = FileFormat(write_file, applies_exif=True, ground_truth_setting="MODEL.ROI_HEADS.PROPOSAL_APPEND_GT")
