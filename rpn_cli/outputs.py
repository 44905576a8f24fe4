"""Which files rpn generated, and which files a job may replace.

A job replaces or deletes only a file that rpn wrote and that is unchanged. `overwrite` extends that to a single file
that an option names, never to the files in a directory. A job's inputs are never replaced.

| Generated file | Identified by |
|---|---|
| A label file in a directory | Its SHA-256 in a hidden manifest |
| JSON, a plot or a visualization | A checksum trailer |
| npz and pickle, and files of earlier releases | A byte signature that other writers do not reproduce |
"""

import hashlib
import json
import os
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from rpn_cli.errors import RpnError
from rpn_cli.files import MARKER, atomic_write, is_stream, report_write_errors, resolve_path

# Whether a file is generated and unchanged. An exception counts as False.
GeneratedFilePredicate = Callable[[Path], bool]
Inputs = Iterable[Path | str | bytes]  # iterated at most once, and only if a file would be replaced
# Relative path -> SHA-256 of a content written to it -> relative path of the image, if it was recorded
Manifest = Mapping[str, Mapping[str, str | None]]

MANIFEST_NAME = ".rpn-files.jsonl"
VISUALIZATION_NAME = re.compile(r"(\d{4,})-(.*)\.jpg")  # rank and image stem
_HEAD_SIZE = 4096
_BLOCK_SIZE = 1 << 16
_TRAILER_SIZE = 33
_MAX_INSPECTED_GROUP_SIZE = 20
_MARKED_SUFFIXES = ("jpg", "png")
_PICKLE_HEADER = rb"\x80\x04\x95.{8}"  # protocol 4 and a frame length; generated pickles have no MEMOIZE opcodes
_SIGNATURES = re.compile(
    b"|".join(
        [
            rb"PK\x03\x04.{26}format_version\.npy\x93NUMPY.*box_format\.npy",  # numpy.savez adds zip64 fields
            _PICKLE_HEADER + rb"\}\(\x8c\x03ids\]",
            _PICKLE_HEADER + rb"\x8c\x08builtins\x8c\x04dict\x93.*\x8c\x06bboxes\x8c\x05numpy",
            # Earlier releases:
            rb'\[\n(\]\Z|\{"image_id":[^\n]*?,"bbox":\[[^] ]*\],"score":[^,]+,"category_id":)',
            rb'\{"info":\{"description":"Object proposals"(,"version":"crc32 (?P<crc>[0-9a-f]{8})")?\},(?="licenses")',
        ]
    ),
    re.DOTALL,
)
_LEGACY_MARKER = re.compile(re.escape(MARKER).encode() + rb": (recall|proposals|misses)")


def is_generated_file(path: Path) -> bool:
    """Whether `path` is a proposal file, recall plot or visualization that rpn wrote and that is unchanged."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_SIZE)
        content_size = file.seek(max(0, file.seek(0, os.SEEK_END) - _TRAILER_SIZE))
        if re.fullmatch(rb"[ \t]{32}\n", trailer := file.read()):
            return trailer == _encode_trailer(_compute_crc32(file, 0, content_size))
        if signature := _SIGNATURES.match(head):
            crc = signature["crc"]
            return not crc or int(crc, 16) == _compute_crc32(file, signature.end(), file.tell())
        if head.startswith((b"\xff\xd8", b"\x89PNG", b"%PDF", b"<?xml")):
            return bool(_LEGACY_MARKER.search(path.read_bytes() if head.startswith(b"%PDF") else head))
    return False


def find_generated_files(root: Path | str, names: Iterable[str]) -> set[str]:
    """Select the `names` that rpn generated, and that are therefore neither images nor labels of a dataset.

    `names` are file paths relative to `root`, with `/`. Manifests are looked up in their directories and all parents.
    To bound the cost, an unlisted file is opened only if it is named like a visualization, or if at most 20 files in
    its directory have its suffix.
    """
    root, groups = os.path.realpath(root), defaultdict(list)
    for name in names:
        directory, _, basename = name.rpartition("/")
        groups[directory, basename.rpartition(".")[2].lower()].append(name)
    generated = _find_listed_files(root, groups)
    for (_, suffix), group in groups.items():
        is_small = len(group) <= _MAX_INSPECTED_GROUP_SIZE
        if suffix in _MARKED_SUFFIXES:
            candidates = group if is_small else [n for n in group if VISUALIZATION_NAME.fullmatch(n.split("/")[-1])]
            generated.update(
                name for name in candidates if MARKER.encode() in _read_bytes(f"{root}/{name}", _HEAD_SIZE)
            )
        elif suffix in ("json", "npz", "pkl") and is_small:
            generated.update(name for name in group if is_generated_file(Path(root, name)))
    return generated


@contextmanager
def write_with_checksum(path: Path) -> Iterator[BinaryIO]:
    """Like `atomic_write`, and append the checksum trailer that `is_generated_file` verifies."""
    with atomic_write(path) as file:
        yield file
        file.write(_encode_trailer(_compute_crc32(file, 0, file.seek(0, os.SEEK_END))))


def check_output(
    path: Path, *, is_generated: GeneratedFilePredicate = is_generated_file, inputs: Inputs, overwrite: bool
) -> None:
    """Raise if the file `path` cannot be written or must not be replaced. Changes nothing."""
    with report_write_errors(path):
        if is_stream(path):
            if path.is_block_device() or not os.access(path, os.W_OK):
                raise RpnError(f"Cannot write {path}: it is a block device, or a device without write permission.")
            return
        _validate_writable(resolve_path(path).parent)
        if not path.exists():
            return
        _validate_not_inputs([path], inputs)
        if not overwrite:
            is_replaceable = path.stat().st_size == 0 or _call_predicate(is_generated, path)
            _validate_replaceable(path, is_replaceable, "Choose another path, or replace it with `overwrite=True`.")


def check_output_directory(
    directory: Path, *, is_generated: GeneratedFilePredicate, will_write: Callable[[str], bool], inputs: Inputs
) -> list[Path]:
    """Raise if `directory` has a file that must not be replaced and whose name `will_write` accepts. Changes nothing.

    Returns the generated files directly in `directory` that the job may delete.
    """
    with report_write_errors(directory):
        _validate_writable(directory)
        existing = sorted(directory.iterdir()) if directory.is_dir() else []
        generated = {path for path in existing if _call_predicate(is_generated, path)}
        conflicts = [path for path in existing if will_write(path.name)]
        input_paths = _validate_not_inputs(conflicts, inputs, generated)
        for path in conflicts:
            _validate_replaceable(path, path in generated, "Choose another directory, or move that file.")
        return sorted(path for path in generated - input_paths if not path.is_symlink())


def select_existing_files(*option_values: str | Sequence[str] | None) -> list[Path]:
    """The job's inputs among the values of options that accept names or files, such as `categories`."""
    lists = ([value] if isinstance(value, str | os.PathLike) else value for value in option_values if value)
    return [Path(str(item)) for items in lists for item in items if _get_file_id(str(item))]


def remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with report_write_errors(path):
            path.unlink(missing_ok=True)


def write_label_files(directory: Path, images: Mapping[str, Path], contents: Iterable[bytes], inputs: Inputs) -> None:
    """Write one file for each relative name in `images`, and list it in the manifest. Other files are not touched.

    Conflicts are reported before `contents` is consumed. `directory` is unchanged until `contents` is exhausted.
    """
    with report_write_errors(directory):
        _validate_label_files(directory, images, inputs)
        with tempfile.TemporaryFile(dir=_find_existing_directory(directory)) as spool:
            sizes, written, start = [], {}, resolve_path(directory)
            for (name, image), content in zip(images.items(), contents, strict=True):
                sizes.append(spool.write(content))
                source = os.path.relpath(image, start) if image.anchor == start.anchor else str(image.absolute())
                written[name] = {hashlib.sha256(content).hexdigest(): source}
            _validate_label_files(directory, images, ())  # the user may have edited a file during inference
            previous = _read_manifest(directory)
            # List both versions of each file first, so that an interrupted job leaves none unlisted.
            _write_manifest(directory, previous, written)
            spool.seek(0)
            for name, size in zip(images, sizes):
                with atomic_write(directory / name, durable=False) as file:
                    file.write(spool.read(size))
            _write_manifest(directory, {**previous, **written})


def read_source_images(directory: Path) -> dict[Path, Path]:
    """Map each label file that a manifest in `directory` or a parent lists to its image. Both paths are absolute."""
    directory = resolve_path(directory)
    return {
        parent / name: Path(os.path.normpath(parent / source))
        for parent in (*reversed(directory.parents), directory)
        for name, versions in _read_manifest(parent).items()
        for source in versions.values()
        if isinstance(name, str) and isinstance(source, str)
    }


def _validate_label_files(directory: Path, images: Mapping[str, Path], inputs: Inputs) -> None:
    _validate_writable(directory)
    existing = [name for name in images if (directory / name).exists()] if directory.is_dir() else []
    generated, manifest = find_generated_files(directory, existing), _read_manifest(directory)
    advice = "Choose another directory for `out`."
    for name in existing:
        _validate_replaceable(directory / name, name in generated, f"Label files are never replaced. {advice}")
        for source in filter(None, manifest.get(name, {}).values()):
            if _get_file_id(directory / source) not in (None, _get_file_id(images[name])):
                other = resolve_path(directory / source)
                raise RpnError(f"{directory / name} has the boxes of {other}, not of {images[name]}. {advice}")
    _validate_not_inputs([directory / name for name in existing], inputs)


def _encode_trailer(crc32: int) -> bytes:
    """Encode 32 bits as spaces and tabs: JSON has no comments, and every format here permits trailing whitespace."""
    return f"{crc32:032b}\n".replace("0", " ").replace("1", "\t").encode()


def _compute_crc32(file: BinaryIO, start: int, end: int) -> int:
    crc32 = 0
    for offset in range(file.seek(start), end, _BLOCK_SIZE):
        crc32 = zlib.crc32(file.read(min(_BLOCK_SIZE, end - offset)), crc32)
    return crc32


def _find_listed_files(root: str, groups: Mapping[tuple[str, str], list[str]]) -> set[str]:
    """Select the names whose content matches a manifest entry. `groups` is keyed by directory and suffix."""

    @cache
    def find_manifests(directory: str) -> list[tuple[str, Manifest]]:
        """Each manifest that applies to `directory`, with the prefix that its entries have there."""
        if os.path.islink(directory):  # noqa: PTH114 (str paths are several times faster than Path)
            return find_manifests(os.path.realpath(directory)) if os.path.isdir(directory) else []  # noqa: PTH112
        parent, basename = os.path.split(directory)
        parent_manifests = find_manifests(parent) if basename else []
        inherited = [(f"{prefix}{basename}/", manifest) for prefix, manifest in parent_manifests]
        return [*inherited, ("", manifest)] if (manifest := _read_manifest(directory)) else inherited

    listed = set()
    for (directory, _), group in groups.items():
        for prefix, manifest in find_manifests(os.path.normpath(f"{root}{os.sep}{directory}")):
            for name in group:
                digests = manifest.get(prefix + name.rpartition("/")[2])
                if digests and hashlib.sha256(_read_bytes(f"{root}/{name}")).hexdigest() in digests:
                    listed.add(name)
    return listed


def _read_manifest(directory: Path | str) -> Manifest:
    manifest: dict[str, dict[str, str | None]] = defaultdict(dict)
    for line in _read_bytes(f"{directory}/{MANIFEST_NAME}").splitlines():
        with suppress(ValueError, TypeError):  # a truncated line
            name, digest, *source = json.loads(line.decode())
            manifest[name][digest] = source[0] if source else None
    return manifest


def _write_manifest(directory: Path, *manifests: Manifest) -> None:
    with atomic_write(directory / MANIFEST_NAME) as file:
        for manifest in manifests:
            for name, versions in manifest.items():
                file.writelines(f"{json.dumps([name, *version])}\n".encode() for version in versions.items())


def _read_bytes(path: str, size: int = -1) -> bytes:
    """Return no bytes for a missing or unreadable file."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (str paths are several times faster than Path)
            return file.read(size)
    except OSError:
        return b""


def _validate_replaceable(path: Path, is_generated: bool, advice: str) -> None:
    if not is_generated:
        raise RpnError(f"{path} exists, and rpn did not write it, or it was modified since. {advice}")
    if not os.access(path, os.W_OK):
        raise RpnError(f"{path} is read-only. {advice}")


def _validate_not_inputs(outputs: Sequence[Path], inputs: Inputs, others: Iterable[Path] = ()) -> set[Path]:
    """Raise if one of the existing `outputs` is a directory or an input. Returns the `others` that are inputs."""
    paths = [*outputs, *others]
    input_ids = set(map(_get_file_id, inputs)) - {None} if paths else set()
    input_paths = {path for path in paths if _get_file_id(path) in input_ids}
    for path in outputs:
        if path.is_dir():
            raise RpnError(f"Cannot write {path}: it is a directory.")
        if path in input_paths:
            raise RpnError(f"Cannot write {path}: it is one of this job's inputs. Choose another path.")
    return input_paths


def _get_file_id(path: Path | str | bytes) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (str paths are several times faster than Path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _validate_writable(directory: Path) -> None:
    """Create a temporary file, since permission bits do not reveal a read-only mount."""
    tempfile.TemporaryFile(dir=_find_existing_directory(directory)).close()


def _find_existing_directory(directory: Path) -> Path:
    directory = resolve_path(directory)
    return next(path for path in (directory, *directory.parents) if path.exists())


def _call_predicate(is_generated: GeneratedFilePredicate, path: Path) -> bool:
    try:
        return path.is_file() and is_generated(path)
    except Exception:  # parsers raise many exception types on a file of another format
        return False
