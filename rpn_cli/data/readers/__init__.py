"""Step 3 of reading a dataset: parse the selected label files into flat arrays. A format is a line in `READERS`."""

from collections.abc import Callable
from dataclasses import replace

from rpn_cli.data.annotations import Annotations, ImageRecord, ReadRequest, ResolvedDataset
from rpn_cli.data.findings import Findings
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.readers import coco, cvat, label_studio, labelme, voc, yolo
from rpn_cli.data.readers.rows import BoxRows
from rpn_cli.errors import RpnError

RecordReader = Callable[[ResolvedDataset, list[ImageRecord], ReadRequest, Findings], Annotations]
READERS: dict[str, RecordReader] = {
    "yolo": yolo.read_boxes,
    "voc": voc.read_boxes,
    "labelme": labelme.read_boxes,
    "cvat": cvat.read_boxes,
    "label-studio": label_studio.read_boxes,
    "none": lambda resolved, records, *_: BoxRows(records, lambda *_: None).build_annotations(resolved, ""),
}
MAX_BACKGROUND_FRACTION = 1 / 3  # of a split's images, without `unlabelled`


def read_annotations(resolved: ResolvedDataset, request: ReadRequest, findings: Findings) -> Annotations:
    """An image has the same name and id in every selection of splits."""
    _validate_splits(resolved, request, findings)
    if request.needs_labels and any(record.splits for record in resolved.records if record.is_labelled):
        unassigned = [record.name for record in resolved.records if record.label_file and not record.splits]
        findings.add("split-unassigned", "Found {images} with labels in no split, which no split reads.", unassigned)
    if resolved.label_format == "coco":
        annotations = coco.read_files(resolved, request, findings)
    else:
        records = _select_records(resolved, request, findings)
        annotations = READERS[resolved.label_format](resolved, records, request, findings)
    return replace(annotations, dataset=replace(annotations.dataset, path=resolved.path))


def _validate_splits(resolved: ResolvedDataset, request: ReadRequest, findings: Findings) -> None:
    unlabelled = resolved.unlabelled_splits if request.needs_labels else {}
    predictions = [finding.format_line() for finding in resolved.findings if finding.kind == "predictions-excluded"]
    for kind, errors in ("split-absent", resolved.missing_splits), ("labels-absent", unlabelled):
        for split, error in errors.items():
            message = " ".join([error, *(predictions if kind == "labels-absent" else [])])
            if split in request.splits or not (resolved.records or resolved.coco_files):
                raise RpnError(message)
            if not request.splits:
                findings.add(kind, message, [split], fatal=get_split_role(split) != "test")
    missing = [item.reference for item in resolved.missing_images if request.includes(item.splits)]
    message = "Found no image for {entries} of the labels or split lists. Restore them, or pass `skip_missing=True`."
    if request.skip_missing:
        message = "Excluded {entries} of the labels or split lists without an image."
    findings.add("label-without-image", message, missing, fatal=not request.skip_missing)


def _select_records(resolved: ResolvedDataset, request: ReadRequest, findings: Findings) -> list[ImageRecord]:
    labelled_splits = {record.splits for record in resolved.records if record.is_labelled}
    requested = {splits for splits in {record.splits for record in resolved.records} if request.includes(splits)}
    records = [record for record in resolved.records if record.splits in requested]

    def is_selected(record: ImageRecord) -> bool:
        if record.is_labelled and (record.label_file or not record.files):
            return True
        if request.is_legacy and record.was_background:
            return True
        if request.unlabelled == "background":
            return record.splits in labelled_splits and not record.excluded_label_file
        return record.is_labelled and request.unlabelled != "skip"

    if request.needs_labels and resolved.label_format != "none":
        excluded = [record for record in records if not is_selected(record)]
        names = [record.name for record in excluded if not record.excluded_label_file]
        findings.add("image-unlabelled", "Excluded {images} without labels.", names)
        names = [f"{record.name}: {record.excluded_label_file}" for record in excluded if record.excluded_label_file]
        message = "Excluded {images} whose only label file is a prediction or has another format."
        findings.add("image-label-excluded", message, names)
        records = list(filter(is_selected, records))
        _report_background(records, request, findings)
    if not records:
        selection = f"the split {request.splits[0]!r} of " if request.splits else ""
        raise RpnError(f"Found no label file for any image of {selection}{resolved.path}.")
    return records[: request.limit]


def _report_background(records: list[ImageRecord], request: ReadRequest, findings: Findings) -> None:
    """Many images without a label file are more likely an unfinished dataset than background."""
    background = [record for record in records if record.files and not record.label_file]
    for split in sorted({name for record in background for name in record.splits or ("",)}):
        is_read = not request.splits or split in request.splits
        names = [record.name for record in background if split in (record.splits or ("",))]
        total = sum(split in (record.splits or ("",)) for record in records)
        if is_read and not (request.unlabelled or request.is_legacy) and len(names) > MAX_BACKGROUND_FRACTION * total:
            message = (
                f"Found no label file for {{images}} of {total:,}{f' in the split {split!r}' if split else ''}. Pass "
                '`unlabelled="skip"` to exclude them, or `unlabelled="background"` if they contain no objects.'
            )
            return findings.add("unlabelled-unspecified", message, names, fatal=True)
    message = "Read {images} without a label file as background."
    return findings.add("unlabelled-as-background", message, background, lambda record: record.name)
