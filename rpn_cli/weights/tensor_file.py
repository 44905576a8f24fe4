"""The safetensors files of models and checkpoints: tensors and a versioned JSON header. Reading runs no code."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write

VERSION = 2


def write_tensors(path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(packed, {kind: json.dumps({"version": VERSION, **header})}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors, renamed to the current version's keys, and the header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[kind])
            if header["version"] > VERSION:
                raise RpnError(f"{path} has format version {header['version']}, which needs a newer release of rpn.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise RpnError(f"{path} is not an {kind} file, or it is corrupt.") from error
    if header["version"] == 1:
        tensors = {re.sub(r"(^|/)trunk\.", r"\1backbone.", name): tensor for name, tensor in tensors.items()}
    return tensors, header
