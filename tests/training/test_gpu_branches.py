"""The branches that only a GPU takes by itself: fitting a batch into memory, and float16 with a scaled loss."""

from dataclasses import replace

import pytest
import torch

from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError
from rpn_cli.methods.classic import ClassicCriterion
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training import step as step_module
from rpn_cli.training.data_loader import BatchDataset
from rpn_cli.training.loop import LossMonitor
from tests.support import ALLOCATION_FAILURES, CPU, create_random_network, create_small_recipe, create_step_runner


@pytest.fixture
def build_accumulator(shapes, monkeypatch):
    """With a batch of 16, on a device that has `capacity` for that many images."""

    def run(capacity, failure=ALLOCATION_FAILURES[0], compiled_capacity=None, micro_batch_count=None):
        def limit_batch_size(forward, max_images):
            def run_if_it_fits(inputs, targets):
                if len(inputs.images) > max_images:
                    raise failure
                return forward(inputs, targets)

            return run_if_it_fits

        forward, recipe = ClassicCriterion.forward, create_small_recipe(batch_size=16, size=32)
        monkeypatch.setattr(
            ClassicCriterion, "forward", lambda self, *a: limit_batch_size(forward.__get__(self), capacity)(*a)
        )
        monkeypatch.setattr(torch, "compile", lambda module, **_: limit_batch_size(module, compiled_capacity))
        monkeypatch.setattr(step_module, "get_free_memory", lambda _: 1000)
        batches, network = (
            BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext()),
            create_random_network(recipe),
        )
        accumulator = step_module.build_gradient_accumulator(
            network, batches, CPU, DistributedContext(), micro_batch_count, compiled_capacity is not None
        )
        assert all(weight.grad is None for weight in network.parameters())
        return accumulator, batches.create_empty_batch(batches.sampler.get_largest_shape())

    return run


@pytest.mark.parametrize(("capacity", "expected_size"), [(16, 16), (5, 4), (1, 1)])
def test_the_micro_batch_size_fits_the_memory(capacity, expected_size, build_accumulator):
    accumulator, largest = build_accumulator(capacity)
    assert accumulator.get_micro_batch_size(largest) == expected_size
    assert accumulator.get_micro_batch_size(largest._replace(padded=(64, 64))) == max(1, expected_size // 2)


@pytest.mark.parametrize("failure", ALLOCATION_FAILURES[1:], ids=str)
def test_each_librarys_failed_allocation_counts(failure, build_accumulator):
    accumulator, largest = build_accumulator(8, failure)
    assert accumulator.get_micro_batch_size(largest) == 8


def test_a_compiled_step_that_needs_more_memory_is_fitted_again(build_accumulator):
    accumulator, largest = build_accumulator(16, compiled_capacity=4)
    assert accumulator.compiled and accumulator.get_micro_batch_size(largest) == 4


@pytest.mark.parametrize(
    ("arguments", "error", "expected_message"),
    [
        ({"capacity": 0}, RpnError, "(one|1) image"),
        ({"capacity": 16, "compiled_capacity": 4, "micro_batch_count": 2}, RpnError, "8 images"),
        ({"capacity": 8, "failure": RuntimeError("an illegal memory access")}, RuntimeError, "illegal"),
    ],
)
def test_an_error_that_halving_cannot_fix_is_raised(arguments, error, expected_message, build_accumulator):
    with pytest.raises(error, match=expected_message):
        build_accumulator(**arguments)


@pytest.fixture
def create_float16_runner(shapes, monkeypatch):
    monkeypatch.setattr(step_module, "resolve_compute_dtype", lambda *_: torch.float16)

    def create_runner(name="fpn"):
        recipe = create_small_recipe(name, size=32, batch_size=1, samples=32, steps=30, lr=1e-4, clip_norm=0.0)
        return create_step_runner(recipe), BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext())

    return create_runner


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_float16_gives_float32s_losses_and_unscaled_gradients(name, create_float16_runner):
    step_runner, batches = create_float16_runner(name)
    full = step_module.GradientAccumulator(create_random_network(step_runner.recipe), CPU)
    full.backend = replace(full.backend, dtype=torch.float32)
    expected, norms = full.accumulate(batches[1]), []
    step_runner.scaler.load_state_dict(step_runner.scaler.state_dict() | {"scale": 64.0})
    step_runner.optimizer.register_step_post_hook(
        lambda *_: norms.append(step_runner.parameters["head.logits.bias"].grad.norm())
    )
    torch.testing.assert_close(step_runner.run_step(batches[1], 1)[:2], expected[:2], rtol=0.02, atol=0)
    torch.testing.assert_close(norms[0], full.network.head.logits.bias.grad.norm(), rtol=0.05, atol=0)


def test_float16_skips_an_overflow_of_the_gradient_but_reports_a_collapse(create_float16_runner):
    step_runner, batches = create_float16_runner()
    step_runner.scaler.load_state_dict(step_runner.scaler.state_dict() | {"scale": 0.01})
    step_runner.parameters["head.conv.bias"].register_hook(lambda gradient: gradient * torch.inf)
    assert [step_runner.run_step(batches[1], step).isfinite().all().item() for step in range(1, 6)] == [True] * 4 + [
        False
    ]
    assert all(weight.isfinite().all() for weight in step_runner.parameters.values())


def test_a_forward_overflow_is_not_attributed_to_the_learning_rate(create_float16_runner):
    step_runner, batches = create_float16_runner()
    step_runner.accumulator.network.backbone.conv1.scale.mul_(1e5)
    loss_monitor = LossMonitor(batches, DistributedContext(), torch.float16)
    loss_monitor.record_losses(1, step_runner.run_step(batches[1], 1))
    with pytest.raises(RpnError, match=r'range of float16\. Add `precision="float32"`'):
        loss_monitor.reduce_losses()

    for step, loss in enumerate([500, torch.nan], 1):
        loss_monitor.record_losses(step, torch.tensor([loss, 0, 0]))
    with pytest.raises(RpnError, match="lower `lr`"):
        loss_monitor.reduce_losses()
