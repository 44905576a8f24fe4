import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
import torch

from rpn_cli.errors import RpnError
from rpn_cli.inference.dataset_inference import DatasetInference
from rpn_cli.training import data_loader, run_directory
from tests.support import (
    add_step_hook,
    build_command,
    compute_max_weight_difference,
    get_error_line,
    read_metrics,
    remove_flags,
    run_rpn,
)


@pytest.fixture(scope="module", params=["fpn", "refine"])
def uninterrupted_run(request, shapes, tiny, tmp_path_factory):
    """A 20-step run of four epochs, and its options."""
    options, run = (
        ["train", shapes, *remove_flags(tiny, "--recipe"), "--steps 20 --recipe", request.param],
        tmp_path_factory.mktemp("straight"),
    )
    run_rpn(*options, "--workers 0 --out", run)
    return options, run


def signal_at_steps(steps, monkeypatch, signal_number=signal.SIGTERM):
    add_step_hook(monkeypatch, lambda _, step: step in steps and signal.raise_signal(signal_number))


@pytest.mark.parametrize(
    ("stops", "workers", "method"), [((7,), 0, None), ((7, 10, 15), 2, None), ((7,), 1, "spawn")], ids=str
)
def test_a_stopped_run_ends_bit_identical(uninterrupted_run, stops, workers, method, tmp_path, monkeypatch):
    options, reference = uninterrupted_run
    signal_at_steps(stops, monkeypatch)
    for step in stops:
        result = run_rpn(*options, "--resume --workers", workers, "--out", tmp_path, code=128 + signal.SIGTERM)
        assert f"Saved at step {step} of 20" in result.stdout and "--resume" in result.stdout
    monkeypatch.setattr(data_loader, "START_METHOD", method or data_loader.START_METHOD)
    run_rpn(*options, "--resume --workers", workers, "--out", tmp_path)
    assert compute_max_weight_difference(tmp_path, reference) == 0
    steps = [line["step"] for line in read_metrics(tmp_path)]
    assert steps == sorted({1, 10, 20, *stops})
    assert "already finished" in run_rpn(*options, "--resume --out", tmp_path).stdout


def test_resume_removes_partial_files_and_repeats_unsaved_work(shapes, small, trained, tmp_path, monkeypatch):
    options = ["train", shapes, *small, "--steps 12 --resume --val", shapes, "--out", tmp_path]
    signal_at_steps([5], monkeypatch, signal.SIGINT)  # at the end of an epoch, before its validation
    run_rpn(*options, code=128 + signal.SIGINT)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lr": 1}\n{"step": 1')
    (tmp_path / ".state.safetensors.7.partial").write_bytes(b"half")
    run_rpn(*options)

    def read_untimed_metrics(run):
        return [{**line, "images_per_second": 0} for line in read_metrics(run)]

    assert read_untimed_metrics(tmp_path) == read_untimed_metrics(trained)
    assert (tmp_path / "best.safetensors").read_bytes() == (trained / "best.safetensors").read_bytes()
    assert not list(tmp_path.glob(".*.partial"))


def test_changes_are_rejected_by_name_but_paths_may_move(mutable_shapes, small, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "moved")
    options = ["train", mutable_shapes, *small, "--steps 12 --resume --out", run]
    assert "already finished" in run_rpn(*options, "--accumulate 2 --val", mutable_shapes).stdout
    assert "lr was 0.0002 and is now 0.1" in get_error_line(*options, "--lr 0.1 --val", mutable_shapes)
    assert "the validation data was" in get_error_line(*options)
    data = json.loads(mutable_shapes.read_text())
    data["annotations"][0]["bbox"][0] += 1
    mutable_shapes.write_text(json.dumps(data))
    assert "the training data was" in get_error_line(*options, "--val", mutable_shapes)
    assert compute_max_weight_difference(run, trained) == 0 and read_metrics(run) == read_metrics(trained)


def test_nothing_is_overwritten(shapes, small, trained, tmp_path, monkeypatch):
    assert "already holds a run" in get_error_line("train", shapes, *small, "--out", trained)
    (tmp_path / "recipe.toml").write_text("size = 100")
    assert "recipe.toml exists" in get_error_line("train", shapes, *small, "--resume --out", tmp_path)
    monkeypatch.setattr(run_directory, "_LOCK_TIMEOUT_SECONDS", 0)
    with filelock.FileLock(tmp_path / "busy" / ".lock"):
        assert "Another run" in get_error_line("train", shapes, *small, "--resume --out", tmp_path / "busy")


def test_a_run_that_has_lost_its_checkpoint_keeps_its_models(shapes, small, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "state.safetensors").unlink()
    assert "--init-from" in get_error_line("train", shapes, *small, "--steps 12 --resume --val", shapes, "--out", run)
    assert all(
        (run / name).read_bytes() == (trained / name).read_bytes() for name in ("best.safetensors", "last.safetensors")
    )


def test_a_kill_between_the_checkpoint_and_the_model_loses_neither(shapes, small, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "last.safetensors").unlink()
    run_rpn("train", shapes, *small, "--steps 12 --resume --val", shapes, "--out", run)
    assert compute_max_weight_difference(run, trained) == 0


def test_other_initial_weights_are_rejected_but_may_move(shapes, small, trained, backbone_weights, tmp_path):
    options = ["train", shapes, "--steps 2 --resume --out", tmp_path / "tuned", "--init-from"]
    run_rpn(*options, trained, "--max-time 0.001s")
    assert "the digest of --init-from was" in get_error_line(*options, tmp_path / "tuned")
    assert (
        "finished"
        in run_rpn(*options, shutil.copy(trained / "best.safetensors", tmp_path / "moved.safetensors")).stdout
    )

    options = ["train", shapes, *remove_flags(small, "--weights"), "--steps 12 --resume --val", shapes, "--out"]
    options += [shutil.copytree(trained, tmp_path / "run"), "--weights"]
    torch.save({key: value + 1 for key, value in torch.load(backbone_weights).items()}, tmp_path / "other.pth")
    assert "the digest of --weights was" in get_error_line(*options, tmp_path / "other.pth")
    assert "already finished" in run_rpn(*options, tmp_path / "deleted.pth").stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
def test_without_flock_a_live_lease_blocks_and_a_stale_one_is_taken_over(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr(run_directory, "_LEASE_SECONDS", 0.9)
    with run_directory.lock_directory(tmp_path):
        stale_lease = (tmp_path / ".lease").read_bytes()
        with pytest.raises(RpnError, match="Another run"), run_directory.lock_directory(tmp_path):
            pass
    (tmp_path / ".lease").write_bytes(stale_lease)
    with run_directory.lock_directory(tmp_path):
        assert (tmp_path / ".lease").read_bytes() != stale_lease


def test_a_signal_does_not_wait_for_a_validation(shapes, small, trained, tmp_path, monkeypatch, set_threads):
    set_threads(1)  # one worker thread, which bounds the prefetched images

    def read_and_signal(inference, index, read=DatasetInference._read_image):
        indices.append(index)
        if is_last_logged_step(12):
            os.kill(os.getpid(), signal.SIGTERM)
        return read(inference, index)

    def is_last_logged_step(step):
        return read_metrics(tmp_path)[-1]["step"] == step

    options, indices = ["train", shapes, *small, "--steps 12 --resume --val", shapes, "--out", tmp_path], []
    with monkeypatch.context() as patch:
        patch.setattr(DatasetInference, "_read_image", read_and_signal)
        assert "Saved at step 12 of 12" in run_rpn(*options, code=128 + signal.SIGTERM).stdout
    assert len(indices) < 2 * 9 + 4 and "validation" not in read_metrics(tmp_path)[-1]
    run_rpn(*options)
    assert read_metrics(tmp_path)[-1] == read_metrics(trained)[-1]


def test_max_time_stops_cleanly(shapes, tiny, tmp_path):
    assert "Saved at step 1 of 1000" in run_rpn("train", shapes, *tiny, "--max-time .001s --out", tmp_path).stdout
    assert "--max-time" in get_error_line("train", shapes, "--max-time 90 --out", tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_a_signal_to_the_whole_job_saves_despite_workers(shapes, small, tmp_path):
    arguments = build_command("train", shapes, *small, "--steps 100000 --workers 2 --out", tmp_path)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            log, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 300
            while not log.exists() or log.read_text().count("\n") < 2:
                assert process.poll() is None, process.communicate()[1].decode()
                assert time.monotonic() < deadline
                time.sleep(0.1)
            os.killpg(process.pid, signal.SIGTERM)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()  # or a failure would wait for all the steps
    assert process.returncode == 128 + signal.SIGTERM and b"Traceback" not in stderr
    assert f"Saved at step {read_metrics(tmp_path)[-1]['step']} ".encode() in stdout


def test_a_second_ctrl_c_interrupts_at_once(shapes, tiny, tmp_path, monkeypatch):
    add_step_hook(monkeypatch, lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    run_rpn("train", shapes, *tiny, "--out", tmp_path, code=128 + signal.SIGINT)
    assert not (tmp_path / "state.safetensors").exists()
