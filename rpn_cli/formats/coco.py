"""COCO results JSON: a list with one object per proposal. Also reads a full COCO file whose annotations have scores.

The list is decoded in chunks, which takes less than half the time and a fifth of the memory of one msgspec call.
"""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from io import TextIOWrapper
from itertools import count, repeat, starmap
from typing import Any, BinaryIO, TextIO

import msgspec
import numpy as np

from rpn_cli.data.fields import get_bounding_box
from rpn_cli.formats.base import (
    BoxConvention,
    ExportImages,
    FileFormat,
    InvalidFileError,
    ProposalFile,
    RawProposals,
    Size,
    apply_exif_note,
)
from rpn_cli.proposals import Proposals

CHUNK_SIZE = 1 << 16  # characters; the decoded rows of a chunk fit in the CPU cache
_OBJECT_BOUNDARY = re.compile(r"\}[ \t\r\n]*,[ \t\r\n]*\{")
_ANNOTATIONS_KEY = re.compile(r'"annotations"\s*:\s*(?=\[)')
_pack_box = struct.Struct("4d").pack  # 1.5 times as fast as `np.fromiter`

Box = tuple[float, float, float, float]  # xywh
ImageKey = tuple[str | None, str | None]  # id, file name


class _OutputRow(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: msgspec.Raw
    bbox: Box
    score: float
    category_id: msgspec.Raw
    file_name: Any = None


class _BoxRow(msgspec.Struct, gc=False):
    image_id: int | str
    bbox: Box
    score: float
    category_id: int | str | None = None
    file_name: str | None = None


class _GeneralRow(msgspec.Struct, gc=False, kw_only=True):
    """Slower to decode than `_BoxRow`. It may have a mask instead of a box, and a file name instead of an id."""

    image_id: int | str | None = None
    bbox: list[float] | None = None
    score: float
    category_id: int | str | None = None
    file_name: str | None = None
    segmentation: Any = None

    def __post_init__(self) -> None:
        if self.image_id is None and not self.file_name:
            raise ValueError("Object has neither `image_id` nor `file_name`")
        if self.bbox:
            self.segmentation = None
        elif self.segmentation:
            self.bbox = get_bounding_box(self.segmentation)
        if not self.bbox or len(self.bbox) != 4:
            raise ValueError("Object has neither a `bbox` of four numbers nor a valid `segmentation`")


class _Image(msgspec.Struct):
    id: int | str
    file_name: str | None = None
    width: Any = None
    height: Any = None
    source_id: int | str | None = None  # coco_dataset.py writes these two
    exif_turn: Any = None


class _FullFile(msgspec.Struct):
    annotations: list[_GeneralRow]
    images: list[_Image] = []


def encode_json(value: object) -> msgspec.Raw:
    """Unlike msgspec, `json` accepts the lone surrogates that stand for non-UTF-8 bytes in a file name."""
    return msgspec.Raw(json.dumps(value, separators=(",", ":")).encode())


def write_json_list(file: BinaryIO, chunks: Iterable[Sequence[msgspec.Struct]]) -> None:
    """Write the concatenation of `chunks` as one list, with a line per chunk."""
    file.write(b"[")
    for index, chunk in enumerate(filter(None, chunks)):
        file.write(b",\n" if index else b"")
        file.write(memoryview(msgspec.json.encode(chunk))[1:-1])
    file.write(b"]")


def iterate_boxes(proposals: Proposals) -> Iterable[Box]:
    return zip(*proposals.boxes.T.tolist())


def write_file(file: BinaryIO, images: ExportImages, proposals: Iterable[Proposals]) -> None:
    dataset, needs_names = images.dataset, not images.has_declared_ids
    category_id = repeat(encode_json(dataset.category_ids[0]))

    def build_rows(index: int, image: Proposals) -> list[_OutputRow]:
        image_id = repeat(encode_json(dataset.get_image_id(index)))
        name = repeat(encode_json(str(dataset.file_names[index])) if needs_names else None)
        return list(map(_OutputRow, image_id, iterate_boxes(image), image.scores.tolist(), category_id, name))

    write_json_list(file, starmap(build_rows, enumerate(proposals)))


def read_file(file: BinaryIO, magic: bytes) -> ProposalFile:
    """`magic` is the first four bytes of `file`."""
    table = _RowTable()
    try:
        with TextIOWrapper(file, json.detect_encoding(magic), newline="\n") as text:
            content = _decode_chunks(text, table)
    except msgspec.ValidationError as error:
        cause = re.sub(r"(\$|\$\.annotations)\[(\d+)", lambda m: f"{m[1]}[{table.row_count + int(m[2])}", str(error))
        raise InvalidFileError(f"it is not a list of COCO results ({cause})") from error
    except json.JSONDecodeError as error:
        context = error.doc[max(0, error.pos - 40) : error.pos + 20]
        raise InvalidFileError(f"it is not an npz, a pickle or valid JSON ({error.msg} near {context!r})") from error
    except (UnicodeError, RecursionError) as error:
        raise InvalidFileError("it is not an npz, a pickle or Unicode JSON; if it is JSON, save it as UTF-8") from error
    table.extend(content if isinstance(content, list) else content.annotations)
    entries = table.group_by_image()
    return ProposalFile(
        entries if isinstance(content, list) else _join_images(entries, content.images), BoxConvention("xywh")
    )


def _decode_chunks(text: TextIO, table: "_RowTable") -> Any:
    """Add the list's leading rows to `table`, and return the decoded document without them."""
    head, pending = "", text.read(CHUNK_SIZE)
    if pending.lstrip().startswith("{"):
        head, pending = _read_to_annotations(pending, text)
    while block := text.read(CHUNK_SIZE):
        if not (boundary := _OBJECT_BOUNDARY.search(block)):
            pending += block
            continue
        try:
            table.extend(_decode_rows(pending + block[: boundary.start()] + "}]"))
        except json.JSONDecodeError:  # the boundary is in a string, in a nested list, or after the list
            pending += block + text.read()
            break
        pending = "[{" + block[boundary.end() :]
    return _decode_rows(head + pending)


def _read_to_annotations(start: str, text: TextIO) -> tuple[str, str]:
    """Split the text read before the top-level `annotations` list. Failing that, return the full text and ""."""
    blocks = ["", start]
    while not _ANNOTATIONS_KEY.search(blocks[-2] + blocks[-1]) and (block := text.read(CHUNK_SIZE)):
        blocks.append(block)
    head = "".join(blocks)
    if key := _ANNOTATIONS_KEY.search(head):
        with suppress(json.JSONDecodeError):  # the key is nested
            _decode_json(head[: key.end()] + "[]}", msgspec.defstruct("AnyObject", []))
            return head[: key.end()], head[key.end() :]
    return head + text.read(), ""


def _decode_rows(text: str) -> Any:
    try:
        return _decode_json(text, list[_BoxRow] | _FullFile)
    except msgspec.ValidationError:
        return _decode_json(text, list[_GeneralRow] | _FullFile)


def _decode_json(text: str, schema: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # only `json` accepts NaN and lone surrogates
        return msgspec.convert(json.loads(text), schema, strict=False)


def _join_images(entries: list[RawProposals], images: list[_Image]) -> list[RawProposals]:
    entries_by_id = {entry.image_id: entry for entry in entries}
    if len(entries_by_id) < len(entries):  # the annotations have their own file names
        return entries
    joined = []
    for image in images:
        entry = entries_by_id.pop(str(image.id), RawProposals([], []))
        image_id, size = str(image.id if image.source_id is None else image.source_id), entry.size
        with suppress(TypeError, ValueError, OverflowError):
            size = size or (float(image.width), float(image.height))
        entry = entry._replace(image_id=image_id, file_name=image.file_name or entry.file_name, size=size)
        joined.append(apply_exif_note(entry, image.exif_turn))
    return [*joined, *entries_by_id.values()]


class _CategoricalColumn:
    """A column of few distinct values, stored as int32 codes."""

    def __init__(self) -> None:
        self.codes_by_value: dict[Any, int] = defaultdict(count().__next__)
        self._codes = bytearray()

    def extend(self, values: Sequence[Hashable]) -> None:
        if values and values[0] == values[-1] and values.count(values[0]) == len(values):
            self._codes += np.int32(self.codes_by_value[values[0]]).tobytes() * len(values)
        else:
            self._codes += np.fromiter(map(self.codes_by_value.__getitem__, values), np.int32, len(values)).tobytes()

    def pop_indices(self, keys: Iterable[Hashable], order: Iterable[Hashable]) -> np.ndarray:
        """Each row's index in `order`, given a key for each distinct value. Releases the codes."""
        indices = {key: index for index, key in enumerate(dict.fromkeys(order))}
        codes, self._codes = np.frombuffer(self._codes, np.int32), bytearray()
        return np.array([indices[key] for key in keys], np.int32)[codes]


class _RowTable:
    """Decoded rows as columns. Each column is a bytearray, which grows without a second copy."""

    def __init__(self) -> None:
        self.row_count = 0
        self._images, self._categories = _CategoricalColumn(), _CategoricalColumn()
        self._boxes, self._scores = bytearray(), bytearray()
        self._mask_sizes: dict[ImageKey, Size] = {}

    def extend(self, rows: Sequence[Any]) -> None:
        ids, names = [row.image_id for row in rows], [row.file_name for row in rows]
        self._images.extend(list(zip(ids, names)) if any(names) else ids)
        self._categories.extend([row.category_id for row in rows])
        self._boxes += b"".join(starmap(_pack_box, [row.bbox for row in rows]))
        self._scores += struct.pack(f"{len(rows)}d", *[row.score for row in rows])
        self.row_count += len(rows)
        for row in rows if rows and isinstance(rows[0], _GeneralRow) else ():
            if isinstance(row.segmentation, dict):
                height, width = map(float, row.segmentation["size"])
                key = _parse_image_key((row.image_id, row.file_name))
                if self._mask_sizes.setdefault(key, (width, height)) != (width, height):
                    raise InvalidFileError(f"the masks of image {key[1] or key[0]} have more than one size")

    def group_by_image(self) -> list[RawProposals]:
        """Order an image's rows by category and then as in the file, which is how pycocotools breaks score ties."""
        keys = _fill_file_names(list(map(_parse_image_key, self._images.codes_by_value)))
        unique_keys, categories = list(dict.fromkeys(keys)), list(self._categories.codes_by_value)
        ascending = sorted(categories, key=lambda value: (0, value) if isinstance(value, int) else (1, str(value)))
        image = self._images.pop_indices(keys, unique_keys)
        category = self._categories.pop_indices(map(str, categories), map(str, ascending))
        boxes, scores = np.frombuffer(self._boxes).reshape(-1, 4), np.frombuffer(self._scores)
        self._boxes = self._scores = bytearray()
        if ((image[1:] < image[:-1]) | (image[1:] == image[:-1]) & (category[1:] < category[:-1])).any():
            order = np.argsort(image.astype(np.int64) * len(categories) + category, kind="stable")
            image, scores = image[order], scores[order]
            for column in boxes.T:  # in place, so that only one column is copied at a time
                column[:] = column[order]
        offsets = np.searchsorted(image, np.arange(len(unique_keys) + 1, dtype=np.int32)).tolist()
        sizes = dict(zip(_fill_file_names([*self._mask_sizes, *unique_keys]), self._mask_sizes.values()))
        return [
            RawProposals(boxes[start:end], scores[start:end], *key, sizes.get(key))
            for key, start, end in zip(unique_keys, offsets, offsets[1:])
        ]


def _parse_image_key(value: Any) -> ImageKey:
    image_id, name = value if isinstance(value, tuple) else (value, None)
    return None if image_id is None else str(image_id), name or None


def _fill_file_names(keys: list[ImageKey]) -> list[ImageKey]:
    """Give a key without a file name the name that another key has for the same id."""
    names = {image_id: name for image_id, name in keys if name}
    return [(image_id, name or names.get(image_id)) for image_id, name in keys]


FORMAT = FileFormat(write_file, suffix=".json", needs_checksum=True)
