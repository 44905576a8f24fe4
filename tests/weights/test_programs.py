"""ONNX and `.pt2` files. An export is slow, so each is made once."""

import itertools
import json
import os

import numpy as np
import pytest
import torch

import rpn_cli
from rpn_cli.backends.export import EndToEndModule, patch_timm_same_padding
from rpn_cli.inference.parity_check import create_reference_runner, match_top_boxes
from rpn_cli.weights import WEIGHT_FORMATS
from tests.support import create_random_network, create_small_recipe, get_error_line, run_rpn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SIZES = [(64, 90), (50, 37), (201, 333), (3, 400)]  # as it is, enlarged, shrunk, and a sliver


def create_noise_image(size):
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def assert_matches_model(run, model):
    for size in SIZES:
        image = create_noise_image(size)
        (boxes, scores), output = run(image), model(image)
        assert match_top_boxes(output.boxes.numpy(), np.asarray(boxes)).mean() >= 0.9
        assert (np.diff(scores) <= 0).all() and len(boxes) == len(scores)
    np.testing.assert_allclose(
        run(create_noise_image(SIZES[0]))[1], model(create_noise_image(SIZES[0])).scores, atol=1e-5
    )
    assert run(create_noise_image((1, 1)))[0].shape[1] == 4


@pytest.mark.parametrize("settings", [{"torchvision_anchors": True}, {"anchor_offset": 0.5, "features": "c4"}])
def test_the_end_to_end_module_matches_inference(settings):
    network = create_random_network(create_small_recipe(**settings))
    module, propose = EndToEndModule(network), create_reference_runner(network)
    for image in map(create_noise_image, [(64, 90), (96, 64)]):
        with torch.no_grad():
            boxes = module(torch.from_numpy(image))[0].numpy()
        assert match_top_boxes(propose(image), boxes).mean() >= 0.95
    np.testing.assert_allclose(
        module(torch.from_numpy(create_noise_image((64, 90))))[0].detach(),
        propose(create_noise_image((64, 90))),
        atol=1 / 16,
    )


def test_onnx_takes_any_image(save_model, tmp_path):
    import onnxruntime

    model = save_model("refine", ("cat",), top_k=100, top_k_per_level=200, refine_top_k=200, refine_passes=1)
    out = tmp_path / "rpn.onnx"
    assert rpn_cli.convert(model, out=out).agreement > 0.95
    session = onnxruntime.InferenceSession(out)
    assert_matches_model(lambda image: session.run(["boxes", "scores"], {"image": image}), rpn_cli.load(model))
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["rpn-model"])
    assert (metadata["recipe"]["head"], metadata["categories"]) == ("refine", ["cat"])
    assert WEIGHT_FORMATS["onnx"].is_generated(out) and b"selection.py" not in out.read_bytes()
    assert "for other runtimes" in get_error_line("convert", out, "--out", tmp_path / "back.safetensors")


def test_a_tiled_model_becomes_a_pt2_for_one_tile(save_model, tmp_path):
    model, out = save_model(tile=400, top_k=100, features="c4"), tmp_path / "rpn.pt2"
    assert "one tile of up to 400 x 400" in run_rpn("convert", model, "--out", out).stderr
    program = torch.export.load(out).module()
    assert_matches_model(lambda image: [item.numpy() for item in program(torch.from_numpy(image))], rpn_cli.load(model))
    assert WEIGHT_FORMATS["pt2"].is_generated(out)


def test_timms_padding_is_the_same_in_integers():
    from timm.layers import padding

    cases = list(itertools.product(range(1, 12), (1, 3, 4), (1, 2, 3), (1, 2)))
    with patch_timm_same_padding():
        output = list(itertools.starmap(padding.get_same_padding, cases))
    assert output == list(itertools.starmap(padding.get_same_padding, cases))
    assert padding.get_same_padding.__module__ == padding.__name__
