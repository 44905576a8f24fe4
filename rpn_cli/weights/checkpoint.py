"""Read other frameworks' tensor files: safetensors, `torch.save`'s two formats, and pickles.

Training scripts save arbitrary objects with the weights, and `torch.load` either executes those or rejects the
file. Here each becomes a dict of its attributes, and nothing that the file names is imported or called.
"""

import hashlib
import io
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rpn_cli.errors import RpnError, is_out_of_memory
from rpn_cli.formats.base import InvalidFileError
from rpn_cli.formats.pickle_io import Unpickler

_WRAPPERS = ("model", "state_dict", "model_state_dict", "model_state", "module", "_orig_mod", "net")
_MAX_DEPTH = 3  # of nested dicts
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip


@dataclass(frozen=True)
class ForeignCheckpoint:
    path: Path

    @cached_property
    def content(self) -> dict[Any, Any]:
        if not self.path.is_file():
            raise RpnError(f"There is no weights file at {self.path}.")
        with self.path.open("rb") as file:
            try:
                content = _load_content(self.path, file)
            except Exception as error:  # a corrupt pickle can raise almost any exception
                if is_out_of_memory(error):
                    raise
                raise RpnError(f"{self.path} is corrupt, or is not a weights file.") from error
        return content if isinstance(content, dict) else {}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """All tensors, by their dotted key path."""
        return dict(_iterate_tensors(self.content, "", _MAX_DEPTH))

    @cached_property
    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def get_entry(self, *keys: str) -> Any:
        """Return the value at the path `keys`, or None."""
        entry: Any = self.content
        for key in keys:
            entry = entry.get(key) if isinstance(entry, dict) else None
        return entry

    def find_prefixes(self, name: str) -> list[str]:
        """Return the prefix of each key that ends in `name`."""
        return [key.removesuffix(name) for key in self.tensors if f".{key}".endswith(f".{name}")]

    def get_state_dict(self, name: str) -> dict[str, Tensor]:
        """Return the state dict that contains the key `name`, without its wrapper prefix."""
        prefixes = self.find_prefixes(name)
        # `model` takes precedence over, for example, `model_ema`.
        standard_prefixes = [prefix for prefix in prefixes if set(prefix.split(".")[:-1]) <= set(_WRAPPERS)]
        if len(standard_prefixes or prefixes) != 1:
            keys = ", ".join(repr(prefix.removesuffix(".")) for prefix in prefixes)
            raise RpnError(f"{self.path} holds several models, under {keys}. Save the one to use alone.")
        [prefix] = standard_prefixes or prefixes
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return a file's state dict without the prefixes in `_WRAPPERS`."""
    state = ForeignCheckpoint(path).tensors
    while wrapper := next((f"{name}." for name in _WRAPPERS if any(key.startswith(f"{name}.") for key in state)), None):
        state = {key.removeprefix(wrapper): tensor for key, tensor in state.items() if key.startswith(wrapper)}
    return state


def _iterate_tensors(content: dict[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, dict) and depth:
            yield from _iterate_tensors(value, f"{prefix}{key}.", depth - 1)
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif hasattr(value, "__array__") and not isinstance(value, type) and np.asarray(value).dtype.kind == "f":
            yield f"{prefix}{key}", torch.from_numpy(np.asarray(value).astype(np.float32))


def _load_content(path: Path, file: BinaryIO) -> object:
    start = file.read(9)
    file.seek(0)
    if start.startswith(b"PK\x03\x04"):
        return _load_zip(zipfile.ZipFile(file))
    if start[7:] == b"\0{":  # the end of the header's length, and the header
        return safetensors.torch.load_file(path)
    first = _CheckpointUnpickler(file).load()
    return _load_legacy_format(file) if isinstance(first, int) and first == _LEGACY_MAGIC_NUMBER else first


def _load_zip(archive: zipfile.ZipFile) -> object:
    directory = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{directory}/data.pkl") as pickled:
        unpickler = _CheckpointUnpickler(pickled)
        content = unpickler.load()
    for key, storage in unpickler.storages.items():
        with archive.open(f"{directory}/data/{key}") as values:
            _fill_storage(storage, values)
    return content


def _load_legacy_format(file: BinaryIO) -> object:
    """Read what follows the magic number: two preamble pickles, the content, the storage keys and the storages."""
    unpicklers = [_CheckpointUnpickler(file) for _ in range(4)]
    _, _, content, keys = [unpickler.load() for unpickler in unpicklers]
    storages = unpicklers[2].storages
    if set(keys) != set(storages):
        raise InvalidFileError("a storage is missing")
    for key in keys:
        file.read(8)
        _fill_storage(storages[key], file)
    return content


def _fill_storage(storage: Tensor, file: Any) -> None:
    if storage.numel() and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise InvalidFileError("the file is truncated")


class _Placeholder(dict[Any, Any]):
    """An inert substitute for any class or function. It stores an object's items and attributes."""

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        super().__init__()

    def __call__(self, *_arguments: Any) -> "_Placeholder":
        return _Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, _items: Any) -> None:
        pass

    append = extend


class _OrderedDictPlaceholder(_Placeholder):
    def __init__(self, items: Any = ()) -> None:
        self.update(items)  # as Python 2 pickled them


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_autograd: object) -> Tensor:
    if math.prod(shape) > 2**31:
        raise InvalidFileError("a tensor is too large")
    return storage.as_strided(shape, strides, offset)  # which checks the bounds


def _load_storage_bytes(data: bytes) -> object:
    """Load a storage of a bare pickle, which embeds it as a complete file in the legacy format."""
    file = io.BytesIO(data)
    _CheckpointUnpickler(file).load()
    return _load_legacy_format(file)


class _CheckpointUnpickler(Unpickler):
    substitutes = Unpickler.substitutes | {
        "collections.OrderedDict": _OrderedDictPlaceholder,
        "detectron2.structures.boxes.BoxMode": _Placeholder,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
        "torch.storage._load_from_bytes": _load_storage_bytes,
        **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    }

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}  # empty, until the caller fills them

    def resolve_unknown_class(self, name: str) -> Any:
        return _Placeholder

    def persistent_load(self, description: Any) -> Tensor:
        _, dtype, key, _device, count = description[:5]
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype if isinstance(dtype, torch.dtype) else torch.uint8)
        return self.storages[key]
