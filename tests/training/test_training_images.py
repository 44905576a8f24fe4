"""A model records what it was trained on, and scoring uses that record."""

import json
import shutil
import sys

import numpy as np
import pytest
from safetensors import safe_open

import rpn_cli
from rpn_cli.training import run_directory
from tests.support import add_step_hook, get_error_line, read_metrics, remove_flags, run_rpn
from tests.training.test_splits import make_images, write_coco


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    images = {f"confidential_{name}": image for name, image in make_images(*range(10)).items()}
    write_coco(directory / "train" / "_annotations.coco.json", images)
    return directory


@pytest.fixture(scope="module")
def run(data, small, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run_rpn("train", data, *small, "--steps 1 --val-fraction 0.2 --out", directory)
    return directory


def test_scoring_excludes_training_images_after_they_were_moved_and_renamed(data, run, tmp_path):
    labels = shutil.copytree(data / "train", tmp_path / "moved") / "_annotations.coco.json"
    for path in list(labels.parent.glob("*.jpg")):
        path.rename(path.with_name(path.name.replace("confidential", "renamed")))
    labels.write_text(labels.read_text().replace("confidential", "renamed"))
    result = rpn_cli.evaluate(labels, model=run)
    assert (result["images"], result["excluded_training_images"]) == (2, 8) and "on_training_images" not in result
    assert result["ar"] == read_metrics(run)[-1]["validation"]["ar"]
    assert "8 training images are excluded" in run_rpn("eval-recall", data, "--model", run).stdout


def test_training_images_are_scored_under_a_heading_if_requested_or_alone(data, run):
    assert rpn_cli.evaluate(data, model=run, split="train")["images"] == 10
    for arguments in ([data, "--split train"], [run / "split-train.json"]):
        assert "on training images" in run_rpn("eval-recall", *arguments, "--model", run).stdout


def test_proposals_are_scored_on_the_same_images_as_the_model(data, run):
    boxes = [np.array([[x, y, x + 30, y + 30] for y in (20, 40)], float) for x in range(1, 11)]
    _, perfect = rpn_cli.evaluate(data, model=run, proposals=[(pair, np.array([0.9, 0.8])) for pair in boxes])
    assert (perfect["images"], perfect["ar"]["coco"]["100"]["all"]) == (2, 1)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
def test_the_record_survives_convert(data, run, tmp_path, name):
    rpn_cli.convert(run, out=tmp_path / name, to="detectron2" if name.endswith(".pth") else None)
    assert rpn_cli.evaluate(data, model=tmp_path / name)["excluded_training_images"] == 8


def test_the_model_holds_no_file_name(data, run):
    with safe_open(run / "best.safetensors", "pt") as file:
        header = json.dumps(file.metadata())
    assert "confidential" not in header and str(data) not in header


def test_fine_tuning_inherits_the_record_and_resumes_without_init_from(data, run, tmp_path):
    parent = shutil.copy(run / "best.safetensors", tmp_path / "parent.safetensors")
    labels = write_coco(tmp_path / "new" / "labels.json", make_images(20, 21))
    arguments = ["train", labels, "--categories cat --steps 2 --device cpu --resume --init-from", parent, "--out"]
    run_rpn(*arguments, tmp_path / "child", "--max-time 0.001s")
    parent.unlink()
    assert "parent.safetensors" in get_error_line(*arguments, tmp_path / "other")
    assert "is finished" in run_rpn(*arguments, tmp_path / "child").stdout
    result = rpn_cli.evaluate(data, model=tmp_path / "child", seen="cat")
    assert result["excluded_training_images"] == 8 and result["unseen"]["trained_on"] == ["dog"]


@pytest.mark.parametrize("setting", ["refine_top_k=30", "refine_passes=1"])
def test_validation_with_seen_reports_the_recall_of_the_saved_model(data, tiny, tmp_path, setting):
    options = "--steps 1 --val-fraction 0.2 --seen cat --set", setting
    run_rpn("train", data, *remove_flags(tiny, "--recipe"), *options, "--out", tmp_path)
    validation = read_metrics(tmp_path)[-1]["validation"]
    expected = rpn_cli.evaluate(data, model=tmp_path, top_k=list(map(int, validation["ar"]["coco"])), ap=True)
    assert validation["ar"] == expected["ar"] and validation["best_f1"] == expected["ap"]["best_f1"]
    assert validation["unseen"] == rpn_cli.evaluate(data, model=tmp_path, seen="cat")["unseen"]
    assert ("capped" in validation["unseen"]) == (setting == "refine_top_k=30")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows always uses a native lock")
@pytest.mark.parametrize("takeover_step", [0, 2], ids=["during setup", "during training"])
def test_a_run_that_lost_its_lease_writes_nothing_more(takeover_step, data, tiny, tmp_path, monkeypatch):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    def take_over_lease(_step_runner, step):
        if step == takeover_step:
            marker = (tmp_path / ".lease").read_text()
            (tmp_path / ".lease").unlink()
            token = marker.partition("token=")[2].split()[0]
            (tmp_path / ".lease").write_text(marker.replace(token, token[::-1]))
            files_at_takeover.update(read_files())

    files_at_takeover = {}
    monkeypatch.setattr(run_directory, "_has_flock", lambda _: False)
    monkeypatch.setattr("rpn_cli.training.train.check_shared_memory", lambda *_: take_over_lease(None, 0))
    add_step_hook(monkeypatch, take_over_lease)
    assert "lost its lock" in get_error_line("train", data, *tiny, "--steps 3 --val-fraction 0.2 --out", tmp_path)
    assert read_files() == files_at_takeover
