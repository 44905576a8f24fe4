"""Files of each released format version must keep giving the results that they gave in that release.

The files in `stored/` were written by the releases: `*-1*` by 9ca1cfa and `*-2*` by 6f957c1. Weights are too large to
commit, so a model or checkpoint is stored as its header and tensor shapes. The tensor values come from NumPy's frozen
`RandomState`, and the expected results are what the release computed from those values.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

import rpn_cli
from tests.support import get_error_line, read_metrics, remove_flags, run_rpn

STORED = Path(__file__).parent / "stored"
# Version 2 stores checksums of the image files, so it uses a format whose bytes do not depend on the zlib build.
IMAGE_SUFFIXES = {1: ".png", 2: ".bmp"}


def read_fixture(name):
    return json.loads((STORED / f"{name}.json").read_text())


def write_tensors(path, kind, stored, rng):
    tensors = {}
    for name, shape in sorted(stored["shapes"].items()):
        bound = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        values = np.asarray(rng.uniform(-bound, bound, shape) + name.endswith(".scale"), np.float32)
        optimizer_state = {"step": np.ones_like(values), "exp_avg_sq": np.abs(values)}
        tensors[name] = optimizer_state.get(name.partition("/")[0], values)
    save_file(tensors, path, {kind: json.dumps(stored["header"])})
    return tensors


@pytest.fixture
def labels(tmp_path):
    return write_dataset(tmp_path)


def write_dataset(directory, suffix=".png"):
    rng, images, annotations = np.random.RandomState(1), [], []
    for image_id in range(1, 7):
        Image.fromarray(rng.randint(256, size=(64, 96, 3), dtype=np.uint8)).save(directory / f"{image_id}{suffix}")
        images.append({"id": image_id, "file_name": f"{image_id}{suffix}", "width": 96, "height": 64})
        annotations += [{"image_id": image_id, "bbox": box} for box in rng.randint(8, 32, (3, 4)).tolist()]
    (directory / "labels.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return directory / "labels.json"


def write_run(stored, directory):
    """Write a stopped run and its dataset. Returns the arguments of the command that resumes it."""
    labels, run = write_dataset(directory, IMAGE_SUFFIXES[stored["header"]["version"]]), directory / "run"
    run.mkdir()
    for name, text in stored["files"].items():
        (run / name).write_text(text.replace("FOLDER", directory.as_posix()))
    tensors = write_tensors(run / "state.safetensors", "rpn-state", stored, np.random.RandomState(0))
    if "images.npy" in stored:
        np.save(run / "images.npy", np.array(stored["images.npy"], np.int64))
        weights = {name.removeprefix("model/"): value for name, value in tensors.items() if name.startswith("model/")}
        save_file(weights, run / "last.safetensors", {"rpn-model": json.dumps(stored["last_header"])})
    arguments = ["train", labels, stored["options"], "--resume --out", run]
    if "parent" in stored:
        parent = directory / "parent.safetensors"
        write_tensors(parent, "rpn-model", read_fixture(stored["parent"]), np.random.RandomState(0))
        arguments += ["--init-from", parent]
    return arguments


def assert_matches_release(run, stored):
    *_, last_step, validation = read_metrics(run)
    assert {key: last_step[key] for key in stored["last_step"]} == pytest.approx(stored["last_step"], rel=2e-3)
    assert validation["validation"]["objects"] == stored["objects"]
    val_images = json.loads((run / "split-val.json").read_text())["images"]
    assert sorted(Path(image["file_name"]).name for image in val_images) == sorted(stored["validated_on"])
    np.testing.assert_allclose(load_file(run / "last.safetensors")["head.conv.bias"], stored["bias"], atol=1e-5)


@pytest.mark.parametrize("name", ["model-1-fpn", "model-1-refine", "model-2-refine"])
def test_a_model_gives_the_same_proposals(name, tmp_path):
    stored, rng = read_fixture(name), np.random.RandomState(0)
    write_tensors(tmp_path / "model.safetensors", "rpn-model", stored, rng)
    model = rpn_cli.load(tmp_path / "model.safetensors", device="cpu", precision="float32")
    boxes, scores = model(torch.from_numpy(rng.randint(256, size=(3, 64, 90), dtype=np.uint8)))
    expected = np.array(stored["proposals"])
    np.testing.assert_allclose(boxes[:5], expected[:, :4], atol=1 / 16)
    np.testing.assert_allclose(scores[:5], expected[:, 4], atol=1e-4)


def test_a_stored_threshold_keeps_the_same_boxes(labels, tmp_path):
    stored, model = read_fixture("model-2-refine"), tmp_path / "model.safetensors"
    write_tensors(model, "rpn-model", stored, np.random.RandomState(0))
    run_rpn("export-proposals", labels, "--device cpu --min-score auto --model", model, "--out", tmp_path / "boxes.npz")
    with np.load(tmp_path / "boxes.npz") as arrays:
        assert np.diff(arrays["offsets"]).tolist() == stored["box_counts_at_threshold"]


@pytest.mark.parametrize(
    "name", ["run-1-fpn", "run-1-refine", "run-1-detectron2", "run-2-refine", "run-2-fpn", "run-2-init-from"]
)
def test_a_stopped_run_resumes_with_its_original_command_to_the_same_weights(name, tmp_path):
    stored = read_fixture(name)
    run_rpn(*write_run(stored, tmp_path))
    assert_matches_release(tmp_path / "run", stored)


@pytest.mark.parametrize("name", ["run-1-fpn", "run-2-refine", "run-2-init-from"])
def test_resume_rejects_a_changed_size_or_dataset(name, tmp_path):
    arguments, labels = write_run(read_fixture(name), tmp_path), tmp_path / "labels.json"
    assert "size was 64 and is now 96" in get_error_line(*remove_flags(arguments, "--size"), "--size 96")

    original = labels.read_text()
    moved_boxes, fewer_boxes, fewer_images = (json.loads(original) for _ in range(3))
    for annotation in moved_boxes["annotations"]:
        annotation["bbox"][0] += 1
    del fewer_boxes["annotations"][::3]
    del fewer_images["images"][0], fewer_images["annotations"][:3]
    for changed in (moved_boxes, fewer_boxes, fewer_images):
        labels.write_text(json.dumps(changed))
        assert "Cannot resume" in get_error_line(*arguments)
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1]


def test_a_fine_tuning_run_resumes_without_its_init_from_model(tmp_path):
    stored = read_fixture("run-2-init-from")
    arguments = write_run(stored, tmp_path)
    (tmp_path / "parent.safetensors").unlink()
    run_rpn(*arguments)
    assert_matches_release(tmp_path / "run", stored)
    assert rpn_cli.evaluate(tmp_path / "labels.json", model=tmp_path / "run")["excluded_training_images"] == 4


def test_resume_rejects_replaced_image_files(tmp_path):
    arguments = write_run(read_fixture("run-2-refine"), tmp_path)
    for path in tmp_path.glob("*.bmp"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    assert "Cannot resume" in get_error_line(*arguments)


def test_resume_rejects_a_newer_setting_and_another_recipe(tmp_path):
    arguments = write_run(read_fixture("run-1-fpn"), tmp_path)
    assert "schedule was steps and is now linear" in get_error_line(*arguments, "--set schedule=linear")
    (tmp_path / "short.toml").write_text("refine_top_k = 500")  # has no effect, and the release accepted it
    run_rpn(*arguments, "--max-time 0.001s --recipe", tmp_path / "short.toml")
    run_rpn(*arguments)
    assert "head was classic" in get_error_line(*arguments, "--recipe refine")


def test_a_stopped_run_resumes_on_labels_that_its_release_misread(tmp_path):
    arguments, labels = write_run(read_fixture("run-1-fpn"), tmp_path), tmp_path / "labels.json"
    data = json.loads(labels.read_text())
    for annotation in data["annotations"][::3]:
        annotation["ignore"] = 1  # the release did not read this key, so its digest is the same
    labels.write_text(json.dumps(data | {"annotations": data["annotations"][::2]}))
    assert "the training data was" in get_error_line(*arguments)
    labels.write_text(json.dumps(data))
    assert "is finished" in run_rpn(*arguments).stdout and "already finished" in run_rpn(*arguments).stdout


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_a_recipe_file_trains_the_same_weights(name, labels, tmp_path):
    expected = read_fixture("recipe-1")[name]
    run_rpn("train", labels, "--device cpu --recipe", STORED / f"recipe-1-{name}.toml", "--out", tmp_path / "run")
    assert {key: read_metrics(tmp_path / "run")[-1][key] for key in expected} == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_an_npz_scores_the_same(version, tmp_path):
    labels = write_dataset(tmp_path, IMAGE_SUFFIXES[version])
    result = rpn_cli.evaluate(labels, proposals=STORED / f"proposals-{version}.npz", top_k=[10, 100])
    assert result["ar"] == read_fixture(f"proposals-{version}")
    assert result["ar"]["coco"]["100"]["all"] > 0.02
