"""Paths as strings with forward slashes, matching them by suffix, and reading text files.

A `Path` for each of 100,000 files is slow, and raises on a name that is too long.
"""

# ruff: noqa: PTH100, PTH123
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path

from rpn_cli.errors import RpnError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".tif", ".tiff", ".heic", ".heif", ".hif"),
    *(".bmp", ".webp", ".gif", ".avif", ".pgm", ".ppm", ".pnm", ".tga"),
)
UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio adds it to a file's name
SAMPLE_BYTES = 4096


def get_absolute_path(path: str | Path) -> str:
    """Does not resolve links: the labels of a linked image directory are beside the link."""
    return os.path.abspath(path).replace(os.sep, "/")


def get_real_path(path: str | Path) -> str:
    return os.path.realpath(path).replace(os.sep, "/")


def get_relative_path(path: str, root: str) -> str:
    """A path outside `root` is returned unchanged."""
    return "" if path == root else path.removeprefix(f"{root.rstrip('/')}/")


def is_within(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root.rstrip('/')}/")


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_stem(path: str) -> str:
    basename = path.rpartition("/")[2]
    return basename.rpartition(".")[0] or basename


def is_image_name(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def strip_image_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def list_path_suffixes(path: str) -> list[str]:
    """For a/b/c: a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def normalize_name(name: str) -> str:
    """Equal for names that macOS or Windows treat as the same."""
    return unicodedata.normalize("NFC", name).casefold()


def list_path_parts(path: str) -> list[str]:
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def find_collisions(matches: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """The (declared, actual) `matches` to reject, since different declared paths must not resolve to one file.

    A declared path keeps its match if it is a suffix of the actual path, or shares a longer suffix than all others.
    """
    groups, collisions = defaultdict(set), set()
    for declared, actual in matches:
        groups[actual].add(declared)
    for actual, names in groups.items():
        if len(names) > 1:
            parts = {name: list_path_parts(normalize_name(name))[::-1] for name in (actual, *names)}
            lengths = {name: count_common_parts(parts[name], parts[actual]) for name in names}
            collisions |= {
                (name, actual)
                for name in names
                if lengths[name] < len(parts[name])
                and any(parts[other] != parts[name] and lengths[other] >= lengths[name] for other in names)
            }
    return collisions


def group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.rpartition("/")[0]].append(path)
    return groups


def walk_directory(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each directory under `root` and its file names. Skips hidden entries, and visits a linked directory once."""
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name != "__MACOSX")
        yield directory.replace(os.sep, "/"), [name for name in names if name[0] != "."]


class SuffixIndex[T]:
    """Values by relative path, looked up by the longest common path suffix. Ignores letter case and normal form."""

    def __init__(self, items: Iterable[tuple[str, T]]) -> None:
        self._exact: dict[str, list[T]] = defaultdict(list)
        self._by_suffix: dict[str, list[T]] = defaultdict(list)
        for path, value in items:
            suffixes = list_path_suffixes(normalize_name(path))
            self._exact[suffixes[0]].append(value)
            for suffix in suffixes[1:]:
                self._by_suffix[suffix].append(value)

    def __bool__(self) -> bool:
        return bool(self._exact)

    def find_matches(self, *queries: str) -> tuple[str, list[T]]:
        """The common suffix and its values, for the first query with a match. A full path has priority."""
        for query in queries:
            for suffix in list_path_suffixes(query):
                key = normalize_name(suffix)
                if values := self._exact.get(key) or self._by_suffix.get(key):
                    return suffix, values
        return "", []


def read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise RpnError(f"Cannot read {path}: {error.strerror or error}.") from error


def decode_text(content: bytes, path: str | Path, encoding: str | None = None) -> str:
    """UTF-8, or what the byte-order mark or `encoding` specifies."""
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except (UnicodeError, LookupError) as error:
        raise RpnError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from error


def read_text(path: str | Path) -> str:
    return decode_text(read_bytes(path), path)


def read_lines(path: str | Path) -> list[str]:
    """The non-empty lines, stripped."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line]


def read_sample(path: str | Path) -> str:
    """The start and the end of a file, for classification only. Empty if the file cannot be opened."""
    try:
        with open(path, "rb") as file:
            content = file.read(SAMPLE_BYTES)
            file.seek(max(len(content), file.seek(0, os.SEEK_END) - SAMPLE_BYTES))
            content += file.read()
    except OSError:
        return ""
    return content.decode(json.detect_encoding(content), "replace")
