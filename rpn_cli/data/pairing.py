"""Pairing per-image label files with the images that have the same stem."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import product
from urllib.parse import unquote

from rpn_cli.data import layout
from rpn_cli.data.annotations import ImageRecord, MissingImage, ResolvedDataset, assign_ids
from rpn_cli.data.findings import Findings
from rpn_cli.data.locate import MAX_MATCHES, are_identical
from rpn_cli.data.paths import (
    IMAGE_SUFFIXES,
    UPLOAD_PREFIX,
    SuffixIndex,
    count_common_parts,
    get_basename,
    get_directory,
    get_relative_path,
    get_stem,
    group_by_directory,
    normalize_name,
    read_bytes,
    strip_image_suffix,
)
from rpn_cli.data.readers import labelme, voc
from rpn_cli.data.scan import PER_IMAGE_FORMATS, Inventory, classify_file, has_normalised_rows, scan_directory
from rpn_cli.errors import RpnError

OBJECT_MARKER = re.compile(rb'(?m)<object\b|"points"|^\W*\d+(\.0*)?[ \t]+[\d.]')  # in VOC, LabelMe and YOLO
IMAGE_NAME_READERS = {"voc": voc.read_image_name, "labelme": labelme.read_image_name}


def list_label_stems(label_file: str) -> Iterator[str]:
    """The stems that the file's image may have: a.xml, a.jpg.xml and 0a1b2c3d-a.xml are all labels of a.jpg."""
    yield (stem := get_stem(label_file))
    yield strip_image_suffix(stem)
    yield UPLOAD_PREFIX.sub("", unquote(stem))


def exclude_derived_images(images: Sequence[str], root: str) -> list[str]:
    """Remove masks and thumbnails. A category directory such as images/mask stays if its stems are unique."""
    groups = group_by_directory(images)
    derived = {directory for directory in groups if layout.is_derived(get_relative_path(directory, root))}
    if not derived:
        return list(images)
    stems = {directory: set(map(get_stem, paths)) for directory, paths in groups.items()}
    counts = Counter(stem for directory_stems in stems.values() for stem in directory_stems)
    excluded = {
        directory
        for directory in derived
        if any(counts[stem] > 1 for stem in stems[directory])
        or (len(derived) == len(groups) and layout.IMAGE_WORDS.isdisjoint(layout.list_words(directory[len(root) :])))
    }
    return [path for path in images if get_directory(path) not in excluded]


class LabelMatcher:
    """All label files of one directory take their images from one scope: the first of these with a match.

    1. The label directory itself, or the directories with the same key words (images/val for labels/val).
    2. Everything under the nearest ancestor directory, except other splits.
    """

    def __init__(self, images: Sequence[str], root: str, read_image_name: Callable[[str], str]) -> None:
        """`read_image_name` gives the name that a label file declares. It is often stale, so it only breaks ties."""
        self.root, self.read_image_name = root, read_image_name
        self.images = group_by_directory(images)
        prefix = layout.find_dataset_prefix(get_relative_path(paths[0], root) for paths in self.images.values())
        self.dataset_parts = f"{root}/{prefix}".split("/")
        self.by_key_words, self.by_ancestor = defaultdict(list), defaultdict(list)
        for directory in self.images:
            self.by_key_words[layout.list_key_words(directory)].append(directory)
            for ancestor in self._list_ancestors(directory):
                self.by_ancestor[ancestor].append(directory)
        self.get_index = cache(self._build_index)

    def match_labels(self, label_files: Sequence[str]) -> dict[str, list[str]]:
        """For each label file, its image: none if it is missing, and several if it is ambiguous."""
        matches: dict[str, list[str]] = {}
        scopes = {}
        for directory, paths in group_by_directory(label_files).items():
            for alternatives in self._list_scopes(directory):
                results = [(scope, [self._find_images(path, scope) for path in paths]) for scope in alternatives]
                scope, best = max(results, key=lambda result: sum(map(bool, result[1])))
                if any(best):
                    scopes[directory] = scope
                    break
            matches.update(zip(paths, best))
        # A file that matches no stem takes the image that it declares, unless that one has a label file.
        used = {image for images in matches.values() for image in images}
        for path in label_files if self.images else ():
            if not matches[path] and (declared := self.read_image_name(path)):
                directory = get_directory(path)
                all_scopes = (scope for group in self._list_scopes(directory) for scope in group)
                for scope in [scopes[directory]] if directory in scopes else all_scopes:
                    if images := self.get_index(*scope).find_matches(strip_image_suffix(declared))[1][:MAX_MATCHES]:
                        matches[path] = self._break_tie(path, [image for image in images if image not in used])
                        used.update(matches[path])
                        break
        return {path: matches[path] for path in label_files}

    def _list_ancestors(self, directory: str) -> list[str]:
        """From `directory` up to the root. Only the root, for a directory outside it."""
        parts = get_relative_path(directory, self.root).split("/") if directory.startswith(f"{self.root}/") else []
        return ["/".join([self.root, *parts[:count]]) for count in range(len(parts), -1, -1)]

    def _get_role(self, directory: str) -> str | None:
        """Ignores the directory names above the dataset."""
        parts = directory.split("/")
        return layout.get_directory_role("/".join(parts[count_common_parts(parts, self.dataset_parts) :]))

    def _list_scopes(self, directory: str) -> Iterator[list[tuple[str, str, str | None]]]:
        """Groups of alternative scopes, in order of priority. A scope is the arguments of `_build_index`."""
        nearby: list[tuple[str, str, str | None]] = [("same", directory, None), ("paired", directory, None)]
        yield nearby[::-1] if layout.is_label_directory(get_basename(directory)) else nearby
        role = self._get_role(directory)
        for ancestor in self._list_ancestors(directory):
            if role:
                yield [("split", ancestor, role)]
            yield [("under", ancestor, role)]

    def _build_index(self, relation: str, base: str, role: str | None) -> SuffixIndex[str]:
        if relation in ("same", "paired"):
            similar = self.by_key_words[layout.list_key_words(base)]
            directories = [directory for directory in similar if (directory == base) == (relation == "same")]
            return SuffixIndex((get_stem(path), path) for directory in directories for path in self.images[directory])
        roles = (role,) if relation == "split" else (role, None)
        directories = [
            directory for directory in self.by_ancestor[base] if not role or self._get_role(directory) in roles
        ]
        paths = (path for directory in directories for path in self.images[directory])
        # The leading slash keeps a shallow path from taking priority.
        return SuffixIndex((strip_image_suffix(path[len(base) :]), path) for path in paths)

    def _find_images(self, label_file: str, scope: tuple[str, str, str | None]) -> list[str]:
        if not (index := self.get_index(*scope)):
            return []
        prefix = "" if scope[0] in ("same", "paired") else f"{get_directory(label_file)}/".lstrip("/")
        for stem in list_label_stems(label_file):
            if images := index.find_matches(prefix + stem)[1]:
                break
        if len(images) > MAX_MATCHES:  # such as the first frame of every clip
            declared = index.find_matches(strip_image_suffix(self.read_image_name(label_file)))[1]
            images = (declared if 0 < len(declared) < len(images) else images)[:MAX_MATCHES]
        return self._break_tie(label_file, images) if len(images) > 1 else images

    def _break_tie(self, label_file: str, images: list[str]) -> list[str]:
        stem = get_stem(label_file)
        for name in stem, self.read_image_name(label_file):
            images = SuffixIndex((image, image) for image in images).find_matches(name)[1] or images
        images = [image for image in images if get_stem(image) == stem] or images  # in the same letter case
        return images[:1] if all(are_identical(images[0], image) for image in images[1:]) else images


def index_label_files(label_files: Sequence[str]) -> dict[str, str]:
    """One directory's label files by the stems that their images may have. An exact stem has priority."""
    index = {get_stem(path): path for path in label_files}
    for path in label_files:
        for stem in list_label_stems(path):
            index.setdefault(normalize_name(stem), path)
    return index


def build_image_record(
    root: str, files: Sequence[str], label_file: str | None = None, label_root: str = "", prefix: str = ""
) -> ImageRecord:
    """The split is that of the label file's directory, else the image's, ignoring the relative `prefix`."""
    name = get_relative_path(files[0], root) if files else ""
    splits = _get_directory_splits(get_directory(label_file), label_root, prefix) if label_file else ()
    return ImageRecord(
        name, tuple(files), label_file, splits or _get_directory_splits(get_directory(name), root, prefix)
    )


@lru_cache(4096)
def _get_directory_splits(directory: str, root: str, prefix: str) -> tuple[str, ...]:
    split = layout.get_split_name(f"{get_relative_path(directory, root)}/".removeprefix(prefix))
    return (split,) if split else ()


def mark_excluded_labels(
    resolved: ResolvedDataset, inventories: Sequence[Inventory], list_directories: Callable[[str], Collection[str]]
) -> None:
    """An image is not background if it has objects in another format, or a prediction in place of its label file.

    `list_directories` gives the label directories of an image directory.
    """
    if not (records := [record for record in resolved.records if record.files and not record.label_file]):
        return
    candidates: dict[str, list[tuple[str, bool, str | None]]] = defaultdict(list)  # path, is_prediction, role
    for inventory, name in product(inventories, PER_IMAGE_FORMATS):
        for path in inventory.predictions[name]:
            candidates[strip_image_suffix(get_stem(path))].append((path, True, None))
        for path in inventory.files[name] if name != resolved.label_format else ():
            role = layout.get_directory_role(get_directory(get_relative_path(path, inventory.root)))
            candidates[strip_image_suffix(get_stem(path))].append((path, False, role))
    for record in records:
        for path, is_prediction, role in candidates.get(get_stem(record.files[0]), ()):
            if is_prediction:
                is_match = get_directory(path) in list_directories(get_directory(record.files[0]))
            else:
                is_same_split = not role or not record.splits or role in map(layout.get_split_role, record.splits)
                is_match = is_same_split and bool(OBJECT_MARKER.search(read_bytes(path).replace(b"\0", b"")))
            if is_match:
                record.was_background |= record.is_labelled
                record.is_labelled, record.excluded_label_file = False, path


def add_paired_records(resolved: ResolvedDataset, label_files: list[str], inventory: Inventory) -> None:
    root, label_format = resolved.image_directory, resolved.label_format
    all_images = (inventory if root in inventory.directories else scan_directory(root)).list_files("image", root)
    # Images beside their label files are never masks, whatever the directory is named.
    label_directories = {
        name for name in set(map(get_directory, label_files)) if not layout.is_label_directory(get_basename(name))
    }
    originals = set(exclude_derived_images(all_images, root))
    images = [image for image in all_images if image in originals or get_directory(image) in label_directories]

    def read_image_name(label_file: str) -> str:
        with suppress(RpnError):  # reading its boxes reports the error
            if label_format in IMAGE_NAME_READERS:
                return IMAGE_NAME_READERS[label_format](label_file).replace("\\", "/")
        return ""

    matcher = LabelMatcher(images, root, read_image_name)
    matches = matcher.match_labels(label_files)
    used = {file for files in matches.values() for file in files}
    if used and resolved.path.is_dir():
        candidates = matcher.match_labels(_list_unrecognized_files(label_files, inventory))
        matches |= {path: files for path, files in candidates.items() if files and used.isdisjoint(files)}
        matches = dict(sorted(matches.items()))
    directory_pairs = {(get_directory(path), get_directory(files[0])) for path, files in matches.items() if files}
    paired_directories = {directory for directory, _ in directory_pairs}
    label_directories_by_image = defaultdict(set)
    for label_directory, image_directory in directory_pairs:
        label_directories_by_image[image_directory].add(label_directory)
    prefix = layout.find_dataset_prefix(
        [get_relative_path(f"{directory}/", inventory.root) for directory in paired_directories]
        + [get_relative_path(f"{directory}/", root) for directory in label_directories_by_image]
    )
    records, build_record = [], partial(build_image_record, root, label_root=inventory.root, prefix=prefix)
    stem_counts, stray_files = Counter(map(get_stem, label_files)), []
    for label_file, files in matches.items():
        if label_format == "yolo" and len(files) > 1 and len(set(map(get_directory, files))) == 1:
            records += [build_record([file], label_file) for file in files]  # a.jpg and a.png share a.txt
        elif files:
            records.append(build_record(files, label_file))
        elif label_format == "yolo":
            directory = get_directory(label_file)
            is_label_directory = not layout.LABEL_WORDS.isdisjoint(layout.list_words(directory[len(inventory.root) :]))
            if used and directory not in paired_directories and not is_label_directory:
                stray_files.append(label_file)
            elif has_normalised_rows(label_file):
                resolved.missing_images.append(MissingImage(label_file, build_record([], label_file).splits))
        elif classify_file(label_file) == label_format:  # else it is a stray file, such as a tool's settings
            has_image = label_format == "labelme" and labelme.has_image_data(label_file)
            records.append(record := build_record([], label_file))
            record.files = (label_file,) * has_image
            declared = read_image_name(label_file).lower()
            suffix = next((suffix for suffix in IMAGE_SUFFIXES if declared.endswith(suffix)), ".jpg")
            is_unique = stem_counts[get_stem(label_file)] == 1
            name = get_basename(label_file) if is_unique else get_relative_path(label_file, inventory.root)
            record.name = strip_image_suffix(name.rpartition(".")[0]) + suffix
    if not records:
        return
    records = merge_duplicates(records, resolved.findings)
    resolved.findings.add("labels-unlisted", "Excluded {files} in directories that match no image.", stray_files)
    _add_unlabelled_records(resolved, records, all_images, prefix)
    mark_excluded_labels(resolved, [inventory], lambda name: label_directories_by_image[name] | {name})


def _list_unrecognized_files(label_files: list[str], inventory: Inventory) -> list[str]:
    """Label files that the scan cannot recognize: empty YOLO files, and another split's directory of corrupt ones."""

    @cache
    def get_pattern(directory: str) -> tuple[str, ...]:
        return tuple(word for word in layout.list_words(directory) if word not in layout.ROLES)

    suffix = label_files[0].lower().rpartition(".")[2]
    patterns = {get_pattern(get_directory(path)) for path in label_files}
    paths = [path for path in inventory.files["other"] if get_pattern(get_directory(path)) in patterns]
    return [path for path in paths + inventory.files["empty"] if path.lower().endswith(f".{suffix}")]


def _add_unlabelled_records(
    resolved: ResolvedDataset, records: list[ImageRecord], all_images: list[str], prefix: str
) -> None:
    """Store `records` and the images without a label file in `resolved`, and assign their ids."""
    root, label_format = resolved.image_directory, resolved.label_format
    used = {file for record in records for file in record.files}
    directories = {get_directory(file) for file in used}
    excluded = {
        name for name in set(map(get_directory, all_images)) - directories if layout.is_derived(name[len(root) :])
    }
    unused = [image for image in all_images if image not in used] if resolved.path.is_dir() else []
    derived = [image for image in unused if get_directory(image) in excluded]
    resolved.findings.add("file-derived", "Excluded {images} in directories of masks or previews.", derived)
    unlabelled = [
        build_image_record(root, [image], prefix=prefix) for image in unused if get_directory(image) not in excluded
    ]
    for record in unlabelled:  # background only in YOLO, and only among images that have label files
        record.is_labelled = label_format == "yolo" and get_directory(record.files[0]) in directories
    resolved.records = records + unlabelled
    if label_format == "yolo":
        resolved.records.sort(key=lambda record: record.name)
        assign_ids(resolved.records, strip_zeros=True)
        return
    stems = [_get_label_id(record) for record in records]
    assign_ids(records, stems)
    counts = Counter([*stems, *(get_stem(record.name) for record in unlabelled)])
    for record in unlabelled:
        record.id = stem if counts[stem := get_stem(record.name)] == 1 else record.name


def _get_label_id(record: ImageRecord) -> str:
    """The label file's stem: a for a.png.xml, unless the image is a.png.jpg."""
    stem = get_stem(record.label_file or "")
    return stem if stem == get_stem(record.name) else strip_image_suffix(stem)


def merge_duplicates(records: list[ImageRecord], findings: Findings) -> list[ImageRecord]:
    """Keep the first record of each image, with the splits of all. Their label files must be identical."""
    unique: dict[object, ImageRecord] = {}
    conflicts = []
    for record in records:
        first = unique.setdefault(record.files or record.name, record)
        if first is not record:
            first.splits = tuple(dict.fromkeys(first.splits + record.splits))
            is_repeated = record.annotation is not None and first.label_file == record.label_file
            if is_repeated or not are_identical(first.label_file or "", record.label_file or ""):
                conflicts.append(f"{record.name}: {first.label_file} and {record.label_file}")
    message = "Found {images} with two sets of labels. Pass one label file or directory as the data, and `images`."
    findings.add("labelled-twice", message, conflicts, fatal=True)
    return list(unique.values())
