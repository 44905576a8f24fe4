"""Step 1 of reading a dataset: walk a directory once, and classify each file by its content.

The kinds are "image", "unsupported-image", a label format, a declaration ("yaml", "darknet", "class-list",
"split-list") and "other". Model predictions and the files that rpn generated are listed separately.
"""

import json
import mmap
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from rpn_cli.data import layout
from rpn_cli.data.findings import Findings
from rpn_cli.data.paths import (
    IMAGE_SUFFIXES,
    SAMPLE_BYTES,
    get_basename,
    get_relative_path,
    get_stem,
    is_image_name,
    read_bytes,
    read_sample,
    walk_directory,
)
from rpn_cli.outputs import find_generated_files

PER_IMAGE_FORMATS = ("voc", "labelme", "yolo")  # one label file for each image
DOCUMENT_FORMATS = ("coco", "cvat", "label-studio")  # one file for many images
FORMAT_PRIORITY = (*DOCUMENT_FORMATS, *PER_IMAGE_FORMATS)
UNSUPPORTED_IMAGE_SUFFIXES = (".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr")
CLASS_LISTS = ("classes.txt", "_darknet.labels", "_classes.txt", "labels.txt", "predefined_classes.txt")
TEXT_SUFFIXES = ("txt", "xml", "json", "yaml", "yml", "data", "names", "labels")
SAMPLE_FILES = 12  # of each suffix in each directory
SCORE_WINDOW = 65536  # bytes around a COCO file's first annotation
IMAGE_SETS = re.compile(r"(?i)(?<![^/])imagesets/(main/)?[^/]+$")
PREDICTION_DIRECTORY = re.compile(r"(?<![^/])runs/(detect|segment|pose|obb|train|val)/")  # Ultralytics' output
DECLARATION_NAME = re.compile(r"(?i)(train|val|test|classes|labels|annotations|instances)[^/]*$")
YAML_KEY = re.compile(r"""(?m)(?:^|[{,\r])\s*["']?(\w+)["']?\s*:""")
NUMBERED_NAMES = re.compile(r"""(?m)^names\s*:\s*(\[[^\]]*\]|-|\{?\s*["']?0)""")
TRACK_ID = re.compile(r"-?\d+|([2-9]|[1-9]\d+)\.0*")  # 1.0 is a confidence
SCORE = re.compile(rb'"(score|confidence)"')


@dataclass
class Inventory:
    """Sorted absolute paths, by kind."""

    root: str
    directories: set[str] = field(default_factory=set)
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    predictions: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def list_files(self, kind: str, directory: str) -> list[str]:
        """The files of `kind` in `directory` and its subdirectories."""
        paths, prefix = self.files[kind], directory.rstrip("/")
        return paths[bisect_left(paths, f"{prefix}/") : bisect_left(paths, f"{prefix}0")]  # "0" follows "/"

    def accept_predictions(self, kind: str, paths: Sequence[str]) -> None:
        self.files[kind] = sorted([*self.files[kind], *paths])
        self.predictions[kind] = sorted(set(self.predictions[kind]).difference(paths))


def scan_directory(root: str) -> Inventory:
    """`root` is absolute, with forward slashes."""
    listing = dict(walk_directory(root))
    inventory = Inventory(root, set(listing))
    prefixes = {directory: f"{get_relative_path(directory, root)}/".lstrip("/") for directory in listing}
    generated = find_generated_files(
        root, [prefixes[directory] + name for directory, names in listing.items() for name in names]
    )
    image_stems = {get_stem(name) for names in listing.values() for name in names if is_image_name(name)}
    for directory, names in listing.items():
        groups = defaultdict(list)
        is_output = bool(PREDICTION_DIRECTORY.search(prefixes[directory]))
        for name in sorted(names):
            suffix = name.rpartition(".")[2].lower() if "." in name else ""
            is_prediction = prefixes[directory] + name in generated or (
                is_output and (suffix == "txt" or is_image_name(name))
            )
            groups[suffix, is_prediction].append(f"{directory.rstrip('/')}/{name}")
        for (suffix, is_prediction), paths in groups.items():
            for kind, members in _classify_group(paths, suffix, image_stems).items():
                target = inventory.predictions if is_prediction or kind.startswith("scored-") else inventory.files
                target[kind.removeprefix("scored-")] += members
    for paths in (*inventory.files.values(), *inventory.predictions.values()):
        paths.sort()
    return inventory


def _classify_group(paths: list[str], suffix: str, image_stems: set[str]) -> dict[str, list[str]]:
    """Classify one directory's files with one suffix.

    If a sample contains per-image labels, the other files in `image_stems` have that format too, and are not opened.
    A corrupt file then reaches its reader.
    """
    if f".{suffix}" in IMAGE_SUFFIXES:
        return {"image": paths}
    if suffix not in TEXT_SUFFIXES:
        return {"unsupported-image" if f".{suffix}" in UNSUPPORTED_IMAGE_SUFFIXES else "other": paths}
    kinds = {path: classify_file(path) for path in paths[:: -(-len(paths) // SAMPLE_FILES)]}
    formats = (*PER_IMAGE_FORMATS, "scored-yolo")
    is_sample_enough = any(kind in kinds.values() for kind in formats)
    for path in paths:
        if path not in kinds and (not is_sample_enough or _may_be_declaration(path, image_stems)):
            kinds[path] = classify_file(path)
    distinct = set(kinds.values())
    default = next((kind for kind in formats if kind in distinct), None)
    groups = defaultdict(list)
    for path in paths:
        kind = kinds.get(path, "other")
        groups[default if default and kind in ("other", "empty", *formats) else kind].append(path)
    return groups


def _may_be_declaration(path: str, image_stems: set[str]) -> bool:
    if image_stems and get_stem(path) not in image_stems:
        return True
    return bool(DECLARATION_NAME.search(path, path.rfind("/"))) and not re.search(r"\d{5}[^/]*$", path)


def classify_file(path: str) -> str:
    """The kind of a text file. Predictions with scores are "scored-yolo" or "scored-coco". "empty" is for .txt."""
    text, name = read_sample(path), get_basename(path).lower()
    match name.rpartition(".")[2]:
        case "txt":
            return _classify_text(path, text)
        case "xml" if re.search(r"<annotations[\s>]", text):
            return "cvat" if b"<image " in read_bytes(path).replace(b"\0", b"") else "other"  # NULs of UTF-16
        case "xml" if re.search(r"<annotation[\s>/]", text) and "<pt>" not in text:  # MIT LabelMe has the same root
            return "voc"
        case "json":
            return _classify_json(path, text)
        case "yaml" | "yml":
            if name.startswith(("data.", "dataset.")):
                return "yaml" if len(text) > SAMPLE_BYTES or re.search(r"(?i)names|nc|train", text) else "other"
            keys = {key.lower() for key in YAML_KEY.findall(text)}
            has_splits = "train" in keys and not keys.isdisjoint(("names", "nc"))
            return "yaml" if has_splits or NUMBERED_NAMES.search(text) else "other"
        case "data" if re.search(r"(?im)^\s*(train|valid|names)\s*=", text):
            return "darknet"
    return "class-list" if name.endswith(".names") or name in CLASS_LISTS else "other"


def _classify_text(path: str, text: str) -> str:
    lines = [tokens for line in text.splitlines()[:20] if (tokens := line.split())]
    if not lines:
        return "empty"
    if rows := [tokens for tokens in lines if _is_yolo_row(tokens)]:
        return "scored-yolo" if all(map(_has_confidence, rows[:-1] or rows)) else "yolo"  # the last may be truncated
    if get_basename(path).lower() in CLASS_LISTS:
        return "class-list"
    return "split-list" if IMAGE_SETS.search(path) or layout.get_split_role(get_stem(path)) else "other"


def has_normalised_rows(path: str) -> bool:
    """Evidence that a text file without an image is a YOLO label file, and not another table of numbers."""
    return any(_is_yolo_row(line.split(), accepts_pixels=False) for line in read_sample(path).splitlines()[:20])


def _is_yolo_row(tokens: list[str], accepts_pixels: bool = True) -> bool:
    try:
        category, *values = (float(token.replace(",", ".")) for token in tokens[:5])
    except ValueError:
        return False
    return len(values) == 4 and category.is_integer() and ((accepts_pixels and len(tokens) == 5) or max(values) <= 1.1)


def _has_confidence(tokens: list[str]) -> bool:
    """A box is followed by a confidence, and perhaps a track id. An integer alone is a track id."""
    return 6 <= len(tokens) <= 7 and bool(TRACK_ID.fullmatch(tokens[-1])) == (len(tokens) == 7)


def _classify_json(path: str, text: str) -> str:
    if text.lstrip().startswith("["):
        has_tasks = re.search(r'"(annotations|completions)"\s*:', text) and re.search(r'"(data|result)"\s*:', text)
        return "label-studio" if has_tasks else "other"
    # A long polygon and the embedded image can keep "imagePath" out of the sample.
    has_shapes = re.search(r'"shapes"\s*:\s*\[|"imagePath"\s*:', text) and ('"image' in text or '"points"' in text)
    if has_shapes and not re.search(r'"images"\s*:', text):
        return "labelme"
    is_run_split = get_basename(path).startswith("split-") and text.startswith('{"info": {"description": "Images from ')
    if not text or is_run_split:  # the reader reports an empty train.json
        return "coco" if not text and layout.get_split_role(get_stem(path)) in ("train", "val") else "other"
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:  # noqa: PTH123
        encoding = json.detect_encoding(content[:4])

        def find_key(key: str) -> int:
            return content.find(f'"{key}"'.encode("utf-16-le" if "16" in encoding else "utf-8")[:-1])

        if find_key("images") < 0:
            return "other"
        if (start := find_key("image_id")) < 0 or (find_key("bbox") < 0 and find_key("segmentation") < 0):
            return "other" if text.rstrip().endswith("}") else "coco"  # the reader reports a truncated file
        window = content[max(0, start - SCORE_WINDOW) : start + SCORE_WINDOW].replace(b"\0", b"")
        return "scored-coco" if SCORE.search(window) and _has_scores(content[:].decode(encoding, "replace")) else "coco"


class _ScoredAnnotation(msgspec.Struct, gc=False):
    score: float | None = None
    confidence: float | None = None


class _ScoredDocument(msgspec.Struct):
    annotations: list[_ScoredAnnotation]


def _has_scores(text: str) -> bool:
    """Every annotation has a score. Converters write the constant 1 for labels, so that does not count."""
    try:
        annotations = msgspec.json.decode(text, type=_ScoredDocument, strict=False).annotations
    except (msgspec.DecodeError, RecursionError):
        return False
    scores = {item.confidence if item.score is None else item.score for item in annotations}
    return None not in scores and not scores <= {1}


def report_predictions(inventories: Sequence[Inventory], findings: Findings) -> None:
    paths = {path for inventory in inventories for name in FORMAT_PRIORITY for path in inventory.predictions[name]}
    message = "Excluded {files} of predictions. To read them as labels, pass that file or directory itself as the data."
    findings.add("predictions-excluded", message, sorted(paths))
