"""Errors that identify unsupported input: files that are no dataset, and labels in other formats."""

import re
from pathlib import Path

from rpn_cli.data import layout
from rpn_cli.data.paths import get_directory, get_relative_path, get_stem, group_by_directory, read_sample
from rpn_cli.data.scan import SAMPLE_FILES, UNSUPPORTED_IMAGE_SUFFIXES, Inventory
from rpn_cli.errors import RpnError

FORMAT_LIST = "COCO, YOLO, VOC, LabelMe, CVAT for images or Label Studio JSON"
DATA_ADVICE = f"Pass a label file, a YOLO data.yaml, or a directory of images and labels ({FORMAT_LIST})."
CONVERT_ADVICE = f"Convert them to {FORMAT_LIST}."
FILE_TYPES = (
    (
        ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv .flv .mts .3gp",
        "a video",
        "Save its frames as images first, as with ffmpeg -i VIDEO frames/%06d.jpg.",
    ),
    (".zip .tar .gz .tgz .bz2 .xz .zst .7z .rar", "an archive", "Unpack it, and pass the directory."),
    (".safetensors .pt .pth .pt2 .ckpt .onnx .weights .h5 .tflite .engine", "a model", DATA_ADVICE),
    (".npz .npy .pkl .pickle", "a file of arrays, such as proposals", DATA_ADVICE),
    (".pdf", "a PDF", "Save its pages as images first."),
    (".xlsx .xls .ods .parquet .arrow", "a table", DATA_ADVICE),
    (" ".join(UNSUPPORTED_IMAGE_SUFFIXES), "an image in an unsupported format", "Convert it to JPEG or PNG."),
)
_NUMBER = r"-?\d+(?:\.\d+)?"
# A format's name, suffixes and identifying pattern. The first match applies.
LABEL_SIGNATURES = (
    ("CVAT for video", ".xml", r"<annotations>[\s\S]*<(meta|track)\b"),
    ("dlib XML", ".xml", r"<dataset>[\s\S]*<box\b"),
    ("Label Studio JSON-MIN", ".json", r'"annotation_id"[\s\S]*"original_width"|"original_width"[\s\S]*"annotator"'),
    ("Create ML JSON", ".json", r'"annotations"[\s\S]*"coordinates"'),
    ("VGG Image Annotator", ".json .csv", r"shape_attributes|_via_"),
    ("Supervisely JSON", ".json", r'"(classTitle|geometryType)"'),
    ("BDD100K JSON", ".json", r'"box2d"'),
    ("CrowdHuman ODGT", ".odgt", r'"gtboxes"'),
    ("JSON Lines", ".jsonl .ndjson .manifest", r'"(bbox|bboxes|boxes|objects|annotations)"'),
    ("CSV", ".csv .tsv", r"(?i)\A[^\n]*(x_?min|bbox|\bx1\b|x_?cent|\bx\W+y\W+w|BoxesString)"),
    ("CSV", ".csv .tsv", rf"(?i)\.(jpe?g|png)\W+({_NUMBER}[,;\t]\s*){{3}}\d"),
    ("TFRecord", ".tfrecord .tfrecords .record", r"image/object"),
    ("KITTI", ".txt", rf"(?m)^[A-Za-z_]+( {_NUMBER}){{14,15}}\s*$"),
    ("DOTA", ".txt", rf"(?m)^({_NUMBER} ){{8}}[A-Za-z]"),
    ("VisDrone or MOT", ".txt", rf"(?m)^({_NUMBER},){{7,9}}{_NUMBER},?\s*$"),
    ("Keras YOLO", ".txt", rf"(?i)\.(jpe?g|png) ({_NUMBER},){{4}}"),
    ("WIDER FACE", ".txt", r"\.jpg\s+\d+\s+(\d+ ){9}"),
    ("PASCAL 1.00 text", ".txt", r"Bounding box for object"),
)
# These apply only to a file that has an image's stem or a word such as "labels" in its path.
GENERIC_SIGNATURES = (
    ("text", ".txt .csv", rf"(?m)^[^\n\d]*({_NUMBER}[ ,;\t]+){{3}}{_NUMBER}"),
    ("JSON", ".json", r'(?i)"(bbox|bboxes|box|boxes|bndbox|polygon|x_?min|bounding_?box)"'),
    ("XML", ".xml", r"(?i)<(\w*box|polygon|x_?min|HRSC_Object)"),
    ("MATLAB", ".mat", r"MATLAB"),
)
LABEL_DIRECTORY = re.compile(r"(?i)(?<![^/])(\w+_)?(annotations?|labels?|masks?|gt|segmentation(class|object)?)/")


def describe_file_type(path: str | Path) -> str | None:
    """A message for a video, an archive or the like."""
    for suffixes, description, advice in FILE_TYPES:
        if str(path).lower().endswith(tuple(suffixes.split())):
            return f"{path} is {description}, not a dataset. {advice}"
    return None


def reject_unsupported_labels(path: str | Path) -> None:
    if name := _match_signature(str(path), LABEL_SIGNATURES):
        raise RpnError(f"{path} contains {name} labels, which are not supported. {CONVERT_ADVICE}")


def find_unsupported_labels(inventory: Inventory) -> tuple[str, list[str]]:
    """The name of an unsupported label format and its files, or an empty list."""
    images, others = inventory.files["image"], inventory.files["other"] + inventory.files["split-list"]
    stems = set(map(get_stem, images))
    for directory, paths in group_by_directory(others).items():
        for path in paths[:: -(-len(paths) // SAMPLE_FILES)]:
            words = layout.list_words(f"{get_relative_path(directory, inventory.root)}/{get_stem(path)}")
            is_likely = get_stem(path) in stems or not layout.LABEL_WORDS.isdisjoint(words)
            if name := _match_signature(path, LABEL_SIGNATURES + GENERIC_SIGNATURES * is_likely):
                return name, [path, *(other for other in paths if other != path and get_stem(other) in stems)]
    # Files of any type in a directory for labels or masks, with the stems of the images outside it.
    start = len(inventory.root)
    directories = {name for name in inventory.directories if LABEL_DIRECTORY.search(f"{name[start:]}/")}
    stems = {get_stem(path) for path in images if get_directory(path) not in directories}
    for name, paths in ("pixel mask", images), ("unknown", others):
        if matches := [path for path in paths if get_directory(path) in directories and get_stem(path) in stems]:
            return name, matches
    return "", []


def _match_signature(path: str, signatures: tuple[tuple[str, str, str], ...]) -> str | None:
    patterns = [(name, pattern) for name, suffix, pattern in signatures if path.lower().endswith(tuple(suffix.split()))]
    text = read_sample(path) if patterns else ""
    return next((name for name, pattern in patterns if re.search(pattern, text)), None)
