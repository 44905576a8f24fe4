"""Find the images and directories that an annotation file, a declaration or a list names, also if they have moved."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH117, PTH118
import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from os.path import isabs, isdir, isfile, join, normpath
from pathlib import Path
from urllib.parse import unquote

from rpn_cli.data import layout
from rpn_cli.data.findings import Findings
from rpn_cli.data.paths import (
    UPLOAD_PREFIX,
    SuffixIndex,
    get_absolute_path,
    get_basename,
    get_directory,
    get_real_path,
    get_relative_path,
    list_path_parts,
    list_path_suffixes,
    normalize_name,
    read_lines,
    strip_image_suffix,
    walk_directory,
)

PROBE_COUNT = 200  # names tried in each candidate directory
CONFIG_DIRECTORY = re.compile(r"(?i)data|cfg|configs?|yamls?")
MAX_MATCHES = 8  # retained for an ambiguous name

# For each image, its absolute path: none if it is missing, and several if it is ambiguous.
ImageMatches = list[tuple[str, ...]]


def locate_images(
    names: Sequence[str], root: str, findings: Findings, *, split: str = "", trust_absolute: bool = True
) -> ImageMatches:
    """Each name as declared under `root`, or else the file under `root` with the longest common path suffix.

    The search excludes the directories of other splits than `split`, unless the name includes that directory.
    """
    paths = ["" if isabs(name) and not trust_absolute else _find_exact_path(root, name) for name in names]
    located: ImageMatches = [(path,) if path else () for path in paths]
    unresolved = [index for index, path in enumerate(paths) if not path]
    if not unresolved:
        return located
    file_index = _build_index(root, [names[index] for index in unresolved])
    has_exact = len(unresolved) < len(names)
    prefixes = {}  # of a unique match: the directories before the common suffix
    for index in unresolved:
        spellings = _list_spellings(names[index])
        suffix, matches = file_index.find_matches(*spellings)
        # A relative name denotes a file in its own directory, if that exists or the other names do.
        directory = get_directory(normpath(spellings[0]).replace(os.sep, "/"))
        is_relative = directory and not directory.startswith(("/", "..")) and ":" not in directory
        if is_relative and suffix.count("/") <= directory.count("/") and (has_exact or isdir(join(root, directory))):
            matches = [file for file in matches[:MAX_MATCHES] if file.startswith(f"{directory}/")]
        matches = [file for file in matches[:MAX_MATCHES] if f"/{file}".endswith(f"/{suffix}")] or matches[:MAX_MATCHES]
        match_prefixes = {file: "/".join(file.split("/")[: -1 - suffix.count("/")]) for file in matches}
        matches = [file for file in matches if not _is_other_split(root, match_prefixes[file], split)]
        located[index] = tuple(f"{root}/{file}" for file in matches)
        if len(matches) == 1:
            prefixes[index] = match_prefixes[matches[0]], "/" in suffix

    # A match must be located like the other images: masks/2.jpg never replaces a missing 2.jpg.
    counts = Counter(prefix for prefix, _ in prefixes.values())
    are_in_root = has_exact or 2 * counts[""] > counts.total()
    exact_directories = {get_directory(get_relative_path(path, root)) for path in paths if path}
    derived = {prefix for prefix in counts if layout.is_derived(prefix)}
    derived = derived if has_exact or len(derived) < len(counts) else set()
    for index, (prefix, has_directory) in prefixes.items():
        if prefix in derived or (are_in_root and prefix and not has_directory and prefix not in exact_directories):
            located[index] = ()

    names_by_file = defaultdict(set)
    for name, files in zip(names, located):
        names_by_file[files].add(name)
    for index in unresolved:
        if len(located[index]) == 1 and len(names_by_file[located[index]]) > 1:
            located[index] += ("which also matches another name",)
    moved = [index for index in unresolved if len(located[index]) == 1 and located[index][0] != names[index]]
    message = "Found {images} by name, at another path than declared."
    findings.add("image-found-by-name", message, moved, lambda index: f"{names[index]}: {located[index][0]}")
    return located


@lru_cache(4096)
def _is_other_split(root: str, subdirectory: str, split: str) -> bool:
    """In the root `val`, the subdirectory `train` is a category."""
    role, name = layout.get_directory_role(split), layout.get_split_name(subdirectory)
    if not role or not name or not layout.is_standard_split(name) or layout.get_split_role(get_basename(root)) == role:
        return False
    return layout.get_directory_role(name) not in (role, None)


def _find_exact_path(root: str, name: str) -> str:
    for spelling in (name, name.replace("\\", "/")):
        if isfile(path := join(root, spelling)):
            return path.replace(os.sep, "/")
    return ""


def decode_url(name: str) -> str:
    """The path of a URL, or of Label Studio's /data/local-files/?d=PATH."""
    return unquote(name.partition("?d=")[2] or name.partition("?")[0]).replace("\\", "/")


def _list_spellings(name: str) -> list[str]:
    return list(dict.fromkeys([name.replace("\\", "/"), decode_url(name), UPLOAD_PREFIX.sub("", decode_url(name))]))


def _build_index(root: str, names: Sequence[str]) -> SuffixIndex[str]:
    """The files under `root` with a basename in `names`. CVAT names a video's frames without a suffix."""
    basenames = {normalize_name(get_basename(spelling)) for name in names for spelling in _list_spellings(name)}
    files = sorted(
        get_relative_path(f"{directory}/{name}", root)
        for directory, listing in walk_directory(root)
        for name in listing
    )
    items = ((key, file) for file in files for key in {file, strip_image_suffix(file)})
    return SuffixIndex(item for item in items if normalize_name(get_basename(item[0])) in basenames)


def find_image_directory(label_path: str, split: str, names: Sequence[str], findings: Findings) -> str:
    """The conventional directory in which the most `names` exist; else the first that has such files under it."""
    base = get_real_path(get_directory(label_path) or ".")
    parent = get_directory(base) or "/"
    is_separate = get_basename(base).lower().startswith(("annot", "label"))
    candidates = [f"{root}/{prefix}{split}" for root in (parent, base) for prefix in ("", "images/")]
    candidates += [base, f"{base}/images", *[f"{parent}/images"] * is_separate]
    candidates = [
        path for path in dict.fromkeys(normpath(path).replace(os.sep, "/") for path in candidates) if isdir(path)
    ]
    probes = names[:: max(1, len(names) // PROBE_COUNT)]
    if best := _select_directory([*candidates, *[parent] * is_separate], probes, findings):
        return best
    role = layout.get_split_role(split)
    outer = [path for root in (*[parent] * is_separate, base) for path in _list_image_directories(root, role)]
    similar = list(dict.fromkeys([*outer, *(path for root in outer for path in _list_image_directories(root, role))]))
    if best := _select_directory(similar, probes, findings):
        return best
    searched = (path for path in (*candidates, *similar) if any(locate_images(probes, path, Findings(), split=split)))
    return next(searched, candidates[0])


def _list_image_directories(root: str, role: str | None) -> list[str]:
    """The subdirectories that are named for the split's role, then those named for images."""
    names = [name for name in sorted(next(os.walk(root), ("", [], []))[1]) if not layout.is_derived(name)]
    for_split = [name for name in names if role and layout.get_split_role(name) == role]
    for_images = [name for name in names if not layout.list_key_words(name) and not name.startswith(".")]
    return [f"{root}/{name}" for name in (*for_split, *for_images)]


def _select_directory(directories: list[str], probes: Sequence[str], findings: Findings) -> str | None:
    hits = {root: {name: path for name in probes if (path := _find_exact_path(root, name))} for root in directories}
    best = max(hits, key=lambda directory: len(hits[directory]), default=None)
    if best is None or not hits[best]:
        return None
    ties = [
        directory
        for directory, paths in hits.items()
        if len(paths) == len(hits[best]) and not all(are_identical(paths[n], hits[best].get(n, "")) for n in paths)
    ]
    message = f"Cannot tell which directory contains the images: their names match {best} and others. Pass `images`."
    findings.add("image-folder-unclear", message, ties, fatal=True)
    return best


def find_moved_path(declared: str, base: str, *, search_parent: bool = False) -> str | None:
    """The longest suffix of `declared` that exists in `base`.

    A suffix may start above `base` if it starts with the name of a directory on the way to `base`.
    """
    parts = list_path_parts(declared)
    if not parts:
        return None
    # A suffix must include the split's name: `images` alone may be another split's.
    last = next((index for index in reversed(range(len(parts))) if layout.get_split_role(parts[index])), len(parts) - 1)
    role = layout.ROLES.get(parts[last].lower())
    synonyms = [
        case(word) for word in layout.ROLES if layout.ROLES[word] == role for case in (str, str.title, str.upper)
    ]
    directory = Path(base)
    roots = [directory, directory.parent][: 2 if search_parent or CONFIG_DIRECTORY.fullmatch(directory.name) else 1]
    anchors = {ancestor.name: ancestor.parent for ancestor in reversed((directory, *directory.parents[:1]))}
    for word in (parts[last], *synonyms):
        for suffix in list_path_suffixes("/".join([*parts[:last], word, *parts[last + 1 :]]))[: last + 1]:
            first, separator, _ = suffix.partition("/")
            for root in (*roots, *([anchors[first]] if separator and first in anchors else [])):
                if os.path.exists(root / suffix):
                    return get_absolute_path(root / suffix)
    return None


def read_image_list(path: str, base: str) -> list[tuple[str, tuple[str, ...]]]:
    """Each line of a declared list, and the image files that match it. `base` is the declaration's directory."""
    list_directory = get_directory(path)

    @cache
    def resolve_directory(declared: str) -> str:
        for root in list_directory, base:
            if os.path.isdir(Path(root, declared)):
                return get_absolute_path(Path(root, declared))
        moved = find_moved_path(declared, list_directory) or find_moved_path(declared, base, search_parent=True)
        return moved or f"{base}/{declared}"

    lines = [line.replace("\\", "/") for line in read_lines(path)]
    names = [
        f"{resolve_directory(get_directory(line))}/{get_basename(line)}" if "/" in line else line for line in lines
    ]
    return list(zip(lines, locate_images(names, base, Findings())))


def are_identical(first: str, second: str) -> bool:
    try:
        return first == second or filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
