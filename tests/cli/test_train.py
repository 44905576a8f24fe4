import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rpn_cli
from rpn_cli.recipe import RECIPES
from rpn_cli.recipe.loading import find_recipe
from rpn_cli.weights.tensor_file import read_tensors
from tests.support import compute_max_weight_difference, get_error_line, read_metrics, remove_flags, run_rpn


def test_the_run_directory_holds_the_documented_files(trained, shapes):
    lines = read_metrics(trained)
    training = [line for line in lines if "lr" in line]
    assert set(training[-1]) == {"step", "lr", "loss_objectness", "loss_rpn_box_reg", "images_per_second"}
    assert training[-1]["step"] == 12 and training[-1]["loss_objectness"] < training[0]["loss_objectness"]
    validations = {line["step"]: line["validation"] for line in lines if "validation" in line}
    assert list(validations) == [5, 10, 12]

    total_ar = {
        step: sum(bins["all"] for bins in summary["ar"]["coco"].values()) for step, summary in validations.items()
    }
    best = read_tensors(trained / "best.safetensors", "rpn-model")[1]["step"]
    assert total_ar[best] == max(total_ar.values())
    rescored = json.loads(run_rpn("eval-recall", shapes, "--json --device cpu --model", trained).stdout)
    assert rescored.items() <= validations[best].items() and "ar" in rescored

    assert find_recipe(str(trained / "recipe.toml")) == rpn_cli.load(trained).recipe
    assert all(Image.open(trained / name).width > 500 for name in ("curves.png", "batch.jpg"))
    charted = EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("loss_objectness")
    assert [event.value for event in charted] == pytest.approx([line["loss_objectness"] for line in training])


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_trains_and_exports(name, shapes, small, tmp_path):
    options = remove_flags(small, "--recipe", "--weights", *["pyramid_width"] * (name == "single-level"))
    run_rpn("train", shapes, *options, "--steps 2 --weights none --recipe", name, "--out", tmp_path)
    run_rpn("export-proposals", shapes, "--limit 2 --top-k 5 --model", tmp_path, "--out", tmp_path / "boxes.json")
    assert [row["image_id"] for row in json.loads((tmp_path / "boxes.json").read_text())] == [1] * 5 + [2] * 5


def test_fine_tuning_starts_a_new_run_from_the_weights(shapes, trained, tmp_path):
    options = ["train", shapes, "--init-from", trained / "last.safetensors", "--steps 2 --lr 1e-9 --out"]
    run_rpn(*options, tmp_path / "same")
    assert (
        read_metrics(tmp_path / "same")[-1]["step"] == 2
        and compute_max_weight_difference(tmp_path / "same", trained) < 1e-7
    )

    result = run_rpn(*options, tmp_path / "thin", "--set anchor_ratios=0.1,0.5,1,2,10")
    assert "are reinitialized: head.deltas, head.logits." in result.stderr
    old, new = (load_file(run / "last.safetensors") for run in (trained, tmp_path / "thin"))
    assert len(new["head.logits.bias"]) == 5 and new["head.conv.weight"].allclose(old["head.conv.weight"], atol=1e-7)
    assert "--backbone" in get_error_line(*options, tmp_path / "other", "--backbone resnet50")


def test_a_split_and_the_categories_are_kept_with_the_run(shapes, small, tmp_path):
    run_rpn("train", shapes, *small, "--steps 1 --val-fraction 0.34 --categories ellipse,triangle --out", tmp_path)
    subsets = [json.loads((tmp_path / f"split-{name}.json").read_text())["images"] for name in ("train", "val")]
    assert [len(subset) for subset in subsets] == [6, 3] and len(
        {image["id"] for subset in subsets for image in subset}
    ) == 9
    rescored = run_rpn("eval-recall", tmp_path / "split-val.json", "--json --device cpu --model", tmp_path)
    assert json.loads(rescored.stdout)["ar"] == read_metrics(tmp_path)[-1]["validation"]["ar"]
    assert rpn_cli.load(tmp_path).categories == ("ellipse", "triangle")


def test_the_range_of_16_bit_images_is_shown_and_saved(mutable_shapes, small, tmp_path):
    data, directory = json.loads(mutable_shapes.read_text()), mutable_shapes.parent.parent / "train"
    for image in data["images"]:
        grey = np.array(Image.open(directory / image["file_name"]).convert("L"))
        image["file_name"] += ".png"
        Image.fromarray((grey * (4095 / 255)).round().astype(np.uint16)).save(directory / image["file_name"])
    mutable_shapes.write_text(json.dumps(data))
    assert "4095 is white" in run_rpn("train", mutable_shapes, *small, "--steps 1 --out", tmp_path / "run").stderr
    model = rpn_cli.load(tmp_path / "run")
    assert model(directory / image["file_name"]).boxes.equal(model(Image.fromarray(grey)).boxes)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--recipe fast", "fast is neither"),
        ("--size 3", "for size"),
        ("--size 64 --set size=96", "size is given both on its own and in --set"),
        ("--size 64 --size 96", "--size is given 2 times"),
        ("--compile --no-compile", "--compile/--no-compile is given 2 times"),
        ("--set flip=true --set flip=false", "flip is given twice"),
        ("--set flip", "KEY=VALUE"),
        ("--set limit=3", "no setting 'limit'"),
        ("--set refine_passes=5 --recipe fpn", "refine_passes has no effect"),
        ("--val-fraction nan", "--val-fraction"),
        ("--size 64 --tile 64", "size has no effect"),
        ("--device gpu", "--device"),
        ("--device cuda:99", "cuda:99"),
        ("--weights absent.pth", "absent.pth"),
        ("--init-from absent", "no model at absent"),
        ("--categories elipse", "ellipse"),
        ("--epochs 1 --steps 1", "not both"),
        ("--val-images .", "--val-images"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_run(options, expected_message, shapes, tmp_path):
    assert expected_message in get_error_line("train", shapes, "--backbone resnet18", options, "--out", tmp_path)
    assert not (tmp_path / "run.json").exists()


def test_the_offline_error_names_the_weights_option(shapes, tmp_path, monkeypatch):
    def raise_connection_error(*_args, **_keywords):
        raise OSError("Check your connection") from ConnectionError("the proxy said 407")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_args, **_keywords: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    message = get_error_line("train", shapes, "--backbone resnet18 --out", tmp_path)
    assert "timm/resnet18.tv_in1k" in message and "--weights" in message and "the proxy said 407" in message


def test_validation_reports_unseen_categories_but_does_not_choose_by_them(shapes, small, tmp_path):
    options = ["train", shapes, *small, "--steps 1 --categories ellipse --val", shapes]
    reporting = "--seen ellipse --group pointed=triangle,rectangle"
    assert "pointed" in run_rpn(*options, reporting, "--out", tmp_path / "run").stdout
    validation = read_metrics(tmp_path / "run")[-1]["validation"]
    scoring = ["eval-recall", shapes, "--json --device cpu --model", tmp_path / "run"]
    everything, seen = (
        json.loads(run_rpn(*scoring, flags).stdout) for flags in (reporting, "--categories ellipse --ap")
    )
    assert (validation["unseen"], validation["groups"]) == (everything["unseen"], everything["groups"])
    assert validation["objects"] == seen["objects"] < everything["objects"]
    assert validation["best_f1"] == seen["ap"]["best_f1"]
    assert "--val" in get_error_line("train", shapes, *small, reporting, "--out", tmp_path / "other")
