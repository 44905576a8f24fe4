"""The checkpoint file: the weights, the optimizer's tensors keyed by "kind/parameter", and the loss scaler's state."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rpn_cli.network.network import Network
from rpn_cli.training.step import StepRunner
from rpn_cli.weights.tensor_file import read_tensors, write_tensors

_FILE_KIND = "rpn-state"
_WEIGHTS_PREFIX = "model/"


def write_checkpoint(path: Path, step_runner: StepRunner, step: int) -> None:
    tensors = {
        f"{kind}/{name}": value
        for name, weight in step_runner.parameters.items()
        for kind, value in step_runner.optimizer.state.get(weight, {}).items()
    }
    tensors |= step_runner.accumulator.network.state_dict(prefix=_WEIGHTS_PREFIX)
    write_tensors(path, _FILE_KIND, tensors, {"step": step, "scaler": step_runner.scaler.state_dict()})


class TrainingCheckpoint(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "TrainingCheckpoint":
        return cls(*read_tensors(path, _FILE_KIND))

    @property
    def step(self) -> int:
        return self.header["step"]

    def restore_weights(self, network: Network) -> None:
        names = [name for name in self.tensors if name.startswith(_WEIGHTS_PREFIX)]
        network.load_state_dict({name.removeprefix(_WEIGHTS_PREFIX): self.tensors.pop(name) for name in names})

    def restore_optimizer(self, step_runner: StepRunner) -> None:
        """Call after `restore_weights`. Both remove the tensors that they restore, to free their memory."""
        while self.tensors:
            key, value = self.tensors.popitem()
            kind, name = key.split("/")
            weight = step_runner.parameters[name]
            # A fused optimizer requires its state to have the parameter's strides.
            restored = torch.empty_like(weight).copy_(value) if value.dim() else value.to(weight.device, copy=True)
            step_runner.optimizer.state[weight][kind] = restored
        if self.header["scaler"]:
            step_runner.scaler.load_state_dict(self.header["scaler"])
