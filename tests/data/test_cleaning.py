import math

import numpy as np
import pytest

from rpn_cli.data import cleaning
from rpn_cli.data.load import load_labels
from rpn_cli.data.options import BOX_FORMATS
from rpn_cli.errors import RpnError
from rpn_cli.geometry.boxes import xyxy_to_xywh


def sample_xyxy(count):
    return np.sort(np.random.default_rng(0).uniform(0, (80, 60), (count, 2, 2)), axis=1).reshape(-1, 4)


def add_boxes(project, boxes):
    project.add_image("a.png")
    for box in boxes:
        project.add_box(list(box))


@pytest.mark.parametrize(
    ("bbox", "kind"),
    [
        ([10, 10, 5, 0], "box-without-area"),
        ([10, 10, -5, 5], "box-without-area"),
        ([10, 10, -5, -5], "box-without-area"),
        ([80, 10, 5, 5], "box-outside-image"),
        ([10, -5, 5, 5], "box-outside-image"),
        ([10, math.nan, 5, 5], "box-malformed"),
        ([10, 10, math.inf, 5], "box-malformed"),
        ([10, 10, 5, 5, 45], "box-malformed"),
        ([10, None, 5, 5], "box-malformed"),
        ("1234", "box-malformed"),
        (None, "box-malformed"),
    ],
)
def test_an_unusable_box_is_dropped_counted_and_named(project, bbox, kind):
    project.add_image("a.png")
    project.add_box(bbox, id=321)
    project.add_box([-3, -3, 20, 20])
    dataset, _ = project.load()
    assert (dataset.boxes.tolist(), dataset.dropped, dataset.offsets.tolist()) == ([[-3, -3, 20, 20]], 1, [0, 1])
    [finding] = dataset.findings
    assert finding.kind == kind
    assert "a.png (image 1), annotation 321" in finding.examples[0]


def test_a_box_of_an_unknown_image_is_dropped(project):
    project.add_image("a.png")
    project.add_box([1, 1, 5, 5], image_id=404)
    dataset, _ = project.load()
    assert (len(dataset.boxes), dataset.dropped) == (0, 1)
    assert "404" in dataset.findings[0].examples[0]


def convert_boxes(box_format, xyxy):
    starts, extents = xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]
    numbers = {"corners": xyxy, "centres": np.hstack([starts + extents / 2, extents])}
    numbers = numbers.get(box_format.removeprefix("normalised-"), np.hstack([starts, extents]))
    return numbers / (80, 60, 80, 60) if box_format.startswith("normalised") else numbers


@pytest.mark.parametrize("count", [12, 100])
@pytest.mark.parametrize("box_format", BOX_FORMATS[1:])
def test_another_convention_is_rejected_until_it_is_declared(project, box_format, count):
    add_boxes(project, convert_boxes(box_format, sample_xyxy(count)))
    with pytest.raises(RpnError, match=rf'`box_format="{box_format}"`.*a\.png'):
        project.load()
    dataset, _ = project.load(box_format=box_format)
    assert dataset.boxes == pytest.approx(xyxy_to_xywh(sample_xyxy(count)))
    assert dataset.areas == pytest.approx(dataset.boxes[:, 2] * dataset.boxes[:, 3])
    assert len(project.load(box_format="xywh")[0].boxes) == count


def test_small_objects_by_their_centres_are_rejected(project):
    project.declare_image("a.png", width=1000, height=1000)
    for x, y in np.random.default_rng(0).uniform(10, 990, (3000, 2)).tolist():
        project.add_box([x, y, 20, 20])
    with pytest.raises(RpnError, match='"centres"'):
        load_labels(project.write_annotations())


def test_polygons_show_a_convention_that_overruns_nothing(project):
    project.add_image("a.png")
    project.add_box([10, 10, 30, 25], segmentation=[[10, 10, 30, 10, 30, 25]])
    with pytest.raises(RpnError, match=r'contradict.*"corners"'):
        project.load()


def test_true_boxes_get_no_note(project):
    add_boxes(project, xyxy_to_xywh(sample_xyxy(100)))
    assert project.get_findings() == {}


def test_objects_truncated_by_every_edge_are_kept(project):
    add_boxes(project, [[x, y, 30, 30] for x, y in np.random.default_rng(0).uniform(-15, (65, 45), (200, 2)).tolist()])
    assert len(project.load()[0].boxes) == 200


def test_check_reports_repeats_and_boxes_far_from_their_polygons(project):
    project.add_image("a.png")
    for x in range(250):
        project.add_box([x / 10, 5, 20, 20], segmentation=[[x / 10, 5, x / 10 + 20, 5, x / 10, 25]])
    project.add_box([0, 5, 20, 20], category_id=2)
    project.add_box([40, 5, 20, 21], segmentation=[[5, 30, 25, 30, 25, 50]])
    findings = project.get_findings()
    assert {kind: finding.examples for kind, finding in findings.items()} == {
        "box-repeated": ("a.png (image 1), annotation 251",),
        "box-contradicts-polygon": ("a.png (image 1), annotation 252",),
    }


def test_normalised_boxes_are_rejected_even_without_images(project):
    project.declare_image("a.png")
    project.add_box([0.1, 0.2, 0.5, 0.5])
    with pytest.raises(RpnError, match=r"normalised.*a\.png"):
        load_labels(project.write_annotations())


def test_one_tiny_box_in_the_corner_is_not_rejected(project):
    add_boxes(project, [[0, 0, 1, 1], [5, 5, 20, 20]])
    assert project.get_findings() == {}


def test_repeated_and_zero_annotation_ids_lose_no_box(project):
    project.add_image("a.png")
    for item_id in (0, 1, 1, None, None):
        project.add_box([5, 5, 20, 20], id=item_id)
    dataset, _ = project.load()
    assert len(dataset.boxes) == 5
    assert {f.kind: f.total for f in dataset.findings} == {"repeated-annotation-id": 2, "annotation-id-zero": 1}


def test_too_many_boxes_on_one_image_are_rejected(project, monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_BOXES_PER_IMAGE", 3)
    add_boxes(project, [[5, 5, 20, 20]] * 3)
    project.load()
    project.add_box([5, 5, 20, 20])
    with pytest.raises(RpnError, match=r"limit of 3 boxes.*a\.png"):
        project.load()
