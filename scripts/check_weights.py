"""Check that the real Detectron2 and MMDetection give rpn's boxes, for exported and for imported weights.

Install them as for check_frameworks.py, and then:
python scripts/check_weights.py --detectron2 envs/detectron2/bin/python --mmdet envs/mmdet/bin/python
"""

import json
import pickle
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from check_frameworks import parse_framework_pythons, run_command
from frameworks.random_weights import randomise_weights
from PIL import Image

import rpn_cli
from rpn_cli.inference.inputs import build_network_inputs
from rpn_cli.methods import get_method
from rpn_cli.recipe import Recipe
from rpn_cli.weights import load_model
from rpn_cli.weights.model import Model, create_network
from rpn_cli.weights.model_file import write_model

MAX_DISTANCE = 0.01  # pixels
HEIGHT, WIDTH = 160, 213  # every model's input size, so that the frameworks' resizing has no effect
TWO_SIZES = [[size, 1.5 * size] for size in (16, 32, 64, 128, 256)]

EXPORT_CASES: dict[str, dict[str, Any]] = {
    "ResNet-50": {},
    "ResNet-101, stride in the 1x1": {"backbone": "resnet101", "stride_in_1x1": True, "pixel_mean": (100, 110, 130)},
    "ResNet-18, GroupNorm, other anchors, light head": {
        "backbone": "resnet18", "weights": "none", "anchor_sizes": tuple(np.ravel(TWO_SIZES).tolist()),
        "anchor_ratios": (0.3, 1.0), "anchor_offset": 0.5, "pyramid_width": 64, "output_convs": False, "head_width": 32,
        "head_kernel": 1, "nms_iou": 0.6,
    },
    "ResNet-34, C4": {"backbone": "resnet34", "features": "c4"},
}  # fmt: skip
_D2_SIZE = {"INPUT.MIN_SIZE_TEST": HEIGHT, "INPUT.MAX_SIZE_TEST": 2 * HEIGHT}
IMPORT_CASES: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "detectron2": {
        "Faster R-CNN, ResNet-50": ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", _D2_SIZE),
        "ResNet-152, RGB, other anchors and box weights": ("COCO-Detection/rpn_R_50_FPN_1x.yaml", _D2_SIZE | {
            "MODEL.RESNETS.DEPTH": 152, "MODEL.RESNETS.STRIDE_IN_1X1": False, "INPUT.FORMAT": "RGB",
            "MODEL.PIXEL_STD": [50.0, 60.0, 70.0], "MODEL.ANCHOR_GENERATOR.SIZES": [[96, 24, 48]],
            "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5, "MODEL.RPN.BBOX_REG_WEIGHTS": [2.0, 3.0, 4.0, 5.0],
        }),
        "ResNet-50, C4": ("COCO-Detection/rpn_R_50_C4_1x.yaml", _D2_SIZE),
    },
    "mmdet": {
        "ResNet-50": ("rpn/rpn_r50_fpn_1x_coco.py", {}),
        "ResNet-101, Caffe, other anchors and box weights": ("rpn/rpn_r101-caffe_fpn_1x_coco.py", {
            "model.rpn_head.anchor_generator.scales": [8, 4], "model.rpn_head.anchor_generator.center_offset": 0.5,
            "model.rpn_head.bbox_coder.target_stds": [0.1, 0.2, 0.3, 0.4],
            "model.rpn_head.bbox_coder.target_means": [0.1, -0.1, 0.2, 0],
        }),
        "ResNet-50, C4": ("rpn/rpn_r50-caffe-c4_1x_coco.py", {}),
    },
}  # fmt: skip


def compute_reference_boxes(path: Path, image: np.ndarray, padded_width: int) -> np.ndarray:
    """The reference network's boxes, before rounding to 1/16 pixel."""
    network = load_model(path).network
    assert network.recipe.size == HEIGHT
    windows, cpu = [torch.from_numpy(image)], torch.device("cpu")
    inputs = build_network_inputs(network.recipe, windows, [image.shape[1::-1]], (padded_width, HEIGHT), cpu)
    with torch.no_grad():
        boxes, log_scores = get_method(network.recipe).selector(network)(inputs)
    return boxes[log_scores.isfinite()].numpy()


def create_jobs(name: str, directory: Path) -> list[dict[str, Any]]:
    """rpn runs each job's `rpn_file`, and the framework runs model.pth."""
    jobs: list[dict[str, Any]] = []
    for title, settings in EXPORT_CASES.items():
        job_directory = directory / f"out-{len(jobs)}"
        network = create_network(Recipe(size=HEIGHT, **settings))
        randomise_weights(network)
        write_model(Model(network), job_directory / "model.safetensors")
        rpn_cli.convert(job_directory / "model.safetensors", out=job_directory / "model.pth", to=name)
        jobs.append({"title": f"out, {title}", "directory": str(job_directory), "rpn_file": "model.safetensors"})
    for title, (config, changes) in IMPORT_CASES[name].items():
        (job_directory := directory / f"in-{len(jobs)}").mkdir()
        import_options = {"config": config, "changes": changes, "scale": [2 * HEIGHT, HEIGHT]}
        jobs.append(
            {"title": f"in, {title}", "directory": str(job_directory), "rpn_file": "model.pth", **import_options}
        )
    return jobs


def main() -> None:
    failed, image = False, np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    for name, python in parse_framework_pythons(__doc__).items():
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            Image.fromarray(image).save(directory / "image.png")
            jobs = create_jobs(name, directory)
            script = Path(__file__).parent / "frameworks" / f"rpn_in_{name}.py"
            run_command(python, script, directory / "image.png", json.dumps(jobs))
            for job in jobs:
                unpadded = name == "detectron2" and job["title"].endswith("C4")  # it pads only for a pyramid
                rpn_boxes = compute_reference_boxes(
                    Path(job["directory"], job["rpn_file"]), image, WIDTH if unpadded else 224
                )
                framework_boxes = np.array(pickle.loads(Path(job["directory"], "boxes.pkl").read_bytes()))
                distances = np.abs(rpn_boxes[:, None] - framework_boxes).max(axis=2)
                distance = max(distances.min(axis=0).max(), distances.min(axis=1).max())
                print(
                    f"{name} {job['title']}: {len(rpn_boxes)} boxes and {len(framework_boxes)}, "
                    f"{distance:.2g} px apart at most"
                )
                failed |= not distance <= MAX_DISTANCE
    sys.exit(failed)


if __name__ == "__main__":
    main()
