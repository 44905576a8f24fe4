"""Where a backbone's weights come from, with a directory that mocks the hub."""

import json
import signal
import sys
import tomllib
from dataclasses import asdict, replace

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import rpn_cli
from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe, timm_models
from rpn_cli.recipe.groups import describe_backbone
from rpn_cli.weights.model import create_network
from rpn_cli.weights.model_file import MODEL_HEADER_KEY
from rpn_cli.weights.pretrained import is_hub_name, pin_backbone_settings
from rpn_cli.weights.tensor_file import write_tensors
from tests.support import add_step_hook, compute_max_weight_difference, get_error_line, run_rpn

SMALL = "--size 64 --device cpu --workers 0 --set pyramid_width=16 --set samples=32 --set precision=float32"
DEFAULT = timm.get_pretrained_cfg("test_convnext").hf_hub_id


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of each repository, by (repository, name). Asking for any other is a failed download."""
    files = {(DEFAULT, "model.safetensors"): tmp_path / "model.safetensors"}
    save_file(timm.create_model("test_convnext").state_dict(), tmp_path / "model.safetensors")
    statistics = {"mean": [0.2, 0.4, 0.6], "std": [1, 1, 1]}
    configs = {
        "someone/tuned": {"architecture": "test_convnext", "pretrained_cfg": statistics},
        "someone/resnet": {"architecture": "resnet18", "pretrained_cfg": statistics},
        "someone/transformers": {"architectures": ["ResNetModel"]},
    }
    for index, (repository, config) in enumerate(configs.items()):
        files[repository, "model.safetensors"] = tmp_path / "model.safetensors"
        files[repository, "config.json"] = tmp_path / f"config{index}.json"
        files[repository, "config.json"].write_text(json.dumps(config))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **_options: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key, **_options: files[key])
    yield files
    describe_backbone.cache_clear()


def change_timm_defaults(monkeypatch):
    other = replace(timm.get_pretrained_cfg("test_convnext"), hf_hub_id="timm/other", mean=(0, 0, 0), std=(1, 1, 1))
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: other)
    describe_backbone.cache_clear()


@pytest.mark.parametrize(
    ("backbone", "weights", "expected"),
    [
        ("resnet50", "imagenet", ("resnet50", "imagenet", ())),
        ("convnext_tiny", "imagenet", ("convnext_tiny", "timm/convnext_tiny.in12k_ft_in1k", (123.675, 116.28, 103.53))),
        ("resnet18.a1_in1k", "imagenet", ("resnet18", "timm/resnet18.a1_in1k", (123.675, 116.28, 103.53))),
        ("resnet18", "someone/resnet", ("resnet18", "someone/resnet", (51, 102, 153))),
        ("test_convnext", "own/file.pth", ("test_convnext", "own/file.pth", (127.5, 127.5, 127.5))),
    ],
)
def test_a_recipe_is_pinned_to_its_weights(backbone, weights, expected, hub):
    recipe = pin_backbone_settings(Recipe(backbone=backbone, weights=weights), {})
    assert (recipe.backbone, recipe.weights, recipe.pixel_mean) == expected and pin_backbone_settings(
        recipe, {}
    ) == recipe


@pytest.mark.parametrize("weights", ["imagenet", "someone/tuned"])
def test_a_run_resumes_and_proposes_the_same_with_no_hub_and_another_timm(weights, hub, shapes, tmp_path, monkeypatch):
    options = ["train", shapes, SMALL, "--steps 3 --resume --backbone test_convnext --weights", weights, "--out"]
    image = shapes.parent.parent / "train" / "000002.jpg"
    run_rpn(*options, tmp_path / "straight")
    expected = rpn_cli.load(tmp_path / "straight", device="cpu")(image)
    provided, trained = (
        load_file(hub[DEFAULT, "model.safetensors"]),
        load_file(tmp_path / "straight" / "last.safetensors"),
    )
    assert torch.equal(trained["backbone.model.stem_0.weight"], provided["stem.0.weight"])

    add_step_hook(monkeypatch, lambda _, step: step == 1 and signal.raise_signal(signal.SIGTERM))
    run_rpn(*options, tmp_path / "halted", code=128 + signal.SIGTERM)
    hub.clear()
    change_timm_defaults(monkeypatch)
    run_rpn(*options, tmp_path / "halted")
    assert compute_max_weight_difference(tmp_path / "straight", tmp_path / "halted") == 0
    torch.testing.assert_close(rpn_cli.load(tmp_path / "straight", device="cpu")(image), expected, atol=0, rtol=0)


def test_other_weights_bring_their_own_statistics_to_a_runs_recipe(hub, shapes, tmp_path):
    run_rpn("train", shapes, SMALL, "--steps 1 --backbone test_convnext --out", tmp_path / "first")
    recipe = tmp_path / "first" / "recipe.toml"
    run_rpn("train", shapes, SMALL, "--weights someone/tuned --recipe", recipe, "--out", tmp_path / "second")
    assert tomllib.loads((tmp_path / "second" / "recipe.toml").read_text())["pixel_mean"] == [51, 102, 153]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backbone test_convnext --weights someone/resnet", "holds a resnet18"),
        ("--backbone resnet18 --weights someone/resnet", "does not hold the weights"),
        ("--backbone resnet18 --weights someone/transformers", "timm's format"),
        ("--backbone resnet18 --weights someone/absent", "Cannot download"),
        ("--backbone resnet18.a1_in1k --weights someone/resnet", "different weights"),
        ("--backbone convnext_zepto_rms --weights absent/file.pth", "no weights file"),
        ("--backbone resnet18 --set pixel_std=1,1", "three values"),
    ],
)
def test_weights_that_do_not_fit_are_rejected(options, message, hub, shapes, tmp_path):
    assert message in get_error_line("train", shapes, SMALL, options, "--out", tmp_path / "run")


def test_a_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("models", "timm"):
        (tmp_path / directory).mkdir()
    assert is_hub_name("timm/convnext_tiny.fb_in22k") and is_hub_name("someone/tuned")
    assert not any(map(is_hub_name, ["models/tuned", "gone/a.pth", "./a/b", "../b", "/a/b", "a/b/c", "imagenet"]))


@pytest.mark.parametrize("prefix", ["hf-hub:", "hf_hub:", "local-dir:", "test_convnext.hf-hub:"])
def test_a_model_file_cannot_send_timm_to_a_repository_or_a_directory(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(timm_models, "timm", None)
    header = {"recipe": asdict(Recipe()) | {"backbone": f"{prefix}directory"}}
    write_tensors(tmp_path / "model.safetensors", MODEL_HEADER_KEY, {"weight": torch.ones(1)}, header)
    with pytest.raises(RpnError, match="names an architecture"):
        rpn_cli.load(tmp_path / "model.safetensors")


def test_a_resnet_needs_no_timm(monkeypatch):
    for name in [name for name in sys.modules if name == "timm" or name.endswith(".timm_models")]:
        monkeypatch.setitem(sys.modules, name, None)
    describe_backbone.cache_clear()
    create_network(pin_backbone_settings(Recipe(backbone="resnet18"), {}))
