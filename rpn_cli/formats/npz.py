"""The native compact format: every image's boxes in one array, in a file that `numpy.load` opens."""

import shutil
import zlib
from collections.abc import Iterable
from itertools import pairwise, starmap
from typing import IO, BinaryIO
from zipfile import BadZipFile, ZipFile

import numpy as np

from rpn_cli.formats.base import (
    BoxConvention,
    ExportImages,
    FileFormat,
    InvalidFileError,
    ProposalFile,
    RawProposals,
    convert_to_float32,
    create_spool,
    zip_entries,
)
from rpn_cli.geometry.boxes import TO_XYWH
from rpn_cli.proposals import Proposals

VERSION = 1
BOX_FORMAT = "x1, y1, x2, y2 in continuous pixels of the original image"
SCORE_MEANING = "objectness from 0 to 1, best first within an image; 2 marks a labelled box"


def write_file(file: BinaryIO, images: ExportImages, proposals: Iterable[Proposals]) -> None:
    dataset = images.dataset
    # An array's header contains its length, so the rows are spooled until all are known.
    with create_spool(file) as boxes, create_spool(file) as scores:
        offsets = [0]
        for image in proposals:
            for spool, array in zip((boxes, scores), convert_to_float32(image)):
                spool.write(array.tobytes())
            offsets.append(offsets[-1] + len(image.scores))
        small_arrays = {
            "format_version": VERSION,
            "box_format": BOX_FORMAT,
            "score_meaning": SCORE_MEANING,
            "image_ids": dataset.image_ids.tolist(),
            "file_names": dataset.file_names.tolist(),
            "sizes": dataset.sizes,
            "offsets": offsets,
        }
        with ZipFile(file, "w") as archive:
            for name, value in small_arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, np.asarray(value), allow_pickle=False)
            _add_spool(archive, "boxes", boxes, (offsets[-1], 4))
            _add_spool(archive, "scores", scores, (offsets[-1],))


def _add_spool(archive: ZipFile, name: str, spool: IO[bytes], shape: tuple[int, ...]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
        spool.seek(0)
        shutil.copyfileobj(spool, member)


def read_file(file: BinaryIO) -> ProposalFile:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) > VERSION:
                raise InvalidFileError(
                    f"it has format version {version}, and this rpn reads up to {VERSION}; upgrade rpn"
                )
            ids, offsets, boxes, scores = (arrays[name] for name in ("image_ids", "offsets", "boxes", "scores"))
            names, sizes = (arrays[name].tolist() if name in arrays else None for name in ("file_names", "sizes"))
            box_format = str(arrays["box_format"]) if "box_format" in arrays else BOX_FORMAT
        if offsets[0] != 0 or (np.diff(offsets) < 0).any() or not offsets[-1] == len(boxes) == len(scores):
            raise InvalidFileError("its offsets do not match its boxes and scores")
        rows = list(starmap(slice, pairwise(offsets.tolist())))
        entries = zip_entries([boxes[row] for row in rows], [scores[row] for row in rows], ids.tolist(), names)
        if sizes is not None:
            entries = [
                RawProposals(*entry[:4], (float(w), float(h))) for entry, (w, h) in zip(entries, sizes, strict=True)
            ]
    except (BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError) as error:
        raise InvalidFileError(f"it is corrupt, or not an npz from rpn ({error})") from error
    return ProposalFile(entries, BoxConvention(box_format if box_format in TO_XYWH else "corners"))


FORMAT = FileFormat(write_file, suffix=".npz")
