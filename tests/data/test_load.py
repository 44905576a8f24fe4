import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest

from rpn_cli.data.load import load_dataset, load_labels
from rpn_cli.errors import RpnError


def test_a_directory_is_listed_in_order_without_hidden_files(project):
    for name in ("b.PNG", "a/z.jpg", "._b.png", ".cache/c.png", "__MACOSX/d.png"):
        project.save_image(name)
    for name in ("notes.txt", "camera.dng"):
        (project.directory / name).touch()
    dataset, files = load_dataset(project.directory)
    assert dataset.file_names.tolist() == ["a/z.jpg", "b.PNG"]
    assert ([dataset.get_image_id(0), dataset.get_image_id(1)], dataset.sizes.tolist()) == ([1, 2], [[80, 60]] * 2)
    assert (dataset.category_names, dataset.boxes.shape, len(files)) == (("object",), (0, 4), 2)
    assert [finding.examples for finding in dataset.findings] == [("camera.dng",)]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_linked_directories_are_entered_once(project):
    project.save_image("real/a.png")
    (project.directory / "set").mkdir()
    (project.directory / "set/link").symlink_to(project.directory / "real")
    (project.directory / "set/loop").symlink_to(project.directory / "set")
    assert load_dataset(project.directory / "set")[0].file_names.tolist() == ["link/a.png"]


def test_a_directory_without_images_is_rejected(project):
    with pytest.raises(RpnError, match="no readable images"):
        load_dataset(project.directory)


def test_limit_applies_before_any_file_is_touched(project):
    project.add_image("a.png")
    project.declare_image("absent.png")
    project.add_box([1, 1, 9, 9], image_id=2)
    project.add_box([2, 2, 9, 9])
    dataset, files = project.load(limit=1)
    assert (len(dataset), len(files), dataset.boxes.tolist(), dataset.dropped) == (1, 1, [[2, 2, 9, 9]], 0)
    with pytest.raises(RpnError, match="`limit`"):
        project.load(limit=0)


def test_categories_keep_their_boxes_and_all_images(project):
    project.add_image("a.png")
    project.add_image("b.png")
    project.add_box([1, 1, 9, 9])
    project.add_box([1, 1, 0, 9])
    project.add_box([2, 2, 9, 9], image_id=2, category_id=2)
    dataset, _ = project.load(categories=["dog"])
    assert (dataset.offsets.tolist(), dataset.boxes.tolist(), dataset.dropped) == ([0, 0, 1], [[2, 2, 9, 9]], 0)
    assert dataset.category_names[dataset.categories[0]] == "dog"


@pytest.mark.parametrize(("orientation", "size"), [(None, (80, 60)), (6, (80, 60)), (6, (60, 80))])
def test_another_scale_is_rejected_until_boxes_are_rescaled(project, orientation, size):
    project.save_image("a.png", orientation=orientation)
    project.declare_image("a.png", width=4 * size[0], height=4 * size[1])
    project.add_box([100, 100, 40, 80], area=1600)
    with pytest.raises(RpnError, match=r"`rescale_boxes=True`.*a\.png"):
        project.load()
    dataset, files = project.load(rescale_boxes=True)
    assert (dataset.boxes.tolist(), dataset.areas.tolist()) == ([[25, 25, 10, 20]], [100])
    assert tuple(dataset.sizes[0]) == files.read(0, None).shape[1::-1] == size
    assert np.array_equal(load_labels(project.path, rescale_boxes=True).boxes, dataset.boxes)


def test_a_scale_may_be_rounded_to_integer_pixels(project):
    project.add_image("a.png", project.build_image((80, 53)), width=6000, height=4000)
    assert project.load(rescale_boxes=True)[0].sizes.tolist() == [[80, 53]]


@pytest.mark.parametrize("size", [(60, 80), (80, 50)])
@pytest.mark.parametrize("rescale_boxes", [False, True])
def test_another_shape_is_always_rejected(project, size, rescale_boxes):
    project.add_image("a.png", project.build_image(size))
    with pytest.raises(RpnError, match=rf"another shape.*a\.png.* is {size[0]}x{size[1]}, declared as 80x60"):
        project.load(rescale_boxes=rescale_boxes)


def test_labels_need_no_images_and_are_the_same(project):
    path = project.add_image("a.png")
    project.add_box([70.1, 50.3, 30.7, 30.9])
    project.add_box([90, 5, 5, 5])
    dataset, _ = project.load()
    path.unlink()
    labels = load_labels(project.path)
    assert labels.boxes.tolist() == dataset.boxes.tolist() == [[70.1, 50.3, 30.7, 30.9]]
    assert labels.dropped == dataset.dropped == 1


def test_no_python_object_is_kept_for_an_image_or_a_box(project):
    project.add_image("a.png")
    project.add_box([1, 1, 9, 9])
    dataset, files = project.load()
    values = {field.name: getattr(subset, field.name) for subset in (dataset, files) for field in fields(subset)}
    others = {name for name, value in values.items() if not isinstance(value, np.ndarray) or value.dtype.hasobject}
    of_full_dataset = {
        "split_summaries",
        "declarations",
        "path",
        "dropped",
        "findings",
        "label_format",
        "split",
        "splits",
        "ids_replaced",
        "usually_upright",
    }
    assert others == of_full_dataset | {f"category_{field}" for field in ("ids", "names", "frequencies")}


def test_torch_is_not_imported():
    modules = ", ".join(f"rpn_cli.data.{name}" for name in ("check", "shapes", "coco_writer"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
