"""The command's options and outputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rpn_cli
from rpn_cli.weights import WEIGHT_FORMATS
from tests.support import get_error_line, run_rpn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out a.pth", "Give --to: detectron2, mmdet, torchvision"),
        ("--out a.pt", "Give --to: torchvision"),
        ("--out a.onnx --to pt2", "ends in .pt2"),
        ("--out a.pth --to maskrcnn-benchmark", "choose among rpn, onnx"),
        ("--out a.onnx --card README.md", "Write a .safetensors"),
        ("--out a.safetensors --set anchor_ratios=1", "fixed by training"),
        ("--out a.safetensors --set pixel_order=bgr", "holds its own settings"),
        ("--out native.safetensors --overwrite", "one of this job's inputs"),
    ],
)
def test_a_bad_option_is_named(options, message, save_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in get_error_line("convert", save_model(), options)
    assert [path.name for path in tmp_path.iterdir()] == ["native.safetensors"]


@pytest.mark.parametrize("keyword", [{"device": "cpu"}, {"workers": 1}])
def test_a_keyword_of_load_alone_is_rejected(keyword, trained, tmp_path):
    with pytest.raises(rpn_cli.RpnError, match="there is no setting"):
        rpn_cli.convert(trained, out=tmp_path / "model.safetensors", **keyword)


def test_only_unmodified_generated_files_are_replaced(save_model, trained, tmp_path):
    assert "--overwrite" in get_error_line("convert", trained, "--out", save_model())
    convert = "convert", trained, "--to mmdet --out", tmp_path / "rpn.pth"
    run_rpn(*convert)
    run_rpn(*convert)
    config = tmp_path / "rpn.py"
    config.write_text(edited := config.read_text().replace("1000", "300"))
    assert "rpn.py exists" in get_error_line(*convert) and config.read_text() == edited
    assert "inputs" in get_error_line(
        "convert", tmp_path / "rpn.pth", "--config", config, "--to mmdet --overwrite --out", tmp_path / "rpn.pth"
    )
    run_rpn(*convert, "--overwrite")


def test_settings_are_written_into_the_file(trained, tmp_path):
    rpn_cli.convert(trained, out=tmp_path / "a.safetensors", size=96, top_k=50)
    converted, original = rpn_cli.load(tmp_path / "a.safetensors"), rpn_cli.load(trained)
    assert converted.recipe == replace(original.recipe, size=96, top_k=50, weights="resnet18.pth")
    assert (converted.categories, converted.model.best_f1) == (original.categories, None)


def test_a_file_that_gives_other_boxes_is_not_written(save_model, tmp_path, monkeypatch):
    incorrect_format = replace(
        WEIGHT_FORMATS["rpn"], runner=lambda _path: lambda _image: np.array([[0.0, 0, 9, 9]]), suffixes=(".x",)
    )
    monkeypatch.setitem(WEIGHT_FORMATS, "faulty", incorrect_format)
    assert "nothing was written" in get_error_line("convert", save_model(), "--out", tmp_path / "a.x")
    assert not (tmp_path / "a.x").exists()


def test_a_file_without_an_rpn_is_named(tmp_path):
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "classifier.pth")
    assert "holds no RPN" in get_error_line("convert", tmp_path / "classifier.pth", "--out", tmp_path / "a.onnx")


def test_a_converted_file_and_its_card_name_no_local_directory(trained, backbone_weights, tmp_path):
    files = rpn_cli.convert(trained, out=tmp_path / "model.safetensors", card=tmp_path / "README.md").files
    assert not any(backbone_weights.parent.name.encode() in file.read_bytes() for file in files)
    assert rpn_cli.load(files[0]).recipe.weights == "resnet18.pth"
