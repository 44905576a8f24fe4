import logging
import os
import random
import signal

import numpy as np
import pytest
import torch

import rpn_cli
from tests.support import compute_max_weight_difference


def get_global_state():
    cudnn, logger = torch.backends.cudnn, logging.getLogger("rpn_cli")
    return {
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), cudnn.benchmark, cudnn.allow_tf32),
        "process": (dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "logging": (logger.level, list(logger.handlers), list(logging.root.handlers)),
    }


def test_the_api_matches_the_commands_and_keeps_the_global_state(shapes, backbone_weights, trained, tmp_path, capsys):
    settings = {
        "backbone": "resnet18",
        "size": np.int64(64),
        "pyramid_width": 16,
        "samples": 32,
        "precision": "float32",
    }
    before = get_global_state()
    run = rpn_cli.train(
        str(shapes),
        out=tmp_path / "run",
        val=shapes,
        weights=backbone_weights,
        recipe="fpn",
        steps=12,
        device="cpu",
        **settings,
    )
    metrics = rpn_cli.evaluate(shapes, model=run, device="cpu")
    rpn_cli.export_proposals(shapes, model=run, out=str(tmp_path / "boxes.npz"), device="cpu")
    assert rpn_cli.check(shapes, size=64)["boxes"] == metrics["objects"]
    assert get_global_state() == before and capsys.readouterr().out == ""
    assert (run.finished, run.step, compute_max_weight_difference(run.path, trained)) == (True, 12, 0)
    assert (
        metrics["ar"]
        == run.best["validation"]["ar"]
        == rpn_cli.evaluate(shapes, proposals=tmp_path / "boxes.npz")["ar"]
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_of_torch_changes_no_run_and_no_loaded_model(mode, shapes, tmp_path):
    settings = {"backbone": "resnet18", "weights": "none", "size": 32, "steps": 1, "device": "cpu", "workers": 0}
    image, reference = torch.rand(3, 40, 40), rpn_cli.train(shapes, out=tmp_path / "plain", **settings)
    with mode():
        run = rpn_cli.train(shapes, out=tmp_path / "run", **settings)
        model = rpn_cli.load(run)
    assert compute_max_weight_difference(run.path, reference.path) == 0 and model(image).boxes.equal(
        rpn_cli.load(reference)(image).boxes
    )


def test_a_directory_that_cannot_be_created_raises(shapes):
    with pytest.raises(rpn_cli.RpnError, match="Cannot write"):
        rpn_cli.train(shapes, out=shapes, backbone="resnet18")


def test_a_run_stopped_by_max_time_returns_unfinished(shapes, tmp_path):
    run = rpn_cli.train(shapes, out=tmp_path, backbone="resnet18", weights="none", size=32, max_time=0.001)
    assert (run.finished, run.step, run.steps, run.best) == (False, 1, 1000, None)


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"step": 3}, "Did you mean steps"),
        ({"workers": -1}, "`workers`"),
        ({"val": 3}, "`val` is a path"),
        ({"max_time": "soon"}, "`max_time`"),
        ({"size": 64, "settings": {"size": 96}}, "both"),
        ({"device": "gpu"}, "`device`"),
    ],
)
def test_a_bad_keyword_is_named_as_python_spells_it(keywords, expected_message, shapes, tmp_path):
    with pytest.raises(rpn_cli.RpnError, match=expected_message):
        rpn_cli.train(shapes, out=tmp_path, **keywords)
