"""Check that the real Detectron2 and MMDetection load our proposal files, and find the same pixels under each box.

micromamba create -y -p envs/detectron2 -c conda-forge python=3.12 'detectron2=0.6=cpu*'
micromamba create -y -p envs/mmdet -c conda-forge python=3.11 'mmcv=2.2.0=cpu*' mmdet=3.3.0
python scripts/check_frameworks.py --detectron2 envs/detectron2/bin/python --mmdet envs/mmdet/bin/python
"""

import argparse
import json
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from rpn_cli.data.load import load_dataset
from rpn_cli.data.shapes import draw_shapes

LOADERS = {name: Path(__file__).parent / "frameworks" / f"load_in_{name}.py" for name in ("detectron2", "mmdet")}
TINY_MODEL = "--backbone resnet18 --weights none --size 64 --batch-size 2 --workers 0 --steps 1"
SIZE = 160, 128
MAX_COLOUR_DIFFERENCE = 1.5  # of 255, between two JPEG decoders

# Each image's file name, its EXIF orientation, and whether its declared size is the size after EXIF transpose.
IMAGES = [
    ("default.jpg", 1, True),
    ("./dotted.jpg", 1, True),
    ("nested/directory/deep.jpg", 1, True),
    ("linked-file.jpg", 1, True),
    ("café 写真.jpg", 1, True),
    *((f"transposed-{orientation}.jpg", orientation, True) for orientation in range(2, 9)),
    *((f"as-stored-{orientation}.jpg", orientation, False) for orientation in range(5, 9)),
]


def create_dataset(directory: Path) -> tuple[Path, Path]:
    """The annotation file, and the image directory, which is a symlink with another name. Ids are not in order."""
    labels = draw_shapes(directory, "drawn", len(IMAGES), seed=0, size=SIZE)
    content, real, linked = json.loads(labels.read_text()), directory / "on-the-big-disk", directory / "val"
    for record, (name, orientation, is_transposed) in zip(content["images"], IMAGES):
        exif = Image.Exif()
        exif[Tag.Orientation] = orientation
        (real / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(directory / "drawn" / record["file_name"]).save(real / name, exif=exif, quality=95)
        width, height = SIZE[::-1] if is_transposed and orientation >= 5 else SIZE
        record.update(file_name=name, width=width, height=height)
    (real / "linked-file.jpg").symlink_to((real / "linked-file.jpg").rename(directory / "elsewhere.jpg"))
    linked.symlink_to(real)
    content["images"].reverse()
    content["annotations"] = [record for record in content["annotations"] if record["image_id"] <= 3]
    labels.write_text(json.dumps(content))
    return labels, linked


def run_command(*command: object) -> None:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stderr}")


def run_rpn(*arguments: object) -> None:
    run_command(sys.executable, "-m", "rpn_cli", *arguments)


def compute_mean_colours(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """[N, 3]: the mean of the pixels that each box touches, which is invariant to EXIF transpose."""
    starts, ends = np.floor(boxes[:, :2]).astype(int), np.ceil(boxes[:, 2:]).astype(int)
    return np.array([pixels[y1:y2, x1:x2].mean(axis=(0, 1)) for (x1, y1), (x2, y2) in zip(starts, ends)])


def find_mismatches(
    labels: Path, images: Path, reference_path: Path, loaded: dict[str, list[list[float]]]
) -> list[str]:
    dataset, files = load_dataset(labels, images)
    arrays, mismatches = np.load(reference_path), []
    boxes, scores = (np.split(arrays[name], arrays["offsets"][1:-1]) for name in ("boxes", "scores"))
    for index, image_id in enumerate(dataset.image_ids.tolist()):
        loaded_pixels, loaded_boxes, loaded_scores = map(np.array, loaded[image_id])
        if not np.array_equal(loaded_scores, scores[index]):
            mismatches.append(f"{dataset.describe_image(index)} has other scores")
            continue
        differences = np.abs(
            compute_mean_colours(loaded_pixels, loaded_boxes)[:, None]
            - compute_mean_colours(files.read(index, None), boxes[index])
        )
        same_score = loaded_scores[:, None] == scores[index]  # Detectron2 reverses ties
        if not (same_score & (differences.max(axis=2) <= MAX_COLOUR_DIFFERENCE)).any(axis=1).all():
            mismatches.append(f"{dataset.describe_image(index)} has other pixels under its boxes")
    return mismatches


def parse_framework_pythons(usage: str) -> dict[str, str]:
    """Parse the interpreter path of each framework from the command line."""
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in LOADERS:
        parser.add_argument(f"--{name}", metavar="PYTHON", help=f"a Python that has {name}")
    pythons = {name: python for name, python in vars(parser.parse_args()).items() if python}
    if not pythons:
        parser.error("give at least one framework")
    return pythons


def main() -> None:
    pythons, failed = parse_framework_pythons(__doc__), False
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        labels, images = create_dataset(directory)
        run_rpn("train", labels, "--images", images, *TINY_MODEL.split(), "--out", directory / "run")
        export = "export-proposals", labels, "--images", images, "--model", directory / "run", "--top-k", 50
        run_rpn(*export, "--out", directory / "reference.npz")
        for name, python in pythons.items():
            run_rpn(*export, "--format", name, "--out", directory / f"{name}.pkl")
            run_command(python, LOADERS[name], labels, images, directory / f"{name}.pkl", directory / "loaded.pkl")
            loaded, adds_labels = pickle.loads((directory / "loaded.pkl").read_bytes())
            mismatches = find_mismatches(labels, images, directory / "reference.npz", loaded)
            mismatches += [] if adds_labels else ["it no longer adds the labelled boxes itself"]
            print(f"{name}: {'; '.join(mismatches) or f'all {len(loaded)} images agree'}")
            failed |= bool(mismatches)
    sys.exit(failed)


if __name__ == "__main__":
    main()
