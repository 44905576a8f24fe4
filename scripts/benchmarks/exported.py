"""ONNX files in onnxruntime on the CPU, from image files to boxes, and the time that writing each takes."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import rpn_cli
from benchmarks.in_process import Table, get_model_path
from benchmarks.timing import measure_seconds, time_contenders
from benchmarks.workload import Workload

_PEER = "torchvision"


def time_onnx_proposals(workload: Workload, contenders: list[str], repeats: int) -> Table:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    workload = replace(workload, device="cpu")
    paths, options = workload.load_peer_dataset().paths, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender

    def create_exporter(contender: str) -> Callable[[Path], object]:
        if contender == _PEER:
            return partial(_export_peer, workload)
        model = get_model_path(workload, contender.split()[1])
        return lambda path: rpn_cli.convert(model, out=path)

    def propose_all(session: onnxruntime.InferenceSession) -> None:
        for path in paths:
            session.run(None, {"image": np.asarray(Image.open(path).convert("RGB"))})

    runs, export_seconds = {}, {}
    for name in dict.fromkeys(name if name.startswith("rpn") else _PEER for name in contenders):
        file = workload.directory / f"{name}.onnx"
        export_seconds[name] = measure_seconds(partial(create_exporter(name), file))
        runs[name] = partial(propose_all, onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]))
        runs[name]()
    times = time_contenders(runs, repeats)
    return {name: {"images/s": len(paths) / time, "writing, s": export_seconds[name]} for name, time in times.items()}


def _export_peer(workload: Workload, path: Path) -> None:
    """By the TorchScript exporter, which torchvision's detection models are written for."""
    peer = workload.create_peer(_PEER)

    class EndToEndPeer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.transform, (self.backbone, self.rpn) = peer.transform, peer.network

        def forward(self, image: Tensor) -> Tensor:
            images, _ = self.transform([image.permute(2, 0, 1) / 255])
            return self.rpn(images, self.backbone(images.tensors))[0][0]

    example, dynamic_axes = torch.zeros(480, 640, 3, dtype=torch.uint8), {"image": [0, 1]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            EndToEndPeer().eval(), (example,), path, input_names=["image"], dynamic_axes=dynamic_axes, dynamo=False
        )
