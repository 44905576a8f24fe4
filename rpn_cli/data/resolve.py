"""Step 2 of reading a dataset: select its labels, images and splits from the options, then declarations, then names."""

# ruff: noqa: PTH112
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from rpn_cli.data import layout, unsupported
from rpn_cli.data.annotations import ResolvedDataset, assign_ids
from rpn_cli.data.declarations import (
    Declaration,
    add_class_names,
    is_stray_declaration,
    read_declaration,
    resolve_declaration,
    select_declaration,
)
from rpn_cli.data.findings import Findings
from rpn_cli.data.locate import decode_url, find_image_directory, locate_images
from rpn_cli.data.options import FORMAT_NAMES
from rpn_cli.data.pairing import (
    add_paired_records,
    build_image_record,
    exclude_derived_images,
    merge_duplicates,
)
from rpn_cli.data.paths import (
    IMAGE_SUFFIXES,
    get_basename,
    get_directory,
    get_real_path,
    get_relative_path,
    get_stem,
    is_within,
    read_sample,
)
from rpn_cli.data.readers import coco, cvat, label_studio
from rpn_cli.data.readers.coco_file import read_images
from rpn_cli.data.readers.rows import parse_json, parse_xml
from rpn_cli.data.scan import (
    DOCUMENT_FORMATS,
    FORMAT_PRIORITY,
    PER_IMAGE_FORMATS,
    Inventory,
    classify_file,
    report_predictions,
    scan_directory,
)
from rpn_cli.data.split_assignment import assign_coco_splits, assign_name_splits, assign_splits
from rpn_cli.errors import RpnError

Data = str | Path | Sequence[str | Path]

MIN_COVERAGE = 0.9  # of the largest labelled image count, for a format to keep its priority
IMAGES_CONFLICT = "declares its images. To use `images`, pass the directory of the labels instead."
DOCUMENT_READERS = {"cvat": cvat.read_records, "label-studio": label_studio.read_records}


def resolve_dataset(data: Data, images: Path | None, label_format: str | None) -> ResolvedDataset:
    paths = [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    if images is not None and not os.path.isdir(images):
        raise RpnError(f"`images` must be a directory, and {images} is not.")
    if len(paths) == 1 and os.path.isdir(paths[0]):
        return _resolve_directory(paths[0], images, label_format)
    if len(paths) == 1 and paths[0].suffix.lower() not in IMAGE_SUFFIXES:
        return _resolve_label_file(paths[0], images, label_format)
    return _resolve_image_files(paths, images, label_format)


def _validate_format(path: Path, requested: str | None, available: Sequence[str]) -> None:
    if requested not in (None, *available):
        raise RpnError(f'Found no labels of `label_format="{requested}"` in {path}.')


def _resolve_label_file(path: Path, images: Path | None, label_format: str | None) -> ResolvedDataset:
    if message := unsupported.describe_file_type(path):
        raise RpnError(message)
    root = get_real_path(path.parent)
    file, suffix = f"{root}/{path.name}", path.suffix.lower()
    if suffix in (".yaml", ".yml", ".data"):
        _validate_format(path, label_format, ["yolo"])
        if not (declaration := read_declaration(file)).splits and not declaration.is_darknet:
            raise RpnError(f"{path} is not a YOLO data.yaml: it has none of the keys train, val and test.")
        if declaration.is_darknet and (images or not declaration.splits):
            return _resolve_directory(path.parent, images, "yolo")
        if images:
            raise RpnError(f"{path} {IMAGES_CONFLICT}")
        return resolve_declaration(path, declaration, None)
    kind = classify_file(file) if path.is_file() else "coco"
    if kind not in FORMAT_PRIORITY or kind == "yolo":
        unsupported.reject_unsupported_labels(path)
        if suffix != ".json" and kind != "coco" and not read_sample(path).lstrip().startswith(("{", "[")):
            raise RpnError(f"{path} is neither a dataset nor an image. {unsupported.DATA_ADVICE}")
        kind = "coco"  # its reader reports what is invalid
    _validate_format(path, label_format, [kind])
    inventory = scan_directory(root) if kind in PER_IMAGE_FORMATS else Inventory(root)
    return _resolve_labels(path, kind, [file], inventory, images)


def _resolve_image_files(paths: list[Path], images: Path | None, label_format: str | None) -> ResolvedDataset:
    """In the order of `paths`, without duplicates."""
    if not paths:
        raise RpnError(f"`data` is empty. {unsupported.DATA_ADVICE}")
    for path in paths:
        if path.suffix.lower() not in IMAGE_SUFFIXES or os.path.isdir(path):
            raise RpnError(f"{path} is not an image. Several paths must all be images.")
    _validate_format(paths[0], label_format, ["none"])
    files = list(dict.fromkeys(f"{get_real_path(path.parent)}/{path.name}" for path in paths))
    root = Path(os.path.commonpath(list(map(get_directory, files))))
    return _resolve_unlabelled(paths[0] if len(paths) == 1 else root, root.as_posix(), files, images)


def _resolve_unlabelled(path: Path, root: str, files: list[str], images: Path | None) -> ResolvedDataset:
    if images:
        raise RpnError(f"`images` requires labels, and {path} has none that are supported.")
    prefix = layout.find_dataset_prefix(get_relative_path(file, root) for file in files)
    records = [build_image_record(root, [file], prefix=prefix) for file in files]
    for image_id, record in enumerate(records, start=1):
        record.id = image_id
    return ResolvedDataset(path, "none", root, records=records)


def _resolve_directory(path: Path, images: Path | None, label_format: str | None) -> ResolvedDataset:
    inventory, findings = scan_directory(get_real_path(path)), Findings()
    files = inventory.files
    if label_format != "none":
        _accept_named_predictions(inventory, findings)
    formats = [name for name in FORMAT_PRIORITY if files[name]]

    @cache
    def resolve_format(name: str) -> ResolvedDataset:
        return _resolve_labels(path, name, files[name], inventory, images)

    # A declaration is for YOLO labels, so it does not apply where only other formats label an image.
    is_yolo = label_format == "yolo" or (
        label_format is None and (set(formats) <= {"yolo"} or ("yolo" in formats and resolve_format("yolo").records))
    )
    yaml_files, darknet_files = (
        [file for file in files[kind] if is_yolo and not is_stray_declaration(file, inventory)]
        for kind in ("yaml", "darknet")
    )
    declaration = select_declaration(yaml_files or darknet_files)

    if declaration and declaration.splits and not (images and declaration.is_darknet):
        resolved = resolve_declaration(path, declaration, inventory)
        image_directories = {get_directory(file) for record in resolved.records for file in record.files}
        are_inside = (is_within(get_real_path(name), get_real_path(images or "")) for name in image_directories)
        if images and not (image_directories and all(are_inside)):
            raise RpnError(f"{declaration.path} {IMAGES_CONFLICT}")
    else:
        _validate_format(path, label_format, [*formats, "none"])
        candidates = [resolve_format(name) for name in formats if label_format in (None, name)]
        resolved = _select_largest(candidates) or _resolve_images(path, inventory, images, label_format, candidates)
        _add_classes_and_splits(resolved, inventory, declaration)

    if label_format is None and resolved.label_format != "none":
        message = (
            f"Excluded labels in other formats than {FORMAT_NAMES[resolved.label_format]}. `label_format` selects one."
        )
        findings.add("labels-in-several-formats", message, [name for name in formats if name != resolved.label_format])
    if label_format in (None, "yolo"):
        unused = [file for file in files["yaml"] + files["darknet"] if file not in yaml_files + darknet_files]
        findings.add("labels-unlisted", "Excluded {files} declaring YOLO labels that this directory lacks.", unused)
    report_predictions([inventory], findings)
    findings.add(
        "file-generated", "Excluded {images} that rpn or Ultralytics generated.", inventory.predictions["image"]
    )
    message = "Excluded {images} in an unsupported format. Convert to JPEG or PNG."
    findings.add("file-skipped", message, files["unsupported-image"], partial(get_relative_path, root=inventory.root))
    resolved.findings += findings
    return resolved


def _add_classes_and_splits(resolved: ResolvedDataset, inventory: Inventory, declaration: Declaration | None) -> None:
    declared_lists = {}
    if resolved.label_format == "yolo":
        add_class_names(resolved, inventory, declaration)
        for split, (text, *_) in declaration.splits.items() if declaration else ():  # Darknet's, with `images`
            if declaration and (location := declaration.resolve_path(text, inventory.root)):
                declared_lists[location] = split
            else:
                resolved.missing_splits[split] = f"The list {text} of the split {split!r} does not exist."
    if resolved.label_format == "coco":
        assign_coco_splits(resolved, inventory)
    elif resolved.label_format != "none":
        assign_splits(resolved, inventory, declared_lists)
    if resolved.label_format in DOCUMENT_FORMATS:
        _add_unrecognized_splits(resolved, inventory)


def _add_unrecognized_splits(resolved: ResolvedDataset, inventory: Inventory) -> None:
    """A file that is named and located like the annotation files, but has no valid labels, still declares its split."""
    names = [get_relative_path(path, inventory.root) for path in inventory.files[resolved.label_format]]
    prefix, patterns = layout.find_dataset_prefix(names), set(map(layout.strip_role, names))
    roles, is_xml = set(map(layout.get_split_role, resolved.list_splits())), resolved.label_format == "cvat"
    for path in inventory.files["other"]:
        name = get_relative_path(path, inventory.root)
        if not name.lower().endswith(".xml" if is_xml else ".json") or layout.strip_role(name) not in patterns:
            continue
        split = layout.get_split_name(coco.TASK_PREFIX.sub("", get_stem(name)))
        split = split or layout.get_split_name(get_directory(name.removeprefix(prefix)))
        if not split or layout.get_split_role(split) in roles:
            continue
        try:
            parse_xml(path, "annotations") if is_xml else parse_json(path)
        except RpnError as error:
            resolved.unlabelled_splits[split] = str(error)
        else:
            if layout.get_split_role(split) != "test":  # benchmarks withhold its labels
                resolved.unlabelled_splits[split] = f"{path} has no boxes for the split {split!r}. Repair or remove it."


def _accept_named_predictions(inventory: Inventory, findings: Findings) -> None:
    """Per-image predictions are labels if the user passed their own directory, and not a dataset that contains them."""
    has_images, has_labels = bool(inventory.files["image"]), any(inventory.files[name] for name in FORMAT_PRIORITY)
    for name in () if has_images and has_labels else PER_IMAGE_FORMATS:
        paths = inventory.predictions[name]
        if has_images or has_labels:
            paths = [path for path in paths if get_directory(path) == inventory.root]
        inventory.accept_predictions(name, paths)
        findings.add("labels-are-predictions", "Read {files} of predictions as labels, as requested.", paths)


def _select_largest(candidates: list[ResolvedDataset]) -> ResolvedDataset | None:
    """The first format that labels about as many images as any other: a converted sample is not the dataset."""
    candidates = [resolved for resolved in candidates if resolved.records or resolved.coco_files]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    counts = [
        sum(bool(record.label_file and record.files) for record in resolved.records)
        + sum(len(read_images(file)) for file in resolved.coco_files)
        for resolved in candidates
    ]
    return next(resolved for resolved, count in zip(candidates, counts) if count >= MIN_COVERAGE * max(counts))


def _resolve_images(
    path: Path, inventory: Inventory, images: Path | None, label_format: str | None, unpaired: list[ResolvedDataset]
) -> ResolvedDataset:
    """A directory without usable labels. A finding gives the reason to the commands that require labels."""
    files, findings = inventory.files, Findings()
    if label_files := [item.reference for resolved in unpaired for item in resolved.missing_images]:
        findings.add(
            "labels-not-read", "Found {files} of YOLO labels, but not their images. Pass `images`.", label_files
        )
    elif label_format != "none":
        name, label_files = unsupported.find_unsupported_labels(inventory)
        message = f"Found {name} labels in {{files}}, which are not supported. {unsupported.CONVERT_ADVICE}"
        findings.add("labels-not-read", message, label_files)
    if findings and (images or label_format or not files["image"]):
        raise RpnError(findings[0].format_line())
    _validate_format(path, label_format, ["none"])
    if not files["image"]:
        reasons = filter(None, map(unsupported.describe_file_type, files["unsupported-image"] + files["other"]))
        raise RpnError(f"Found no readable images in or under {path}. {next(reasons, unsupported.DATA_ADVICE)}")
    return replace(_resolve_unlabelled(path, inventory.root, files["image"], images), findings=findings)


def _resolve_labels(
    path: Path, label_format: str, label_files: list[str], inventory: Inventory, images: Path | None
) -> ResolvedDataset:
    """Match `label_files` with their images."""
    root = get_real_path(images) if images else inventory.root
    resolved = ResolvedDataset(path, label_format, root, images_option=images)
    if label_format in DOCUMENT_FORMATS:
        resolved.unlisted_images = partial(exclude_derived_images, inventory.files["image"], inventory.root)
    if label_format == "coco":
        resolved.coco_files = coco.assign_file_splits(label_files, inventory.root if path.is_dir() else None)
        other_files = [file for file in label_files if file not in resolved.coco_files]
        resolved.findings.add("labels-for-other-tasks", "Excluded {files} for keypoints or stuff.", other_files)
    elif label_format in DOCUMENT_FORMATS:
        _add_document_records(resolved, label_files, inventory.root)
    else:
        # A directory that is only for labels has its images beside it.
        candidates = (inventory.root, get_directory(inventory.root))
        label_directory = next((name for name in candidates if layout.is_label_directory(get_basename(name))), None)
        if not images and label_directory and not inventory.files["image"]:
            resolved.image_directory = get_directory(label_directory)
        add_paired_records(resolved, label_files, inventory)
    return resolved


def _add_document_records(resolved: ResolvedDataset, label_files: list[str], label_root: str) -> None:
    root, findings, records = resolved.image_directory, resolved.findings, []
    prefix = layout.find_dataset_prefix(get_relative_path(path, label_root) for path in label_files)
    for label_file in label_files:
        relative_path = get_relative_path(label_file, label_root).removeprefix(prefix)
        file_split = layout.get_split_name(relative_path.rpartition(".")[0]) if resolved.path.is_dir() else None
        file_records = DOCUMENT_READERS[resolved.label_format](label_file, findings)
        for splits in dict.fromkeys(record.splits for record in file_records):
            subset = [record for record in file_records if record.splits == splits]
            names, split = [record.name for record in subset], splits[0] if splits else file_split
            if resolved.images_option:
                directory = f"{root}/{split}" if os.path.isdir(f"{root}/{split}") else root
            else:
                directory = find_image_directory(label_file, split or get_stem(label_file), names, findings)
            located = locate_images(
                names, directory, Findings(), split=split or "", trust_absolute=not resolved.images_option
            )
            if not any(located) and not split:
                located = locate_images(names, root, Findings(), trust_absolute=False)
            for record, files in zip(subset, located):
                record.files, record.splits = files, (split,) if split else ()
                name = files[0] if len(files) == 1 else "/".join([*splits, decode_url(record.name).lstrip("/")])
                record.name = get_relative_path(get_relative_path(name, root), get_directory(root))
            records += subset
    labelled = merge_duplicates([record for record in records if record.is_labelled], findings)
    used = {record.files or record.name for record in labelled}
    unlabelled = {key: record for record in records if (key := record.files or record.name) not in used}
    resolved.records = [*labelled, *unlabelled.values()]
    assign_ids(resolved.records)
    if resolved.path.is_dir():
        assign_name_splits(resolved.records)
