import numpy as np
import pytest

from rpn_cli.data.load import load_labels
from rpn_cli.errors import RpnError

BOX = [10, 20, 30, 15]
WH = np.random.default_rng(0).uniform(10, 200, (50, 2))


def load_labels_only(project, **options):
    if not project.images:
        project.declare_image("a.jpg", width=400, height=400)
    return load_labels(project.write_annotations(), **options)


@pytest.mark.parametrize("degrees", [0, 30, 90, 135.5, -20, 360])
def test_a_rotated_box_becomes_the_bounding_box_of_its_corners(project, degrees):
    project.add_box([100, 100, 60, 20], attributes={"rotation": degrees}, area=1200)
    xyxy = (np.array([-30 - 10j, 30 - 10j, 30 + 10j, -30 + 10j]) * np.exp(1j * np.radians(degrees))) + 130 + 110j
    bounding_box = [xyxy.real.min(), xyxy.imag.min(), np.ptp(xyxy.real), np.ptp(xyxy.imag)]
    project.add_box(bounding_box, rotation=degrees, segmentation=[np.c_[xyxy.real, xyxy.imag].ravel().tolist()])
    assert load_labels_only(project).boxes == pytest.approx(np.array([bounding_box, bounding_box]))


def test_an_ignored_object_is_a_crowd(project):
    for flag in (1, True, "1", 0, None):
        project.add_box(BOX, ignore=flag, iscrowd=0)
    assert load_labels_only(project, crowds="objects").crowd.tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    "bbox",
    [
        {"x": 10, "y": 20, "width": 30, "height": 15},
        {"h": 15, "w": "30", "top": 20, "left": 10.0},
        {"x_min": 10, "y_min": 20, "x_max": 40, "y_max": 35},
        {"x1": 10, "y1": 20, "x2": 40, "y2": 35},
        {"x0": 10, "y0": 20, "x1": 40, "y1": 35},
        {"cx": 25, "cy": 27.5, "w": 30, "h": 15},
    ],
)
def test_a_bbox_as_an_object(project, bbox):
    project.add_box(bbox)
    assert load_labels_only(project).boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    "area", [lambda a: 0, lambda a: 1, lambda a: 5000, lambda a: a / 400**2, lambda a: a / 4, lambda a: a * 4, np.sqrt]
)
def test_a_false_area_is_replaced(project, area):
    for width, height in WH.tolist():
        project.add_box([5, 5, width, height], area=area(width * height))
    assert load_labels_only(project).areas == pytest.approx(WH.prod(axis=1))


@pytest.mark.parametrize("outlined", [False, True])
def test_the_areas_of_masks_stay(project, outlined):
    """A wire fills a fiftieth of its box, and its polygon shows that."""
    areas = WH.prod(axis=1) * (0.02 if outlined else np.linspace(0.02, 1, len(WH)))
    for (w, h), area in zip(WH.tolist(), areas):
        project.add_box([0, 0, w, h], area=area, segmentation=[[0, 0, w, h, 0.96 * w, h]] * outlined)
    assert load_labels_only(project).areas.tolist() == areas.tolist()


@pytest.mark.parametrize(("crowds", "fields"), [(9, {}), (3, {"attributes": {}, "segmentation": {"counts": []}})])
def test_masks_marked_as_crowds_are_rejected_until_their_meaning_is_declared(project, crowds, fields):
    for item_id in range(10):
        project.add_box(BOX, iscrowd=int(item_id < crowds), **fields)
    with pytest.raises(RpnError, match='`crowds="objects"`'):
        load_labels_only(project)
    assert [load_labels_only(project, crowds=convention).crowd.sum() for convention in ("objects", "regions")] == [
        0,
        crowds,
    ]


def test_a_small_file_keeps_its_crowds_and_its_thin_object(project):
    for crowd in (1, 1, 1, 0, 0):
        project.add_box([0, 0, 100, 100], iscrowd=crowd, area=900)
    assert (load_labels_only(project).crowd.sum(), load_labels_only(project).areas.tolist()) == (3, [900] * 5)
