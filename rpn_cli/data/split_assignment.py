"""Assigning images to splits where no YAML declares them: by split lists, else by directory names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain

from rpn_cli.data import layout
from rpn_cli.data.annotations import ImageRecord, MissingImage, ResolvedDataset
from rpn_cli.data.paths import (
    IMAGE_SUFFIXES,
    SuffixIndex,
    find_collisions,
    get_basename,
    get_directory,
    get_relative_path,
    get_stem,
    is_image_name,
    read_lines,
    strip_image_suffix,
)
from rpn_cli.data.readers import coco
from rpn_cli.data.scan import IMAGE_SETS, Inventory
from rpn_cli.errors import RpnError

COLUMNS_AFTER_IMAGE = re.compile(rf"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})[\s,;].*")
MAX_LIST_DEPTH = 3  # directories
CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")
EXTRA_COLUMNS = re.compile(r"(\s+-?\d+){1,4}$|\s+\S+\.xml$")


def assign_splits(resolved: ResolvedDataset, inventory: Inventory, declared_lists: dict[str, str]) -> None:
    """On entry, each record has the split that its directory's name suggests. `declared_lists` maps paths to splits."""
    labelled = [record for record in resolved.records if record.is_labelled]
    valid = _select_split_names({record.splits for record in labelled})
    for record in resolved.records:
        if record.splits and record.splits[0] not in valid:
            is_unlabelled_split = not record.is_labelled and layout.is_standard_split(record.splits[0])
            record.splits = record.splits if is_unlabelled_split else ()
    _apply_lists(resolved, inventory, declared_lists)
    roles = {layout.get_split_role(split) for splits in {record.splits for record in labelled} for split in splits}
    if roles & {"val", "test"} and not roles & {"train", "trainval"}:
        for record in labelled:
            record.splits = record.splits or ("train",)
    if any(record.splits for record in labelled):
        for record in labelled:  # an image is background only within a split
            record.is_labelled = bool(record.label_file or record.splits or not record.files)


def assign_name_splits(records: Sequence[ImageRecord]) -> None:
    """Assign the splits that the directories in the images' names denote, if there are several and none is set."""
    prefix = layout.find_dataset_prefix(f"./{record.name}" for record in records)
    if prefix and not any(record.splits for record in records):
        for record in records:
            split = layout.get_split_name(get_directory(f"./{record.name}".removeprefix(prefix)))
            record.splits = (split,) if split else ()


def assign_coco_splits(resolved: ResolvedDataset, inventory: Inventory) -> None:
    """Set `resolved.records` if the annotation files' names leave images without a split that other rules assign."""
    roles = {path: layout.get_split_role(split) for path, split in resolved.coco_files.items()}
    distinct = set(roles.values())
    if distinct & {"val", "test"} and (None not in distinct or distinct & {"train", "trainval"}):
        return
    records = list(chain(*coco.list_records(resolved, list(roles)).values()))
    splits = {path: (split,) for path, split in resolved.coco_files.items() if roles[path]}
    splits_by_name = {record.name: splits[record.label_file] for record in records if record.label_file in splits}
    for record in records:
        record.splits = splits.get(record.label_file or "") or splits_by_name.get(record.name, ())
    assign_name_splits(records)
    resolved.records, initial_splits = records, [splits.get(record.label_file or "", ()) for record in records]
    assign_splits(resolved, inventory, {})
    if all(record.splits in ((), initial) for record, initial in zip(records, initial_splits)):
        resolved.records = []
    elif list(roles.values()).count(None) > 1:  # each of several files remains a split
        for record in records:
            if not roles[path := record.label_file or ""]:
                record.splits += (resolved.coco_files[path],)


def _select_split_names(suggested: set[tuple[str, ...]]) -> set[str]:
    """The directory names that are splits. "freight_train" beside "car", or "train" alone beside it, is a category."""
    names = {name for splits in suggested for name in splits}
    is_partition = () not in suggested

    counterparts = Counter(key for key, _ in {(layout.strip_role(name), layout.get_split_role(name)) for name in names})
    if not is_partition or len(set(map(layout.get_split_role, names))) < 2:
        names = {name for name in names if layout.is_standard_split(name) or counterparts[layout.strip_role(name)] > 1}
    is_category = {layout.get_split_role(name) for name in names} == {"train"} and len(suggested) > len(names)
    return set() if is_category else names


def _select_lists(inventory: Inventory) -> dict[str, str]:
    """Each list's split. A per-class list, such as cat_val.txt, applies only where there is no val.txt."""
    paths, max_depth = inventory.files["split-list"], inventory.root.count("/") + 1 + MAX_LIST_DEPTH
    image_sets = [path for path in paths if IMAGE_SETS.search(path)]
    has_main = any(layout.is_standard_split(get_stem(path).rpartition("_")[2]) for path in image_sets)
    paths = image_sets if has_main else [path for path in paths if path.count("/") <= max_depth]
    stems = set(map(get_stem, paths))
    lists = {}
    for path in paths:
        stem = get_stem(path)
        last_word = stem.rpartition("_")[2]
        if last_word == stem or last_word.lower() not in layout.ROLES:
            lists[path] = stem
        elif last_word not in stems:
            lists[path] = last_word
    return lists


def _apply_lists(resolved: ResolvedDataset, inventory: Inventory, declared_lists: dict[str, str]) -> None:
    records = resolved.records
    if not (lists := declared_lists or _select_lists(inventory)):
        return
    keys = [(f"/{strip_image_suffix(record.name)}", index) for index, record in enumerate(records)]
    keys += [
        (f"/{stem}", index)
        for index, record in enumerate(records)
        if record.label_file
        and record.annotation is None
        and (stem := get_stem(record.label_file)) != get_stem(record.name)
    ]
    index = SuffixIndex(keys)
    matches_by_list: dict[str, list[tuple[str, list[int]]]] = {}
    errors = {}  # of the lists with a standard name that match no image
    for path, split in lists.items():
        name = get_relative_path(path, inventory.root)
        image_sets = IMAGE_SETS.search(name)
        is_standard = path in declared_lists or layout.is_standard_split(get_stem(name))
        try:
            lines = read_lines(path)
        except RpnError as error:
            if is_standard or image_sets:
                errors[path] = str(error), True
            continue
        scope = name[: image_sets.start()] if image_sets else get_directory(name)
        matches = _match_lines(lines, index, records, scope, layout.get_split_role(split))
        if any(matches) and (is_standard or image_sets or 2 * sum(map(bool, matches)) >= len(lines)):
            matches_by_list[path] = list(zip(lines, matches))
        elif is_standard and lines:
            entries = [_strip_columns(line) for line in lines]
            has_entries = all(is_image_name(entry) or (len(lines) > 1 and " " not in entry) for entry in entries)
            errors[path] = f"No line of {path} names an image, such as {lines[0][:80]!r}.", has_entries

    # Such a list is a declaration if it is beside a valid list, or has ids or paths and is above labelled images.
    list_directories, stray_files = set(map(get_directory, matches_by_list)), []
    caption_stems = set(map(strip_image_suffix, inventory.files["image"])) if errors else ()
    for path, (message, has_entries) in errors.items():
        directory = get_directory(path)
        is_in_scope = directory == inventory.root or inventory.list_files(resolved.label_format, directory)
        if path.rpartition(".")[0] in caption_stems:
            continue
        if declared_lists or directory in list_directories or IMAGE_SETS.search(path) or (has_entries and is_in_scope):
            resolved.missing_splits[lists[path]] = message
        else:
            stray_files.append(path)
    resolved.findings.add("labels-unlisted", "Excluded {files} named like a split list, without images.", stray_files)

    def get_match(line: str, index: int) -> tuple[str, str]:
        actual = (records[index].files or [records[index].name])[0]
        return f"{get_directory(_strip_columns(line))}/{get_basename(actual)}", actual

    disjoint = (items for path, items in matches_by_list.items() if layout.get_split_role(lists[path]) != "trainval")
    collisions = find_collisions(get_match(line, indices[0]) for line, indices in chain(*disjoint) if indices)
    members: dict[str, set[int]] = defaultdict(set)
    for path, items in matches_by_list.items():
        resolved.declarations.append(path)
        split_members = members[lists[path]]
        for line, indices in items:
            if indices and not (collisions and get_match(line, indices[0]) in collisions):
                split_members.update(indices)
            else:
                resolved.missing_images.append(MissingImage(f"{path}: {line}", (lists[path],)))
    for split, positions in members.items():
        resolved.missing_splits.pop(split, None)
        if not positions:
            path = next(path for path in matches_by_list if lists[path] == split)
            resolved.missing_splits[split] = f"{path} names only images that are missing or match another list's paths."

    listed_roles = set(map(layout.get_split_role, members))
    for position, record in enumerate(records):
        listed = tuple(split for split, indices in members.items() if position in indices)
        record.splits = listed or tuple(
            name for name in record.splits if layout.get_split_role(name) not in listed_roles
        )


def _strip_columns(line: str) -> str:
    return EXTRA_COLUMNS.sub("", COLUMNS_AFTER_IMAGE.sub(r"\1", line)).replace("\\", "/")


def _match_lines(
    lines: list[str], index: SuffixIndex[int], records: Sequence[ImageRecord], scope: str, role: str | None
) -> list[list[int]]:
    """A line is an id or a path. A class flag, other numbers or the label file's path may follow it."""

    @cache
    def select_records(suffix: str) -> list[int]:
        indices = index.find_matches(suffix)[1]
        indices = [i for i in indices if records[i].name.startswith(scope)] or indices
        return [i for i in indices if layout.get_split_role("/".join(records[i].splits)) == role] or indices

    def match_line(line: str) -> list[int]:
        spellings = (line, CLASS_FLAG.sub("", line), _strip_columns(line))
        queries = [strip_image_suffix(spelling.removesuffix(".xml")).lstrip("/") for spelling in spellings]
        suffix, indices = index.find_matches(*queries, *spellings)
        if len(indices) < 2:
            return indices
        # The line clip9/0.jpg must not select the frame 0.jpg of every other clip.
        return select_records(suffix) if suffix in queries or len(select_records(suffix)) == 1 else []

    return [match_line(line.replace("\\", "/")) for line in lines]
