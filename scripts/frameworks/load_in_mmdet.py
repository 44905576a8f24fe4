"""Run by MMDetection's Python: pickle each image's pixels and proposals as its data loader gives them."""

# ruff: noqa: E402
import pickle
import sys
from pathlib import Path

import mmcv

mmcv.__version__ = "2.1.0"  # MMDetection 3.3 rejects 2.2, the last release, by its version string alone

import mmdet
from mmdet.datasets import CocoDataset
from mmdet.utils import register_all_modules
from mmengine import Config

labels, images, proposals, out = sys.argv[1:]
register_all_modules()
dataset = CocoDataset(
    ann_file=labels,
    data_prefix={"img": images},
    proposal_file=proposals,
    pipeline=[{"type": "LoadImageFromFile"}, {"type": "LoadProposals"}],
    test_mode=True,
)
loaded = {}
for index in range(len(dataset)):
    sample = dataset[index]
    arrays = sample["img"][..., ::-1], sample["proposals"], sample["proposals_scores"]
    loaded[str(sample["img_id"])] = [array.tolist() for array in arrays]
fast_rcnn = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/_base_/models/fast-rcnn_r50_fpn.py")
Path(out).write_bytes(pickle.dumps((loaded, fast_rcnn.model.train_cfg.rcnn.sampler.add_gt_as_proposals)))
