"""Timing contenders side by side."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping


def time_contenders(contenders: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds. Runs are interleaved, so that load variations affect all contenders equally."""
    rounds = [{name: measure_seconds(run) for name, run in contenders.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def measure_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def get_peak_megabytes() -> float:
    """The peak resident memory of this process."""
    import psutil

    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    if sys.platform == "linux":  # unlike `getrusage`, this does not inherit the parent's peak
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
