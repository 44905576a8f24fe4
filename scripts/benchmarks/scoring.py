"""Scoring and writing proposals, against the fastest peers. Each function returns median seconds, the peer's first."""

import contextlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.timing import measure_seconds, time_contenders
from rpn_cli.data.load import load_labels
from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.evaluator import score_proposals
from rpn_cli.evaluation.summary import summarise_metrics
from rpn_cli.formats import FORMATS
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import CORNER_STEP, SCORE_DECIMALS, Proposals

MAX_DETECTIONS = [100, 300, 1000]
WIDTH, HEIGHT = 640, 480
PYCOCOTOOLS_IMAGES = 200
CATEGORIES, SEEN = 80, 20  # the first are the seen ones
ONE_THREAD = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
HOTCOCO_COMMAND = """
import json, sys, hotcoco
truth = hotcoco.COCO(sys.argv[1])
run = hotcoco.COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
run.params.useCats, run.params.maxDets = False, json.loads(sys.argv[3])
run.evaluate(), run.accumulate()
"""


def time_recall_from_arrays(image_count: int, repeats: int) -> dict[str, float]:
    """Recall by the `coco` definition at three `max_detections` values and four sizes, with the labels already loaded.

    The peers' times include AP, which they always compute. rpn with AP also finds the best F1. hotcoco lacks OLN's
    protocol, so it does the nearest thing, which is less work: one evaluation with the seen objects as crowds.
    """
    os.environ["RAYON_NUM_THREADS"] = "1"  # hotcoco reads it when it first runs
    import hotcoco
    from pycocotools import coco, cocoeval

    def evaluate_peer(
        evaluator: Any, ground_truth: Any, rows: np.ndarray, max_detections: Sequence[int] = MAX_DETECTIONS
    ) -> None:
        run = evaluator(ground_truth, ground_truth.loadRes(rows), "bbox")
        run.params.useCats, run.params.maxDets = False, list(max_detections)
        run.evaluate()
        run.accumulate()

    def run_rpn(**extras: Any) -> None:
        summarise_metrics(
            dataset, score_proposals(dataset, enumerate(proposals), MAX_DETECTIONS, ["coco"], **extras), MAX_DETECTIONS
        )

    subset_size = min(image_count, PYCOCOTOOLS_IMAGES)
    with TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        labels, proposals = _generate_dataset(Path(directory, "all.json"), image_count)
        subset_labels, subset_proposals = _generate_dataset(Path(directory, "few.json"), subset_size)
        dataset, rows = load_labels(labels), _convert_to_rows(proposals)
        run_hotcoco = partial(evaluate_peer, hotcoco.COCOeval)
        contenders: dict[str, Any] = {
            "hotcoco": partial(run_hotcoco, hotcoco.COCO(str(labels)), rows),
            "hotcoco, seen as crowds": partial(
                run_hotcoco, hotcoco.COCO(str(_write_seen_as_crowds(labels))), rows, unseen.DETECTION_LIMITS
            ),
            "rpn": run_rpn,
            "rpn with AP": partial(run_rpn, ap=True, f1=True),
            "rpn with seen": partial(run_rpn, seen=np.arange(SEEN)),
        }
        times = time_contenders(contenders, repeats)
        run_pycocotools = partial(
            evaluate_peer, cocoeval.COCOeval, coco.COCO(subset_labels), _convert_to_rows(subset_proposals)
        )
        return times | {
            f"pycocotools (scaled from {subset_size} images)": measure_seconds(run_pycocotools)
            * image_count
            / subset_size
        }


def time_recall_command(image_count: int, repeats: int) -> dict[str, float]:
    """Full processes, from a COCO results file. rpn computes both recall definitions."""

    def run_python(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, *arguments], env=os.environ | ONE_THREAD, check=True, stdout=subprocess.DEVNULL)

    with TemporaryDirectory() as directory:
        labels, proposals = _generate_dataset(Path(directory, "labels.json"), image_count)
        results = Path(directory, "results.json")
        write_proposals(results, "coco", load_labels(labels), [], proposals)
        run_rpn = partial(run_python, "-m", "rpn_cli", "eval-recall", labels, "--proposals", results, "--json")
        run_hotcoco = partial(run_python, "-c", HOTCOCO_COMMAND)
        contenders = {
            "hotcoco": partial(run_hotcoco, labels, results, json.dumps(MAX_DETECTIONS)),
            "hotcoco, seen as crowds": partial(
                run_hotcoco, _write_seen_as_crowds(labels), results, json.dumps(unseen.DETECTION_LIMITS)
            ),
            "rpn": run_rpn,
            "rpn --ap": partial(run_rpn, "--ap"),
            "rpn --seen": partial(run_rpn, "--seen", ",".join(f"category {index + 1}" for index in range(SEEN))),
        }
        return time_contenders(contenders, repeats)


def time_writing(image_count: int, repeats: int) -> dict[str, float]:
    """Each format from arrays, flushed to the disk. `json` receives prebuilt dicts, and does not flush."""
    with TemporaryDirectory() as directory:
        labels, proposals = _generate_dataset(Path(directory, "labels.json"), image_count)
        dataset, out = load_labels(labels), Path(directory, "out")
        paths = [Path(directory, name) for name in dataset.file_names]
        results = [
            {"image_id": index + 1, "category_id": 1, "bbox": box, "score": objectness}
            for index, image in enumerate(proposals)
            for box, objectness in zip(image.boxes.tolist(), image.scores.tolist())
        ]

        def dump_json() -> None:
            with Path(directory, "dump.json").open("w", encoding="utf-8") as file:
                json.dump(results, file)

        def dump_json_string() -> None:
            """Unlike `json.dump`, this encodes in C."""
            Path(directory, "dump.json").write_text(json.dumps(results), encoding="utf-8")

        writers = {
            f"rpn {name}": partial(write_proposals, out.with_stem(name), name, dataset, paths, proposals)
            for name in FORMATS
        }
        return time_contenders({"json.dump": dump_json, "json.dumps": dump_json_string, **writers}, repeats)


def _generate_dataset(path: Path, image_count: int) -> tuple[Path, list[Proposals]]:
    """Save labels with COCO's 7 objects an image, and make 1,000 proposals for each image, a third near an object."""
    rng = np.random.default_rng(0)
    records: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    proposals = []
    for image_id in range(1, image_count + 1):
        records.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": WIDTH, "height": HEIGHT})
        objects = sample_random_boxes(rng, rng.geometric(1 / 7.3)).round(2)
        for box in objects.tolist():
            kind = {"category_id": int(rng.integers(1, CATEGORIES + 1)), "iscrowd": int(rng.random() < 0.012)}
            area = 0.55 * box[2] * box[3]
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "bbox": box, "area": area, **kind})
        near = objects[rng.integers(len(objects), size=333)]
        shift, growth = rng.normal(0, 0.2, (2, len(near), 2))
        near = np.hstack([near[:, :2] + shift * near[:, 2:], near[:, 2:] * np.exp(growth)])
        boxes = np.vstack([near, sample_random_boxes(rng, 667)])
        order = np.argsort(rng.normal(size=1000) - (np.arange(1000) < len(near)))  # the near ones tend to rank higher
        scores = np.sort(rng.beta(0.5, 3, 1000))[::-1].round(SCORE_DECIMALS)
        proposals.append(Proposals(np.round(boxes[order] / CORNER_STEP) * CORNER_STEP, scores))
    categories = [{"id": index, "name": f"category {index}"} for index in range(1, CATEGORIES + 1)]
    content = {"info": {}, "images": records, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content), encoding="utf-8")
    return path, proposals


def _write_seen_as_crowds(labels: Path) -> Path:
    content, path = json.loads(labels.read_bytes()), labels.with_stem("seen-as-crowds")
    for annotation in content["annotations"]:
        annotation["iscrowd"] |= annotation["category_id"] <= SEEN
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def sample_random_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    """xywh, about two fifths small and a quarter large."""
    sizes = rng.lognormal(np.log(56), 1.1, (count, 1)) * rng.lognormal(0, 0.35, (count, 2))
    sizes = sizes.clip(2, (WIDTH, HEIGHT))
    return np.hstack([rng.random((count, 2)) * ((WIDTH, HEIGHT) - sizes), sizes])


def _convert_to_rows(proposals: list[Proposals]) -> np.ndarray:
    """What `loadRes` takes: image id, x, y, width, height, score, category id."""
    ids = np.repeat(np.arange(1, len(proposals) + 1), [len(image.scores) for image in proposals])
    boxes, scores = (np.concatenate(column) for column in zip(*proposals))
    return np.column_stack([ids, boxes, scores, np.ones(len(ids))])
