"""The branches that only a GPU takes by itself: large batches, a thread for the network, and failed allocations."""

import threading

import numpy as np
import pytest

from rpn_cli.inference import engine as engine_module
from rpn_cli.inference import proposer as proposer_module
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import Proposer
from tests.support import ALLOCATION_FAILURES, CPU, create_random_network, create_small_recipe

GIB = 2**30


@pytest.fixture
def create_gpu_proposer(monkeypatch):
    def create(recipe, free=70 * GIB, workers=2):
        monkeypatch.setattr(engine_module, "get_free_memory", lambda _: free)
        monkeypatch.setattr(Proposer, "runs_on_cpu", False)
        return Proposer(NetworkEngine(create_random_network(recipe), CPU), workers)

    return create


def create_readers(count, size=(48, 64)):
    return [image.copy for image in np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)]


def add_batch_hook(proposer, action):
    selector = proposer.engine.selector
    proposer.engine.selector = lambda inputs: action(len(inputs.images)) or selector(inputs)


@pytest.mark.parametrize(("free", "batch_size"), [(70 * GIB, 16), (9 * GIB, 4), (GIB, 1)])
def test_the_batch_follows_the_memory_that_is_free(free, batch_size, create_gpu_proposer):
    assert create_gpu_proposer(create_small_recipe(size=800), free).engine.batch_size == batch_size


@pytest.mark.parametrize(("name", "failure"), [("fpn", ALLOCATION_FAILURES[0]), ("refine", ALLOCATION_FAILURES[1])])
def test_batches_of_16_shrink_when_an_allocation_fails_and_give_the_same_proposals(name, failure, create_gpu_proposer):
    recipe, sizes = create_small_recipe(name, size=48, top_k=10, top_k_per_level=50, refine_top_k=50), []
    single_results = list(Proposer(NetworkEngine(create_random_network(recipe), CPU)).stream(create_readers(35)))

    def fail_from_the_second_batch(images):
        sizes.append(images)
        if len(sizes) > 1 and images > 5:
            raise failure

    proposer = create_gpu_proposer(recipe)
    add_batch_hook(proposer, fail_from_the_second_batch)
    for single, batched in zip(single_results, proposer.stream(create_readers(35)), strict=True):
        np.testing.assert_allclose(batched.scores, single.scores, atol=1e-4)
        np.testing.assert_allclose(batched.boxes[0], single.boxes[0], atol=1 / 8)
    assert sizes == [16, 16, 8, 4, 4, 4, 4, 3]


def test_the_next_batch_runs_while_the_caller_holds_a_result(create_gpu_proposer):
    proposer, threads = create_gpu_proposer(create_small_recipe(size=32, top_k=5)), []
    result_is_held, second_batch_ran = threading.Event(), threading.Event()

    def wait_in_second_batch(_):
        threads.append(threading.current_thread())
        if len(threads) == 2 and result_is_held.wait(30):
            second_batch_ran.set()

    add_batch_hook(proposer, wait_in_second_batch)
    stream = proposer.stream(create_readers(32))
    next(stream)
    result_is_held.set()
    assert second_batch_ran.wait(30) and len(list(stream)) == 31
    list(proposer.stream(create_readers(1)))
    assert [thread is threading.current_thread() for thread in threads] == [False, False, True]


def test_large_tiled_images_are_read_and_copied_only_a_little_ahead(create_gpu_proposer, monkeypatch):
    monkeypatch.setattr(proposer_module, "_MAX_PREFETCHED_PIXELS", 400 * 400)
    proposer, read, batch_sizes = (
        create_gpu_proposer(create_small_recipe(tile=64, top_k=5, top_k_per_level=5), workers=8),
        [],
        [],
    )
    add_batch_hook(proposer, batch_sizes.append)
    stream = proposer.stream(lambda: read.append(1) or np.zeros((400, 400, 3), np.uint8) for _ in range(20))
    next(stream)
    stream.close()
    assert len(read) <= 3 and sum(batch_sizes) <= 69 + 4 * 16  # an image has 69 views
