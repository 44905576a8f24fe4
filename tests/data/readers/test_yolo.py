import numpy as np
import pytest
from PIL import Image

from rpn_cli.data.load import load_images
from rpn_cli.data.readers import yolo
from rpn_cli.errors import RpnError

ROW = "0 0.5 0.5 0.25 0.5\n"
BOX = [30, 15, 20, 30]


def load_rows(disk, rows, config="names: [cat]", **options):
    disk.write_files(["images/a.jpg", {"labels/a.txt": rows, "data.yaml": f"train: images\n{config}"}])
    return disk.load("data.yaml", **options)


@pytest.mark.parametrize(
    "rows",
    [
        "\ufeff\r\n0 0.5 0.5 0.25 0.5\r\n\r\n",
        "0.0\t.5  5e-1 0.25 0.5 ",
        "0 0.375 0.25 0.625 0.25 0.5 0.75",
        "0 0.5 0.25 0.625 0.5 0.5 0.75 0.375 0.5",
    ],
)
def test_rows_and_polygons(disk, rows):
    assert load_rows(disk, rows).boxes.tolist() == [BOX]


def test_keypoints_are_not_a_polygon(disk):
    assert load_rows(disk, "0 0.5 0.5 0.25 0.5 0 0 1 1", "nc: 1\nkpt_shape: [2, 2]").boxes.tolist() == [BOX]


def test_rows_are_fractions_of_the_exif_transposed_image(disk):
    exif = Image.Exif()
    exif[274] = 6
    disk.write_image("a.jpg", (60, 80), exif=exif)
    disk.write_text("a.txt", ROW)
    assert disk.load().boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    "row",
    ["0 0.5 0.5 0.2", "0 0.5 0.5 0.2 0.2 0.9", "0 40 30 20 30", "cat .5 .5 .2 .2", "0.5 .5 .5 .2 .2", "0,0.5,0.5,1,1"],
)
def test_a_bad_row_is_named_by_file_and_line(disk, row):
    with pytest.raises(RpnError, match=r"a\.txt, line 3"):
        load_rows(disk, f"{ROW}\n{row}")
    assert len(load_images(disk.directory)[0]) == 1
    mostly_valid = load_rows(disk, ROW * 40 + row)
    assert (len(mostly_valid.boxes), mostly_valid.dropped) == (40, 1) and "a.txt, line 41" in mostly_valid.findings[
        0
    ].examples[0]


def test_rows_in_pixels_are_read_once_that_is_declared(disk):
    assert load_rows(disk, "0 30 15 50 45", box_format="corners").boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ("names: [no, 007]", ("no", "007")),
        ("names: {'1': b, 0: a}", ("a", "b")),
        ("nc: 2", ("class_0", "class_1")),
        ("names: [a]", ("a", "class_1")),
    ],
)
def test_class_names(disk, config, names):
    result = load_rows(disk, "1 .5 .5 .2 .2", config)
    assert (result.category_ids, result.category_names, result.categories.tolist()) == ((0, 1), names, [1])


def test_images_without_rows_are_background_and_labels_without_images_are_errors(disk):
    disk.write_files(["images/b.jpg images/c.jpg labels/gone.txt", {"labels/c.txt": "", "labels/classes.txt": "cat"}])
    with pytest.raises(RpnError, match=r"skip_missing.*gone\.txt"):
        load_rows(disk, ROW)
    for name in ("data.yaml", "labels"):
        loaded = disk.load(name, skip_missing=True)
        examples = {finding.kind: finding.examples for finding in loaded.findings}
        assert loaded.offsets.tolist() == [0, 1, 1, 1] and examples["unlabelled-as-background"] == ("images/b.jpg",)
        assert examples["label-without-image"] == (f"{disk.directory.as_posix()}/labels/gone.txt",)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("train: gone/train\ndownload: open('ran', 'w')", "gone/train as its train split"),
        ("train: [", "not valid YAML"),
        ("- 1", "not a YOLO"),
        ("epochs: 3", "not a YOLO"),
        ("train: images\nnc: many", "integers"),
        ("train: list.txt", r"no file.*gone\.jpg"),
    ],
)
def test_a_config_that_cannot_be_followed_is_rejected(disk, config, reason, monkeypatch):
    disk.write_files(["images/a.jpg labels/a.txt", {"data.yaml": config, "list.txt": "images/a.jpg\nimages/gone.jpg"}])
    monkeypatch.chdir(disk.directory)
    with pytest.raises(RpnError, match=reason):
        disk.load("data.yaml")
    assert not (disk.directory / "ran").exists()


def test_a_missing_split_does_not_become_another(disk):
    load_rows(disk, ROW, "val: /old/valid/images\nnames: [cat]", split="train")
    with pytest.raises(RpnError, match="/old/valid/images as its val split"):
        disk.load("data.yaml", split="val")


def test_a_copied_dataset_reads_the_copied_images(disk):
    disk.write_files([f"{copy}/train/images/a.jpg {copy}/train/labels/a.txt" for copy in ("old", "new")])
    disk.write_text("new/data.yaml", f"train: {disk.directory}/old/train/images\nnames: [cat]")
    assert disk.list_images("new") == ["new/train/images/a.jpg"]


@pytest.mark.parametrize("seed", range(30))
def test_keypoints_without_their_shape_are_told_from_polygons(seed):
    rng, count = np.random.default_rng(seed), (4, 5, 17)[seed % 3]
    wh = rng.uniform(0.03, (0.2, 0.7)[seed % 2], (20, 1, 2))
    centres = rng.uniform(wh / 2, 1 - wh / 2)
    keypoints = centres + wh * rng.uniform(-0.5, 0.5, (20, count, 2))
    assert yolo.are_keypoints(np.hstack([centres, wh, keypoints]).reshape(20, -1).tolist())
    angles = rng.uniform(0, 7, (20, 1)) + np.linspace(0, 2 * np.pi, count + 2, endpoint=False)
    outlines = centres + wh / 2 * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    assert not yolo.are_keypoints(outlines.reshape(20, -1).tolist())


def test_such_rows_are_rejected_with_the_shape_to_give(disk):
    with pytest.raises(RpnError, match=r"kpt_shape: \[3, 2\]"):
        load_rows(disk, "0 0.7 0.6 0.2 0.4 0.62 0.45 0.78 0.7 0 0\n" * 3)
