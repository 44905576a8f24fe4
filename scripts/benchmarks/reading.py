"""Time loading a large dataset that has one label file per image, against supervision."""

import io
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

FILE_COUNT, BOXES_PER_IMAGE = 100_000, 7  # about COCO's training set
WIDTH, HEIGHT = 64, 48  # only headers are read, so small images cost the same
RPN_PROGRAM = "from rpn_cli.data.load import load_dataset; count = len(load_dataset({directory!r})[0])"
PEER_PROGRAM = "from supervision import DetectionDataset as Data; count = len(Data.{call})"
PEER_CALLS = {
    "yolo": "from_yolo({directory!r} + '/images', {directory!r} + '/labels', {directory!r} + '/data.yaml')",
    "voc": "from_pascal_voc({directory!r} + '/images', {directory!r} + '/labels')",
}
REPORT = "; from benchmarks.timing import get_peak_megabytes; print(count, get_peak_megabytes())"


def time_label_loading(label_format: str, repeats: int, file_count: int = FILE_COUNT) -> dict[str, dict[str, float]]:
    """Seconds and peak memory, with the files in the system's cache."""
    programs = {"supervision": PEER_PROGRAM.format(call=PEER_CALLS[label_format])} if label_format in PEER_CALLS else {}
    metrics = {}
    with TemporaryDirectory() as directory:
        generate_dataset(Path(directory), label_format, file_count)
        for name, program in (programs | {"rpn": RPN_PROGRAM}).items():
            runs = [_measure_program(program.format(directory=directory), file_count) for _ in range(repeats)]
            seconds, megabytes = map(statistics.median, zip(*runs))
            metrics[name] = {"s": seconds, "MB": megabytes}
    return metrics


def _measure_program(program: str, file_count: int) -> tuple[float, float]:
    start = time.perf_counter()
    command = [sys.executable, "-c", program + REPORT]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True)
    count, megabytes = process.stdout.split()[-2:]
    if int(count) != file_count:
        raise RuntimeError(f"{count} of {file_count} images were read by: {program}")
    return time.perf_counter() - start, float(megabytes)


def generate_dataset(directory: Path, label_format: str, file_count: int) -> None:
    rng, jpeg_buffer = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(jpeg_buffer, "JPEG")
    suffix, format_labels = {
        "yolo": ("txt", _format_yolo),
        "voc": ("xml", _format_voc),
        "labelme": ("json", _format_labelme),
    }[label_format]
    for name in ("images", "labels"):
        (directory / name).mkdir()
    if label_format == "yolo":
        (directory / "data.yaml").write_text("train: images\nnames: [object]\n")
    for index, boxes in enumerate(rng.integers(2, HEIGHT // 2, (file_count, BOXES_PER_IMAGE, 4))):
        (directory / f"images/photo{index}.jpg").write_bytes(jpeg_buffer.getvalue())
        (directory / f"labels/photo{index}.{suffix}").write_text(format_labels(f"photo{index}.jpg", boxes.tolist()))


def _format_yolo(_name: str, boxes: list[list[int]]) -> str:
    rows = (((x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT) for x, y, w, h in boxes)
    return "".join("0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)


def _format_voc(name: str, boxes: list[list[int]]) -> str:
    objects = "".join(
        "<object><name>object</name><pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult><bndbox>"
        f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for x, y, w, h in boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
    return f"<annotation><filename>{name}</filename>{size}\n{objects}</annotation>"


def _format_labelme(name: str, boxes: list[list[int]]) -> str:
    shapes = [
        {"label": "object", "points": [[x, y], [x + w, y + h]], "group_id": None, "shape_type": "rectangle"}
        for x, y, w, h in boxes
    ]
    image = {"imagePath": f"../images/{name}", "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"shapes": shapes, **image})
