"""Convert a model to ONNX, and compare what onnxruntime and OpenVINO give with rpn's proposals on labelled images.

pip install ".[onnx]" openvino
python scripts/check_onnx.py MODEL DATA --limit 60
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import rpn_cli
from rpn_cli.data.load import load_dataset
from rpn_cli.evaluation.summary import ScoringConfig
from rpn_cli.geometry.boxes import xyxy_to_xywh
from rpn_cli.inference.parity_check import match_top_boxes
from rpn_cli.proposals import Proposals

MIN_MATCHED_FRACTION, MAX_AR_DIFFERENCE = 0.95, 0.3
MAX_DETECTIONS = (100, 1000)

# Both runtimes would send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def load_runtimes(path: Path) -> dict[str, Callable[[np.ndarray], Any]]:
    import onnxruntime
    import openvino

    session = onnxruntime.InferenceSession(path)
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {
        "onnxruntime": lambda image: session.run(["boxes", "scores"], {"image": image}),
        "OpenVINO": lambda image: compiled([image]).to_tuple(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    dataset, files = load_dataset(options.data, limit=options.limit)
    model, scoring = (
        rpn_cli.load(options.model, device="cpu", precision="float32"),
        ScoringConfig(dataset, MAX_DETECTIONS),
    )
    images = [np.ascontiguousarray(files.read(index, model.value_range)) for index in range(len(files))]

    def compute_recall(results: list[Any]) -> np.ndarray:
        proposals = (Proposals(xyxy_to_xywh(boxes.astype(float)), scores.astype(float)) for boxes, scores in results)
        summary = scoring.build_summary(scoring.evaluate_proposals(enumerate(proposals)))
        return 100 * np.array([summary["ar"]["coco"][str(max_detections)]["all"] for max_detections in MAX_DETECTIONS])

    expected = [(boxes.numpy(), scores.numpy()) for boxes, scores in model.stream(images)]
    print(f"rpn: AR at {MAX_DETECTIONS} is {compute_recall(expected).round(2)}")
    failed = False
    with TemporaryDirectory() as temporary_directory:
        [path] = rpn_cli.convert(options.model, out=Path(temporary_directory, "model.onnx")).files
        for name, run in load_runtimes(path).items():
            actual = list(map(run, images))
            fraction = np.concatenate(
                [match_top_boxes(reference[0], result[0]) for reference, result in zip(expected, actual)]
            ).mean()
            print(
                f"{name}: AR is {compute_recall(actual).round(2)}, and it gives {fraction:.1%} of the best 100 boxes",
                flush=True,
            )
            failed |= (
                fraction < MIN_MATCHED_FRACTION
                or np.abs(compute_recall(actual) - compute_recall(expected)).max() > MAX_AR_DIFFERENCE
            )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
