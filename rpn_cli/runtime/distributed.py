"""Process groups and collectives under torchrun. Without a launcher, the world size is 1."""

import gc
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist

from rpn_cli.errors import RpnError
from rpn_cli.runtime.launch import LaunchInfo, read_launch_info

_ITEMS_PER_GATHER = 64
_JOB_COUNTER = count()  # gives each job of this process its own key prefix in the shared store
_active_contexts: list["DistributedContext"] = []  # nonempty while a process group that this module created exists


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Rank 0 writes the files and the output."""
        return self.rank == 0

    def get_shard(self, item_count: int) -> range:
        """This rank's indices among `item_count` items. May be empty."""
        return range(self.rank, item_count, self.size)

    def gather[T](self, value: T) -> list[T]:
        """All-gather `value`, in rank order. Uses the CPU backend, so it does not synchronize with a GPU."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_main_process(self, action: Callable[[], object]) -> None:
        """Run `action` on rank 0 while the other ranks wait. An `RpnError` from it is raised on every rank."""
        main_error = None
        try:
            if self.is_main_process:
                action()
        except RpnError as error:
            main_error = error
        if main_error := self.gather(main_error)[0]:
            raise main_error

    def interleave[T](self, local_items: Iterator[T], item_count: int) -> Iterator[T]:
        """Yield all items in order, gathered in chunks from each rank's `get_shard`. Every rank must exhaust it."""
        for start in range(0, item_count, _ITEMS_PER_GATHER * self.size):
            shards = self.gather(list(islice(local_items, _ITEMS_PER_GATHER)))
            for index in range(min(_ITEMS_PER_GATHER * self.size, item_count - start)):
                yield shards[index % self.size][index // self.size]


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join torchrun's process group. If the caller has initialized a group itself, each rank runs independently."""
    if _active_contexts:
        _destroy_process_group()
    launch = LaunchInfo() if dist.is_available() and dist.is_initialized() else read_launch_info()
    if launch.size == 1:
        yield DistributedContext()
        return
    shared_store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"rpn/{next(_JOB_COUNTER)}", shared_store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    with use_reachable_interface(store, launch):
        dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size)
    distributed = DistributedContext(launch.rank, launch.size)
    # After an exception the process exits, which terminates the other ranks. A clean shutdown would block on them.
    _active_contexts.append(distributed)
    try:
        validate_distinct_gpus(distributed, device)
        yield distributed
        distributed.gather(None)
    except RuntimeError as error:
        if "by peer" not in str(error):
            raise
        raise RpnError("Another process of this job has exited. See its output for the cause.") from error
    _destroy_process_group()


def validate_distinct_gpus(distributed: DistributedContext, device: torch.device) -> None:
    if device.type != "cuda":
        return
    gpus = distributed.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index))
    if len(set(gpus)) < len(gpus):
        raise RpnError(
            f'{device} would put several processes on one GPU. Use `device="cuda"`, and choose their GPUs with '
            "CUDA_VISIBLE_DEVICES."
        )


def _destroy_process_group() -> None:
    # Collect references to the group first: its threads abort the process if they outlive the interpreter.
    gc.collect()
    _active_contexts.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


@contextmanager
def use_reachable_interface(store: dist.Store, launch: LaunchInfo) -> Iterator[None]:
    """If the hostname resolves to loopback, make gloo use the interface that routes to `MASTER_ADDR`."""
    name = _find_interface(store, launch) if launch.size > launch.local_size else None
    if not name or _INTERFACE_VARIABLE in os.environ:
        yield
        return
    os.environ[_INTERFACE_VARIABLE] = name
    try:
        yield
    finally:
        del os.environ[_INTERFACE_VARIABLE]


def _find_interface(store: dist.Store, launch: LaunchInfo) -> str | None:
    import psutil

    # The master node may resolve its own name to loopback too, so every rank publishes the address that it resolves.
    store.set(f"first-machine/{launch.rank}", _resolve_external_address(os.environ["MASTER_ADDR"]))
    addresses = [store.get(f"first-machine/{rank}").decode() for rank in range(launch.size)]
    master_address = next(filter(None, addresses), None)
    if not master_address or _resolve_external_address(socket.gethostname()):
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master_address, int(os.environ["MASTER_PORT"])))  # this only looks up the route
        local_address = probe.getsockname()[0]
    return next(
        (name for name, links in psutil.net_if_addrs().items() if local_address in [link.address for link in links]),
        None,
    )


def _resolve_external_address(host: str) -> str:
    """The IPv4 address of `host`; empty if it is unresolved or a loopback address."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address
