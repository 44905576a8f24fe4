import base64
import json

import numpy as np
import pytest

from rpn_cli.data.check import check_dataset
from rpn_cli.data.load import load_dataset, load_images, load_labels
from rpn_cli.errors import RpnError

BOX = [10, 20, 30, 15]


def test_difficult_is_ignored_and_parts_are_no_objects(disk):
    disk.write_files(["a.jpg b.jpg"])
    subset = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    disk.write_voc("a.xml", extra=f"<difficult>Unspecified</difficult>{subset}")
    disk.write_voc("b.xml", extra="<difficult> 1 </difficult>")
    dataset = disk.load()
    assert (dataset.boxes.tolist(), dataset.crowd.tolist()) == ([BOX, BOX], [False, True])


def test_a_zero_in_any_split_shows_that_the_set_counts_from_zero(disk):
    disk.write_files(["train/a.jpg val/b.jpg"])
    disk.write_voc("train/a.xml", [(0, 5, 9, 9)], first=0)
    disk.write_voc("val/b.xml", first=0)
    assert disk.load(split="val").boxes.tolist() == [BOX]
    assert disk.load("val", box_format="corners").boxes.tolist() == [BOX]


@pytest.mark.parametrize("size", [None, (0, 0), (60, 80), (640, 480), (500, 333), (20, 15)])
def test_a_stale_size_gives_way_to_the_image(disk, size):
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", size=size)
    for dataset in (disk.load(), load_labels(disk.directory)):
        assert (dataset.sizes.tolist(), dataset.boxes.tolist()) == ([[80, 60]], [BOX])


@pytest.mark.parametrize("scale", [0.25, 2])
def test_an_image_resized_after_labelling_is_not_taken_for_a_stale_size(disk, scale):
    disk.write_image("a.jpg", (int(80 * scale), int(60 * scale)))
    disk.write_voc("a.xml")
    with pytest.raises(RpnError, match=r"rescale.boxes"):
        disk.load()
    assert disk.load(rescale_boxes=True).boxes.tolist() == [[value * scale for value in BOX]]


def test_labels_are_scored_without_their_images(disk):
    disk.write_files(["Annotations/007.xml"])
    dataset = load_labels(disk.directory)
    assert (dataset.get_image_id(0), dataset.boxes.tolist()) == ("007", [BOX])


def test_the_declared_name_only_breaks_ties(disk):
    disk.write_files(["images/a.jpg images/b.jpg images/c.jpg images/c.png"])
    for name, declared in (("a", "b.jpg"), ("label_7", "D:\\x\\b.jpg"), ("c", "c.png")):
        disk.write_voc(f"xml/{name}.xml", filename=declared)
    assert disk.list_images() == ["images/a.jpg", "images/c.png", "images/b.jpg"]


@pytest.mark.parametrize("suffix", ["xml", "json"])
@pytest.mark.parametrize("other", ["masks", "small"])
def test_a_missing_image_is_rejected_whatever_fractions_its_name(disk, suffix, other):
    disk.write_files([f"labels/{n}.{suffix} {other}/{n}.png" for n in "abc"] + ["images/a.jpg images/c.jpg"])
    with pytest.raises(RpnError, match=r"no file.*skip_missing.*b\.jpg"):
        disk.load()
    assert disk.list_images(skip_missing=True) == ["images/a.jpg", "images/c.jpg"]


def test_two_directories_that_fit_alike_are_rejected(disk):
    disk.write_files(["labels/a.xml left/a.jpg right/a.jpg"])
    with pytest.raises(RpnError, match=r"Cannot tell.*left.*right"):
        disk.load()
    assert disk.list_images(images=disk.directory / "left") == ["left/a.jpg"]


def test_images_that_nobody_labelled_are_exported_but_are_no_background(disk):
    disk.write_files(["a.jpg b.jpg b.xml"])
    assert disk.load().image_ids.tolist() == ["b"]
    assert sorted(load_images(disk.directory)[0].image_ids.tolist()) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("b.xml", "<annotation><object>", r"b\.xml.*line 1"),
        ("b.xml", "", r"b\.xml"),
        ("b.xml", "<annotation><object><bndbox><xmin>1,5</xmin></bndbox></object></annotation>", r"b\.xml, object 1"),
        ("b.json", '{"shapes": [', r"b\.json.*line 1"),
        ("b.json", '{"shapes": [{"points": [1]}]}', r"b\.json, shape 1"),
    ],
)
def test_a_corrupt_file_is_named(disk, name, content, reason):
    disk.write_files([f"a.jpg b.jpg a{name[1:]}", {name: content}])
    with pytest.raises(RpnError, match=reason):
        disk.load()


def test_labelme_shapes(disk):
    shapes = [
        {"label": "old", "points": [[10, 20], [40, 25], [15, 35]]},
        {"label": "ball", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "cut", "shape_type": "polygon", "group_id": 0, "points": [[10, 20], [15, 20], [15, 25]]},
        {"label": "dot", "shape_type": "point", "points": [[1, 1]]},
        {"label": "cut", "shape_type": "rectangle", "group_id": 0, "points": [[40, 35], [30, 30]]},
        {"label": "paint", "shape_type": "mask", "group_id": 0, "points": [[10, 20], [39, 34]]},
    ]
    disk.write_image("photos/x.jpg")
    disk.write_labelme("json/a.json", [], image="..\\photos\\x.jpg", shapes=shapes)
    for dataset in (disk.load(), disk.load("json/a.json")):
        assert dataset.boxes == pytest.approx(np.array([BOX, [15, 15, 10, 10], BOX, BOX]))
        assert [dataset.category_names[index] for index in dataset.categories] == ["old", "ball", "cut", "paint"]


@pytest.mark.parametrize("name", ["", "a.json"])
def test_a_labelme_file_that_holds_its_image_needs_no_other(disk, name):
    image_name = disk.write_image("a.png")
    outline = {"label": "images", "points": [[10, 20], [40, 35]] * 400}
    document = {
        "shapes": [outline],
        "imagePath": "a.png",
        "imageData": base64.encodebytes(image_name.read_bytes()).decode(),
    }
    document["imageData"] += "\n" * 5000  # as long as a real one, so that "imagePath" is at neither end
    disk.write_text("a.json", json.dumps(document))
    assert disk.list_images(name) == ["a.png"]
    image_name.unlink()
    dataset, files = load_dataset(disk.directory / name)
    assert (dataset.file_names.tolist(), dataset.boxes.tolist()) == (["a.png"], [BOX])
    assert np.array_equal(files.read(0, None), np.ones((60, 80, 3)))


def test_fractions_show_that_a_set_counts_from_zero(disk):
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", [(10.25, 20.5, 30, 15)], first=0)
    assert disk.load().boxes.tolist() == [[10.25, 20.5, 30, 15]]
    disk.write_voc("a.xml", [BOX, (10, 20.5, 30, 15)])  # the original has a few
    assert disk.load().boxes.tolist() == [BOX, [10, 20.5, 30, 15]]


@pytest.mark.parametrize(("left", "kinds"), [(10, ["voc-counted-from-1"]), (0, [])])
def test_check_says_when_counting_from_one_is_a_guess(disk, left, kinds):
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", [(left, 20, 30, 15)])
    assert [finding.kind for finding in check_dataset(disk.directory).findings] == kinds
