from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO

from rpn_cli.data.coco_writer import write_annotations
from rpn_cli.data.dataset import compute_fingerprint, select_images
from rpn_cli.data.load import load_dataset


@pytest.fixture
def loaded(project):
    """Image i has i boxes. The images are labelled EXIF-transposed, as stored, and at another scale, alternately."""
    for index in range(6):
        name, (width, height) = f"{index}/é 100%.png", [(60, 80), (80, 60), (240, 180)][index % 3]
        project.save_image(name, project.build_image(seed=index), orientation=6)
        project.declare_image(name, id=(index, f"id{index}")[index % 2], width=width, height=height)
        for box in range(index):
            fields = {"iscrowd": box == 2, "category_id": 1 + box % 2, "area": index + box}
            project.add_box([index, box + 0.1, 10, 10], image_id=project.images[-1]["id"], **fields)
    return project.load(rescale_boxes=True)


def test_select_images_keeps_each_images_boxes(loaded):
    dataset, _ = loaded
    subset = select_images(dataset, [4, 0, 1, 4])
    for index, source in enumerate([4, 0, 1, 4]):
        assert subset.get_image_id(index) == dataset.get_image_id(source)
        for name in ("boxes", "areas", "crowd", "categories"):
            assert np.array_equal(
                getattr(subset, name)[subset.get_box_slice(index)],
                getattr(dataset, name)[dataset.get_box_slice(source)],
            )
    assert select_images(dataset, []).offsets.tolist() == [0]


@pytest.mark.parametrize("name", ["image_ids", "sizes", "offsets", "boxes", "crowd"])
def test_the_fingerprint_sees_changed_data(loaded, name):
    dataset, _ = loaded
    assert compute_fingerprint(replace(dataset, **{name: np.roll(getattr(dataset, name), 1)})) != compute_fingerprint(
        dataset
    )


def test_a_written_subset_opens_again_as_the_same_data(loaded, project, tmp_path):
    indices = [5, 0, 1, 4]
    dataset, files = select_images(loaded[0], indices), loaded[1].select_images(indices)
    path = tmp_path / "run" / "val.json"
    write_annotations(dataset, files, path)
    again, files_again = load_dataset(path)
    assert compute_fingerprint(again) == compute_fingerprint(dataset)
    assert np.array_equal(again.areas, dataset.areas) and np.array_equal(again.categories, dataset.categories)
    for index in range(len(indices)):
        assert np.array_equal(files_again.read(index, None), files.read(index, None))
    assert len(COCO(path).getAnnIds(imgIds=["id5"], iscrowd=False)) == 4

    moved = project.directory.rename(tmp_path / "moved")
    assert load_dataset(path, moved)[1].get_path(0).samefile(moved / "5/é 100%.png")
