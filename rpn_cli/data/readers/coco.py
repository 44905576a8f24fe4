"""COCO: one annotation file, or a directory with one for each split."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from rpn_cli.data import fields, layout
from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset, assign_ids
from rpn_cli.data.dataset import Dataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.locate import ImageMatches, find_image_directory, locate_images
from rpn_cli.data.paths import get_directory, get_relative_path, get_stem
from rpn_cli.data.readers.coco_file import parse_image_ids, read_file, read_images
from rpn_cli.errors import RpnError

TASK_PREFIX = re.compile(r"^(instances|person_keypoints|image_info)_")
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")


def assign_file_splits(paths: list[str], root: str | None) -> dict[str, str]:
    """The split of each file for detection, standard splits first. `root` is None if the user passed the file."""
    prefix = layout.find_dataset_prefix(get_relative_path(path, root or "") for path in paths)

    def get_split(path: str) -> str:
        stem = TASK_PREFIX.sub("", get_stem(path))
        parts = get_directory(get_relative_path(path, root or "").removeprefix(prefix)).split("/")
        directory = "/".join(part for part in parts if layout.list_key_words(part))
        return layout.get_split_name(stem) or layout.get_split_name(directory) or directory or stem

    paths = [path for path in paths if not get_stem(path).startswith(OTHER_TASKS)] or paths
    if len(paths) == 1 and not (root and layout.get_split_role(get_split(paths[0]))):
        return {paths[0]: ""}
    paths = sorted(paths, key=lambda path: layout.get_split_role(get_split(path)) not in ("train", "val", "test"))
    return {path: get_split(path) for path in paths}


def read_files(resolved: ResolvedDataset, request: ReadRequest, findings: Findings) -> Annotations:
    if request.unlabelled == "background":
        raise RpnError(f'`unlabelled="background"` is not for COCO labels: list those images in {resolved.path}.')
    file_splits = {(record.label_file, record.splits) for record in resolved.records}
    file_splits = file_splits or {(path, (split,)) for path, split in resolved.coco_files.items()}
    requested = {path for path, splits in file_splits if request.includes(splits)}
    if not (paths := [path for path in resolved.coco_files if path in requested]):
        raise RpnError(f"No annotation file lists an image of the split {request.splits[0]!r} of {resolved.path}.")
    if not resolved.records or not request.splits:
        return _read_joined_files(resolved, paths, request, findings)
    annotations = _read_joined_files(resolved, paths, replace(request, limit=None), findings)
    indices = np.flatnonzero([request.includes(splits) for splits in annotations.image_splits])
    return annotations.select_images(indices[: request.limit])


def _read_joined_files(
    resolved: ResolvedDataset, paths: list[str], request: ReadRequest, findings: Findings
) -> Annotations:
    if len(resolved.coco_files) == 1:
        return _read_located_file(resolved, paths[0], request, findings)
    subsets: list[Annotations] = []
    for path, records in list_records(resolved, paths).items():
        remaining = request.limit and request.limit - sum(len(subset.dataset) for subset in subsets)
        if remaining == 0:
            break
        file_findings = Findings()
        subset = _read_located_file(resolved, path, replace(request, limit=remaining), file_findings)
        name = get_relative_path(path, resolved.image_directory)
        findings += [finding._replace(message=f"{name}: {finding.message}") for finding in file_findings]
        records = records[: len(subset.dataset)]
        image_ids = np.array([str(record.id) for record in records])
        dataset = replace(
            subset.dataset,
            image_ids=image_ids,
            ids_replaced=not np.array_equal(image_ids, subset.dataset.image_ids),
            id_is_number=np.array([isinstance(record.id, int) for record in records]),
            file_names=np.array([record.name for record in records]),
        )
        subsets.append(replace(subset, dataset=dataset))
    return _merge_duplicates(subsets, findings)


def _find_image_root(resolved: ResolvedDataset, path: str, names: list[str], findings: Findings) -> str:
    if not resolved.images_option:
        return find_image_directory(path, TASK_PREFIX.sub("", get_stem(path)), names, findings)
    subdirectory = f"{resolved.image_directory}/{resolved.coco_files[path]}"
    return subdirectory if len(resolved.coco_files) > 1 and Path(subdirectory).is_dir() else resolved.image_directory


def _read_located_file(resolved: ResolvedDataset, path: str, request: ReadRequest, findings: Findings) -> Annotations:
    annotations, all_names = read_file(path, request, findings)
    names, split = all_names[: request.limit], resolved.coco_files[path]

    def locate(findings: Findings) -> ImageMatches:
        # `images` has priority over the file's absolute paths.
        root = _find_image_root(resolved, path, all_names, findings)
        located = locate_images(
            names, root, findings, split=split or get_stem(path), trust_absolute=not resolved.images_option
        )
        # One split's file must not match another split's images.
        if any(located) or split or resolved.images_option or not resolved.path.is_dir():
            return located
        return locate_images(names, resolved.image_directory, findings)

    image_splits = [record.splits for record in resolved.records if record.label_file == path][: len(names)]
    image_splits = image_splits or [(split,) if split else ()] * len(names)
    return replace(annotations, locate_images=locate, image_splits=image_splits)


def list_records(resolved: ResolvedDataset, paths: list[str]) -> dict[str, list[ImageRecord]]:
    """Each file's image names and ids. The ids are replaced if they conflict, as when each file counts from 0."""
    records = {}
    for path in paths:
        images = read_images(path)
        names = [fields.get_file_name(image).replace("\\", "/") for image in images]
        root = resolved.image_directory
        if len(resolved.coco_files) > 1:
            root = _find_image_root(resolved, path, names, Findings())
        directory = Path(os.path.relpath(root, resolved.image_directory)).as_posix()
        names = [name if directory == "." or re.match(r"/|\w+:", name) else f"{directory}/{name}" for name in names]
        ids = parse_image_ids(images, path)
        records[path] = [ImageRecord(name, (), path, id=key, annotation=()) for name, key in zip(names, ids)]
    pairs = {(record.name, str(record.id)) for file_records in records.values() for record in file_records}
    if len(paths) == 1 or len(pairs) == len(dict(pairs)) == len({image_id for _, image_id in pairs}):
        return records
    by_name = {record.name: record for file_records in records.values() for record in file_records}
    assign_ids(list(by_name.values()))
    for record in (record for file_records in records.values() for record in file_records):
        record.id = by_name[record.name].id
    return records


def _concatenate(subsets: list[Annotations]) -> Annotations:
    datasets = [subset.dataset for subset in subsets]
    starts = np.cumsum([0, *(len(dataset.boxes) for dataset in datasets)])

    def describe_box(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return subsets[index].describe_box(row - starts[index])

    arrays = ("image_ids", "id_is_number", "file_names", "sizes", "boxes", "areas", "crowd", "label_files")
    dataset = replace(
        _merge_categories(datasets),
        offsets=np.concatenate([[0], *(dataset.offsets[1:] + start for dataset, start in zip(datasets, starts))]),
        dropped=sum(dataset.dropped for dataset in datasets),
        ids_replaced=any(dataset.ids_replaced for dataset in datasets),
        **{name: np.concatenate([getattr(item, name) for item in datasets]) for name in arrays},
    )
    return replace(
        subsets[0],
        dataset=dataset,
        describe_box=describe_box,
        locate_images=lambda findings: [files for subset in subsets for files in subset.locate_images(findings)],
        image_splits=[splits for subset in subsets for splits in subset.image_splits],
        rotations=np.concatenate([subset.rotations for subset in subsets if subset.rotations is not None]),
        outlines=np.concatenate([subset.outlines for subset in subsets if subset.outlines is not None]),
    )


def _merge_categories(datasets: list[Dataset]) -> Dataset:
    """The first dataset with the categories of all. They are matched by name, and renumbered if the ids conflict."""
    first = datasets[0]
    if all((item.category_ids, item.category_names) == (first.category_ids, first.category_names) for item in datasets):
        return replace(first, categories=np.concatenate([item.categories for item in datasets]))
    pairs = {pair for item in datasets for pair in zip(item.category_ids, item.category_names)}
    if not len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
        pairs = set(enumerate(sorted({name for _, name in pairs}), start=1))
    ids, names = zip(*sorted(pairs, key=lambda pair: (isinstance(pair[0], str), pair[0])))
    indices = {name: index for index, name in enumerate(names)}
    categories = [np.array([indices[name] for name in item.category_names])[item.categories] for item in datasets]
    frequencies = {
        name: value for item in datasets for name, value in zip(item.category_names, item.category_frequencies)
    }
    return replace(
        first,
        categories=np.concatenate(categories),
        category_ids=ids,
        category_names=names,
        category_frequencies=tuple(frequencies.get(name, "") for name in names) if frequencies else (),
    )


def _merge_duplicates(subsets: list[Annotations], findings: Findings) -> Annotations:
    """Concatenate the files. An image that is in several counts once, and must have the same boxes in all."""
    annotations = _concatenate(subsets)
    dataset, image_splits = annotations.dataset, list(annotations.image_splits)
    _, unique_indices, inverse = np.unique(dataset.image_ids, return_index=True, return_inverse=True)
    if len(unique_indices) == len(dataset):
        return annotations
    first_indices = unique_indices[inverse]
    paths = np.repeat([str(subset.dataset.path) for subset in subsets], [len(subset.dataset) for subset in subsets])

    def get_sorted_boxes(index: int) -> list[bytes]:
        return sorted(box.tobytes() for box in dataset.boxes[dataset.get_box_slice(index)])

    duplicates = np.flatnonzero(first_indices != np.arange(len(dataset))).tolist()
    for index in duplicates:
        image_splits[first_indices[index]] += image_splits[index]
    findings.add(
        "labelled-twice",
        "Found {images} with different boxes in two annotation files. Pass one file, or select a `split`.",
        [index for index in duplicates if get_sorted_boxes(index) != get_sorted_boxes(first_indices[index])],
        lambda index: f"{dataset.file_names[index]}: {paths[first_indices[index]]} and {paths[index]}",
        fatal=True,
    )
    return replace(annotations, image_splits=image_splits).select_images(np.sort(unique_indices))
