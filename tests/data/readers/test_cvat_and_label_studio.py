import json

import numpy as np
import pytest

from rpn_cli.data.load import load_images, load_labels
from rpn_cli.errors import RpnError

BOX = [10, 20, 30, 15]


def get_bounding_box(points):
    return [points.real.min(), points.imag.min(), np.ptp(points.real), np.ptp(points.imag)]


def sample_ellipse(centre, radius_x, radius_y, degrees):
    angles = np.linspace(0, 2 * np.pi, 10_000)
    return centre + (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * np.radians(degrees))


def test_cvat_shapes(disk):
    shapes = """
        <box label="a" xtl="10.00" ytl="20.00" xbr="40.00" ybr="35.00"><attribute name="ignore">true</attribute></box>
        <box label="b" xtl="20" ytl="20" xbr="50" ybr="30" rotation="30.00"/>
        <polygon label="c" points="10.0,20.0;40.0,25.0;15.0,35.0"/>
        <ellipse label="d" cx="40" cy="30" rx="20" ry="5" rotation="50"/>
        <mask label="e" rle="0, 450" left="10" top="20" width="30" height="15"/>
        <polyline label="f" points="1,1;9,9"/><tag label="night"/>"""
    disk.write_image("images/a.jpg")
    image = f'<image id="0" name="a.jpg" width="80" height="60">{shapes}</image>'
    disk.write_text("annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>")
    rotated = np.array([-15 - 5j, 15 - 5j, 15 + 5j, -15 + 5j]) * np.exp(1j * np.radians(30)) + 35 + 25j
    expected = [BOX, get_bounding_box(rotated), BOX, get_bounding_box(sample_ellipse(40 + 30j, 20, 5, 50)), BOX]
    for dataset in (disk.load(), disk.load("annotations.xml")):
        assert dataset.boxes == pytest.approx(np.array(expected), abs=1e-4)
        assert (dataset.category_names, dataset.crowd.tolist()) == (tuple("abcde"), [True] + [False] * 4)
        assert [finding.kind for finding in dataset.findings] == ["shape-open"]


def test_cvat_subsets_are_splits_with_separate_images(disk):
    disk.write_files(["images/Train/frame_0.png images/Validation/frame_0.png"])
    images = (
        f'<image id="0" name="frame_0" subset="{name}" width="80" height="60"/>' for name in ("Train", "Validation")
    )
    disk.write_text("annotations.xml", f"<annotations><meta>{' ' * 9000}</meta>{''.join(images)}</annotations>")
    assert disk.list_images("annotations.xml", split="val") == ["images/Validation/frame_0.png"]
    assert disk.load().splits == ("Train", "Validation")


@pytest.mark.parametrize(("writer", "name"), [("cvat", "annotations.xml"), ("label_studio", "export.json")])
def test_labels_are_scored_without_their_images_and_a_truncated_file_is_named(disk, writer, name):
    path = getattr(disk, f"write_{writer}")(name, {"a.jpg": [BOX]})
    assert load_labels(path).boxes == pytest.approx(np.array([BOX]))
    disk.write_image("a.jpg")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(RpnError, match=f"{name} is not valid"):
        disk.load()


def build_region(kind, region_id, **value):
    return {"id": region_id, "type": kind, "original_width": 80, "original_height": 60, "value": value}


def test_label_studio_regions(disk):
    regions = [
        build_region("rectanglelabels", "1", x=25, y=20, width=50, height=25, rotation=30, rectanglelabels=["a"]),
        build_region("rectangle", "2", x=12.5, y=100 / 3, width=37.5, height=25),
        build_region("labels", "2", x=12.5, y=100 / 3, width=37.5, height=25, labels=["b"]),
        build_region("polygonlabels", "3", points=[[12.5, 50], [50, 25], [25, 75]], polygonlabels=["c"]),
        build_region("ellipselabels", "4", x=50, y=50, radiusX=25, radiusY=10, rotation=50, ellipselabels=["d"]),
        {"type": "choices", "value": {"choices": ["night"]}},
        {"type": "relation", "from_id": "1", "to_id": "2"},
    ]
    disk.write_image("images/my cat.jpg")
    task = {"annotations": [{"result": regions}], "data": {"photo": "/data/upload/3/0a1b2c3d-my%20cat.jpg"}}
    disk.write_text("export.json", json.dumps([task]))
    rotated = np.array([0, 40, 40 + 15j, 15j]) * np.exp(1j * np.radians(30)) + 20 + 12j
    expected = [get_bounding_box(rotated), BOX, [10, 15, 30, 30], get_bounding_box(sample_ellipse(40 + 30j, 20, 6, 50))]
    dataset = disk.load()
    assert dataset.boxes == pytest.approx(np.array(expected), abs=1e-4)
    assert (dataset.category_names, dataset.file_names.tolist()) == (tuple("abcd"), ["images/my cat.jpg"])


def test_only_the_newest_completed_annotation_is_a_label(disk):
    def build_annotation(x, day, **fields):
        region = build_region("rectanglelabels", "1", x=x, y=0, width=10, height=10)
        return {"result": [region], "created_at": f"2026-01-0{day}T10:00:00Z", **fields}

    tasks = [
        {
            "annotations": [
                build_annotation(10, 2),
                build_annotation(20, 1),
                build_annotation(30, 3, was_cancelled=True),
            ]
        },
        {"annotations": [], "predictions": [build_annotation(40, 1)]},
        {"annotations": [{"result": []}]},
    ]
    disk.write_files(["a.jpg b.jpg c.jpg"])
    disk.write_text(
        "export.json", json.dumps([task | {"data": {"image": f"{s}.jpg"}} for s, task in zip("abc", tasks)])
    )
    dataset = disk.load()
    assert (dataset.image_ids.tolist(), dataset.boxes.tolist()) == (["a", "c"], [[8, 0, 8, 6]])
    assert len(load_images(disk.directory)[0]) == 3


def test_a_label_studio_region_of_an_unknown_type_is_named(disk):
    annotation = {"result": [build_region("vector", "1", x=1, y=1, width=9, height=9)]}
    disk.write_files(
        ["a.jpg", {"export.json": json.dumps([{"data": {"image": "a.jpg"}, "annotations": [annotation]}])}]
    )
    with pytest.raises(RpnError, match=r"export\.json, image a\.jpg, region 1"):
        disk.load()
