import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError
from rpn_cli.formats.reading import read_proposals
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import Proposals

ROW = "0 0.5 0.5 0.5 0.5\n"


def write_files(directory, stems, suffix=".txt"):
    directory.mkdir(parents=True, exist_ok=True)
    for stem in stems:
        path = directory / f"{stem}{suffix}"
        path.write_text(ROW) if suffix == ".txt" else Image.new("RGB", (64, 48)).save(path)
    return directory


@pytest.fixture(params=["{kind}/{split}", "{split}/{kind}"])
def root(request, tmp_path):
    """A YOLO dataset whose splits have the same file names."""
    for split in "train", "val":
        for kind, suffix in ("images", ".jpg"), ("labels", ".txt"):
            write_files(tmp_path / "data" / request.param.format(kind=kind, split=split), "abc", suffix)
    return tmp_path / "data"


def export_yolo(root, output_directory, **options):
    dataset, files = load_dataset(root, **options)
    paths = [files.get_path(index) for index in range(len(files))]
    write_proposals(output_directory, "yolo", dataset, paths, [Proposals(np.ones((1, 4)), np.ones(1))] * len(paths))
    return output_directory


def match_val_images(root, directory, **options):
    return [index for index, _ in read_proposals(directory, load_dataset(root, split="val")[0], **options)]


def test_the_manifest_determines_the_split(root, tmp_path):
    with pytest.raises(RpnError, match=r"None of the 3 images.*train"):
        match_val_images(root, export_yolo(root, tmp_path / "val", split="train"))
    assert match_val_images(root, export_yolo(root, tmp_path / "train", split="val")) == [0, 1, 2]


def test_the_manifest_of_a_parent_directory_applies(root, tmp_path):
    output_directory = export_yolo(root, tmp_path / "all")
    directories = {path.relative_to(output_directory).parts[0]: path.parent for path in output_directory.rglob("a.txt")}
    with pytest.raises(RpnError, match="None of the 3 images"):
        match_val_images(root, directories["train"])
    assert match_val_images(root, directories["val"]) == match_val_images(root, output_directory) == [0, 1, 2]


def test_edited_and_unlisted_files_match_beside_listed_ones(root, tmp_path):
    output_directory = export_yolo(root, tmp_path / "out", split="val", limit=2)
    assert match_val_images(root, write_files(output_directory, "bc")) == [0, 1, 2]


@pytest.mark.parametrize("name", ["train", "train/labels", "predictions_train"])
def test_a_directory_named_after_another_split_is_rejected(root, tmp_path, name):
    with pytest.raises(RpnError, match="proposal_ids"):
        match_val_images(root, write_files(tmp_path / name, "abc"))
    assert match_val_images(root, tmp_path / name, proposal_ids="stems") == [0, 1, 2]


@pytest.mark.parametrize("name", ["val", "train/val", "train/predictions", "runs/detect/train/labels"])
def test_other_directory_names_are_accepted(root, tmp_path, name):
    assert match_val_images(root, write_files(tmp_path / name, "abc")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("stems", "expected_stems"),
    [
        (["0001", "0002", "cat.v1", "a b"], {"0001", "0002", "cat.v1", "a b"}),
        (["000", "10", "x"], {"000", "10", "x"}),
        (["01", "001", "02", "x"], {"02", "x"}),  # the id 1 is ambiguous
    ],
)
def test_integer_ids_match_unique_zero_padded_stems(tmp_path, stems, expected_stems):
    write_files(tmp_path / "data/images", stems, ".jpg")
    write_files(tmp_path / "data/labels", stems)
    ids = {int(stem) if stem.isdecimal() else stem for stem in stems}
    rows = [{"image_id": image_id, "bbox": [16, 12, 32, 24], "score": 0.9} for image_id in ids]
    (tmp_path / "predictions.json").write_text(json.dumps(rows))
    dataset, _ = load_dataset(tmp_path / "data")
    matches = read_proposals(tmp_path / "predictions.json", dataset)
    assert {Path(dataset.file_names[index]).stem for index, _ in matches} == expected_stems
