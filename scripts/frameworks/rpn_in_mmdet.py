"""Run by MMDetection's Python: pickle each job's boxes. A job with `changes` first builds and saves its model."""

# ruff: noqa: E402
import json
import pickle
import sys
from pathlib import Path

import mmcv

mmcv.__version__ = "2.1.0"  # MMDetection 3.3 rejects 2.2, the last release, by its version string alone

import mmdet
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine import Config
from mmengine.logging import MessageHub
from mmengine.runner import save_checkpoint
from random_weights import randomise_weights  # type: ignore[import-not-found]

image, jobs = sys.argv[1:]
for job in json.loads(jobs):
    directory = Path(job["directory"])
    if "changes" in job:
        config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / job["config"])
        config.merge_from_dict(job["changes"])
        config.test_dataloader.dataset.pipeline[1].scale = tuple(job["scale"])
        del config.test_dataloader.dataset.pipeline[2]  # which loads labels
        hub = MessageHub.get_current_instance()
        hub.update_scalar("train/loss", 1.0)
        state = randomise_weights(init_detector(config, palette="random", device="cpu")).state_dict()
        # As `Runner.save_checkpoint` does.
        content = {"meta": {"cfg": config.pretty_text}, "state_dict": state, "message_hub": hub.state_dict()}
        save_checkpoint(content, str(directory / "model.pth"))
        model = init_detector(config, palette="random", device="cpu")
        model.load_state_dict(state)
    else:
        model = init_detector(str(directory / "model.py"), str(directory / "model.pth"), palette="random", device="cpu")
        model.load_state_dict(torch.load(directory / "model.pth")["state_dict"])  # which a stray key would fail
    boxes = inference_detector(model, image).pred_instances.bboxes
    (directory / "boxes.pkl").write_bytes(pickle.dumps(boxes.tolist()))
