import json
import shutil

import pytest
from PIL import Image

from rpn_cli.data.shapes import draw_shapes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The annotations of nine small images, of which every third is portrait and the last has no boxes."""
    path = draw_shapes(tmp_path_factory.mktemp("shapes"), "train", 9, seed=0, size=(96, 64))
    data = json.loads(path.read_text())
    data["annotations"] = [box for box in data["annotations"] if box["image_id"] != 9]
    for image in data["images"][::3]:
        file = path.parent.parent / "train" / image["file_name"]
        Image.open(file).transpose(Image.Transpose.TRANSPOSE).save(file)
        image.update(width=64, height=96)
        for box in data["annotations"]:
            if box["image_id"] == image["id"]:
                box["bbox"] = [box["bbox"][index] for index in (1, 0, 3, 2)]
    path.write_text(json.dumps(data))
    return path


@pytest.fixture
def mutable_shapes(shapes, tmp_path):
    """A copy of `shapes` that a test may modify."""
    return shutil.copytree(shapes.parent.parent, tmp_path / "data") / "annotations" / shapes.name


@pytest.fixture(scope="session")
def backbone_weights(tmp_path_factory):
    """A randomly initialized ResNet-18, as a substitute for pretrained weights."""
    import torch
    import torchvision

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.fixture(scope="session")
def small(backbone_weights):
    """Options of `rpn train` for a small, fast model."""
    settings = "--recipe fpn --set pyramid_width=16 --set samples=32 --set precision=float32"
    return ["--backbone resnet18 --size 64 --device cpu", settings, "--weights", backbone_weights]


@pytest.fixture(scope="session")
def trained(shapes, small, tmp_path_factory):
    """A finished, validated run. Tests must not change it."""
    from tests.support import run_rpn

    run = tmp_path_factory.mktemp("trained")
    run_rpn("train", shapes, *small, "--steps 12 --val", shapes, "--out", run)
    return run


@pytest.fixture
def set_threads():
    """Sets torch's thread count until the test ends."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
