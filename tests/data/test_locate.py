import unicodedata

import pytest

from rpn_cli.errors import RpnError


@pytest.mark.parametrize(
    ("labels", "written", "real"),
    [
        ("annotations/instances_val2017.json", "a.png", "val2017/a.png"),
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("annotations/instances_default.json", "day/a.png", "images/day/a.png"),
        ("annotations/all.json", "photos/a.png", "photos/a.png"),
        ("valid/_annotations.coco.json", "a.png", "valid/a.png"),
        ("result.json", "images\\a.png", "images/a.png"),
        ("labels.json", "a.png", "data/deep/a.png"),
        ("annotations/val.json", "a.png", "valid/a.png"),
        ("annotations/train.json", "a.png", "train_images/a.png"),
        ("annotations/train.json", "a.png", "JPEGImages/a.png"),
        ("annotations/train.json", "a.png", "train/images/a.png"),
        ("labels.json", "C:\\Users\\me\\a.png", "images/a.png"),
        ("labels.json", "/mnt/elsewhere/a.png", "images/a.png"),
        ("labels.json", "..\\..\\upload\\3\\a.png", "images/a.png"),
        ("labels.json", "https://example.invalid/x/my%20cat.png?token=a/b", "images/my cat.png"),
        ("labels.json", "/data/local-files/?d=set%5Ca.png", "set/a.png"),
        ("labels.json", "/data/upload/3/0a1b2c3d-a.png", "images/a.png"),
        ("labels.json", "50%25 #1.png", "images/50%25 #1.png"),
        ("labels.json", "Day/A.PNG", "day/a.png"),
        ("labels.json", unicodedata.normalize("NFD", "été.png"), "été.png"),
        ("labels.json", "été.png", unicodedata.normalize("NFD", "été.png")),
    ],
)
def test_images_are_found_where_tools_put_them(project, labels, written, real):
    project.path = project.directory / labels
    project.declare_image(written)
    path = project.save_image(real)
    assert project.load_files().get_path(0).samefile(path)


def test_a_url_stands_in_for_the_file_name(project):
    project.declare_image(None, coco_url="http://example.invalid/val2017/a.png")
    path = project.save_image("images/a.png")
    assert project.load_files().get_path(0) == path


def test_the_longest_shared_path_suffix_decides(project):
    project.declare_image("D:/rig/right/a.png")
    project.declare_image("D:/rig/left/a.png")
    paths = [project.save_image("images/right/a.png"), project.save_image("images/left/a.png")]
    dataset, files = project.load()
    assert [files.get_path(0), files.get_path(1)] == paths
    assert [(finding.kind, finding.total) for finding in dataset.findings] == [("image-found-by-name", 2)]


def test_two_files_for_one_name_are_rejected(project):
    project.declare_image("a.png")
    project.save_image("left/a.png")
    project.save_image("right/a.png")
    with pytest.raises(RpnError, match=r"Cannot tell.*left.a\.png.*right.a\.png"):
        project.load()
    assert project.load_files(project.directory / "right").get_path(0).parent.name == "right"


def test_one_file_for_two_names_is_rejected(project):
    project.declare_image("/rig/left/a.png")
    project.declare_image("/rig/right/a.png")
    project.save_image("a.png")
    with pytest.raises(RpnError, match=r"Cannot tell.*a\.png"):
        project.load()


def test_a_basename_match_in_the_next_directory_is_not_taken(project):
    project.add_image("left/b.png")
    project.declare_image("left/a.png")
    project.save_image("right/a.png")
    with pytest.raises(RpnError, match=r"no file.*`images`.*left/a\.png"):
        project.load()


def test_another_splits_basename_match_is_not_taken(project):
    project.path = project.directory / "annotations/instances_val.json"
    project.declare_image("a.png")
    project.save_image("train/a.png")
    with pytest.raises(RpnError, match=r"no file.*a\.png"):
        project.load()


def test_a_tie_between_directories_is_rejected_unless_they_hold_copies(project):
    project.add_image("a.png")
    project.declare_image("a.png")
    project.save_image("images/a.png")
    assert [finding.kind for finding in project.load()[0].findings] == ["image-repeated"]
    project.save_image("images/a.png", project.build_image(seed=1))
    with pytest.raises(RpnError, match=r"Cannot tell which directory.*`images`"):
        project.load()
    assert project.load_files(project.directory / "images").get_path(0).parent.name == "images"


@pytest.mark.parametrize(
    ("written", "image_names", "others"),
    [
        ("", "", "masks/"),
        ("", "", "more/"),
        ("", "images/", "images/small/"),
        ("D:/old/", "", "more/"),
        ("", "data/photos/", "data/masks/"),
        ("left/", "left/", "masks/left/"),
        ("D:/rig/left/", "data/left/", "data/masks/left/"),
    ],
)
def test_a_basename_match_where_no_other_image_lies_does_not_stand_in(project, written, image_names, others):
    for name in ("1.png", "2.png", "3.png"):
        project.declare_image(written + name)
        project.save_image((others if name == "2.png" else image_names) + name)
    with pytest.raises(RpnError, match=r"no file.*2\.png"):
        project.load()
    dataset, _ = project.load(skip_missing=True)
    assert dataset.image_ids.tolist() == ["1", "3"]


def test_images_may_be_spread_over_a_directory_for_each_class(project):
    for name in ("cat/1.png", "cat/2.png", "dog/3.png"):
        project.declare_image(name[4:])
        project.save_image(f"images/{name}")
    assert project.load_files().get_path(2).parent.name == "dog"


def test_the_provided_directory_wins_over_absolute_names(project):
    project.declare_image(str(project.save_image("old/a.png")))
    new = project.save_image("new/a.png")
    project.save_image("new/more/a.png")
    assert project.load_files(new.parent).get_path(0) == new


def test_a_directory_that_is_not_there_is_named(project):
    project.add_image("a.png")
    with pytest.raises(RpnError, match="nowhere"):
        project.load(project.directory / "nowhere")


@pytest.mark.parametrize("name", ["", "a\0.png", "a" * 5000, "a\nb.png", "."])
def test_impossible_names_are_missing_files(project, name):
    project.declare_image(name)
    with pytest.raises(RpnError, match=r"^Found no file[^\n]*\Z"):
        project.load()
