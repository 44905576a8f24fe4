"""Loading a dataset: `scan_directory`, `resolve_dataset` and `read_annotations`, then validating it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from rpn_cli.data.annotations import Annotations, ReadRequest, ResolvedDataset
from rpn_cli.data.categories import get_category_indices
from rpn_cli.data.cleaning import clean_boxes, report_suspicious_boxes
from rpn_cli.data.dataset import Dataset, Finding, SplitSummary
from rpn_cli.data.findings import Findings, raise_if_fatal
from rpn_cli.data.image_sizes import inspect_images
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.layout import get_split_role, is_standard_split, select_splits
from rpn_cli.data.locate import ImageMatches
from rpn_cli.data.options import OPTION_CHOICES, DataOptions, ReadingOptions
from rpn_cli.data.paths import get_real_path, get_relative_path
from rpn_cli.data.readers import read_annotations
from rpn_cli.data.resolve import Data, resolve_dataset
from rpn_cli.data.unsupported import DATA_ADVICE
from rpn_cli.errors import RpnError

Purpose = Literal["labels", "dataset", "legacy", "images", "listed images", "check"]
DEFAULT_SPLITS = {"train": ("train", "trainval"), "val": ("val", "test")}


def load_dataset(
    path: Data, images: Path | None = None, **options: Unpack[ReadingOptions]
) -> tuple[Dataset, ImageFiles]:
    """Labelled data, or images alone. Raises on a fatal finding."""
    dataset, files = inspect_dataset(path, images, options, "dataset")
    raise_if_fatal(dataset.findings)
    return dataset, files


def load_legacy_dataset(path: Data, options: DataOptions) -> tuple[Dataset, ImageFiles]:
    """The images that runs of format version 1 and 2 selected, for resuming them.

    Labels without an image are skipped. Any number of images are background in YOLO, including those whose only label
    file is a prediction or has another format. A split with the exact name excludes its other spellings.
    """
    dataset, files = inspect_dataset(path, options.get("images"), options | {"skip_missing": True}, "legacy")
    raise_if_fatal(dataset.findings)
    return dataset, files


def load_images(
    path: Data, images: Path | None = None, *, unlisted: bool = True, **options: Unpack[ReadingOptions]
) -> tuple[Dataset, ImageFiles]:
    """Also the images without a label file, ignoring errors in the labels.

    `unlisted` adds a directory's images that its annotation files or its declaration do not list.
    """
    if options.get("unlabelled"):
        raise RpnError("`unlabelled` has no effect where labels are not read.")
    dataset, files = inspect_dataset(path, images, options, "images" if unlisted else "listed images")
    findings = tuple(finding for finding in dataset.findings if finding.kind.startswith(("image", "file", "split")))
    raise_if_fatal(findings)
    return replace(dataset, findings=findings), files


def load_labels(path: Data, images: Path | None = None, **options: Unpack[ReadingOptions]) -> Dataset:
    """The labels that `load_dataset` gives. Image files are required only if the labels do not declare their sizes."""
    findings = Findings()
    annotations = _read_selection(path, images, options, "labels", findings)
    sizes, may_be_stale = annotations.dataset.sizes, annotations.dataset.label_format == "voc"
    needs_files = options.get("rescale_boxes") or options.get("skip_missing") or not sizes.all()
    if needs_files or (may_be_stale and any(annotations.locate_images(Findings()))):
        annotations, files = inspect_images(annotations, options, findings)
        sizes = files.sizes
    dataset = clean_boxes(annotations, sizes, _build_category_mask(annotations.dataset, options), findings)
    raise_if_fatal(findings)
    return replace(dataset, findings=tuple(findings))


def inspect_dataset(
    path: Data, images: Path | None, options: ReadingOptions, purpose: Purpose
) -> tuple[Dataset, ImageFiles]:
    """The dataset with all of its findings. Does not raise on a fatal one."""
    findings = Findings()
    annotations, files = inspect_images(_read_selection(path, images, options, purpose, findings), options, findings)
    mask = _build_category_mask(annotations.dataset, options)
    dataset = clean_boxes(annotations, files.sizes, mask, findings)
    if purpose == "check":
        report_suspicious_boxes(annotations, mask, findings)
        dataset = replace(dataset, split_summaries=_summarize_splits(dataset, annotations.image_splits))
    return replace(dataset, findings=tuple(findings)), files


def require_labels(dataset: Dataset) -> None:
    """Raise unless there is a box to train on or to score."""
    reasons = ("labels-not-read",) if dataset.labelled else ("labels-not-read", "predictions-excluded")
    raise_if_fatal(finding._replace(fatal=True) for finding in dataset.findings if finding.kind in reasons)
    if not dataset.labelled:
        raise RpnError(f"{dataset.path} has no labels. {DATA_ADVICE}")
    if dataset.crowd.all():
        raise RpnError(build_no_boxes_finding(dataset).message)


def build_no_boxes_finding(dataset: Dataset) -> Finding:
    split = f" in its split {dataset.split!r}" if dataset.split else ""
    causes = [f"{dataset.dropped:,} dropped"] if dataset.dropped else []
    causes += [f"{len(dataset.crowd):,} marked as a crowd or to be ignored"] if len(dataset.crowd) else []
    message = f"{dataset.path} has no usable box{split}{': ' if causes else ''}{', and '.join(causes)}."
    return Finding("no-boxes", message, 1, (str(dataset.path),), fatal=True)


def list_splits(path: Data, **options: Unpack[DataOptions]) -> list[str]:
    """The names of the labelled or declared splits, without reading their boxes."""
    _validate_options(options)
    return resolve_dataset(path, options.get("images"), options.get("label_format")).list_splits()


def get_default_split(path: Data, purpose: Literal["train", "val"], **options: Unpack[DataOptions]) -> str | None:
    """The split to train on or to score. None if the data has no such split."""
    splits = list_splits(path, **options)
    if set(map(get_split_role, splits)) == {"train", None}:  # "freight_train" beside "car" is a category
        splits = list(filter(is_standard_split, splits))
    for role in DEFAULT_SPLITS[purpose]:
        if names := select_splits(role, splits):
            return names[0] if len(names) == 1 else role
    return None


def _read_selection(
    path: Data, images: Path | None, options: ReadingOptions, purpose: Purpose, findings: Findings
) -> Annotations:
    _validate_options(options)
    resolved = resolve_dataset(path, images, options.get("label_format"))
    split = options.get("split")
    request = ReadRequest(
        splits=() if split is None else _select_splits(resolved, str(split), purpose == "legacy"),
        limit=options.get("limit"),
        box_format=options.get("box_format"),
        crowds=options.get("crowds"),
        unlabelled=options.get("unlabelled"),
        skip_missing=bool(options.get("skip_missing")),
        needs_labels=purpose not in ("images", "listed images"),
        is_check=purpose == "check",
        is_legacy=purpose == "legacy",
    )
    if request.crowds and resolved.label_format != "coco":
        raise RpnError(f"`crowds` is for COCO's iscrowd, and {resolved.path} has no COCO labels.")
    if request.box_format and resolved.label_format not in ("coco", "voc", "yolo"):
        raise RpnError(f"`box_format` is for COCO, YOLO and VOC labels, and {resolved.path} has none of them.")
    annotations = read_annotations(resolved, request, findings)
    findings += resolved.findings
    if purpose in ("images", "check") and not split and len(annotations.dataset) != request.limit:
        annotations = _handle_unlisted_images(annotations, resolved, request, findings)
    dataset = replace(
        annotations.dataset,
        split=split,
        splits=tuple(resolved.list_splits()),
        declarations=tuple(dict.fromkeys(resolved.declarations)),
    )
    return replace(annotations, dataset=dataset)


def _handle_unlisted_images(
    annotations: Annotations, resolved: ResolvedDataset, request: ReadRequest, findings: Findings
) -> Annotations:
    """Report the images that the labels do not list, or append them if no labels are needed.

    Integer ids continue from the labels' largest. Otherwise the id is the name.
    """
    if not (images := resolved.unlisted_images()):
        return annotations
    dataset, located_findings = annotations.dataset, Findings()
    located = annotations.locate_images(located_findings)
    resolve_directory = cache(get_real_path)

    def get_file_key(path: str) -> tuple[str, str]:
        directory, name = os.path.split(path)
        return resolve_directory(directory), name

    listed = {get_file_key(path) for files in (*located, *(item.files for item in resolved.records)) for path in files}
    paths = [path for path in images if get_file_key(path) not in listed]
    if request.needs_labels:
        findings.add("image-unlisted", "Excluded {images} that the labels do not list.", paths)
    else:
        paths = paths[: request.limit and request.limit - len(dataset)]
        names = [get_relative_path(path, get_real_path(resolved.path)) for path in paths]
        findings.add("image-unlisted", "Included {images} that the labels do not list.", names)
        count, are_integers = len(names), bool(dataset.id_is_number.all())
        first_id = max(map(int, dataset.image_ids.tolist())) + 1 if are_integers else 0
        ids = [str(first_id + index) if are_integers else name for index, name in enumerate(names)]
        dataset = replace(
            dataset,
            image_ids=np.array([*dataset.image_ids.tolist(), *ids]),
            id_is_number=np.append(dataset.id_is_number, np.full(count, are_integers)),
            file_names=np.array([*dataset.file_names.tolist(), *names]),
            sizes=np.pad(dataset.sizes, ((0, count), (0, 0))),
            offsets=np.pad(dataset.offsets, (0, count), "edge"),
        )
        annotations = replace(annotations, dataset=dataset, image_splits=[*annotations.image_splits, *[()] * count])
        located += [(path,) for path in paths]

    def get_located_images(findings: Findings) -> ImageMatches:
        findings += located_findings
        return located

    return replace(annotations, locate_images=get_located_images)


def _summarize_splits(dataset: Dataset, image_splits: Sequence[tuple[str, ...]]) -> tuple[SplitSummary, ...]:
    counts: dict[str, list[int]] = {}
    for splits, box_count in zip(image_splits, dataset.sum_per_image(~dataset.crowd).tolist()):
        for split in set(splits):
            counts.setdefault(split, []).append(box_count)
    return tuple(SplitSummary(split, len(counts[split]), sum(counts[split])) for split in sorted(counts))


def _select_splits(resolved: ResolvedDataset, name: str, is_legacy: bool) -> list[str]:
    if not (splits := resolved.list_splits(include_unlabelled=True)):
        raise RpnError(f"{resolved.path} has no splits, so it has no split {name!r}. Omit `split`.")
    if not (selected := select_splits(name, splits)):
        raise RpnError(f"{resolved.path} has no split {name!r}. It has {', '.join(map(repr, splits))}.")
    return [name] if is_legacy and name in selected else selected


def _validate_options(options: ReadingOptions) -> None:
    if unknown := options.keys() - DataOptions.__annotations__.keys():
        raise TypeError(f"Unknown data option {min(unknown)!r}.")
    if (limit := options.get("limit")) is not None and limit < 1:
        raise RpnError(f"`limit` must be at least 1, not {limit}.")
    for key, choices in OPTION_CHOICES.items():
        if (value := options.get(key)) is not None and value not in choices:
            raise RpnError(f"`{key}` must be one of {', '.join(choices)}, not {value!r}.")


def _build_category_mask(dataset: Dataset, options: ReadingOptions) -> np.ndarray:
    """[N]: the boxes of the selected categories."""
    if not (specs := options.get("categories")):
        return np.ones(len(dataset.boxes), bool)
    return np.isin(dataset.categories, get_category_indices(dataset, specs))
