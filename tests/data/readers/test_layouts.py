"""Directory layouts of real datasets. In each, the image a is for training and b for validation."""

import sys

import numpy as np
import pytest

from rpn_cli.data.load import get_default_split, load_images, load_labels, require_labels
from rpn_cli.errors import RpnError

SPLIT_FIRST = "train/images/a.jpg train/labels/a.txt valid/images/b.jpg valid/labels/b.txt"
KIND_FIRST = "images/train/a.jpg labels/train/a.txt images/val/b.jpg labels/val/b.txt"
VOC = "Annotations/a.xml Annotations/b.xml JPEGImages/a.jpg JPEGImages/b.jpg"


def build_yaml(train, val, more="", name="data.yaml"):
    return {name: f"train: {train}\nval: {val}\nnames: [cat]\n{more}"}


LAYOUTS = {
    "Roboflow YOLO": [SPLIT_FIRST, build_yaml("../train/images", "../valid/images", "test: ../test/images")],
    "Windows paths": [SPLIT_FIRST, build_yaml(r"C:\My set\train\images", r"C:\My set\valid\images")],
    "val for valid": [SPLIT_FIRST, build_yaml("/content/x/train/images", "/content/x/val/images")],
    "split directories named": [SPLIT_FIRST, build_yaml("train", "valid")],
    "Ultralytics": [KIND_FIRST, build_yaml("images/train", "images/val", "path: ../datasets/pets\ntest:\ndownload: x")],
    "config apart": [KIND_FIRST, build_yaml("images/train", "[images/val]", "path: /gone", "cfg/pets.yml")],
    "config beside the set": [
        " ".join(f"pets/{name}" for name in KIND_FIRST.split()),
        build_yaml("images/train", "images/val", "path: /home/me/pets"),
        {"runs/detect/train/args.yaml": "val: true\n", "yolov5s.yaml": "nc: 80\nbackbone: []"},
        "runs/detect/train/train_batch0.jpg",
    ],
    "config with lists": [
        "images/a.jpg labels/a.txt images/b.jpg labels/b.txt",
        build_yaml("one.txt", "two.txt"),
        {"one.txt": "./images/a.jpg\r\n", "two.txt": "\ufeffD:\\set\\photos\\b.jpg\n\n"},
    ],
    "YOLO without config": [SPLIT_FIRST],
    "YOLO kind first": [KIND_FIRST, {"labels/train/classes.txt": "cat\n"}],
    "YOLO flat labels": ["images/train/a.jpg images/val/b.jpg labels/a.txt labels/b.txt"],
    "Roboflow Darknet": ["train/a.jpg train/a.txt valid/b.jpg valid/b.txt", {"train/_darknet.labels": "cat"}],
    "CVAT Darknet": [
        "obj_Train_data/a.jpg obj_Train_data/a.txt obj_Validation_data/b.jpg obj_Validation_data/b.txt",
        {"Train.txt": "data/obj_Train_data/a.jpg", "Validation.txt": "data/obj_Validation_data/b.jpg"},
        {"obj.names": "cat", "obj.data": "classes = 1"},
    ],
    "Darknet lists": [
        "data/obj/a.jpg data/obj/a.txt data/obj/b.jpg data/obj/b.txt",
        {"data/train.txt": "/content/darknet/custom/a.jpg", "data/test.txt": "data/obj/b.jpg".encode("utf-16")},
    ],
    "VOC": [
        VOC,
        "SegmentationClass/a.png SegmentationObject/a.png",
        {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b\n", "ImageSets/Main/trainval.txt": "a\nb"},
        {"ImageSets/Segmentation/val.txt": "a", "ImageSets/Main/cat_val.txt": "b  1"},
    ],
    "VOC lists for each class": [
        VOC,
        {"ImageSets/Main/cat_train.txt": "a -1", "ImageSets/Main/dog_train.txt": "a  1"},
        {"ImageSets/Main/hot_dog_val.txt": "b  0"},
    ],
    "VOCdevkit": [
        " ".join(f"VOCdevkit/VOC2007/{name}" for name in VOC.split()),
        {"VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a", "VOCdevkit/VOC2007/ImageSets/Main/test.txt": "b"},
    ],
    "annots": ["annots/a.xml annots/b.xml images/a.jpg images/b.JPG", {"train.txt": "a", "test.txt": "b.jpg"}],
    "capitals": ["ANNOTATIONS/a.XML ANNOTATIONS/B.xml IMAGES/a.png IMAGES/b.jpg", {"train.txt": "a", "val.txt": "b"}],
    "Roboflow VOC": ["train/a.jpg train/a.xml valid/b.jpg valid/b.xml", {"README.roboflow.txt": "1 2 3 4 5"}],
    "Kaggle VOC": ["train_zip/train/a.jpg train_zip/train/a.xml test_zip/test/b.jpg test_zip/test/b.xml"],
    "suffixed directories": ["train_images/a.jpg train_annotations/a.xml val_images/b.jpg val_annotations/b.jpg.xml"],
    "a directory for each class": [
        "images/train/cat/a.jpg images/val/dog/b.jpg annotations/a.xml annotations/b.xml masks/a.png masks/b.png"
    ],
    "pictures of trains": ["train/car/a.jpg train/car/a.xml val/train/b.jpg val/train/b.xml"],
    "only the test is set apart": ["a.jpg a.xml test/b.jpg test/b.xml", {"train_log.txt": "b\n0.3\n0.2"}],
    "a split that the config forgets": [
        "train/images/a.jpg train/labels/a.txt test/images/b.jpg test/labels/b.txt",
        "runs/detect/predict/labels/b.txt runs/detect/predict/b.jpg",
        {"data.yaml": "train: train/images\nnames: [cat]"},
    ],
    "two suffixes": ["train/a.png.jpg train/a.png.txt val/b.jpg.jpg val/b.jpg.txt"],
    "lists with more columns": [VOC, {"Annotations/trainval.txt": "a 12 1 3", "Annotations/test.txt": "b 2 1 1"}],
    "face masks": ["train/mask/a.jpg train/mask/a.xml val/no_mask/b.jpg val/no_mask/b.xml"],
    "LabelMe": ["train/a.jpg train/a.json val/b.jpg val/b.json", {"train/settings.json": "{}"}],
    "Roboflow COCO": [
        "train/a.jpg valid/b.jpg",
        {"train/_annotations.coco.json": ["a.jpg"], "valid/_annotations.coco.json": ["b.jpg"]},
    ],
    "COCO": [
        "train2017/a.jpg val2017/b.jpg",
        {"annotations/instances_train2017.json": ["a.jpg"], "annotations/instances_val2017.json": ["b.jpg"]},
        {"annotations/person_keypoints_val2017.json": ["b.jpg", "b.jpg"], "annotations/captions_val2017.json": "{}"},
    ],
    "COCO cut from one file": [
        "images/a.jpg images/b.jpg",
        {"train.json": ["a.jpg"], "val.json": ["b.jpg"], "all.json": ["a.jpg", "b.jpg"]},
    ],
    "FiftyOne": ["train/data/a.jpg val/data/b.jpg", {"train/labels.json": ["a.jpg"], "val/labels.json": ["b.jpg"]}],
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_a_dataset_opens_with_its_splits(disk, files):
    disk.write_files(files)
    full = disk.load()
    assert full.boxes == pytest.approx(np.array([[10, 20, 30, 15]] * 2))
    ids = dict(zip(full.file_names.tolist(), full.image_ids.tolist()))
    assert len(set(ids.values())) == 2
    for purpose, stem in (("train", "a."), ("val", "b.")):
        split = get_default_split(disk.directory, purpose)
        [file] = disk.list_images(split=split)
        assert file.rpartition("/")[2].startswith(stem) and "Segm" not in file and "masks" not in file
        subset = load_labels(disk.directory, split=split)
        assert (subset.split, len(subset.boxes), subset.file_names[0] in ids) == (split, 1, True)
        assert subset.label_format == "coco" or subset.image_ids[0] == ids[subset.file_names[0]]


@pytest.mark.parametrize("name", [name for name, files in LAYOUTS.items() if ".y" in str(files[1:2])])
def test_a_config_is_data_too(disk, name):
    disk.write_files(LAYOUTS[name])
    [path] = LAYOUTS[name][1]
    assert (disk.list_images(path, split="val"), disk.load(path).category_names) == (
        disk.list_images(split="val"),
        ("cat",),
    )


def test_the_four_formats_give_the_same_boxes(disk):
    rng = np.random.default_rng(0)
    boxes = [np.hstack([rng.integers(0, 30, (n, 2)), rng.integers(1, 30, (n, 2))]).tolist() for n in (3, 0, 40, 1)]
    disk.write_coco("coco/labels.json", [f"{i}.jpg" for i in range(4)], boxes=boxes)
    disk.write_text("yolo/classes.txt", "cat")
    for index, image_boxes in enumerate(boxes):
        for name, suffix in (("coco", None), ("yolo", "txt"), ("voc", "xml"), ("labelme", "json")):
            disk.write_image(f"{name}/{index}.jpg")
            if suffix:
                getattr(disk, f"write_{name}")(f"{name}/{index}.{suffix}", image_boxes)
    for name in ("coco", "yolo", "voc", "labelme"):
        dataset = disk.load(name)
        assert dataset.boxes == pytest.approx(np.array([box for image_boxes in boxes for box in image_boxes]), abs=1e-9)
        assert dataset.areas == pytest.approx(dataset.boxes[:, 2] * dataset.boxes[:, 3])
        assert (dataset.label_format, dataset.offsets.tolist(), dataset.findings) == (name, [0, 3, 3, 43, 44], ())
        assert ([dataset.get_image_id(i) for i in range(4)], dataset.category_names) == ([0, 1, 2, 3], ("cat",))


@pytest.mark.parametrize("suffix", ["txt", "xml", "json"])
def test_basename_matches_in_two_splits_keep_their_labels_and_ids(disk, suffix):
    disk.write_files([f"images/{s}/1.jpg labels/{s}/1.{suffix}" for s in ("train", "val")])
    disk.write_files([f"images/val/2.jpg labels/val/2.{suffix}"])
    assert disk.load().image_ids.tolist() == ["images/train/1.jpg", "images/val/1.jpg", "2"]
    assert disk.load(split="val", limit=1).image_ids.tolist() == ["images/val/1.jpg"]


def test_a_class_called_train_is_no_split(disk):
    disk.write_files(["train/a.jpg train/a.xml car/b.jpg car/b.xml"])
    assert get_default_split(disk.directory, "train") is None


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
@pytest.mark.parametrize("described", [False, True])
def test_the_labels_of_linked_images_lie_beside_the_link(disk, described):
    disk.write_files(
        [
            "store/a.jpg pets/labels/train/a.txt",
            build_yaml("images/train", "", name="pets/data.yaml") if described else {},
        ]
    )
    (disk.directory / "pets/images").mkdir()
    (disk.directory / "pets/images/train").symlink_to(disk.directory / "store")
    assert len(disk.load("pets/data.yaml" if described else "pets").boxes) == 1


def test_a_split_that_is_not_there_is_rejected_with_the_list(disk):
    disk.write_files([SPLIT_FIRST, {"train/labels.json": ["images/a.jpg"]}])
    with pytest.raises(RpnError, match=r"no split 'test'\. It has 'train', 'valid'"):
        disk.load(split="test", label_format="yolo")
    with pytest.raises(RpnError, match="has no splits"):
        disk.load("train/labels.json", split="train")
    assert get_default_split(disk.directory / "train/labels.json", "train") is None


def test_a_split_without_labels_is_exported_but_never_scored(disk):
    disk.write_files(
        ["train/images/a.jpg train/labels/a.txt test/images/c.jpg", build_yaml("train/images", "", "test: test/images")]
    )
    assert (len(disk.load()), len(load_images(disk.directory)[0]), get_default_split(disk.directory, "val")) == (
        1,
        2,
        None,
    )
    with pytest.raises(RpnError, match=r"no label file.*'test'"):
        disk.load(split="test")


def test_a_directory_in_two_formats_says_which_is_read(disk):
    disk.write_files(["images/a.jpg xml/a.xml labels/a.txt"])
    assert (disk.load().label_format, disk.load().findings[-1].examples) == ("voc", ("yolo",))
    assert [disk.load(label_format=name).label_format for name in ("yolo", "none")] == ["yolo", "none"]
    with pytest.raises(RpnError, match="no labels of"):
        disk.load(label_format="coco")


@pytest.mark.parametrize("suffix", ["txt", "xml", "json"])
def test_labels_and_images_may_lie_far_apart(disk, suffix):
    disk.write_files([f"work/done/a.{suffix} raw/day/a.jpg"])
    assert disk.list_images("work", images=disk.directory / "raw") == ["raw/day/a.jpg"]
    with pytest.raises(RpnError, match="`images`"):
        disk.load("work")


def test_coco_files_keep_their_ids_unless_they_conflict(disk):
    disk.write_files(["train/a.jpg val/b.jpg"])
    disk.write_coco("annotations/train.json", ["a.jpg"], 7, categories=[(1, "dog")])
    disk.write_coco("annotations/val.json", ["b.jpg"], 9)
    dataset = disk.load()
    assert (dataset.get_image_id(0), dataset.get_image_id(1), len(disk.load(limit=1))) == (7, 9, 1)
    assert [dataset.category_names[index] for index in dataset.categories] == ["dog", "cat"]
    disk.write_coco("annotations/val.json", ["b.jpg"], 7)
    assert (disk.load().get_image_id(1), disk.load(split="val").get_image_id(0)) == ("b", 7)


def test_coco_files_that_disagree_are_rejected(disk):
    disk.write_image("a.jpg")
    disk.write_coco("v1.json", ["a.jpg"])
    disk.write_coco("v2.json", ["a.jpg"], boxes=[[(1, 1, 9, 9)]])
    with pytest.raises(RpnError, match=r"Pass one file.*v1\.json and .*v2\.json"):
        disk.load()


def test_a_sample_in_another_format_is_not_the_dataset(disk):
    disk.write_files([SPLIT_FIRST, {"valid/labels.json": ["images/b.jpg"]}])
    assert (disk.load().label_format, disk.load().splits) == ("yolo", ("train", "valid"))


def test_a_class_called_mask_is_kept(disk):
    disk.write_files([f"images/train/{kind}/a.jpg labels/train/{kind}/a.txt" for kind in ("face", "mask")])
    disk.write_files(["images/train/masks/a.png", build_yaml("images/train", "")])
    assert disk.list_images() == ["images/train/face/a.jpg", "images/train/mask/a.jpg"]


def test_a_description_does_not_hide_a_coco_file(disk):
    disk.write_image("a.jpg")
    path = disk.write_coco("labels.json", ["a.jpg"])
    path.write_text('{"info": {"description": "Images from our farm"}, ' + path.read_text()[1:])
    assert len(disk.load().boxes) == 1


@pytest.mark.parametrize("suffix", ["txt", "xml", "json"])
@pytest.mark.parametrize(
    "image_names",
    ["images/face/a.jpg images/mask/b.jpg", "mask/a.png no_mask/b.png", "images/seg1/a.jpg images/seg2/b.jpg"],
)
def test_images_in_a_directory_called_like_masks_have_their_labels(disk, image_names, suffix):
    disk.write_files([image_names, f"labels/a.{suffix} labels/b.{suffix}"])
    assert (disk.list_images(), len(disk.load().boxes)) == (image_names.split(), 2)


def test_masks_alone_are_not_images(disk):
    disk.write_files(["masks/a.png labels/a.txt"])
    with pytest.raises(RpnError, match="not their images"):
        require_labels(disk.load())


def test_a_readme_among_the_images_does_not_hide_their_labels(disk):
    disk.write_files(["train/a.jpg train/labels/a.txt val/b.jpg val/b.txt", {"train/README.txt": "Photos"}])
    disk.write_files([build_yaml("train", "val")])
    assert (disk.list_images("data.yaml"), len(disk.load("data.yaml").boxes)) == (["train/a.jpg", "val/b.jpg"], 2)


@pytest.mark.parametrize(
    ("labels", "image_name"), [("annotations/all.json", "frames/a.jpg"), ("coco/x.json", "images/a.jpg")]
)
def test_a_directories_only_coco_file_finds_its_images_anywhere_in_it(disk, labels, image_name):
    disk.write_files([image_name, {labels: ["a.jpg"]}])
    assert disk.list_images() == [image_name]


def test_the_coco_file_of_one_split_does_not_take_another_splits_images(disk):
    disk.write_files(["train/a.jpg", {"annotations/val.json": ["a.jpg"]}])
    with pytest.raises(RpnError, match="Found no file"):
        disk.load()


@pytest.mark.parametrize("suffix", ["txt", "xml"])
@pytest.mark.parametrize(
    ("purpose", "directories"),
    [
        ("train", ["train/Train", "train/Bus", "val/Bus"]),
        ("train", ["training/train", "training/bus", "val/bus"]),
        ("train", ["first/train", "second/Train", "first/train2", "first/val"]),
        ("val", ["first/val", "second/valid", "first/minival", "first/train"]),
    ],
)
def test_the_default_split_includes_every_spelling_of_its_name(disk, purpose, directories, suffix):
    stems = [f"{directory}/{index}" for index, directory in enumerate(directories)]
    disk.write_files([f"{stem}.jpg {stem}.{suffix}" for stem in stems])
    images = disk.list_images(split=get_default_split(disk.directory, purpose))
    assert sorted(images) == sorted(f"{stem}.jpg" for stem in stems[:2])
