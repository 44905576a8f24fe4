"""Atomic file writes, and file system errors as `RpnError`."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rpn_cli.errors import RpnError

PARTIAL_SUFFIX = ".partial"
MARKER = "Drawn by rpn-cli"  # in the metadata of plots and visualizations, which are never images of a dataset
_MAX_NAME_PREFIX = 40  # characters of the target's name in a partial file's name, which has the same length limit
_MAX_LINK_DEPTH = 40


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block succeeds, and is discarded when it raises.

    A link is written through. `durable` calls fsync, which is too slow for thousands of small files.
    """
    with (
        report_write_errors(path),
        _write_stream(path) if is_stream(path) else _replace_file(resolve_path(path), durable) as file,
    ):
        yield file


@contextmanager
def report_read_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RpnError(f"Cannot read {path}: {error.strerror or error}.") from error


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RpnError(f"Cannot write {path}: {error.strerror or error}.") from error


def resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open file descriptor, which is written to and never replaced."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISDIR(mode) and (not stat.S_ISREG(mode) or _get_descriptor(path) is not None)


def _get_descriptor(path: Path) -> int | None:
    """The descriptor that `path` links to, such as 1 for /dev/stdout. If redirected, it resolves to a regular file."""
    for _ in range(_MAX_LINK_DEPTH):
        if path.name.isdecimal() and resolve_path(path.parent) == resolve_path(Path("/dev/fd")):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextmanager
def _replace_file(path: Path, durable: bool) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name[:_MAX_NAME_PREFIX]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("x+b") as file:
            with suppress(OSError):  # there is no earlier file, or the file system has no permissions
                shutil.copymode(path, partial)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _write_stream(path: Path) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:  # since writers may seek, and a stream cannot
        yield file
        file.seek(0)
        descriptor = _get_descriptor(path)
        with path.open("wb") if descriptor is None else open(descriptor, "wb", closefd=False) as stream:
            shutil.copyfileobj(file, stream)
