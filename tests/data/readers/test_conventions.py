"""YOLO and VOC labels whose numbers are not what the format says."""

import numpy as np
import pytest

from rpn_cli.errors import RpnError


def sample_boxes(seed, overhang=0):
    rng = np.random.default_rng(seed)
    wh = rng.uniform(8, 40, (150, 2))
    return np.hstack([rng.random((150, 2)) * ((80, 60) - wh + 2 * overhang) - overhang, wh])


@pytest.mark.parametrize("box_format", ["normalised", "normalised-corners"])
def test_yolo_rows_in_another_convention_are_rejected_until_it_is_declared(disk, box_format):
    boxes = sample_boxes(0)
    numbers = boxes + np.pad(boxes[:, :2], ((0, 0), (2, 0))) * box_format.endswith("corners")
    disk.write_image("a.jpg")
    disk.write_text("a.txt", "".join("0 {} {} {} {}\n".format(*row) for row in numbers / (80, 60, 80, 60)))
    with pytest.raises(RpnError, match=f'Pass `box_format="{box_format}"`'):
        disk.load()
    assert disk.load(box_format=box_format).boxes == pytest.approx(boxes)


@pytest.mark.parametrize("overhang", [0, 4])
@pytest.mark.parametrize("seed", range(3))
def test_valid_yolo_rows_may_overhang(disk, seed, overhang):
    disk.write_image("a.jpg")
    disk.write_yolo("a.txt", boxes := sample_boxes(seed, overhang))
    assert disk.load().boxes == pytest.approx(boxes)


def test_voc_sizes_under_the_xyxy_names_are_rejected_until_that_is_declared(disk):
    boxes = sample_boxes(0)
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", [(x, y, w - x, h - y) for x, y, w, h in boxes], first=0)
    with pytest.raises(RpnError, match='Pass `box_format="xywh"`'):
        disk.load()
    assert disk.load(box_format="xywh").boxes == pytest.approx(boxes)


@pytest.mark.parametrize("box_format", [None, "corners"])
def test_a_voc_box_may_be_drawn_backwards(disk, box_format):
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", [(30, 20, -30, 15)], first=0)
    assert disk.load(box_format=box_format).boxes.tolist() == [[0, 20, 30, 15]]


def test_cvats_rotation_in_voc_gives_the_bounding_box(disk):
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    disk.write_image("a.jpg")
    disk.write_voc("a.xml", [(0, 20, 30, 10)], extra=rotation, first=0)
    assert disk.load(box_format="corners").boxes.tolist() == [[10, 10, 10, 30]]
