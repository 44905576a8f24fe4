import json

import numpy as np
import pytest
from PIL import Image

from tests.support import run_rpn


def dataset(directory, size, wh):
    Image.new("L", size).save(directory / "photo.jpg")
    xyxy = np.random.default_rng(0).random((len(wh), 2)) * (np.array(size) - wh)
    annotations = [{"image_id": 1, "bbox": box} for box in np.hstack([xyxy, wh]).tolist()]
    path = directory / "labels.json"
    path.write_text(json.dumps({"images": [{"id": 1, "file_name": "photo.jpg"}], "annotations": annotations}))
    return path


@pytest.mark.parametrize(
    ("size", "wh", "flag"),
    [
        ((4000, 3000), [(20, 20)] * 50 + [(1500, 1200)] * 3, "--tile"),
        ((1000, 800), [(400, 10)] * 30 + [(60, 60)] * 30, "anchor_ratios"),
        ((1000, 800), [(14, 14)] * 30 + [(200, 200)] * 10, "anchor_sizes"),
    ],
)
def test_following_the_advice_gives_the_coverage_that_it_promises(size, wh, flag, tmp_path):
    path = dataset(tmp_path, size, wh)
    report = json.loads(run_rpn("check", path, "--recipe fpn --json").stdout)
    advice = report["advice"]
    assert report["coverage"] < 0.6 and advice["coverage"] > 0.95 and flag in advice["flags"]
    assert advice["flags"] in run_rpn("check", path, "--recipe fpn").stdout
    repaired = json.loads(run_rpn("check", path, "--recipe fpn --json", advice["flags"]).stdout)
    assert (repaired["coverage"], repaired["advice"]) == (advice["coverage"], None)


def test_fitting_anchors_need_no_advice(tmp_path):
    report = json.loads(run_rpn("check", dataset(tmp_path, (500, 400), [(40, 40)] * 9), "--json").stdout)
    assert (report["images"], report["boxes"], report["coverage"], report["advice"]) == (1, 9, 1, None)
    assert report["resized_box_sides"]["50"] == 80


def test_it_fails_when_training_would_reject(tmp_path):
    path = dataset(tmp_path, (500, 400), [(40, 40)])
    (tmp_path / "photo.jpg").unlink()
    assert "photo.jpg" in run_rpn("check", path, code=1).stdout


def test_it_names_the_format_and_the_splits(tmp_path):
    for split, rows in (("train", 2), ("valid", 1)):
        (tmp_path / split).mkdir()
        Image.new("L", (100, 100)).save(tmp_path / split / "a.jpg")
        (tmp_path / split / "a.txt").write_text("".join(f"0 0.5 0.5 0.{3 + row} 0.3\n" for row in range(rows)))
    (tmp_path / "data.yaml").write_text("train: train\nval: valid\nnc: 1\n")
    Image.new("L", (100, 100)).save(tmp_path / "logo.png")
    assert run_rpn("check", tmp_path).stdout.splitlines()[:7] == [
        f"Labels: YOLO, following {tmp_path.as_posix()}/data.yaml.",
        "2 images, 3 boxes, 0 crowd regions, 0 boxes dropped.",
        "Splits: train, val. This report is of all of the data.",
        "    train: 1 images, 2 boxes",
        "    val: 1 images, 1 boxes",
        "Excluded 1 image that the labels do not list.",
        f"    {tmp_path.as_posix()}/logo.png",
    ]
    report = json.loads(run_rpn("check", tmp_path, "--split", "val", "--categories", "class_0", "--json").stdout)
    assert (report["images"], report["boxes"], report["splits"]) == (1, 1, ["train", "val"])
    assert "need labels" in run_rpn("check", tmp_path / "train/a.jpg", tmp_path / "valid/a.jpg").stdout


def test_a_rejection_names_the_flag_that_settles_it(tmp_path):
    path = dataset(tmp_path, (500, 400), [(40, 40)])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": [{"image_id": 1, "bbox": [0.2] * 4}]}))
    assert "--box-format normalised " in run_rpn("check", path, code=1).stdout
    run_rpn("check", path, "--box-format", "normalised")
