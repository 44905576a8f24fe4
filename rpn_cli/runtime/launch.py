"""Read the environment variables of torchrun and Slurm. Does not import torch."""

import os
from typing import NamedTuple

from rpn_cli.errors import RpnError

_TORCHRUN_VARIABLES = ("RANK", "MASTER_ADDR", "MASTER_PORT")


class LaunchInfo(NamedTuple):
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the number of processes on this machine


def read_launch_info() -> LaunchInfo:
    """Raises for an incomplete launcher environment, so call it only for jobs that can be distributed."""
    size = _read_integer_variable("WORLD_SIZE", 1)
    if "WORLD_SIZE" not in os.environ and (task_count := _read_integer_variable("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise RpnError(
            f"srun has started {task_count} tasks, which would each run the full job. Start one task per "
            "machine, which runs torchrun. For independent tasks, set WORLD_SIZE=1."
        )
    if size <= 1:
        return LaunchInfo()
    if missing := [name for name in _TORCHRUN_VARIABLES if not os.environ.get(name)]:
        raise RpnError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start the job with torchrun, or unset it.")
    return LaunchInfo(_read_integer_variable("RANK", 0), size, get_local_world_size())


def get_local_rank(default: int) -> int:
    return _read_integer_variable("LOCAL_RANK", default)


def get_local_world_size() -> int:
    return max(1, _read_integer_variable("LOCAL_WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _read_integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise RpnError(f"The environment variable {name} must be a non-negative integer, not {text!r}.")
    return int(text)
