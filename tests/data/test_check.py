import numpy as np
import pytest
from PIL import Image


def test_counts_of_a_valid_dataset(project):
    project.add_image("a.png")
    project.add_image("crowd.png")
    project.add_image("wide.png", Image.fromarray(np.arange(4800, dtype=np.uint16).reshape(60, 80) % 4096))
    project.add_box([1, 1, 9, 9])
    project.add_box([1, 1, 0, 9])
    project.add_box([1, 1, 9, 9], image_id=2, iscrowd=1)
    checked = project.check()
    assert checked.ok and checked.value_range == (0, 4095)
    assert checked.counts == {"images": 3, "boxes": 1, "crowd": 1, "dropped": 1, "empty_images": 2}
    totals = {finding.kind: finding.total for finding in checked.findings}
    assert totals == {"box-without-area": 1, "image-16-bit": 1, "image-without-boxes": 2}


@pytest.mark.parametrize("workers", [0, 3])
def test_all_image_errors_are_collected_once_and_come_first(project, workers):
    cut = project.add_image("cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-300])
    project.add_image("empty.jpg").write_bytes(b"")
    project.add_image("small.jpg", project.build_image((40, 30)))
    project.add_image("float.tif", Image.new("F", (80, 60)))
    for item_id in range(7):
        project.declare_image(f"absent{item_id}.jpg", width=None)
    project.add_box([1, 1, 9, 9], image_id=5, id=0)
    checked = project.check(workers=workers)
    fatal = {finding.kind: finding for finding in checked.findings[:5]}
    assert not checked.ok and not any(finding.fatal for finding in checked.findings[5:])
    for kind, name in {"damaged": "cut", "unreadable": "empty", "rescaled": "small", "unsupported": "float"}.items():
        [example] = fatal[f"image-{kind}"].examples
        assert f"{name}." in example
    assert (fatal["image-missing"].total, len(fatal["image-missing"].examples)) == (7, 5)
    assert checked.counts["boxes"] == 1


def test_labels_without_a_box_cannot_train_but_a_directory_is_fine(project):
    project.add_image("a.png")
    assert project.get_findings()["no-boxes"].fatal
    project.write_annotations = lambda: project.directory
    assert project.get_findings() == {}
