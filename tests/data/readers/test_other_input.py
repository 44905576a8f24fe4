"""Images alone, and what is not a dataset."""

import pytest

from rpn_cli.data.check import check_dataset
from rpn_cli.data.load import load_dataset, load_images, require_labels
from rpn_cli.errors import RpnError
from rpn_cli.files import MARKER


def test_one_image_or_several(disk):
    paths = [disk.write_image(name) for name in ("x/b.jpg", "y/a.png")]
    dataset, files = load_dataset([*paths, paths[0]])
    assert (dataset.file_names.tolist(), dataset.get_image_id(1), files.get_path(1)) == (
        ["x/b.jpg", "y/a.png"],
        2,
        paths[1],
    )
    assert disk.load("x/b.jpg").file_names.tolist() == ["b.jpg"]
    with pytest.raises(RpnError, match="must all be images"):
        load_dataset([paths[0], disk.directory])


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.MP4", "a video"), ("a.tar.gz", "an archive"), ("a.safetensors", "a model"), ("a.docx", "neither a dataset")],
)
def test_what_is_no_dataset_is_rejected_as_what_it_is(disk, name, kind):
    disk.write_text(name, b"\x00\x01\xff")
    with pytest.raises(RpnError, match=f"is {kind}"):
        disk.load(name)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("annotations.xml", '<annotations><version/><track id="0"/></annotations>', "CVAT for video"),
        ("_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "CSV"),
        ("export.json", '[{"label": [{"original_width": 80}], "annotator": 1}]', "JSON-MIN"),
        ("ml.json", '[{"image": "a.jpg", "annotations": [{"label": "x", "coordinates": {}}]}]', "Create ML"),
        ("label_2/a.txt", "Car" + " 1.5" * 14, "KITTI"),
        ("annotations/a.txt", "684,8,273,116,0,0,0,0", "VisDrone"),
        ("labelTxt/a.txt", "1 2 3 4 5 6 7 8 plane 0", "DOTA"),
    ],
)
def test_labels_that_are_not_read_are_named_when_labels_are_needed(disk, name, content, kind):
    disk.write_files(["images/a.jpg", {name: content}])
    with pytest.raises(RpnError, match=kind):
        require_labels(disk.load())
    with pytest.raises(RpnError, match=kind):
        disk.load(name)
    assert not check_dataset(disk.directory).ok
    assert load_images(disk.directory)[0].findings == ()


def test_captions_and_sidecars_are_no_labels(disk):
    disk.write_files(["a.jpg", {"a.txt": "2 cats on 1 sofa", "a.json": '{"iso": 100}', "a.xml": "<xmp/>"}])
    dataset = disk.load()
    assert (dataset.labelled, dataset.get_image_id(0), dataset.findings) == (False, 1, ())
    with pytest.raises(RpnError, match="has no labels"):
        require_labels(dataset)


def test_generated_visualizations_are_not_dataset_images(disk):
    for item_id in range(25):
        disk.write_image(f"{item_id:04d}-photo.jpg")
    disk.write_image("0001-drawn.jpg", comment=MARKER)
    disk.write_image("preview/renamed.jpg", comment=MARKER)
    assert len(disk.load()) == 25


def test_labels_without_a_usable_box_are_rejected_by_name(disk):
    disk.write_image("a.jpg")
    disk.write_coco("labels.json", ["a.jpg"], boxes=[[(1, 1, 0, 0)]])
    with pytest.raises(RpnError, match=r"labels\.json has no usable box: 1 dropped"):
        require_labels(disk.load("labels.json"))


def test_an_export_takes_the_images_that_the_labels_leave_out(disk):
    disk.write_files(["a.jpg new/b.jpg", {"labels.json": ["a.jpg"], "team.yaml": "names: {me: you}"}])
    disk.write_image("masks/a.png")
    dataset, files = load_images(disk.directory)
    assert (dataset.file_names.tolist(), dataset.get_image_id(1)) == (["a.jpg", "new/b.jpg"], 1)
    assert (files.get_path(1), dataset.sizes.tolist()) == (disk.directory / "new/b.jpg", [[80, 60]] * 2)
    assert [len(load_images(disk.directory, **options)[0]) for options in ({"limit": 1}, {"unlisted": False})] == [1, 1]


@pytest.mark.parametrize(("name", "kind"), [("masks/a.png", "pixel mask"), ("Annotation/dogs/a", "unknown")])
def test_any_basename_matches_in_a_directory_for_labels_are_labels(disk, name, kind):
    disk.write_files([f"Images/a.jpg {name}"])
    with pytest.raises(RpnError, match=kind):
        require_labels(disk.load())
