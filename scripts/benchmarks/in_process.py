"""The bare training step, the Python API and the loader, each in this process."""

from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import rpn_cli
from benchmarks.peer import Peer, PeerDataset
from benchmarks.timing import measure_seconds, time_contenders
from benchmarks.workload import Workload, create_peer_dataset
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.device import resolve_compute_dtype
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import BatchDataset, load_batches
from rpn_cli.training.step import StepRunner, build_gradient_accumulator
from rpn_cli.weights.model_file import write_model

Table = dict[str, dict[str, float]]


def time_training_step(workload: Workload, contenders: list[str], repeats: int) -> Table:
    """One batch as each contender's loader provides it, which for rpn includes the anchors' labels.

    The floor is the longer of the times that the step's products and its bytes need.
    """

    def create_step(contender: str) -> Callable[[], object]:
        setup = workload.create_setup(contender.split()[1] if contender.startswith("rpn") else "fpn")
        batches = BatchDataset(setup.recipe, *setup.splits.train, None, DistributedContext())
        if not contender.startswith("rpn"):
            files = create_peer_dataset(*setup.splits.train)
            return partial(
                workload.create_peer(contender).step, [files[index] for index in batches.sampler.get_image_indices(1)]
            )
        network, device = setup.create_model(load_weights=True).network, torch.device(workload.device)
        step_runner = StepRunner(
            build_gradient_accumulator(network, batches, device, DistributedContext(), None, "compiled" in contender)
        )
        if "compiled" in contender and not step_runner.accumulator.compiled:
            raise SystemExit(f"{contender} could not be compiled.")
        [batch] = load_batches(batches, range(1, 2), 0, device)  # pinned, as in training
        return partial(step_runner.run_step, batch, 1)

    torch.backends.cudnn.benchmark = True
    steps = {contender: create_step(contender) for contender in contenders}
    counters = {contender: _OperationCounter() for contender in contenders}
    for contender, step in steps.items():
        with counters[contender], torch.compiler.set_stance("force_eager"):
            step()
        for _ in range(3 if "compiled" in contender or workload.device == "cuda" else 0):  # the warm-up
            step()
    times = time_contenders(
        {contender: partial(_run_and_synchronize, workload, step) for contender, step in steps.items()}, repeats
    )
    torch.backends.cudnn.benchmark = False
    rate, bandwidth = _measure_peak_rates(workload)
    print(f"Matrix products run at {rate / 1e9:,.0f} GFLOP/s here, and copies at {bandwidth / 1e9:,.0f} GB/s.")
    return {
        contender: {
            "images/s": workload.batch / time,
            "step, s": time,
            "floor, s": max(counters[contender].operations / rate, counters[contender].bytes / bandwidth),
            "GFLOP": counters[contender].operations / 1e9,
            "% of product rate": 100 * counters[contender].operations / time / rate,
        }
        for contender, time in times.items()
    }


def time_proposals(workload: Workload, contenders: list[str], repeats: int) -> Table:
    """From files to boxes on the CPU, with the model loaded and warm: as a stream, and with a call for each."""
    files = workload.load_peer_dataset()
    paths = files.paths

    def create_runs(contender: str) -> dict[str, Callable[[], object]]:
        if not contender.startswith("rpn"):
            peer = workload.create_peer(contender)
            peer.propose([files[0]])
            return {contender: partial(run_peer_proposals, workload, peer, files)}
        model = rpn_cli.load(get_model_path(workload, contender.split()[1]), device=workload.device)
        model(paths[0])
        return {contender: lambda: list(model.stream(paths)), f"{contender}, singly": lambda: list(map(model, paths))}

    times = time_contenders(
        {name: run for contender in contenders for name, run in create_runs(contender).items()}, repeats
    )
    return {name: {"images/s": len(paths) / time} for name, time in times.items()}


def time_loader(workload: Workload, repeats: int) -> Table:
    """Decoding, augmenting and labelling on one core, as a worker does it for a GPU."""
    threads, table = torch.get_num_threads(), {}
    torch.set_num_threads(1)
    for recipe in ("fpn", "refine"):
        setup = workload.create_setup(recipe)
        batches = BatchDataset(setup.recipe, *setup.splits.train, None, DistributedContext())
        steps = range(1, max(1, 128 // workload.batch) + 1)
        [time] = time_contenders({recipe: partial(_read_all, batches, steps)}, repeats).values()
        table[f"rpn {recipe}"] = {"images/s per core": len(steps) * workload.batch / time}
    torch.set_num_threads(threads)
    return table


def get_model_path(workload: Workload, recipe: str) -> Path:
    path = workload.directory / f"{recipe}.safetensors"
    if not path.exists():
        write_model(workload.create_setup(recipe).create_model(load_weights=True), path)
    return path


def run_peer_proposals(workload: Workload, peer: Peer, files: PeerDataset) -> list[Tensor]:
    """Batches are faster on a GPU. On a CPU they only add padding."""
    indices = list(range(len(files.paths)))
    size = workload.batch if workload.device == "cuda" else 1
    groups = list(map(list, batched(indices, size)))
    return [
        boxes
        for batch in files.load_batches(groups, workload.workers, workload.device)
        for boxes in peer.propose(batch)
    ]


def _read_all(batches: BatchDataset, steps: range) -> None:
    for step in steps:
        batches[step]


def _run_and_synchronize(workload: Workload, action: Callable[[], object]) -> None:
    action()
    workload.synchronize()


def _measure_peak_rates(workload: Workload) -> tuple[float, float]:
    """Operations a second in a large matrix product, and bytes a second in a large copy."""
    device = torch.device(workload.device)
    side = 8192 if workload.device == "cuda" else 2048
    matrix = torch.randn(
        side, side, device=device, dtype=resolve_compute_dtype(Recipe(precision=workload.precision), device)
    )
    source, target = torch.ones(2, 2**26, device=device)
    product, copy = (
        min(measure_seconds(partial(_run_and_synchronize, workload, action)) for _ in range(5))
        for action in (partial(torch.mm, matrix, matrix), partial(target.copy_, source))
    )
    return 2 * side**3 / product, 2 * source.nbytes / copy


class _OperationCounter(TorchDispatchMode):
    """Counts the operations of products and convolutions, and the bytes that they read and write."""

    operations = bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        kind = torch.ops.aten.baddbmm if func.overloadpacket is torch.ops.aten.baddbmm_ else func.overloadpacket
        if kind in flop_registry:
            self.operations += flop_registry[kind](*args, **kwargs or {}, out_val=result)
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor))
        return result
