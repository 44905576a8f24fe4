"""Run by Detectron2's Python: pickle each image's pixels and proposals as its data loader gives them."""

import pickle
import sys
from pathlib import Path

from detectron2.config import get_cfg
from detectron2.data import DatasetMapper, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances

labels, images, proposals, out = sys.argv[1:]
register_coco_instances("data", {}, labels, images)
records = get_detection_dataset_dicts(["data"], filter_empty=False, proposal_files=[proposals])
mapper = DatasetMapper(is_train=False, augmentations=[], image_format="RGB", precomputed_proposal_topk=10_000)
loaded = {}
for record in records:
    del record["width"], record["height"]  # Detectron2 rejects an image whose labels ignore its EXIF orientation
    sample = mapper(record)
    instances = sample["proposals"]
    arrays = sample["image"].permute(1, 2, 0), instances.proposal_boxes.tensor, instances.objectness_logits
    loaded[str(record["image_id"])] = [array.tolist() for array in arrays]
Path(out).write_bytes(pickle.dumps((loaded, get_cfg().MODEL.ROI_HEADS.PROPOSAL_APPEND_GT)))
