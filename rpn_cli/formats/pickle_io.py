"""Writing pickles as a stream, and loading other tools' pickles without executing code.

A pickle can only call what `find_class` returns. Here that is never the named object, but a substitute that builds
plain data. NumPy's constructors are substituted too: given an object dtype, they would interpret bytes as pointers.
"""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from rpn_cli.formats.base import InvalidFileError

TORCH_STORAGES = {"HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8"}


@dataclass
class StreamedList:
    """Unpickles as a plain list."""

    items: Iterator[object]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self.items


@dataclass
class StreamedDict:
    """Unpickles as a plain dict."""

    items: Iterator[tuple[str, object]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, self.items


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # NumPy 2's own pickles name private modules that NumPy 1 lacks. The public constructor is in both.
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def dump_pickle(content: object, file: BinaryIO) -> None:
    pickler = _PortablePickler(file, protocol=4)  # outputs.py has this protocol in its signatures
    pickler.fast = True  # no memo, which would keep every array alive
    pickler.dump(content)


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _build_array(shape: Any, dtype: _Dtype | str, data: bytes | str, order: Any = "C") -> np.ndarray:
    resolved = np.dtype(str(dtype.code if isinstance(dtype, _Dtype) else dtype))
    if resolved.kind not in "biufU":
        raise InvalidFileError(f"the pickle contains an array of type {resolved}, not of numbers")
    return np.frombuffer(_convert_to_bytes(data), resolved).reshape(shape, order=order)


def _convert_to_bytes(data: bytes | str = b"", _encoding: str = "latin1") -> bytes:
    """Old protocols and Python 2 carry bytes as Latin-1 text."""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


class _Array:
    """Wraps an array so that a pickle cannot call its `__setstate__`. `np.asarray` unwraps it."""

    def __init__(self, *arguments: Any) -> None:
        self.array = _build_array(*arguments) if arguments else np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _build_array(shape, dtype, data, "F" if fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)


class _Fields(dict[str, Any]):
    """An object, such as MMEngine's InstanceData, as the dict of its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


def _build_torch_storage(data: bytes) -> _Array:
    """Three pickles of preamble, one that describes the storage, one of keys, an 8-byte length, and the values."""
    file = io.BytesIO(data)
    _, _, _, (_, dtype, *_), _ = [Unpickler(file).load() for _ in range(5)]
    return _Array(-1, dtype, file.read()[8:])


def _build_torch_tensor(storage: _Array, offset: int, shape: Any, strides: Any, *_autograd: object) -> _Array:
    values, tensor = np.asarray(storage), _Array()
    indices = offset + sum(axis * stride for axis, stride in zip(np.indices(shape, sparse=True), strides))
    tensor.array = values[indices]
    return tensor


_SUBSTITUTES: dict[str, Any] = {
    "builtins.bytearray": _convert_to_bytes,
    "builtins.bytes": _convert_to_bytes,
    "builtins.dict": dict,
    "builtins.list": list,
    "builtins.set": set,
    "_codecs.encode": _convert_to_bytes,
    "collections.OrderedDict": dict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _build_array((), dtype, data).item(),
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: _Array(shape, dtype, data, order),
    "detectron2.structures.boxes.BoxMode": int,
    "mmengine.structures.instance_data.InstanceData": _Fields,
    "torch._utils._rebuild_tensor_v2": _build_torch_tensor,
    "torch.storage._load_from_bytes": _build_torch_storage,
    **{f"torch.{name}": dtype for name, dtype in TORCH_STORAGES.items()},
}


class Unpickler(pickle.Unpickler):
    substitutes = _SUBSTITUTES

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        return (
            self.substitutes[qualified_name]
            if qualified_name in self.substitutes
            else self.resolve_unknown_class(qualified_name)
        )

    def resolve_unknown_class(self, name: str) -> Any:
        raise InvalidFileError(f"the pickle references {name!r}, and only plain data and arrays are loaded")

    def persistent_load(self, description: Any) -> Any:
        return description


def load_pickle(file: BinaryIO) -> object:
    """Plain data, in which each array or tensor is something that `np.asarray` accepts."""
    try:
        return Unpickler(file, encoding="latin1").load()
    except InvalidFileError:
        raise
    except Exception as error:  # a corrupt pickle can raise nearly anything
        raise InvalidFileError(f"the pickle is corrupt ({error!r})") from error
