"""Run by Detectron2's Python: pickle each job's boxes. A job with `changes` first builds and saves its model."""

import json
import pickle
import sys
from pathlib import Path

import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from random_weights import randomise_weights  # type: ignore[import-not-found]

image, jobs = sys.argv[1:]
for job in json.loads(jobs):
    directory, config = Path(job["directory"]), get_cfg()
    config.MODEL.DEVICE = "cpu"
    if "changes" in job:
        config.merge_from_file(model_zoo.get_config_file(job["config"]))
        config.merge_from_list([word for pair in job["changes"].items() for word in pair])
        DetectionCheckpointer(randomise_weights(build_model(config)), str(directory)).save("model", iteration=7)
        (directory / "config.yaml").write_text(config.dump())
    else:
        config.merge_from_file(directory / "model.yaml")
        detector = config.clone()
        detector.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
        build_model(detector)
    config.MODEL.WEIGHTS, config.MODEL.META_ARCHITECTURE = str(directory / "model.pth"), "ProposalNetwork"
    predictor = DefaultPredictor(config)
    missing = predictor.model.state_dict().keys() - torch.load(directory / "model.pth")["model"].keys()
    assert not missing, missing
    boxes = predictor(read_image(image, "BGR"))["proposals"].proposal_boxes.tensor
    (directory / "boxes.pkl").write_bytes(pickle.dumps(boxes.tolist()))
