"""Runs the commands of each how-to as written, on tiny data and with a tiny model."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import rpn_cli
from rpn_cli.data.categories import expand_category_specs
from rpn_cli.weights import sources
from rpn_cli.weights.checkpoint import read_state_dict
from tests.support import run_rpn

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def run_how_to(backbone_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model_options = ["--backbone resnet18 --size 64 --steps 3 --set pyramid_width=16 --weights", backbone_weights]

    def run_commands(page, train_options=tiny_model_options):
        commands = re.findall(r"^rpn (.*)$", (DOCS / page).read_text(), re.MULTILINE)
        return [
            run_rpn(re.sub(r"--(backbone|size|steps) \S+", "", line), *train_options).stdout
            if line.startswith("train")
            else run_rpn(line).stdout
            for line in commands
        ]

    return run_commands


def test_open_vocabulary(run_how_to, shapes):
    data = json.loads(shapes.read_text())
    names = ["person", "car", "dog"]  # the last is novel
    names += [name for name in expand_category_specs(["coco-base", "coco-novel"]) if name not in names]
    data["categories"] = [{"id": category_id, "name": name} for category_id, name in enumerate(names, 1)]
    Path("data/coco/annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        shutil.copytree(shapes.parent.parent / "train", f"data/coco/{split}")
        Path(f"data/coco/annotations/instances_{split}.json").write_text(json.dumps(data))

    report = run_how_to("how-to-open-vocabulary.md")[1]
    novel = sum(box["category_id"] == 3 for box in data["annotations"])
    assert re.search(rf"^novel +{novel} ", report, re.MULTILINE)
    assert rpn_cli.load("runs/base").categories == ("person", "car")
    scores = pickle.loads(Path("train.pkl").read_bytes())["objectness_logits"]
    assert len(scores) == 9 and all(0 < image.max() <= 1 for image in scores)
    assert "val2017/000001.jpg" in pickle.loads(Path("val.pkl").read_bytes())


def test_own_photos(run_how_to, shapes):
    data = json.loads(shapes.read_text())
    for image, split in zip(data["images"], ["train", "train", "valid", "test"] * 3):
        for kind in ("images", "labels"):
            Path("photos", split, kind).mkdir(parents=True, exist_ok=True)
        file = shutil.copy(shapes.parent.parent / "train" / image["file_name"], f"photos/{split}/images")
        boxes = [box["bbox"] for box in data["annotations"] if box["image_id"] == image["id"]]
        image_wh = [image["width"], image["height"]] * 2
        rows = [[0, *np.divide([x + w / 2, y + h / 2, w, h], image_wh)] for x, y, w, h in boxes]
        np.savetxt(Path("photos", split, "labels", Path(file).stem + ".txt"), rows, "%g")
    checked, _, recall, exported = run_how_to("how-to-own-photos.md")
    assert "The data can be used" in checked and "F1" in recall and "for 2 images" in exported
    assert Path("recall.png").is_file() and len(list(Path("preview").iterdir())) == 2

    shutil.copy(file, "photo.jpg")
    exec(re.search(r"```python(.*?)```", (DOCS / "how-to-own-photos.md").read_text(), re.DOTALL)[1], {})
    assert Image.open("boxes.jpg").size == Image.open("photo.jpg").size


def test_prelabel(run_how_to, shapes, trained, monkeypatch):
    shutil.copytree(shapes.parent.parent / "train", "photos/day 1")
    monkeypatch.setattr(sources, "fetch_coco_checkpoint", lambda: trained / "last.safetensors")
    Path("runs/photos").mkdir(parents=True)
    shutil.copy(trained / "best.safetensors", "runs/photos")
    run_how_to("how-to-prelabel.md")
    assert len(list(Path("labels").rglob("*.txt"))) == 9
    assert COCO("boxes.json").imgs[1]["file_name"] == "day 1/000001.jpg"
    assert len(list(Path("preview").iterdir())) == 9


def test_move_weights(run_how_to, shapes, trained):
    shutil.copytree(trained, "runs/first")
    shutil.copytree(shapes.parent.parent / "train", "photos")
    for name in ("train.json", "val.json"):
        shutil.copy(shapes, name)
    run_rpn("convert runs/first --to detectron2 --out output/model_final.pth")
    Path("output/model_final.yaml").rename("output/config.yaml")
    run_rpn("convert runs/first --to torchvision --out faster_rcnn.pth")
    for name in ("output/model_final.pth", "faster_rcnn.pth"):
        torch.save(read_state_dict(Path(name)), name)  # without a header, as the frameworks save them
    shutil.copy("output/model_final.pth", ".")
    assert (
        "100% of the model's best boxes"
        in run_how_to("how-to-move-weights.md", train_options=["--steps 1 --workers 0"])[-1]
    )
