import errno
import json
import multiprocessing
import os
import shutil
import sys

import pytest
import torch

from rpn_cli.methods.classic import ClassicCriterion
from rpn_cli.training import data_loader
from rpn_cli.weights.tensor_file import read_tensors
from tests.support import add_step_hook, get_error_line, read_metrics, remove_flags, run_rpn


def read_finite_model_step(run):
    """Return the step of the last model, after asserting that it is readable and finite."""
    tensors, header = read_tensors(run / "last.safetensors", "rpn-model")
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    return header["step"]


def scale_losses(monkeypatch, get_factor):
    factors, forward = [], ClassicCriterion.forward
    add_step_hook(monkeypatch, lambda _, step: factors.append(get_factor(step)))
    monkeypatch.setattr(ClassicCriterion, "forward", lambda *arguments: forward(*arguments) * factors[-1])


def truncate_images(annotations, *image_ids):
    for image_id in image_ids:
        path = annotations.parent.parent / "train" / f"{image_id:06d}.jpg"
        path.write_bytes(path.read_bytes()[:-300])


def test_a_huge_learning_rate_is_reported_with_the_step_and_the_images(shapes, small, tmp_path):
    message = get_error_line("train", shapes, *small, "--lr 10 --steps 40 --out", tmp_path)
    assert "at step" in message and "learning rate" in message and ".jpg" in message
    assert not (tmp_path / "last.safetensors").exists()


def test_a_gradient_that_is_not_finite_keeps_the_last_good_weights(shapes, tiny, tmp_path, monkeypatch):
    def inject_nan_gradient(step_runner, step):
        if step == 4:
            step_runner.parameters["head.conv.bias"].register_hook(lambda gradient: gradient * torch.nan)

    add_step_hook(monkeypatch, inject_nan_gradient)
    message = get_error_line("train", shapes, *tiny, "--checkpoint-every 2 --out", tmp_path)
    assert "gradient is not finite at step 4" in message and read_finite_model_step(tmp_path) == 2


@pytest.mark.parametrize("recipe", ["fpn", "refine"])
def test_boxes_that_are_not_finite_stop_the_run_with_a_message(recipe, shapes, tiny, tmp_path, monkeypatch):
    add_step_hook(monkeypatch, lambda step_runner, _: step_runner.parameters["head.deltas.bias"].data.fill_(torch.nan))
    assert "loss is not finite at step 1" in get_error_line(
        "train", shapes, *remove_flags(tiny, "--recipe"), "--recipe", recipe, "--out", tmp_path
    )


def test_a_finite_divergence_stops_the_run_and_is_never_saved(shapes, tiny, tmp_path, monkeypatch):
    scale_losses(monkeypatch, lambda step: 10.0 ** max(step - 1, 0) if step > 3 else 1)
    message = get_error_line("train", shapes, *tiny, "--checkpoint-every 3 --val", shapes, "--out", tmp_path)
    assert "diverged" in message and "step 8" in message and read_finite_model_step(tmp_path) == 3
    assert not (tmp_path / "best.safetensors").exists()


def test_a_transient_loss_spike_does_not_stop_the_run(shapes, tiny, tmp_path, monkeypatch):
    scale_losses(monkeypatch, lambda step: 1e4 if step == 2 else 1)
    run_rpn("train", shapes, *tiny, "--steps 4 --checkpoint-every 2 --out", tmp_path)
    assert read_finite_model_step(tmp_path) == 4


@pytest.mark.parametrize(("capacity", "expected_message"), [(1e6, "state.safetensors"), (0, "metrics.jsonl")])
def test_a_full_disk_leaves_the_checkpoint_intact(capacity, expected_message, shapes, small, tmp_path, monkeypatch):
    def fail_above_capacity(descriptor):
        if os.fstat(descriptor).st_size > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")

    options = ["train", shapes, *small, "--steps 4 --checkpoint-every 2 --resume --out", tmp_path]
    with monkeypatch.context() as patch:
        add_step_hook(patch, lambda _, step: step == 3 and patch.setattr(os, "fsync", fail_above_capacity))
        assert f"{expected_message}: No space left" in get_error_line(*options)
    assert read_finite_model_step(tmp_path) == 2 and not list(tmp_path.glob(".*.partial"))
    assert "resuming after step 2" in run_rpn(*options).stderr


def test_an_unreadable_image_is_named_and_masked_and_its_objects_still_count(mutable_shapes, tiny, trained, tmp_path):
    truncate_images(mutable_shapes, 2)
    result = run_rpn(
        "train", mutable_shapes, *tiny, "--steps 5 --val", mutable_shapes, "--out", tmp_path / "run", code=1
    )
    assert "is finished" in result.stdout and "skipped 1 unreadable image." in result.stderr
    assert all(remedy in result.stderr.splitlines()[-1] for remedy in ("rpn check", "replace or remove"))
    validation = read_metrics(tmp_path / "run")[-1]["validation"]
    assert result.stderr.count("000002.jpg") == 2
    assert validation["objects"] == len(json.loads(mutable_shapes.read_text())["annotations"])
    assert validation["unreadable"] == 1

    out = tmp_path / "proposals.json"
    assert "1 of those images" in get_error_line("export-proposals", mutable_shapes, "--model", trained, "--out", out)
    assert {row["image_id"] for row in json.loads(out.read_text())} == {1, 3, 4, 5, 6, 7, 8, 9}

    truncate_images(mutable_shapes, 3, 4)
    assert "3 of 9 images cannot be read" in get_error_line("train", mutable_shapes, *tiny, "--out", tmp_path / "other")


def test_completed_steps_are_saved_if_the_images_are_removed(mutable_shapes, tiny, tmp_path, monkeypatch):
    images, moved = mutable_shapes.parent.parent / "train", tmp_path / "away"
    options = ["train", mutable_shapes, *tiny, "--steps 9 --workers 0 --resume --out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        add_step_hook(patch, lambda _, step: step == 4 and images.rename(moved))
        message = get_error_line(*options)
    assert "cannot be read" in message and "Restore the files and continue with --resume" in message
    assert read_finite_model_step(tmp_path / "run") == 6
    moved.rename(images)
    assert "resuming after step 6" in run_rpn(*options).stderr


def test_insufficient_shared_memory_raises_with_the_remedy(shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(data_loader, "SHARED_MEMORY", tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "--shm-size" in get_error_line("train", shapes, *tiny, "--workers 2 --out", tmp_path)
    run_rpn("train", shapes, *tiny, "--workers 0 --steps 1 --out", tmp_path)


def test_running_out_of_memory_names_the_remedy(shapes, tiny, tmp_path, monkeypatch):
    def raise_allocation_error(_, step):
        if step == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    add_step_hook(monkeypatch, raise_allocation_error)
    assert (
        "--accumulate" in get_error_line("train", shapes, *tiny, "--out", tmp_path)
        and read_finite_model_step(tmp_path) == 2
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the workers must inherit the patch")
def test_shared_memory_that_runs_out_later_ends_the_run_and_its_workers(shapes, tiny, tmp_path, monkeypatch):
    def raise_allocation_error(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", raise_allocation_error)
    assert "--shm-size" in get_error_line("train", shapes, *tiny, "--workers 2 --out", tmp_path)
    assert not multiprocessing.active_children()
