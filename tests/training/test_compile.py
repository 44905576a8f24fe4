from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rpn_cli.backends import BACKENDS, PortableBackend
from rpn_cli.data.load import load_dataset
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import BatchDataset
from rpn_cli.training.step import StepRunner, build_gradient_accumulator
from tests.support import CPU, create_random_network, create_small_recipe


def build_step_runner(recipe, batches, compiled):
    return StepRunner(
        build_gradient_accumulator(create_random_network(recipe), batches, CPU, DistributedContext(), None, compiled)
    )


@pytest.mark.parametrize("name", ["fpn", "refine"])
def test_a_step_is_one_graph_and_nothing_is_compiled_after_the_dry_run(name, shapes, monkeypatch):
    torch.compiler.reset()
    # The same arithmetic on both sides, since rounding can reorder the pool that `refine` draws from.
    monkeypatch.setitem(BACKENDS, "cpu", PortableBackend)
    counter, calls = CompileCounterWithBackend("aot_eager"), []

    def compile_and_count_calls(graph, example):
        run = counter(graph, example)
        return lambda *arguments: calls.append(1) or run(*arguments)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_and_count_calls, fullgraph=True))
    recipe = create_small_recipe(name, optimizer="sgd", steps=10, lr=1e-4)
    batches = BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext())
    monkeypatch.setattr(batches.sampler, "get_common_shapes", lambda: [(96, 64)])
    compiled, eager = build_step_runner(recipe, batches, True), build_step_runner(recipe, batches, False)
    common = [batches[step].padded == (96, 64) for step in range(1, 6)]
    assert 1 < sum(common) < 5
    for step in range(1, 6):
        torch.testing.assert_close(
            compiled.run_step(batches[step], step), eager.run_step(batches[step], step), rtol=1e-3, atol=0
        )
    assert counter.frame_count == 1 and len(calls) == 1 + sum(common)


def test_training_continues_if_compiling_fails(shapes, monkeypatch, caplog):
    def raise_missing_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=raise_missing_compiler))
    recipe = create_small_recipe(steps=10, lr=1e-4)
    batches = BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext())
    step_runner = build_step_runner(recipe, batches, True)
    assert step_runner.run_step(batches[1], 1).isfinite().all() and not step_runner.accumulator.compiled
    assert "without torch.compile" in caplog.text
