"""Resolve the name of a model to a local file."""

import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write
from rpn_cli.progress import ProgressBar
from rpn_cli.weights.hub import fetch_latest_file, is_hub_uri

BEST_MODEL_FILE, LAST_MODEL_FILE = "best.safetensors", "last.safetensors"  # in a run directory
COCO_MODEL = "coco"
COCO_URL = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url
COCO_HASH = "258fb6c6"
# The config names to look for next to a checkpoint. {} is the checkpoint's stem.
YAML_NAMES, PYTHON_NAMES = ("{}.yaml", "{}.yml", "config.yml", "config.yaml"), ("{}.py", "config.py")
HUB_FILE = "model.safetensors"


def find_model_file(source: str | Path) -> Path:
    if is_hub_uri(str(source)):
        return fetch_latest_file(str(source), (HUB_FILE, BEST_MODEL_FILE, LAST_MODEL_FILE), _list_config_names)
    path = Path(source)
    model_path = next((file for file in (path / BEST_MODEL_FILE, path / LAST_MODEL_FILE, path) if file.is_file()), None)
    if source == COCO_MODEL:
        if model_path:
            raise RpnError(
                f"{source} names both the pretrained COCO model and {model_path}. Write ./{source} for the latter."
            )
        return fetch_coco_checkpoint()
    if not model_path:
        raise RpnError(f"{path} holds no model yet." if path.is_dir() else f"There is no model at {path}.")
    return model_path


def fetch_coco_checkpoint() -> Path:
    """torchvision's COCO Faster R-CNN, in torchvision's own cache."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / COCO_URL.rpartition("/")[2]
    if not path.is_file():
        try:
            content = _download_bytes(COCO_URL, COCO_HASH)
        except (HTTPException, OSError) as error:
            raise RpnError(
                f"Cannot download {COCO_URL} ({error}). Fetch it elsewhere, and put it at {path}."
            ) from error
        with atomic_write(path) as file:
            file.write(content)
    return path


def _download_bytes(url: str, hash_prefix: str) -> bytearray:
    """torch.hub's download is not used: its progress bar, even disabled, sets the multiprocessing start method."""
    content = bytearray()
    with (
        urlopen(url) as response,
        ProgressBar(total=int(response.headers.get("Content-Length", 0)), unit="B", unit_scale=True) as progress,
    ):
        while chunk := response.read(2**20):
            content += chunk
            progress.update(len(chunk))
    if not hashlib.sha256(content).hexdigest().startswith(hash_prefix):
        raise OSError(f"its SHA-256 digest does not start with {hash_prefix}")
    return content


def _list_config_names(checkpoint: Path) -> list[str]:
    names = () if checkpoint.suffix == ".safetensors" else (*YAML_NAMES, *PYTHON_NAMES)
    return [name.format(checkpoint.stem) for name in names]
