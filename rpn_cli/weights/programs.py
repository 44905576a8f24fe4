"""ONNX and torch.export's `.pt2`: end-to-end programs from an image's pixels to its proposals."""

import importlib.util
import zipfile
from pathlib import Path

import torch

from rpn_cli.backends.export import DYNAMIC_SHAPE_SUBSTITUTES, ONNX_SUBSTITUTES, export_program, handle_export_errors
from rpn_cli.errors import RpnError
from rpn_cli.weights.model import MODEL_HEADER_KEY, Model, Propose, WeightFormat, build_export_metadata

_OPSET = 18


def write_onnx(model: Model, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise RpnError("ONNX needs the extra rpn-cli[onnx]. Add it with: pip install onnx onnxruntime onnxscript")
    from onnxscript import ir

    with handle_export_errors(model.network.recipe):
        program = torch.onnx.export(
            export_program(model.network, ONNX_SUBSTITUTES),
            input_names=["image"],
            output_names=["boxes", "scores"],
            opset_version=_OPSET,
            verbose=False,
        )
    assert program
    graph = program.model.graph
    [image], [boxes, scores] = graph.inputs, graph.outputs
    image.shape = ir.Shape(["height", "width", 3])
    boxes.shape, scores.shape = ir.Shape(["count", 4]), ir.Shape(["count"])
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()  # the source location, which has local paths
    program.model.metadata_props[MODEL_HEADER_KEY] = build_export_metadata(model)
    path.write_bytes(program.model_proto.SerializeToString())


def _is_generated_onnx(path: Path) -> bool:
    import onnx

    metadata = onnx.load(path, "protobuf", load_external_data=False).metadata_props
    return any(entry.key == MODEL_HEADER_KEY for entry in metadata)


def _create_onnx_runner(path: Path) -> Propose:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda image: session.run(["boxes"], {"image": image})[0]


ONNX_FORMAT = WeightFormat((".onnx",), write=write_onnx, is_generated=_is_generated_onnx, runner=_create_onnx_runner)


def write_pt2(model: Model, path: Path) -> None:
    with handle_export_errors(model.network.recipe), path.open("wb") as file:
        program = export_program(model.network, DYNAMIC_SHAPE_SUBSTITUTES)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has local paths
        torch.export.save(program, file, extra_files={MODEL_HEADER_KEY: build_export_metadata(model)})


def _is_generated_pt2(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/extra/{MODEL_HEADER_KEY}") for name in archive.namelist())


def _create_pt2_runner(path: Path) -> Propose:
    """Use only on a file that this process wrote, since loading a `.pt2` can run code from it."""
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda image: module(torch.from_numpy(image))[0].numpy()


PT2_FORMAT = WeightFormat((".pt2",), write=write_pt2, is_generated=_is_generated_pt2, runner=_create_pt2_runner)
