import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpn_cli.runtime.threads import map_with_partitioned_threads


@pytest.fixture
def six_threads(set_threads):
    set_threads(6)


def get_default_thread_count():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(
    ("max_workers", "expected_counts"), [(1, [6] * 7), (2, [3] * 6 + [6]), (4, [2] * 6 + [6]), (8, [1] * 6 + [6])]
)
def test_workers_divide_the_threads_and_keep_the_callers_count(six_threads, max_workers, expected_counts):
    results = []
    for result in map_with_partitioned_threads(lambda item: (item, torch.get_num_threads()), range(7), max_workers):
        results.append(result)
        assert torch.get_num_threads() == 6
    assert results == list(enumerate(expected_counts))
    assert get_default_thread_count() == 6


def test_workers_run_concurrently(six_threads):
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(map_with_partitioned_threads(lambda _: barrier.wait(), range(3), 3)) == [0, 1, 2]


def test_an_infinite_iterator_is_prefetched_boundedly_and_can_be_closed(six_threads):
    numbers, before = itertools.count(), set(threading.enumerate())
    results = map_with_partitioned_threads(str, numbers, 2)
    assert list(itertools.islice(results, 50)) == [str(number) for number in range(50)]
    results.close()
    assert next(numbers) <= 56 and set(threading.enumerate()) <= before


def test_a_workers_exception_is_raised_in_order(six_threads):
    results = map_with_partitioned_threads(lambda number: 12 // number, [1, 2, 3, 0, 4, 6], 2)
    assert list(itertools.islice(results, 3)) == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_workers_run_in_a_thread_that_outlives_the_main_thread():
    program = """
import threading, torch
from rpn_cli.runtime.threads import map_with_partitioned_threads

def run_after_main_exit():
    threading.main_thread().join()
    print(sum(map_with_partitioned_threads(abs, range(9), 2)))

torch.set_num_threads(2)
threading.Thread(target=run_after_main_exit).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).stdout.strip() == b"36"
