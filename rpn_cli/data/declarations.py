"""Files that declare a YOLO dataset: data.yaml, Darknet's .data, and class lists. `download` is never run."""

# ruff: noqa: PTH110, PTH112
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from rpn_cli.data import layout
from rpn_cli.data.annotations import ImageRecord, MissingImage, ResolvedDataset, assign_ids
from rpn_cli.data.locate import find_moved_path, read_image_list
from rpn_cli.data.pairing import exclude_derived_images, index_label_files, mark_excluded_labels
from rpn_cli.data.paths import (
    find_collisions,
    get_absolute_path,
    get_basename,
    get_directory,
    get_real_path,
    get_relative_path,
    get_stem,
    group_by_directory,
    is_image_name,
    is_within,
    list_path_suffixes,
    normalize_name,
    read_lines,
    read_text,
)
from rpn_cli.data.scan import Inventory, classify_file, has_normalised_rows, report_predictions, scan_directory
from rpn_cli.errors import RpnError
from rpn_cli.outputs import find_generated_files

NULL_VALUES = ("", "null", "Null", "NULL", "~", "None")
DEFAULT_STEMS = ("data", "dataset", "obj")
STOCK_CLASS_LISTS = ("coco.names", "voc.names", "9k.names", "openimages.names", "predefined_classes.txt")
LABEL_DIRECTORY_NAMES = ("labels", "Labels", "label", "annotations")
MAX_CLASSES = 100_000


@dataclass
class Declaration:
    path: str  # absolute
    root: str  # the value of `path`
    splits: dict[str, list[str]]  # directories and lists, as declared
    class_names: dict[int, str]
    keypoint_value_count: int
    class_list: str | None = None  # the file that `names` refers to

    @property
    def is_darknet(self) -> bool:
        return self.path.lower().endswith(".data")

    def resolve_path(self, declared: str, data_directory: str | None = None) -> str | None:
        """The file or directory that `declared` denotes, also if the dataset has moved. None if there is none."""
        base, declared, root = get_directory(self.path), declared.replace("\\", "/"), self.root.replace("\\", "/")
        is_absolute = declared.startswith("/") or ":" in declared
        full_path = declared if is_absolute or not root else f"{root.rstrip('/')}/{declared}"
        # Roboflow writes ../train/images for the directory beside the YAML. Ultralytics starts at datasets/.
        candidates = [Path(base, declared.removeprefix("../"))] if not root else []
        candidates += [Path(base, prefix, full_path) for prefix in ("", "datasets", "../datasets")[: 3 if root else 1]]
        path = next((get_absolute_path(path) for path in candidates if os.path.exists(path)), None)
        if path is None:
            return find_moved_path(full_path, base)
        if data_directory and not is_within(path, data_directory):
            # A copied dataset still declares the original's absolute paths.
            copies = (
                f"{base}/{suffix}" for suffix in list_path_suffixes(path.lstrip("/")) if layout.get_split_role(suffix)
            )
            return next(filter(os.path.exists, copies), path)
        return path


def is_stray_declaration(path: str, inventory: Inventory) -> bool:
    """A file in a subdirectory without labels declares only what it resolves to: a cloned repository has its own."""
    if get_directory(path) == inventory.root or inventory.list_files("yolo", get_directory(path)):
        return False
    try:
        declaration = read_declaration(path)
    except RpnError:
        return get_stem(path) not in DEFAULT_STEMS
    if not declaration.splits:
        return get_stem(path) not in DEFAULT_STEMS
    files = _DeclaredFiles(inventory, accepts_predictions=False)

    def has_labels(location: str) -> bool:
        if not os.path.isdir(location):
            return is_within(location, inventory.root)
        return any(inventory.list_files("yolo", directory) for directory in files.list_label_directories(location))

    locations = (declaration.resolve_path(text, inventory.root) for text in chain(*declaration.splits.values()))
    return not any(not inventory.files["yolo"] or has_labels(location) for location in locations if location)


def select_declaration(paths: Sequence[str]) -> Declaration | None:
    """The outermost of a directory's declarations. Several that declare different splits are an error."""
    depth = min((path.count("/") for path in paths), default=0)
    paths = [path for path in paths if path.count("/") == depth]
    declarations = [read_declaration(path) for path in paths if get_stem(path) in DEFAULT_STEMS]
    declarations = declarations or list(map(read_declaration, paths))
    declarations = [declaration for declaration in declarations if declaration.splits] or declarations

    def resolve_splits(declaration: Declaration) -> dict[str, list[str | None]]:
        return {split: list(map(declaration.resolve_path, paths)) for split, paths in declaration.splits.items()}

    for other in declarations[1:]:
        if resolve_splits(other) != resolve_splits(declarations[0]):
            raise RpnError(f"{declarations[0].path} and {other.path} declare different datasets. Pass one of them.")
    return declarations[0] if declarations else None


def read_declaration(path: str) -> Declaration:
    if path.lower().endswith(".data"):
        pairs = re.findall(r"(?m)^\s*(\w+)[ \t]*=(.*)", read_text(path))
        document = {key: value for key, value in pairs if key != "eval"}  # Darknet's `eval` is a metric
    else:
        document = _parse_yaml(path)
    # CVAT writes each subset as `NAME: NAME.txt`.
    splits = {
        key: values
        for key, value in document.items()
        if (values := _list_strings(value)) and (key.lower() in layout.ROLES or values == [f"{key}.txt"])
    }
    names = document.get("names")
    try:
        shape = [int(side) for side in _list_strings(document.get("kpt_shape"))]
        class_count = min(int(next(iter(_list_strings(document.get("nc"))), "0")), MAX_CLASSES)
        items = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
        class_names = {int(index): name for index, name in items}
    except ValueError as error:
        raise RpnError(f"{path}: nc, kpt_shape and the keys of names must be integers.") from error
    if not all(isinstance(name, str) for name in class_names.values()):
        raise RpnError(f"{path}: names must be a list of class names, or map each class id to a name.")
    root = next(iter(_list_strings(document.get("path"))), "")
    declaration = Declaration(path, root, splits, class_names, shape[0] * shape[1] if len(shape) == 2 else 0)
    # Ultralytics resolves a relative `path` from the working directory. All splits must come from one root.
    required = [text for split in splits if layout.get_split_role(split) != "test" for text in splits[split]]
    if root and required and not any(map(declaration.resolve_path, required)):
        roots = map(get_absolute_path, (root, f"datasets/{root}"))
        complete = (name for name in roots if all(os.path.exists(Path(name, text)) for text in required))
        declaration.root = next(complete, root)
    if isinstance(names, str) and names.strip() not in NULL_VALUES:
        if not (class_list := declaration.resolve_path(names.strip())):
            raise RpnError(f"{path} declares the class list {names.strip()}, which does not exist. Correct the path.")
        declaration.class_list, declaration.class_names = class_list, dict(enumerate(read_lines(class_list)))
    declaration.class_names = declaration.class_names or {index: f"class_{index}" for index in range(class_count)}
    return declaration


def _parse_yaml(path: str) -> dict[str, Any]:
    import yaml  # slow to import, and only this format needs it

    class StringLoader(yaml.BaseLoader):
        """Constructs only strings, lists and dictionaries, so that a class named "no" or "007" keeps its name."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep=True)
            merged = mapping.pop("<<", [])
            for defaults in merged if isinstance(merged, list) else [merged]:
                mapping = defaults | mapping
            return mapping

    try:
        document = yaml.load(read_text(path), StringLoader)
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise RpnError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(document, dict):
        raise RpnError(f"{path} is not a YOLO data.yaml, which has the keys train, val and names.")
    return document


def _list_strings(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text.strip() for text in values if isinstance(text, str) and text.strip() not in NULL_VALUES]


def read_class_lists(paths: Sequence[str]) -> tuple[list[str], dict[int, str]]:
    """The outermost class lists, which must agree, and their names by class id."""

    def get_rank(path: str) -> tuple[bool, int]:
        return get_basename(path) in STOCK_CLASS_LISTS, path.count("/")

    best_rank = min(map(get_rank, paths))
    first, *others = [path for path in paths if get_rank(path) == best_rank]
    notes_names = _read_label_studio_classes(notes := f"{get_directory(first)}/notes.json")
    class_names = notes_names or dict(enumerate(read_lines(first)))
    for path in others:
        if any(class_names.setdefault(index, name) != name for index, name in enumerate(read_lines(path))):
            raise RpnError(f"The class lists {first} and {path} disagree. Correct one, or put names in a data.yaml.")
    return [first, *others, *[notes] * bool(notes_names)], class_names


def _read_label_studio_classes(path: str) -> dict[int, str]:
    """Label Studio writes the ids of its notes.json into the rows. Its classes.txt may be in another order."""
    if not os.path.exists(path) or '"categories"' not in (text := read_text(path)):
        return {}
    try:
        return {int(category["id"]): str(category["name"]) for category in json.loads(text)["categories"]}
    except (ValueError, LookupError, TypeError) as error:
        raise RpnError(f'{path} must list "categories", each with an integer "id" and a "name".') from error


def add_class_names(resolved: ResolvedDataset, inventory: Inventory, declaration: Declaration | None) -> None:
    class_lists, root = inventory.files["class-list"], Path(inventory.root)
    # A subdirectory of a dataset has that dataset's class names.
    if layout.get_split_role(root.name) or layout.is_label_directory(root.name):
        for parent in root.parents[:2]:
            names = sorted(name for name in next(os.walk(parent), ("", [], []))[2] if not name.endswith(".json"))
            kinds = {path: classify_file(path) for name in names if (path := (parent / name).as_posix())}
            declaration = declaration or select_declaration([path for path in kinds if kinds[path] == "yaml"])
            class_lists = class_lists or [path for path in kinds if kinds[path] == "class-list"]
    if declaration:
        resolved.declarations[:0] = filter(None, [declaration.path, declaration.class_list])
        resolved.class_names, resolved.keypoint_value_count = declaration.class_names, declaration.keypoint_value_count
    if not resolved.class_names and class_lists:
        paths, resolved.class_names = read_class_lists(class_lists)
        resolved.declarations += paths


class _DeclaredFiles:
    """Lists the directories that a declaration leads to, scanning those that `inventory` does not cover."""

    def __init__(self, inventory: Inventory | None, accepts_predictions: bool) -> None:
        self.inventories = dict.fromkeys(inventory.directories, inventory) if inventory else {}
        self.accepts_predictions = accepts_predictions
        self.scanned: list[Inventory] = []
        self.get_label_index = cache(self._build_label_index)

    def list_files(self, kind: str, directory: str) -> list[str]:
        if directory not in self.inventories:
            if not os.path.isdir(directory):
                return []
            self.scanned.append(inventory := scan_directory(directory))
            self.inventories |= dict.fromkeys(inventory.directories, inventory)
            if self.accepts_predictions:
                inventory.accept_predictions("yolo", inventory.predictions["yolo"])
        return self.inventories[directory].list_files(kind, directory)

    def list_label_directories(self, image_directory: str) -> list[str]:
        """With "labels" for the path's last "images", or last synonym; then the directory itself, and its labels/."""
        directories: list[str] = []
        for directory in image_directory, get_real_path(image_directory):
            parts = directory.split("/")
            indices = [index for index, part in enumerate(parts) if part.lower() in layout.IMAGE_WORDS]
            for index in [index for index in indices if parts[index] == "images"][-1:] + indices[-1:]:
                names = ["/".join([*parts[:index], word, *parts[index + 1 :]]) for word in LABEL_DIRECTORY_NAMES]
                directories += names if index == indices[-1] else filter(os.path.isdir, names)
            directories += [directory, f"{directory}/labels"]
        return list(dict.fromkeys(directories))

    def _build_label_index(self, image_directory: str) -> dict[str, str]:
        directories, index = self.list_label_directories(image_directory), dict[str, str]()
        # A file that was not recognized still reaches the reader, which reports it.
        for kind, scope in ("other", directories[:1]), ("empty", directories), ("yolo", directories):
            for directory in reversed(scope):
                paths = group_by_directory(self.list_files(kind, directory)).get(directory, [])
                index |= index_label_files([path for path in paths if path.lower().endswith(".txt")])
        return index

    def find_label_file(self, image: str) -> str | None:
        index, stem = self.get_label_index(get_directory(image)), get_stem(image)
        return index.get(stem) or index.get(normalize_name(stem))


def resolve_declaration(path: Path, declaration: Declaration, inventory: Inventory | None) -> ResolvedDataset:
    base, name = get_directory(declaration.path), get_basename(declaration.path)
    root = inventory.root if inventory and declaration.is_darknet else base
    resolved = ResolvedDataset(path, "yolo", root)
    files = _DeclaredFiles(inventory, not inventory and bool(find_generated_files(base, [name])))
    records: dict[object, ImageRecord] = {}
    declared_labels: dict[str, list[str]] = {}  # the splits of each label file that a declared directory covers
    splits = declaration.splits | _find_sibling_splits(declaration, inventory)
    data_directory = inventory.root if inventory else None
    locations = {text: declaration.resolve_path(text, data_directory) or "" for text in chain(*splits.values())}
    locations |= {text: "" for text, _ in find_collisions(locations.items())}
    images_by_split = {}
    for split, declared_paths in splits.items():
        if missing := [text for text in declared_paths if not locations[text]]:
            message = f"{name} declares {missing[0]} as its {split} split, which does not exist. Correct or remove it."
            resolved.missing_splits[split] = message
            continue
        images: list[tuple[str, tuple[str, ...]]] = []
        for location in map(locations.__getitem__, declared_paths):
            if os.path.isdir(location):
                images += [(image, (image,)) for image in _list_declared_images(location, files)]
                for directory in files.list_label_directories(location):
                    if label_files := files.list_files("yolo", directory):
                        for file in label_files:
                            declared_labels.setdefault(file, []).append(split)
                        break
            elif is_image_name(location):
                images.append((location, (location,)))
            else:
                images += read_image_list(location, base)
                resolved.declarations.append(location)
        if not images:
            message = f"{name} declares {declared_paths[0]} as its {split} split, which is empty. Correct or remove it."
            resolved.missing_splits[split] = message
        images_by_split[split] = images

    disjoint = (images for split, images in images_by_split.items() if layout.get_split_role(split) != "trainval")
    listed = chain(*disjoint) if resolved.declarations else ()  # only the lines of lists can collide
    collisions = find_collisions((line, matches[0]) for line, matches in listed if matches)
    for split, images in images_by_split.items():
        for line, candidates in images:
            matches = () if candidates and (line, candidates[0]) in collisions else candidates
            if (record := records.get(matches or line)) is None:
                label_file = files.find_label_file(matches[0]) if matches else None
                record = ImageRecord(get_relative_path(matches[0], root) if matches else line, matches, label_file)
                records[matches or line] = record
            record.splits += (split,) * (split not in record.splits)

    resolved.records = list(records.values())
    if declaration.is_darknet:
        resolved.records.sort(key=lambda record: record.name)
    assign_ids(resolved.records, strip_zeros=True)
    labelled_splits = {split for record in resolved.records if record.label_file for split in record.splits}
    for record in resolved.records:
        record.is_labelled = not record.files or not labelled_splits.isdisjoint(record.splits)
    for split in {split for record in resolved.records if not record.is_labelled for split in record.splits}:
        if layout.get_split_role(split) != "test":
            image = next(record.files[0] for record in resolved.records if split in record.splits and record.files)
            expected = f"{files.list_label_directories(get_directory(image))[0]}/{get_stem(image)}.txt"
            message = f"Found no label file for any image of the split {split!r} in {name}, such as {expected}."
            resolved.unlabelled_splits[split] = message
    mark_excluded_labels(resolved, [*filter(None, [inventory]), *files.scanned], cache(files.list_label_directories))

    used = {record.label_file for record in resolved.records}
    orphans = [file for file in declared_labels if file not in used and has_normalised_rows(file)]
    resolved.missing_images = [MissingImage(file, tuple(declared_labels[file])) for file in orphans]
    add_class_names(resolved, inventory or Inventory(base), declaration)
    if inventory:
        resolved.unlisted_images = partial(exclude_derived_images, inventory.files["image"], inventory.root)
        unused = [file for file in inventory.files["yolo"] if file not in used and file not in declared_labels]
        resolved.findings.add("labels-unlisted", f"Excluded {{files}} of labels that {name} does not cover.", unused)
    report_predictions(
        [scan for scan in files.scanned if not inventory or not is_within(scan.root, inventory.root)], resolved.findings
    )
    return resolved


def _find_sibling_splits(declaration: Declaration, inventory: Inventory | None) -> dict[str, list[str]]:
    """In `inventory`, a directory `val` or `test` beside `train` is a split if the declaration has no such key."""
    if not inventory:
        return {}
    base, splits = get_directory(declaration.path), declaration.splits
    paths = {split: declaration.resolve_path(splits[split][0], inventory.root) or "" for split in splits}
    parts = get_relative_path(paths.get("train", ""), base).split("/")
    roles = [role for role in ("val", "test") if "train" in parts and role not in map(layout.get_split_role, splits)]
    siblings = {
        role: find_moved_path("/".join(role if part == "train" else part for part in parts), base) for role in roles
    }
    return {
        role: [path] for role, path in siblings.items() if path in inventory.directories and path not in paths.values()
    }


def _list_declared_images(directory: str, files: _DeclaredFiles) -> list[str]:
    """Without subdirectories of masks or previews, unless they have label files."""
    images = files.list_files("image", directory)
    excluded = {
        name
        for name in set(map(get_directory, images))
        if layout.is_derived(get_relative_path(name, directory)) and not files.get_label_index(name)
    }
    return [image for image in images if get_directory(image) not in excluded] or images
