"""The images, weights and settings that every contender of a benchmark shares."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

from benchmarks.peer import Peer, PeerDataset, Precision
from benchmarks.scoring import sample_random_boxes
from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.load import load_dataset
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.runtime.device import get_default_worker_count
from rpn_cli.training.job import Job
from rpn_cli.training.train import RunSetup

_COCO_SIZES = [(640, 480), (640, 427), (640, 427), (640, 480), (480, 640), (427, 640), (500, 375), (640, 360)]
KINDS = {"coco": (_COCO_SIZES, 7), "crowded": (_COCO_SIZES, 1000), "photos": ([(4000, 3000), (3000, 4000)], 7)}


@dataclass(frozen=True)
class Workload:
    directory: Path  # for scratch files
    annotations: Path
    device: str
    backbone: str
    size: int
    batch: int
    steps: int
    weights: Path
    precision: Precision = "auto"

    @property
    def workers(self) -> int:
        return get_default_worker_count(torch.device(self.device))

    def create_setup(self, recipe: str) -> RunSetup:
        settings = {"backbone": self.backbone, "weights": str(self.weights), "size": self.size, "lr": 2e-5}
        settings |= {"batch_size": self.batch, "steps": self.steps, "precision": self.precision}
        return RunSetup.from_job(Job(self.annotations, self.directory, recipe, settings))

    def create_peer(self, variant: str) -> Peer:
        return Peer(variant, self.backbone, self.weights, self.size, self.device)

    def load_peer_dataset(self) -> PeerDataset:
        """Those that `--limit` chooses."""
        return create_peer_dataset(*load_dataset(self.annotations, limit=self.steps * self.batch))

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def create_peer_dataset(dataset: Dataset, files: ImageFiles) -> PeerDataset:
    box_slices = [dataset.get_box_slice(index) for index in range(len(dataset))]
    boxes = [
        torch.from_numpy(xywh_to_xyxy(dataset.boxes[box_slice][~dataset.crowd[box_slice]])).float()
        for box_slice in box_slices
    ]
    return PeerDataset([files.get_path(index) for index in range(len(files))], boxes)


def write_random_weights(directory: Path, backbone: str) -> Path:
    """A backbone whose activations stay finite. Speed barely depends on the weights, so nothing needs downloading."""
    torch.manual_seed(0)
    build = torchvision.models.get_model if backbone.startswith("resnet") else import_module("timm").create_model
    path, state = directory / f"{backbone}.pth", build(backbone).state_dict()
    torch.save({key: 2 * value if "running_var" in key else value for key, value in state.items()}, path)
    return path


def generate_dataset(directory: Path, kind: str, count: int) -> Path:
    """Noisy JPEGs with about as many bytes a pixel as COCO's, and boxes of COCO's sizes."""
    (sizes, mean_box_count), rng = KINDS[kind], np.random.default_rng(0)
    images, annotations = [], []
    for index in range(count):
        width, height = sizes[index % len(sizes)]
        if index < len(sizes):
            noise = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
            noise.resize((width, height)).save(directory / f"{index}.jpg", quality=92)
        else:
            (directory / f"{index}.jpg").hardlink_to(directory / f"{index % len(sizes)}.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})
        boxes = sample_random_boxes(rng, rng.geometric(1 / mean_box_count)) * np.tile([width / 640, height / 480], 2)
        annotations += [{"image_id": index, "bbox": box} for box in boxes.tolist()]
    path = directory / f"{kind}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path
