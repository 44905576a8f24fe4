"""A dataset's splits, from an export to its score."""

import json

import numpy as np
import pytest

import rpn_cli
from rpn_cli.api.export_data import open_export_data
from rpn_cli.errors import RpnError
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import Proposals

BASENAME_MATCHES = [f"images/{split}/1.jpg labels/{split}/1.txt" for split in ("train", "val")]


def export_labels(disk, name, **options):
    source, out = open_export_data(disk.directory, options, name, None), disk.directory.parent / "out"
    boxes = np.split(source.dataset.boxes, source.dataset.offsets[1:-1])
    write_proposals(
        out,
        name,
        source.dataset,
        source.paths,
        [Proposals(image_boxes, np.ones(len(image_boxes))) for image_boxes in boxes],
    )
    return out


def compute_recall(disk, proposals, **options):
    return rpn_cli.evaluate(disk.directory, proposals=proposals, **options)["ar"]["coco"]["100"]["all"]


@pytest.mark.parametrize("name", ["coco", "npz", "detectron2", "mmdet", "coco-dataset"])
def test_a_basename_match_in_another_split_is_another_image(disk, name):
    disk.write_files(BASENAME_MATCHES)
    disk.write_yolo("labels/train/1.txt", [(50, 5, 20, 20)])
    assert compute_recall(disk, export_labels(disk, name)) == 1
    with pytest.raises(RpnError, match="None of the 1 images"):
        compute_recall(disk, export_labels(disk, name, split="train"))


def test_a_split_keeps_the_ids_of_its_coco_file(disk):
    """Other tools' results go by them, and so does Detectron2 when it loads ours."""
    for split in ("train", "valid"):
        disk.write_files([f"{split}/a.jpg {split}/b.jpg"])
        disk.write_coco(f"{split}/_annotations.coco.json", ["a.jpg", "b.jpg"], first_id=5)
    results = [{"image_id": item_id, "bbox": [10, 20, 30, 15], "score": 1} for item_id in (5, 6)]
    assert compute_recall(disk, disk.write_text("../results.json", json.dumps(results))) == 1
    assert compute_recall(disk, export_labels(disk, "npz")) == 1


def test_training_images_never_pass_for_a_missing_validation_split(disk):
    disk.write_files([BASENAME_MATCHES[0]])
    out = export_labels(disk, "npz")
    assert rpn_cli.evaluate(disk.directory, proposals=out)["split"] == "train"
    disk.write_text("data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    with pytest.raises(RpnError, match=r"images/val as its val split"):
        compute_recall(disk, out)
    assert compute_recall(disk, out, split="train") == 1
