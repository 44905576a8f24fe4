"""The full model compared with torchvision's RPN, through a Faster R-CNN checkpoint that the test makes."""

import hashlib
import re
import threading
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
import tqdm
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

import rpn_cli
from rpn_cli.network.network import Network
from rpn_cli.weights import load_model, sources
from rpn_cli.weights.model import CheckpointOverrides
from rpn_cli.weights.pretrained import load_backbone_weights
from tests.support import (
    build_batch_targets,
    build_inputs,
    create_criterion,
    create_image_targets,
    create_small_recipe,
    sample_boxes,
)

ANCHORS = {"anchor_sizes": (32, 64, 128, 256, 512), "anchor_ratios": (0.5, 1, 2)}
WIDTH, HEIGHT = 224, 160  # P6 has 4 x 3 cells, so torchvision's strides there are 56 and 53


def randomize_norms(model):
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d | torch.nn.BatchNorm2d):
            module.running_var.uniform_(0.002, 0.004)  # small, so that epsilon matters
            module.weight.data.uniform_(0.03, 0.045)
            module.running_mean.normal_(std=0.1)
            module.bias.data.normal_(std=0.1)


@pytest.fixture(scope="module")
def reference_detector():
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    model = FasterRCNN(backbone, 2, min_size=HEIGHT, rpn_batch_size_per_image=20_000)
    model.roi_heads = torch.nn.Linear(1, 1)
    randomize_norms(model)
    model.rpn.head.cls_logits.weight.data.mul_(5)
    return model


@pytest.fixture(scope="module")
def checkpoint(reference_detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("peer") / "faster_rcnn.pth"
    torch.save(
        {"model": reference_detector.state_dict(), "epoch": 3, "args": Namespace(lr=0.02, out=path.parent)}, path
    )
    return path


def assert_same_proposals(reference_detector, model, **overrides):
    image = torch.randint(256, (3, HEIGHT, WIDTH), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        images, _ = reference_detector.eval().transform([image / 255])
        [reference_output], _ = reference_detector.rpn(images, reference_detector.backbone(images.tensors))
    reference_output = reference_output[(reference_output[:, 2:] - reference_output[:, :2]).min(dim=1).values > 0.1]
    output = rpn_cli.load(model, device="cpu", size=HEIGHT, precision="float32", **overrides)(image).boxes
    distances, indices = torch.cdist(reference_output, output, p=torch.inf).min(dim=1)
    assert len(reference_output) > 300
    assert (distances < 0.04).float().mean() > 0.995  # corners are rounded to 1/16, and rounding may tip a pair in NMS
    assert (indices - torch.arange(len(reference_output))).abs().float().median() <= 2


def test_proposals_match(reference_detector, checkpoint):
    assert_same_proposals(reference_detector, checkpoint, **ANCHORS)


def test_a_checkpoint_outside_the_zoo_is_not_taken_to_have_the_default_anchors(checkpoint):
    with pytest.raises(rpn_cli.RpnError, match="does not declare its anchor_sizes, anchor_ratios"):
        rpn_cli.load(checkpoint)


def get_existing_lock(progress_class):
    """tqdm's default lock sets the start method. The monitor thread of an earlier test's bar may still use it."""
    if threading.current_thread() is threading.main_thread():
        assert "_lock" in vars(progress_class) and progress_class is not tqdm.tqdm
    return progress_class._lock


def test_the_coco_model_has_old_key_names_and_no_epsilon(reference_detector, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    old = {
        re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", key): value
        for key, value in reference_detector.state_dict().items()
    }
    assert "rpn.head.conv.weight" in old and "backbone.fpn.inner_blocks.0.bias" in old
    zoo_path = tmp_path / "published.pth"
    torch.save(old, zoo_path)
    monkeypatch.setattr(sources, "COCO_URL", zoo_path.as_uri())
    monkeypatch.setattr(sources, "COCO_HASH", hashlib.sha256(zoo_path.read_bytes()).hexdigest()[:8])
    for module in reference_detector.modules():
        if isinstance(module, FrozenBatchNorm2d):
            monkeypatch.setattr(module, "eps", 0.0)
    monkeypatch.setattr(tqdm.tqdm, "get_lock", classmethod(get_existing_lock))
    assert_same_proposals(reference_detector, "coco")
    assert (tmp_path / "hub" / "checkpoints" / "published.pth").is_file()


def test_offline_the_coco_model_says_where_to_put_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(sources, "COCO_URL", (tmp_path / "absent.pth").as_uri())
    with pytest.raises(rpn_cli.RpnError, match=r"put it at .*checkpoints.absent\.pth"):
        rpn_cli.load("coco")


def test_a_corrupt_download_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    (tmp_path / "corrupt.pth").write_bytes(b"<html>")
    monkeypatch.setattr(sources, "COCO_URL", (tmp_path / "corrupt.pth").as_uri())
    with pytest.raises(rpn_cli.RpnError, match="SHA-256"):
        rpn_cli.load("coco")
    assert not list(tmp_path.glob("cache/**/*.pth"))


def test_losses_match_when_every_anchor_is_sampled(reference_detector, checkpoint):
    network = load_model(checkpoint, CheckpointOverrides(settings=ANCHORS)).network
    size = (96, 64)
    network.recipe = recipe = replace(network.recipe, samples=1600, batch_size=2)  # the grid has 1,536 anchors
    rng = np.random.default_rng(3)
    boxes = [sample_boxes(rng, count, size, smallest=34) for count in (3, 1)]
    images = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    targets = build_batch_targets(recipe, size, [create_image_targets(size, item) for item in boxes])
    with torch.no_grad():
        output = create_criterion(network)(build_inputs(recipe, images), targets)
        batch = torchvision.models.detection.image_list.ImageList(images, [(64, 96)] * 2)
        labels = [{"boxes": torch.from_numpy(item).float()} for item in boxes]
        _, reference_output = reference_detector.train().rpn(batch, reference_detector.backbone(images), labels)
    sampled = (targets["labels"] >= 0).sum()  # torchvision divides by this, and we by the slots
    torch.testing.assert_close(
        output * 2 * recipe.samples / sampled, torch.stack(list(reference_output.values())), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34", "resnet101"])
def test_the_backbone_equals_the_resnet(backbone, tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.get_model(backbone).eval()
    randomize_norms(resnet)
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    network = Network(create_small_recipe(backbone=backbone, weights=str(tmp_path / "resnet.pth")))
    load_backbone_weights(network)
    images = torch.randn(1, 3, 96, 128)
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(resnet.children())[:-2])(images)
        assert (network.backbone(images)[-1] - expected).norm() < 1e-4 * expected.norm()
    trained = {name.split(".")[0] for name, weight in network.backbone.named_parameters() if weight.requires_grad}
    assert trained == {"layer2", "layer3", "layer4"}

    other = Network(replace(network.recipe, backbone="resnet34" if backbone == "resnet18" else "resnet18"))
    with pytest.raises(rpn_cli.RpnError, match="does not hold the weights of a resnet"):
        load_backbone_weights(other)
