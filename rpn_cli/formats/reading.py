"""Reading proposals: parse the file, match its entries to images, validate the convention, convert the boxes."""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, Unpack

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.files import report_read_errors
from rpn_cli.formats import coco, detectron2, mmdet, npz, pickle_io, yolo
from rpn_cli.formats.base import (
    GROUND_TRUTH_SCORE,
    BoxConvention,
    InvalidFileError,
    ProposalFile,
    ProposalOptions,
    RawProposals,
)
from rpn_cli.formats.format_check import (
    compute_scale_and_padding,
    detect_misreading,
    parse_scale,
    validate_aspect_ratios,
)
from rpn_cli.formats.image_matching import MATCHERS, Matches, match_images, validate_image_overlap
from rpn_cli.geometry.boxes import TO_XYWH
from rpn_cli.outputs import is_generated_file
from rpn_cli.proposals import Proposals

log = logging.getLogger(__name__)


def read_proposals(path: Path, dataset: Dataset, **options: Unpack[ProposalOptions]) -> Iterator[tuple[int, Proposals]]:
    """Yield (image index, proposals) for each image of `dataset` that the file or YOLO directory `path` covers."""
    return _read_source(path, lambda: _parse_file(path, dataset), dataset, options)


def _read_source(
    source: Path | str, parse: Callable[[], ProposalFile], dataset: Dataset, options: ProposalOptions
) -> Iterator[tuple[int, Proposals]]:
    """Like `read_proposals`, for any `parse`. Each image's boxes are validated when they are yielded."""
    box_format, ids = options.get("proposal_format"), options.get("proposal_ids")
    for option, value, choices in ("proposal_format", box_format, TO_XYWH), ("proposal_ids", ids, MATCHERS):
        if value is not None and value not in choices:
            raise RpnError(f"`{option}` cannot be {value!r}. It is one of: {', '.join(choices)}.")
    if (scale := options.get("proposal_scale")) is not None:
        parse_scale(scale := str(scale), dataset.sizes[:1])
    is_generated = cache(lambda: isinstance(source, Path) and is_generated_file(source))  # reads the file again
    with _report_errors(source):
        file = parse()
        convention = BoxConvention(box_format or file.convention.box_format, scale or file.convention.scale)
        matches = match_images(dataset, file, ids)
        validate_image_overlap(source, dataset, file.entries, matches)
        if convention.scale is None:
            validate_aspect_ratios(source, dataset, matches)
        evidence = detect_misreading(dataset, file, matches, convention, options)
        if evidence and (convention != file.convention or not is_generated()):
            raise InvalidFileError(evidence)
    if skipped_count := len(file.entries) - len(matches):
        log.warning(
            f"Skipped {skipped_count:,} of the {len(file.entries):,} images in {source}: "
            "they are not among those scored."
        )
    if missing_count := len(set(np.flatnonzero(np.diff(dataset.offsets)).tolist()) - matches.keys()):
        log.warning(
            f"{source} has no proposals for {missing_count:,} of the labelled images; their objects count as missed."
        )
    has_ground_truth = cache(lambda: _detect_ground_truth(source, file.entries, is_generated))
    return _convert_boxes(source, dataset, matches, convention, has_ground_truth)


@contextmanager
def _report_errors(source: Path | str) -> Iterator[None]:
    try:
        with report_read_errors(source):
            yield
    except InvalidFileError as error:
        raise RpnError(f"Cannot read proposals from {source}: {error}.") from error


def _parse_file(path: Path, dataset: Dataset) -> ProposalFile:
    if path.is_dir():
        return yolo.read_directory(path, dataset)
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        if magic.startswith(b"PK"):
            return npz.read_file(file)
        has_pickle_suffix = path.suffix.lower() in (".pkl", ".pickle")  # protocols 0 and 1 have no magic number
        if not magic.startswith(pickle.PROTO) and (not has_pickle_suffix or magic.startswith((b"[", b"{"))):
            return coco.read_file(file, magic)
        content = pickle_io.load_pickle(file)
    if isinstance(content, list):
        return mmdet.parse_list(content, dataset)
    if isinstance(content, dict):
        return detectron2.parse_dict(content) if "boxes" in content else mmdet.parse_dict(content)
    raise InvalidFileError("the pickle contains neither a dict nor a list")


def _convert_boxes(
    source: Path | str,
    dataset: Dataset,
    matches: Matches,
    convention: BoxConvention,
    has_ground_truth: Callable[[], bool],
) -> Iterator[tuple[int, Proposals]]:
    factors, padding = compute_scale_and_padding(dataset, matches, convention.scale)
    is_resized = ((factors != 1) | (padding != 0)).any(axis=1)
    with _report_errors(source):
        for index, entry in matches.items():
            boxes, scores = entry.sort_by_score()
            boxes = TO_XYWH[convention.box_format](boxes)
            if (boxes[:, 2] < 0).any() or (boxes[:, 3] < 0).any():
                raise InvalidFileError(
                    f"image {entry.name} has a box of negative width or height when read as {convention.box_format}; "
                    "`proposal_format` declares another box format"
                )
            if len(scores) and scores[0] == GROUND_TRUTH_SCORE and has_ground_truth():
                keep = scores != GROUND_TRUTH_SCORE
                boxes, scores = boxes[keep], scores[keep]
            if is_resized[index]:
                boxes = (boxes - [*padding[index], 0, 0]) / np.tile(factors[index], 2)
            yield index, Proposals(boxes, scores)


def _detect_ground_truth(source: Path | str, entries: Sequence[RawProposals], is_generated: Callable[[], bool]) -> bool:
    """Whether a score of 2 marks a labelled box: in a generated file, or if all other scores are probabilities."""
    proposal_count = fraction_count = 0
    for entry in entries:
        with suppress(InvalidFileError):  # raised later, if the image is scored
            scores = entry.sort_by_score()[1]
            scores = scores[scores != GROUND_TRUTH_SCORE]
            if ((scores < 0) | (scores > 1)).any():
                return False
            proposal_count += len(scores)
            fraction_count += int(np.count_nonzero(scores % 1))
    if not fraction_count and not is_generated():
        return False
    if not proposal_count:
        raise InvalidFileError(f"every box scores {GROUND_TRUTH_SCORE}, which marks a label from `add_ground_truth`")
    log.info(f"The boxes that score {GROUND_TRUTH_SCORE} in {source} are added labels, and are not scored.")
    return True


def read_in_memory(
    images: Mapping[Any, Any] | Sequence[Any], dataset: Dataset, options: ProposalOptions
) -> Iterator[tuple[int, Proposals]]:
    """`images` has (xyxy boxes, scores) by image id or file name, or for each image in the dataset's order."""
    if isinstance(images, Mapping):
        entries = [_build_entry(key, pair) for key, pair in images.items()]
    elif _have_image_paths(images, dataset):
        entries = [_build_entry(pair.path, pair) for pair in images]
    elif len(images) == len(dataset):
        entries = list(map(_build_entry, dataset.image_ids.tolist(), images))
        options = options | {"proposal_ids": options.get("proposal_ids") or "ids"}
    else:
        raise RpnError(
            f"`proposals` has {len(images):,} entries, and {len(dataset):,} images are scored. "
            "Give one for each, or a mapping from image id or file name."
        )
    return _read_source("memory", lambda: ProposalFile(entries, BoxConvention("corners")), dataset, options)


def _have_image_paths(images: Sequence[Any], dataset: Dataset) -> bool:
    """A `Prediction` has its image's `path`, so a list of them need not be in the dataset's order."""
    paths = [getattr(pair, "path", None) for pair in images]
    names = {PureWindowsPath(name).name for name in dataset.file_names.tolist()} if all(paths) else set()
    return any(path and path.name in names for path in paths)


def _build_entry(key: Any, pair: Any) -> RawProposals:
    try:
        boxes, scores = map(_convert_to_numpy, (pair["boxes"], pair["scores"]) if isinstance(pair, Mapping) else pair)
    except (KeyError, TypeError, ValueError):
        raise RpnError(f"The entry for image {key} in `proposals` is not a pair of boxes and scores.") from None
    if isinstance(key, os.PathLike):
        return RawProposals(boxes, scores, file_name=os.fspath(key))
    return RawProposals(boxes, scores, str(key.item() if hasattr(key, "item") else key))


def _convert_to_numpy(values: Any) -> Any:
    """`np.asarray` rejects a tensor that is on a GPU, requires a gradient or is bfloat16."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values
