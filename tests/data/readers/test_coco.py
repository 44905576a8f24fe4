import gc
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask

from rpn_cli.data.fields import get_bounding_box
from rpn_cli.data.load import load_labels
from rpn_cli.errors import RpnError

BOX = [10, 20, 30, 15]
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_nan_in_an_unused_field(project, encoding):
    project.declare_image("château 猫.jpg")
    project.add_box(BOX, confidence=math.nan)
    dataset = load_labels(project.write_annotations(encoding))
    assert dataset.file_names.tolist() == ["château 猫.jpg"]
    assert dataset.boxes.tolist() == [BOX]


def test_only_image_id_and_bbox_are_needed(project):
    project.save_image("a.png")
    document = {"images": [{"id": 4, "file_name": "a.png"}], "annotations": [{"image_id": 4, "bbox": BOX}]}
    project.path.write_text(json.dumps(document))
    dataset = load_labels(project.path)
    assert (dataset.sizes.tolist(), dataset.areas.tolist(), dataset.crowd.tolist()) == ([[80, 60]], [450], [False])
    assert (dataset.category_ids, dataset.category_names, dataset.findings) == ((1,), ("object",), ())


def test_boxes_are_grouped_by_image_in_the_files_order(project):
    for image_id in (9, 3, 5):
        project.declare_image(f"{image_id}.jpg", id=image_id)
    for x in range(40):
        project.add_box([x, 0, 5, 5], image_id=(5, 9)[x % 2], area=x)
    dataset = load_labels(project.write_annotations())
    assert dataset.offsets.tolist() == [0, 20, 20, 40]
    assert dataset.boxes[:, 0].tolist() == dataset.areas.tolist() == [*range(1, 40, 2), *range(0, 40, 2)]


@pytest.mark.parametrize(
    ("declared", "cited", "expected"),
    [(0, 0, 0), (7, "7", 7), ("7", 7, "7"), (7.0, 7, 7), (7, 7.0, 7), ("007", "007", "007"), (2**70, 2**70, 2**70)],
)
def test_ids_match_as_text_and_keep_their_type(project, declared, cited, expected):
    project.declare_image("a.jpg", id=declared)
    project.add_box(BOX, image_id=cited)
    dataset = load_labels(project.write_annotations())
    assert (repr(dataset.get_image_id(0)), len(dataset.boxes)) == (repr(expected), 1)


def test_quoted_numbers_and_spellings_of_iscrowd(project):
    project.declare_image("a.jpg", width="80", height=60.0)
    for flag in (0, "0", "false", False, None, 0.0, 1, "1", "True", True, 1.0, "perhaps"):
        project.add_box(["10", "20.0", "3e1", 15], iscrowd=flag, area="99")
    dataset = load_labels(project.write_annotations())
    assert dataset.crowd.tolist() == [False] * 6 + [True] * 5
    assert (dataset.boxes.tolist(), dataset.areas.tolist(), dataset.dropped) == ([BOX] * 11, [99] * 11, 1)


@pytest.mark.parametrize("area", [None, "big", -1, math.nan, math.inf])
def test_an_unusable_area_is_the_boxes(project, area):
    project.declare_image("a.jpg")
    project.add_box(BOX, area=area)
    assert load_labels(project.write_annotations()).areas.tolist() == [450]


def test_a_box_comes_from_the_outline_only_where_there_is_none(project):
    pixels = np.zeros((60, 80), np.uint8, order="F")
    pixels[20:35, 10:40] = 1
    runs = np.diff([0, *np.flatnonzero(np.diff(pixels.ravel("F"))) + 1, pixels.size]).tolist()
    project.declare_image("a.jpg")
    project.add_box(None, segmentation=[[10, 20, 15, 20, 15, 25], [30, 30, 40, 30, 40, 35]])
    project.add_box([], segmentation=[10.0, 20, 40, 20.5, 40, 35])
    project.add_box(None, segmentation={"size": [60.0, 80.0], "counts": runs})
    project.add_box(None, segmentation={"size": [60, 80], "counts": mask.encode(pixels)["counts"].decode()})
    project.add_box(BOX, segmentation=[[0, 0, 5, 0, 5, 5]])
    assert load_labels(project.write_annotations()).boxes.tolist() == [BOX] * 5


@pytest.mark.parametrize(
    "outline",
    [
        *("text", 5, [[]], [[1, 2, 3]], [{"x": 1}], {"counts": "1"}),
        *({"size": [0, 0], "counts": "12"}, {"size": [4, 4], "counts": [3, 99]}, {"size": [4, 4], "counts": "1o"}),
    ],
)
def test_a_broken_outline_gives_no_box(outline):
    assert get_bounding_box(outline) is None


def test_unlisted_and_absent_categories_get_new_ids(project):
    project.categories = [{"id": 10, "name": "ten"}, {"id": 1, "name": "one"}]
    project.declare_image("a.jpg")
    for category in ("10", 1.0, 7, None, "x"):
        project.add_box(BOX, category_id=category)
    dataset = load_labels(project.write_annotations())
    assert dataset.category_ids == (1, 2, 7, 10, "x")
    assert [dataset.category_names[index] for index in dataset.categories] == ["ten", "one", "7", "object", "x"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{"images": [{"id"', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"images": "\xe9"}', "Save it as UTF-8"),
        (b'[{"image_id": 1}]', "holds a list"),
        (b"3", "not a COCO"),
        (b'{"shapes": []}', "lists no images"),
        (b'{"images": {"1": {}}}', "must be a list"),
        (b'{"images": [{"id": 1}], "annotations": [null]}', r"annotations\[0\] must be an object"),
        (b'{"images": [{"file_name": "a.jpg"}]}', r"a\.jpg.*no usable id"),
        (b'{"images": [{"id": 55}, {"id": "55"}]}', "share the image id '55'"),
    ],
)
def test_a_file_that_cannot_be_understood_is_named(project, content, reason):
    project.path.write_bytes(content)
    with pytest.raises(RpnError, match=rf"labels\.json.*{reason}"):
        load_labels(project.path)
    assert gc.isenabled()


def test_an_absent_file_is_named(project):
    with pytest.raises(RpnError, match=r"Cannot read .*labels\.json"):
        load_labels(project.path)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("01.-ex/\\\n\0", max_size=4)
values = scalars | st.lists(scalars | st.lists(scalars, max_size=6), max_size=5)


def sample_records(**plausible):
    return st.fixed_dictionaries({}, optional={key: st.just(value) | values for key, value in plausible.items()})


@quick
@given(
    image=sample_records(id=1, file_name="a.jpg", width=80, height=60),
    changes=st.lists(
        sample_records(id=1, image_id=1, bbox=BOX, area=5, iscrowd=0, category_id=1, segmentation=[]), max_size=3
    ),
    category=sample_records(id=1, name="cat"),
)
def test_any_values_give_valid_arrays_or_one_line(tmp_path_factory, image, changes, category):
    path = tmp_path_factory.mktemp("fuzz") / "labels.json"
    images = [{"id": 1, "width": 80, "height": 60} | image]
    annotations = [{"image_id": 1, "bbox": BOX} | change for change in changes]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": [category]}))
    try:
        dataset = load_labels(path)
    except RpnError as error:
        assert "\n" not in str(error)
        return
    assert len(dataset.boxes) + dataset.dropped == len(annotations)
    assert np.isfinite(dataset.boxes).all() and np.isfinite(dataset.areas).all()
    assert (dataset.boxes[:, 2:] > 0).all() and (dataset.categories < len(dataset.category_ids)).all()
