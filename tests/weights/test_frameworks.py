"""Other frameworks' checkpoints. Each is made from torchvision's layers, under keys and conventions spelt out here.

scripts/check_weights.py compares with the real Detectron2 and MMDetection.
"""

import pickle
import re
import runpy

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.rpn import RPNHead

import rpn_cli
from rpn_cli.geometry.anchors import AnchorGrid
from rpn_cli.recipe import Recipe
from rpn_cli.weights import load_model
from rpn_cli.weights.frameworks import faster_rcnn
from rpn_cli.weights.model import CheckpointOverrides
from tests.support import get_error_line, run_rpn

KEYS = {
    "detectron2": {
        r"body\.conv1": "bottom_up.stem.conv1",
        r"body\.bn1": "bottom_up.stem.conv1.norm",
        r"body\.layer(\d)": lambda match: f"bottom_up.res{int(match[1]) + 1}",
        r"\.bn(\d)": r".conv\1.norm",
        r"downsample\.0": "shortcut",
        r"downsample\.1": "shortcut.norm",
        r"fpn\.inner_blocks\.(\d)\.0": lambda match: f"fpn_lateral{int(match[1]) + 2}",
        r"fpn\.layer_blocks\.(\d)\.0": lambda match: f"fpn_output{int(match[1]) + 2}",
        r"^head\.conv\.0\.0": "proposal_generator.rpn_head.conv",
        r"^head\.cls_logits": "proposal_generator.rpn_head.objectness_logits",
        r"^head\.bbox_pred": "proposal_generator.rpn_head.anchor_deltas",
    },
    "mmdet": {
        r"body\.": "",
        r"backbone\.fpn\.inner_blocks\.(\d)\.0": r"neck.lateral_convs.\1.conv",
        r"backbone\.fpn\.layer_blocks\.(\d)\.0": r"neck.fpn_convs.\1.conv",
        r"^head\.conv\.0\.0": "rpn_head.rpn_conv",
        r"^head\.cls_logits": "rpn_head.rpn_cls",
        r"^head\.bbox_pred": "rpn_head.rpn_reg",
    },
    "maskrcnn": {
        r"body\.(conv1|bn1)": r"body.stem.\1",
        r"inner_blocks\.(\d)\.0": lambda match: f"fpn_inner{int(match[1]) + 1}",
        r"layer_blocks\.(\d)\.0": lambda match: f"fpn_layer{int(match[1]) + 1}",
        r"^head\.conv\.0\.0": "rpn.head.conv",
        r"^head": "rpn.head",
    },
}
MMDET_CONFIG = """
model = dict(
    data_preprocessor=dict(mean=[90, 100, 110], std=[50, 60, 70], bgr_to_rgb=False),
    backbone=dict(type='ResNet', depth=18),
    rpn_head=dict(anchor_generator=dict(scales=[8, 4], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64]),
                  bbox_coder=dict(target_stds=[0.1, 0.1, 0.2, 0.2])),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=200, nms=dict(type='nms', iou_threshold=0.6))))
test_pipeline = [dict(type='Resize', scale=(128, 64), keep_ratio=True)]
"""


def create_reference_network(backbone="resnet18", anchors=3):
    torch.manual_seed(0)
    modules = {"backbone": resnet_fpn_backbone(backbone_name=backbone, weights=None), "head": RPNHead(256, anchors)}
    network = torch.nn.ModuleDict(modules)
    for name, tensor in network.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.3, 0.6) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    return network


def rename_keys(network, framework):
    state = {}
    for key, tensor in network.state_dict().items():
        for pattern, replacement in KEYS[framework].items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    return state


@torch.no_grad()
def assert_same_outputs(model, network, mean, std, order=slice(None), scales=1):
    """`network` reads BGR, with these statistics. Our anchor i is its anchor `order[i]`."""
    image, output = 255 * torch.rand(1, 64, 96, 3), model.network.recipe.backbone_description
    outputs = model.network(((image - torch.tensor(output.pixel_mean)) / torch.tensor(output.pixel_std)).movedim(3, 1))
    feature_maps = network.backbone(((image.flip(3) - torch.tensor(mean)) / torch.tensor(std)).movedim(3, 1))
    for level, (logits, deltas) in enumerate(zip(*network.head(list(feature_maps.values())))):
        logits, deltas = logits.movedim(1, 3), deltas.movedim(1, 3).unflatten(3, (-1, 4)) * torch.tensor(scales)
        for actual, expected in ((outputs.logits, logits), (outputs.deltas, deltas)):
            expected = expected[:, :, :, order].flatten(1, 3)
            torch.testing.assert_close(actual[level], expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.fixture(scope="module")
def reference_network():
    return create_reference_network()


def test_a_file_of_detectron2s_zoo_has_its_defaults(tmp_path):
    network = create_reference_network("resnet50")
    for stage in ("layer2", "layer3", "layer4"):
        block = network.backbone.body[stage][0]
        block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)
    arrays = {key: tensor.numpy() for key, tensor in rename_keys(network, "detectron2").items()}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    assert_same_outputs(load_model(tmp_path / "model.pkl"), network, [103.53, 116.28, 123.675], [1, 1, 1])


def test_mmdets_config_is_read_from_the_file(tmp_path):
    network = create_reference_network(anchors=6)
    torch.save({"state_dict": rename_keys(network, "mmdet"), "meta": {"cfg": MMDET_CONFIG}}, tmp_path / "epoch_1.pth")
    model = load_model(tmp_path / "epoch_1.pth")
    assert_same_outputs(model, network, [90, 100, 110], [50, 60, 70], [1, 3, 5, 0, 2, 4], [0.1, 0.1, 0.2, 0.2])
    recipe = model.network.recipe
    assert recipe.level_sizes[:2] == [(16, 32), (32, 64)]
    assert (recipe.size, recipe.long_side, recipe.top_k_per_level, recipe.top_k, recipe.nms_iou) == (
        64,
        2,
        300,
        200,
        0.6,
    )


def test_mmdet_2s_config_keeps_the_pixels_in_its_pipeline(reference_network, tmp_path):
    config = """
model = dict(rpn_head=dict(anchor_generator=dict(scales=[8], ratios=[0.5, 1, 2])))
norm = dict(mean=[1, 2, 3], std=[1, 1, 1], to_rgb=False)
data = dict(test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(1000, 600), transforms=[
    dict(type='Resize', keep_ratio=True), dict(type='Normalize', **norm)])]))
"""
    torch.save(
        {"state_dict": rename_keys(reference_network, "mmdet"), "meta": {"config": config}}, tmp_path / "old.pth"
    )
    model = load_model(tmp_path / "old.pth")
    assert_same_outputs(model, reference_network, [1, 2, 3], [1, 1, 1])
    assert model.network.recipe.size == 600


def test_maskrcnn_benchmark_has_its_own_anchors_pixels_and_epsilon(tmp_path):
    network = create_reference_network()
    for module in network.modules():
        if hasattr(module, "running_var"):
            module.eps, module.running_var, module.weight = 0, module.running_var / 1e4, module.weight / 100
    state = {f"module.{key}": tensor for key, tensor in rename_keys(network, "maskrcnn").items()}
    state["module.rpn.anchor_generator.cell_anchors.0"] = torch.tensor(
        [[-22.0, -10, 25, 13], [-14, -14, 17, 17], [-10, -22, 13, 25]]
    )
    torch.save({"model": state}, tmp_path / "model_final.pth", _use_new_zipfile_serialization=False)
    config = "MODEL:\n  BACKBONE: {CONV_BODY: R-18-FPN}\n  RPN:\n    ANCHOR_STRIDE: (4, 8, 16, 32, 64)\n"
    (tmp_path / "config.yml").write_text(config)
    model = load_model(tmp_path / "model_final.pth")
    assert_same_outputs(model, network, [102.9801, 115.9465, 122.7717], [1, 1, 1])

    grid = AnchorGrid(model.network.recipe, (128, 128))
    assert grid.wh[:, 0].tolist() == [[48, 24], [88, 48], [184, 96], [360, 176], [728, 368]]
    assert grid.wh[:, 2].tolist() == [[24, 48], [48, 96], [88, 176], [184, 368], [360, 720]]
    assert grid.get_boxes(np.array([0, 3])).tolist() == [
        [-22, -10, 26, 14],
        [-18, -10, 30, 14],
    ]  # 1 more than inclusive

    (tmp_path / "config.yml").write_text(config + "    ANCHOR_SIZES: (16, 32, 64, 128, 256)")
    with pytest.raises(rpn_cli.RpnError, match="trained with other anchors"):
        load_model(tmp_path / "model_final.pth")


def test_without_a_config_the_error_suggests_valid_overrides(reference_network, shapes, tmp_path):
    torch.save({"model": rename_keys(reference_network, "detectron2")}, path := tmp_path / "model_final.pth")
    (tmp_path / "config.yaml").write_text("of: another tool")
    error_line = get_error_line("eval-recall", shapes, "--model", path)
    assert "anchor_sizes, anchor_ratios, pixel_order" in error_line and "no section MODEL" in error_line
    overrides = error_line.partition("The defaults are: ")[2]

    run_rpn("convert", path, overrides, "--size 64 --out", tmp_path / "native.safetensors")
    assert_same_outputs(
        load_model(tmp_path / "native.safetensors"), reference_network, [103.53, 116.28, 123.675], [1, 1, 1]
    )
    train = "train", shapes, "--size 64 --steps 1 --workers 0 --device cpu --init-from", path, "--out", tmp_path / "run"
    run_rpn(*train, overrides)
    assert rpn_cli.load(tmp_path / "run").recipe.pixel_std == (1, 1, 1)


@pytest.mark.parametrize(
    ("config", "extra_key", "message"),
    [
        ({"ANCHOR_GENERATOR": {"SIZES": [[32, 64]]}}, None, "scores 3 anchors in a cell.* make 6"),
        ({"RESNETS": {"DEPTH": 50}}, None, "holds a resnet18, but its config is of a resnet50"),
        ({"FPN": {"FUSE_TYPE": "avg"}}, None, "FUSE_TYPE is avg"),
        ({"PIXEL_MEAN": 3}, None, "unexpected structure"),
        ({}, "backbone.fpn_lateral2.norm.weight", "a layer that .* lack, with backbone.fpn_lateral2.norm"),
    ],
)
def test_what_would_give_other_boxes_is_rejected(config, extra_key, message, reference_network, tmp_path):
    state = rename_keys(reference_network, "detectron2") | ({extra_key: torch.ones(256)} if extra_key else {})
    torch.save(state, tmp_path / "model.pth")
    (tmp_path / "mine.yaml").write_text(yaml.dump({"MODEL": {"ANCHOR_GENERATOR": {"SIZES": [[32]]}} | config}))
    with pytest.raises(rpn_cli.RpnError, match=message):
        load_model(tmp_path / "model.pth", CheckpointOverrides(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(("framework", "entry"), [("detectron2", "model"), ("mmdet", "state_dict")])
def test_weights_are_exported_under_the_frameworks_keys(framework, entry, reference_network, save_model, tmp_path):
    conversion = rpn_cli.convert(save_model(categories=("cat",)), out=tmp_path / "rpn.pth", to=framework)
    assert torch.load(tmp_path / "rpn.pth")[entry].keys() == rename_keys(reference_network, framework).keys()
    assert conversion.agreement == 1 and conversion.files[1].is_file()
    assert rpn_cli.load(tmp_path / "rpn.pth", config=conversion.files[1]).categories == ("cat",)


NONDEFAULT_SETTINGS = {
    "weights": "none",
    "anchor_sizes": (8.0, 12, 16, 24, 32, 48, 64, 96, 128, 192),
    "anchor_offset": 0.5,
    "output_convs": False,
    "head_width": 8,
    "head_kernel": 1,
}


@pytest.mark.parametrize("settings", [{}, NONDEFAULT_SETTINGS, {"features": "c4", "torchvision_anchors": True}])
def test_a_faster_rcnn_gives_the_same_proposals_and_trains(settings, save_model, tmp_path):
    model = save_model(**settings)
    _, builder = rpn_cli.convert(model, out=tmp_path / "detector.pth", to="torchvision").files
    detector = runpy.run_path(str(builder))["faster_rcnn"](tmp_path / "detector.pth", 3, box_batch_size_per_image=8)
    image = torch.randint(256, (3, 64, 90), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        images, _ = detector.eval().transform([image / 255])
        [reference_output], _ = detector.rpn(images, detector.backbone(images.tensors))
    reference_output = reference_output[(reference_output[:, 2:] - reference_output[:, :2]).min(dim=1).values > 0.1]
    output = rpn_cli.load(model, device="cpu")(image).boxes
    assert (
        len(reference_output) > 20 and torch.cdist(reference_output, output, p=torch.inf).min(dim=1).values.max() < 0.04
    )  # the native boxes are rounded

    before = detector.rpn.head.cls_logits.bias.clone()
    labels = {"boxes": torch.tensor([[10.0, 10, 50, 40]]), "labels": torch.tensor([1])}
    sum(detector.train()([image / 255], [labels]).values()).backward()
    torch.optim.SGD(detector.parameters(), 0.01).step()
    assert detector.rpn.head.cls_logits.bias.isfinite().all() and not before.equal(detector.rpn.head.cls_logits.bias)


@pytest.mark.parametrize(
    ("recipe", "to", "expected"),
    [
        ({"name": "refine"}, "torchvision", "refine head"),
        ({"torchvision_anchors": True}, "detectron2", "round anchors"),
        ({"tile": 64}, "mmdet", "--tile 0"),
        ({"soft_nms": True}, "mmdet", "--set soft_nms=false"),
        ({"anchor_sizes": (*Recipe().anchor_sizes, 600.0, 700, 800, 900, 999)}, "mmdet", "multiples of one list"),
    ],
)
def test_what_a_framework_cannot_express_is_rejected(recipe, to, expected, save_model, tmp_path):
    message = get_error_line("convert", save_model(**recipe), "--to", to, "--out", tmp_path / "rpn.pth")
    assert expected in message and "ONNX" in message and "export-proposals" in message
    assert not list(tmp_path.glob("rpn.*"))


TRAINING = {"positive_iou": 0.6, "negative_iou": 0.2, "samples": 64, "positive_fraction": 0.25, "frozen_stages": 2}


def build_detector(model_path, directory):
    checkpoint, builder = rpn_cli.convert(model_path, out=directory / "detector.pth", to="torchvision").files
    return runpy.run_path(str(builder))["faster_rcnn"](checkpoint, 2)


def test_torchvision_gets_the_training_settings(save_model, tmp_path, caplog):
    detector = build_detector(save_model(**TRAINING, min_scale=0.5, box_loss_beta=0.0), tmp_path)
    matcher, sampler = detector.rpn.proposal_matcher, detector.rpn.fg_bg_sampler
    assert (matcher.high_threshold, matcher.low_threshold) == (0.6, 0.2)
    assert (sampler.batch_size_per_image, sampler.positive_fraction) == (64, 0.25)
    trained = {name.split(".")[0] for name, weight in detector.backbone.body.named_parameters() if weight.requires_grad}
    assert trained == {"layer3", "layer4"}
    assert (min(detector.transform.min_size), detector.transform.min_size[-1]) == (32, 64)
    assert "has no box_loss_beta" in caplog.text and "ignore_border" not in caplog.text


@pytest.mark.parametrize("to", ["detectron2", "mmdet", "torchvision"])
def test_training_settings_are_written_and_read_back(to, save_model, tmp_path, caplog):
    expected = TRAINING | {"box_loss_beta": 0.5, "ignore_border": True}
    checkpoint, config = rpn_cli.convert(save_model(**expected), out=tmp_path / "rpn.pth", to=to).files
    recipe = load_model(checkpoint).network.recipe
    assert {key: getattr(recipe, key) for key in expected} == expected and "assumed" not in caplog.text
    if to == "detectron2":
        section = yaml.safe_load(config.read_text())["MODEL"]["RPN"]
        keys = "IOU_THRESHOLDS", "BATCH_SIZE_PER_IMAGE", "POSITIVE_FRACTION", "SMOOTH_L1_BETA", "BOUNDARY_THRESH"
        assert [section[key] for key in keys] == [[0.2, 0.6], 64, 0.25, 0.5, 0]
    elif to == "mmdet":
        section = runpy.run_path(str(config))["model"]
        assert section["rpn_head"]["loss_bbox"] == {"type": "SmoothL1Loss", "beta": 0.5}
        assert section["train_cfg"]["rpn"]["allowed_border"] == 0


def test_an_unsupported_training_setting_does_not_prevent_loading(reference_network, tmp_path, caplog):
    torch.save(rename_keys(reference_network, "detectron2"), tmp_path / "model.pth")
    section = {"ANCHOR_GENERATOR": {"SIZES": [[32]]}, "RPN": {"IOU_THRESHOLDS": [0, 0.5], "BATCH_SIZE_PER_IMAGE": 8}}
    (tmp_path / "model.yaml").write_text(yaml.dump({"MODEL": section}))
    recipe = load_model(tmp_path / "model.pth").network.recipe
    assert (recipe.negative_iou, recipe.samples) == (0.3, 8) and "unsupported" in caplog.text


def test_the_generated_transform_resizes_as_pillow_does(save_model, tmp_path):
    transform = build_detector(save_model(), tmp_path).transform.eval()
    rng = np.random.default_rng(0)
    for size, expected_size in ((200, 133), (96, 64)), ((31, 47), (64, 97)), ((500, 90), (107, 19)):
        image = rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        target = {"boxes": torch.tensor([[0.0, 0, *size]])}
        actual, target = transform.resize(torch.from_numpy(image).permute(2, 0, 1).float(), target)
        expected = np.asarray(Image.fromarray(image).resize(expected_size, Image.Resampling.BILINEAR))
        np.testing.assert_allclose(actual.permute(1, 2, 0), expected, atol=1.1)
        np.testing.assert_allclose(target["boxes"][0, 2:], expected_size, rtol=1e-6)


def test_the_generated_transform_keeps_torchvisions_private_skip_resize_option():
    base = faster_rcnn.GeneralizedRCNNTransform(64, 128, [0] * 3, [1] * 3, _skip_resize=True)
    image = torch.zeros(3, 10, 20)
    assert faster_rcnn.AntialiasedTransform(base).train().resize(image)[0] is image


def test_the_parity_check_runs_the_generated_transform(save_model, tmp_path, monkeypatch):
    options = {"model": save_model(), "out": tmp_path / "detector.pth", "to": "torchvision"}
    assert rpn_cli.convert(**options).agreement > 0.95
    monkeypatch.setattr(faster_rcnn, "AntialiasedTransform", lambda base: base)
    with pytest.raises(rpn_cli.RpnError, match="nothing was written"):
        rpn_cli.convert(**options)


@pytest.mark.parametrize("framework", ["detectron2", "mmdet", "torchvision"])
def test_assumed_settings_are_reported(framework, reference_network, tmp_path, caplog):
    settings = {"nms_iou": 0.6}
    if framework == "torchvision":
        state = {re.sub("^head", "rpn.head", key): tensor for key, tensor in reference_network.state_dict().items()}
        settings |= {"anchor_sizes": "32,64,128,256,512", "anchor_ratios": "0.5,1,2"}
    else:
        state = rename_keys(reference_network, framework)
    torch.save(state, tmp_path / "model.pth")
    (tmp_path / "model.yaml").write_text(yaml.dump({"MODEL": {"ANCHOR_GENERATOR": {"SIZES": [[32]]}}}))
    (tmp_path / "model.py").write_text(MMDET_CONFIG.partition("test_pipeline")[0].replace("[8, 4]", "[8]"))
    rpn_cli.load(tmp_path / "model.pth", **settings)
    [message] = caplog.messages
    assert "assumed" in message and "`size=800`" in message and "nms_iou" not in message
    assert ("pixel_mean" in message) == (framework == "torchvision")
