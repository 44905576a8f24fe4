"""Each backend against the reference network."""

import numpy as np
import pytest
import torch

import rpn_cli
from rpn_cli.backends import BACKENDS, Backend, CpuBackend, PortableBackend
from rpn_cli.recipe import RECIPES
from tests.support import (
    CPU,
    build_batch_targets,
    build_inputs,
    compute_max_weight_difference,
    create_criterion,
    create_image_targets,
    create_random_network,
    create_selector,
    create_small_recipe,
    read_metrics,
    remove_flags,
    run_rpn,
    sample_boxes,
)

CASES = [
    ("fpn", {}),
    ("refine", {"backbone": "resnet50"}),
    ("single-level", {"backbone": "resnet50", "weights": "none", "head_width": 8}),
]


@pytest.mark.parametrize("backend", [CpuBackend, PortableBackend])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_losses_gradients_and_proposals_equal_the_reference(name, settings, backend):
    recipe, rng = create_small_recipe(name, top_k=50, **settings), np.random.default_rng(0)
    network, image_targets = (
        create_random_network(recipe).double(),
        [create_image_targets((96, 64), sample_boxes(rng, 4, (96, 64)))] * 2,
    )
    inputs = build_inputs(recipe, torch.randn(2, 3, 64, 96).double())
    targets = build_batch_targets(recipe, (96, 64), image_targets, torch.float64)
    state = {key: value.clone() for key, value in network.state_dict().items()}
    weights = [weight for weight in network.parameters() if weight.requires_grad]

    def compute_results(criterion, selector):
        losses = criterion(inputs, targets)
        gradients = torch.autograd.grad(losses.sum(), weights)
        with torch.no_grad():
            return losses, gradients, selector(inputs)

    expected = compute_results(create_criterion(network), create_selector(network))
    actual = compute_results(
        backend(CPU).optimize_for_training(create_criterion(network)),
        backend(CPU).optimize_for_inference(create_selector(network)),
    )
    torch.testing.assert_close(actual, expected, atol=1e-8, rtol=1e-8)
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_with_no_backend_a_run_trains_and_proposes_the_same(name, shapes, small, tmp_path, monkeypatch):
    def train_and_propose(directory):
        run_rpn(
            "train",
            shapes,
            *remove_flags(small, "--recipe"),
            "--steps 2 --set optimizer=sgd --lr 1e-4 --recipe",
            name,
            "--out",
            directory,
        )
        return rpn_cli.load(directory, device="cpu")(shapes.parent.parent / "train" / "000002.jpg")

    fast = train_and_propose(tmp_path / "fast")
    monkeypatch.setitem(BACKENDS, "cpu", Backend)
    reference = train_and_propose(tmp_path / "reference")
    assert 0 < compute_max_weight_difference(tmp_path / "fast", tmp_path / "reference") < 1e-5
    losses = [read_metrics(tmp_path / directory)[-1]["loss_rpn_box_reg"] for directory in ("fast", "reference")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    distances = torch.cdist(fast.boxes[:50], reference.boxes, p=torch.inf).amin(dim=1)
    assert (distances <= 1 / 8).float().mean() > 0.9


@pytest.mark.parametrize("name", RECIPES)
def test_half_precision_does_not_quantize_boxes_or_scores(name):
    network, backend = create_random_network(create_small_recipe(name)), CpuBackend(CPU, torch.bfloat16)
    with torch.no_grad(), backend.autocast():
        boxes, logits = backend.optimize_for_inference(create_selector(network))(
            build_inputs(network.recipe, torch.randn(1, 3, 32, 1312))
        )
    keep = logits[0].isfinite()
    far = boxes[0, keep & (boxes[0, :, 0] > 1024), 0]
    assert boxes.dtype == logits.dtype == torch.float32
    assert len(far) > 3 and (far != far.bfloat16()).float().mean() > 0.9
    assert len(logits[0, keep].unique()) > 0.99 * keep.sum()


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_the_portable_network_goes_through_torch_export(name):
    network = create_random_network(create_small_recipe(name, top_k=20, top_k_per_level=50, refine_top_k=50))
    selector = PortableBackend(CPU).optimize_for_inference(create_selector(network))
    first, second = (build_inputs(network.recipe, torch.randn(1, 3, 64, 96)) for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close(torch.export.export(selector, (first,)).module()(second), selector(second))
