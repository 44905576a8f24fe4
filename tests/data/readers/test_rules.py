"""Declarations are followed, every file is accounted for, and predictions are not labels."""

import json

import numpy as np
import pytest

from rpn_cli.data import paths
from rpn_cli.data.check import check_dataset
from rpn_cli.data.load import get_default_split, list_splits, load_images, require_labels
from rpn_cli.errors import RpnError
from rpn_cli.outputs import write_label_files

BOX = [10, 20, 30, 15]
ROW = "0 0.5 0.5 0.25 0.5"
SPLITS = "images/train/a.jpg labels/train/a.txt images/val/b.jpg labels/val/b.txt"
FLAT = "images/a.jpg labels/a.txt images/b.jpg labels/b.txt"
YAML = "train: images/train\nval: images/val\nnames: [cat]\n"


@pytest.mark.parametrize(
    ("data", "files"),
    [
        ("", [SPLITS, {"data.yaml": "train: images/train\nValidation: images/val\nnames: [cat]"}]),
        ("", [SPLITS, {"data.yaml": "base: &base {val: images/val, train: x}\n<<: *base\ntrain: images/train\nnc: 1"}]),
        ("", [SPLITS, {"data.yaml": YAML.encode("utf-16")}]),
        ("pets.yaml", [*(f"datasets/pets/{name}" for name in SPLITS.split()), {"pets.yaml": f"path: pets\n{YAML}"}]),
        (
            "",
            [
                FLAT,
                {"obj.data": "train = data/1.txt\nvalid = data/2.txt\neval = coco", "1.txt": "a.jpg", "2.txt": "b.jpg"},
            ],
        ),
        (
            "lists/data.yaml",
            [
                FLAT,
                {"lists/data.yaml": "path: /old/lists\ntrain: 1.txt\nval: 2.txt\nnc: 1"},
                {"lists/1.txt": "/old/images/a.jpg", "lists/2.txt": "/old/images/b.jpg"},
            ],
        ),
    ],
)
def test_a_declaration_is_followed(disk, data, files):
    disk.write_files(files)
    assert [[name[-5:] for name in disk.list_images(data, split=split)] for split in ("train", "val")] == [
        ["a.jpg"],
        ["b.jpg"],
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            [SPLITS, {"data.yaml": YAML.replace("images/train", "[images/train, images/lost]")}],
            "data.yaml.*images/lost",
        ),
        ([SPLITS.replace("labels/val", "labels/valid"), {"data.yaml": YAML}], "labels/val/b.txt"),
        ([SPLITS, {"data.yaml": f"# 螺母\n{YAML}".encode("gbk")}], "data.yaml.*Save it as UTF-8"),
        ([SPLITS, {"classes.txt": "гайка".encode("cp1251")}], "classes.txt.*Save it as UTF-8"),
        ([SPLITS, {"labels/train/classes.txt": "a\nb", "labels/val/classes.txt": "b\na"}], "classes.txt disagree"),
        ([SPLITS, {"obj.data": "names = data/lost.names"}], "obj.data.*lost.names"),
        ([FLAT, {"train.txt": "a", "val.txt": "螺母".encode("gbk")}], "val.txt.*Save it as UTF-8"),
        ([FLAT, {"train.txt": "a", "val.txt": "lost"}], "val.txt.*lost"),
        ([FLAT, {"train.txt": "a\nlost", "val.txt": "b"}], "train.txt: lost"),
        (
            ["a.jpg", {"a.xml": "<annotation><folder>螺母</folder></annotation>".encode("gbk")}],
            "a.xml.*Save it as UTF-8",
        ),
        (["a.jpg b.jpg", {"train.json": ["a.jpg"], "val.json": '{"images": [{"id": 1, "fi'}], "val.json is not valid"),
        (["a.jpg b.jpg", {"train.json": ["a.jpg"], "val.json": ""}], "val.json is not valid"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(disk, files, expected):
    disk.write_files(files)
    with pytest.raises(RpnError, match=expected):
        disk.load()


def test_no_other_split_replaces_a_missing_validation_split(disk):
    disk.write_files([SPLITS.replace("val", "test"), {"data.yaml": f"{YAML}test: images/test"}])
    assert get_default_split(disk.directory, "val") == "val"
    assert not check_dataset(disk.directory).ok


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("car freight_train passenger_train", []),
        ("car train test_tube", []),
        ("a_train a_val extra", ["a_train", "a_val"]),
    ],
)
def test_category_directories_are_not_splits(disk, directories, expected):
    disk.write_files([f"{name}/{name}.jpg {name}/{name}.xml" for name in directories.split()])
    assert list_splits(disk.directory) == expected


@pytest.mark.parametrize("declaration", [{}, {"data.yaml": "train: images\nnc: 1"}])
def test_many_yolo_images_without_a_label_file_require_a_policy(disk, declaration):
    disk.write_files([FLAT, "images/c.jpg", declaration])
    assert len(disk.load()) == 3
    disk.write_image("images/d.jpg")
    with pytest.raises(RpnError, match=r'2 images of 4.*`unlabelled="skip"`'):
        disk.load(limit=1)
    assert [len(disk.load(unlabelled=policy)) for policy in ("skip", "background")] == [2, 4]
    assert len(load_images(disk.directory)[0]) == 4


def test_voc_images_without_a_label_file_are_background_on_request(disk):
    disk.write_files(["train/a.jpg train/a.xml train/b.jpg test/c.jpg"])
    assert (disk.list_images(), disk.list_images(unlabelled="background")) == (
        ["train/a.jpg"],
        ["train/a.jpg", "train/b.jpg"],
    )


@pytest.mark.parametrize("columns", ["0.83", "0.83 1"])
def test_yolo_predictions_are_labels_only_if_their_directory_is_the_data(disk, columns):
    disk.write_files(["images/a.jpg", {"labels/a.txt": f"{ROW} {columns}"}])
    with pytest.raises(RpnError, match=r"predictions.*labels/a\.txt"):
        require_labels(disk.load())
    assert disk.load("labels").boxes.tolist() == [[30, 15, 20, 30]]


@pytest.mark.parametrize(("scores", "is_label"), [([0.3, 0.9], False), ([1, 1], True), ([0.3, None], True)])
def test_a_coco_file_with_scores_is_labels_only_if_it_is_the_data(disk, scores, is_label):
    annotations = [{"image_id": 1, "bbox": BOX, "score": score} for score in scores]
    disk.write_image("a.jpg")
    disk.write_text("boxes.json", json.dumps({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": annotations}))
    assert (disk.load().labelled, len(disk.load("boxes.json").boxes)) == (is_label, 2)


@pytest.mark.parametrize(
    "files", [{"labels/a.txt": f"{ROW} 12"}, {"labels/a.txt": ROW.replace(".", ",")}, {"labels/7c41e0b1-a.txt": ROW}]
)
@pytest.mark.parametrize("declaration", [{}, {"data.yaml": "train: images\nnc: 1"}])
def test_track_ids_decimal_commas_and_upload_prefixes(disk, files, declaration):
    disk.write_files(["images/a.jpg", files, declaration])
    assert disk.load().boxes.tolist() == [[30, 15, 20, 30]]


def test_label_studio_class_ids_have_priority_over_the_class_list(disk):
    notes = json.dumps({"categories": [{"id": 1, "name": "bolt"}, {"id": 0, "name": "nut"}]})
    disk.write_files([FLAT, {"classes.txt": "bolt\nnut", "notes.json": notes}])
    assert disk.load().category_names == ("nut", "bolt")


def test_oriented_boxes_are_not_keypoints(disk):
    disk.write_files(["a.jpg", {"a.txt": "0 0.3 0.55 0.7 0.56 0.7 0.68 0.3 0.67\n" * 5}])
    assert disk.load().boxes[0] == pytest.approx([24, 33, 32, 7.8])


@pytest.mark.parametrize("declaration", ["", '<?xml version="1.0" encoding="gb2312"?>'])
def test_cvat_voc_counts_from_zero(disk, declaration):
    disk.write_image("a.jpg")
    text = disk.write_voc("a.xml", first=0).read_text().replace("cat", "螺母")
    source = "<source><annotation>Unknown</annotation><image>Unknown</image></source>"
    disk.write_text(
        "a.xml", (declaration + text.replace("<size>", f"{source}<size>")).encode("gbk" if declaration else "utf-8")
    )
    assert (disk.load().boxes.tolist(), disk.load().category_names) == ([BOX], ("螺母",))


@pytest.mark.parametrize("size", [(79, 59), (81, 61)])
def test_a_declared_size_may_be_off_by_one(disk, size):
    disk.write_image("a.jpg")
    disk.write_coco("labels.json", ["a.jpg"], size=size)
    assert (disk.load().sizes.tolist(), disk.load().boxes.tolist()) == ([[80, 60]], [BOX])


def test_areas_that_fit_corners_reject_xywh(project):
    project.add_image("a.png")
    for x in (5, 9, 14):
        project.add_box([x, x, x + 10, x + 10], area=100)
    with pytest.raises(RpnError, match=r'area fits corners.*`box_format="corners"`'):
        project.load()


def test_matching_is_linear_in_the_clips_that_share_frame_names(disk, monkeypatch):
    match_counts = []
    find_matches = paths.SuffixIndex.find_matches

    def count_matches(index, *queries):
        suffix, values = find_matches(index, *queries)
        match_counts.append(len(values))
        return suffix, values

    monkeypatch.setattr(paths.SuffixIndex, "find_matches", count_matches)
    disk.write_files([f"clip{clip}/frames/0.jpg clip{clip}/boxes/0.xml" for clip in range(40)])
    assert sorted(disk.list_images()) == sorted(f"clip{clip}/frames/0.jpg" for clip in range(40))
    assert np.sum(match_counts) == 40


@pytest.mark.parametrize("declaration", [{}, {"data.yaml": YAML}])
def test_a_split_of_empty_or_corrupt_label_files_is_read(disk, declaration):
    disk.write_files([SPLITS, {"labels/val/b.txt": ""}, declaration])
    assert disk.load(split="val").offsets.tolist() == [0, 0]
    disk.write_text("labels/val/b.txt", "cat 0.5 0.5 0.2 0.2")
    with pytest.raises(RpnError, match=r"b\.txt, line 1"):
        disk.load()


def test_tracked_predictions_among_labels_are_not_triangles(disk):
    disk.write_files([FLAT, {"labels/b.txt": f"{ROW} 0.83 1"}])
    with pytest.raises(RpnError, match=r"predictions.*b\.txt"):
        disk.load()


def test_a_table_of_numbers_and_a_caption_change_nothing(disk):
    disk.write_files(
        [FLAT, "images/train.jpg labels/train.txt", {"results.txt": ROW, "images/train.txt": "a red train"}]
    )
    assert (len(disk.load().boxes), disk.load().splits) == (3, ())


def test_a_coco_file_of_a_category_is_not_the_training_split(disk):
    disk.write_files(["car/a.jpg freight_train/b.jpg", {"car/x.json": ["a.jpg"], "freight_train/x.json": ["b.jpg"]}])
    assert get_default_split(disk.directory, "train") is None


def list_stems(disk, data="", **options):
    return "".join(name.rpartition("/")[2][0] for name in disk.list_images(data, **options))


def get_split_stems(disk, **options):
    return {split: list_stems(disk, split=split, **options) for split in list_splits(disk.directory, **options)}


@pytest.mark.parametrize("data", ["", "data.yaml"])
@pytest.mark.parametrize("unlabelled", [None, "background"])
@pytest.mark.parametrize(
    "files",
    [
        ["images/train/more/c.jpg", {"labels/train/more/c.txt": f"{ROW} 0.9"}],
        ["images/train/c.jpg images/train/c.xml"],
        ["images/train/c.jpg labels/train/c.json"],
    ],
)
def test_an_image_whose_label_file_is_excluded_is_not_background(disk, files, unlabelled, data):
    disk.write_files([SPLITS, *files, {"data.yaml": YAML}])
    assert list_stems(disk, data, unlabelled=unlabelled) == "ab"
    assert "image-label-excluded" in [finding.kind for finding in disk.load(data).findings]


def test_only_a_generated_file_in_the_label_directory_excludes_a_background_image(disk):
    disk.write_files([FLAT, "images/c.jpg"])
    disk.write_voc("voc/c.xml", boxes=[])
    for directory, expected in ("proposals", "abc"), ("labels", "ab"):
        write_label_files(disk.directory / directory, {"c.txt": disk.directory / "images/c.jpg"}, [ROW.encode()], [])
        assert list_stems(disk) == expected


@pytest.mark.parametrize(("images", "labels"), [("images/train", "annotations/"), ("train", "")])
@pytest.mark.parametrize("label_format", ["coco", "cvat"])
def test_a_split_does_not_take_the_images_of_another(disk, images, labels, label_format):
    disk.write_image(f"{images}/a.jpg")
    for split in "train", "val":
        if label_format == "coco":
            disk.write_coco(f"{labels}{split}.json", ["a.jpg"])
        else:
            disk.write_cvat(f"{labels}{split}.xml", {"a.jpg": [BOX]})
    assert disk.list_images(split="train") == [f"{images}/a.jpg"]
    with pytest.raises(RpnError, match="Found no file"):
        disk.load(split="val")


DAY_AND_NIGHT = ["day/a.jpg day/a.txt", {"train.txt": "/old/day/a.jpg", "val.txt": "/old/night/a.jpg"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/a.jpg train/a.txt", {"data.yaml": "train: train\nval: valid\nnc: 1"}], "declares valid"),
        ([FLAT, {"data.yaml": "train: /x/cars/images\nval: /x/holdout/images\nnc: 1"}], "declares /x/"),
        ([FLAT, {"data.yaml": "train: images\nval: /x/holdout/images\nnc: 1"}], "declares /x/holdout"),
        (DAY_AND_NIGHT, r"val\.txt"),
        ([*DAY_AND_NIGHT, {"data.yaml": "train: train.txt\nval: val.txt\nnc: 1"}], "no file.*night"),
    ],
)
def test_other_images_do_not_replace_a_declared_split(disk, files, expected, monkeypatch):
    disk.write_files([*files, "../work/valid/c.jpg ../work/valid/c.txt"])
    monkeypatch.chdir(disk.directory / "../work")
    with pytest.raises(RpnError, match=expected):
        disk.load(split="val")


def test_a_relative_path_may_start_at_the_working_directory(disk, monkeypatch):
    disk.write_files([*(f"work/pets/{name}" for name in SPLITS.split()), {"a/b/data.yaml": f"path: pets\n{YAML}"}])
    monkeypatch.chdir(disk.directory / "work")
    assert list_stems(disk, "a/b/data.yaml", split="val") == "b"


@pytest.mark.parametrize(
    "declaration",
    [
        {"data.yaml": "train: images/val\nval: images/train\nnc: 1"},
        {"obj.data": "train = 1.txt\nvalid = 2.txt", "1.txt": "b.jpg", "2.txt": "a.jpg"},
    ],
)
def test_the_images_option_keeps_the_declared_splits(disk, declaration):
    disk.write_files([SPLITS, declaration])
    assert list_stems(disk, split="val", images=disk.directory / "images") == "a"


def test_an_images_option_that_contradicts_the_yaml_is_an_error(disk):
    disk.write_files([SPLITS, "copy/a.jpg copy/b.jpg", {"data.yaml": YAML}])
    with pytest.raises(RpnError, match=r"data\.yaml declares its images"):
        disk.load(images=disk.directory / "copy")


ABC = "images/a.jpg images/b.jpg images/c.jpg"
LISTS = {"train.txt": "images/a.jpg\nimages/c.jpg", "val.txt": "b"}


@pytest.mark.parametrize(
    "files",
    [
        [ABC, {"annotations.json": ["a.jpg", "b.jpg", "c.jpg"]}, LISTS],
        [ABC, {"annotations/train.json": ["a.jpg", "b.jpg", "c.jpg"]}, LISTS],
        [ABC, {"annotations.json": ["a.jpg", "c.jpg"], "val.json": ["b.jpg"]}],
        [ABC, {"all.json": ["a.jpg", "b.jpg", "c.jpg"], "val.json": ["b.jpg"]}],
        ["train/a.jpg val/b.jpg train/c.jpg", {"labels.json": ["train/a.jpg", "val/b.jpg", "train/c.jpg"]}],
    ],
)
def test_coco_follows_lists_and_directories_and_its_remainder_is_train(disk, files):
    disk.write_files(files)
    assert get_split_stems(disk) == {"train": "ac", "val": "b"}
    assert (list_stems(disk, split="train", limit=1), len(disk.load())) == ("a", 3)


@pytest.mark.parametrize("template", ["{}.json", "annotations/instances_{}2017.json", "{}/_annotations.coco.json"])
@pytest.mark.parametrize(
    "content", ["", "version https://git-lfs.github.com/spec/v1\n", '{"images": [{"id": 1}', '{"images": []}']
)
def test_an_invalid_annotation_file_still_declares_its_split(disk, template, content):
    names = {"train": ["a.jpg"], "val": content, "test": ["c.jpg"]}
    disk.write_files(
        ["train/a.jpg val/b.jpg test/c.jpg", {template.format(key): value for key, value in names.items()}]
    )
    assert get_default_split(disk.directory, "val") in ("val", "val2017")
    for split in None, "val":
        with pytest.raises(RpnError, match=template.format("val")):
            disk.load(split=split)


def test_a_cvat_file_is_recognized_between_long_metadata_and_a_long_image(disk):
    disk.write_image("images/a.jpg")
    path = disk.write_cvat("annotations.xml", {"a.jpg": [BOX] * 200})
    path.write_text(path.read_text().replace("<version>", f"<meta>{'<label/>' * 999}</meta><version>"))
    assert [len(disk.load(name).boxes) for name in ("", path.name)] == [200, 200]


def test_a_directory_of_empty_label_files_is_background(disk):
    disk.write_files(["cats/a.jpg cats/a.txt background/b.jpg", {"background/b.txt": ""}])
    assert list_stems(disk) == "ba"


def test_split_lists_with_a_date_are_found_among_label_files(disk):
    disk.write_files([f"n{index}.jpg n{index}.txt" for index in range(40)])
    disk.write_files([{"train_20240101.txt": "n0.jpg", "val_20240101.txt": "n1.jpg"}])
    assert list_splits(disk.directory) == ["train_20240101", "val_20240101"]


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("txt", {"logs/training.txt": "epoch 1 loss 0.3", "logs/val.txt": "0.3\n0.2"}),
        ("xml", {"test.txt": "hello world"}),
        ("txt", {"yolov5/data/coco128.yaml": "path: ../coco128\ntrain: images/train2017\nnames: [person]"}),
        ("txt", {"yolov5/data/x.yaml": "path: ../x\ntrain: images\nnc: 1", "yolov5/data/images/bus.jpg": None}),
        ("xml", {"data.yaml": YAML, "example.txt": ROW}),
        ("txt", {"best_openvino_model/metadata.yaml": "task: detect\nnames:\n  0: dog"}),
        ("txt", {"runs/detect/val/val_batch0_pred.jpg": None}),
    ],
)
def test_a_stray_file_changes_nothing(disk, suffix, files):
    disk.write_files([SPLITS.replace("txt", suffix), {"classes.txt": "cat"}, files])
    assert get_split_stems(disk, unlabelled="background") == {"train": "a", "val": "b"}
    assert (disk.load().category_names, len(list_splits(disk.directory))) == (("cat",), 2)


def test_a_list_may_have_boxes_after_each_path(disk):
    disk.write_files([FLAT.replace("txt", "xml"), {"train.txt": "images/a.jpg 1,5,30,30,0 2,6,9,9,1", "val.txt": "b"}])
    assert get_split_stems(disk) == {"train": "a", "val": "b"}


def test_an_unlabelled_image_in_no_split_is_excluded(disk):
    disk.write_files([ABC, "labels/train/a.txt labels/val/b.txt"])
    assert (list_stems(disk), disk.load().findings[0].examples) == ("ab", ("images/c.jpg",))


@pytest.mark.parametrize("name", ["image_names", "img", "png"])
def test_a_subdirectory_may_be_named_like_an_image_directory(disk, name):
    disk.write_files([SPLITS, f"images/train/{name}/c.jpg labels/train/{name}/c.txt", {"data.yaml": YAML}])
    assert len(disk.load().boxes) == 3


@pytest.mark.parametrize("names", ["\n  - 0: cat", " {0: [cat]}", " cat, dog"])
def test_malformed_class_names_are_an_error(disk, names):
    disk.write_files([SPLITS, {"data.yaml": f"train: images/train\nnames:{names}"}])
    with pytest.raises(RpnError, match=r"data\.yaml.*(names|class list)"):
        disk.load()


@pytest.mark.parametrize(
    "files",
    [
        ["test-1/train/a.jpg test-1/train/a.xml test-1/valid/b.jpg test-1/valid/b.xml"],
        ["test-1/images/train/a.jpg test-1/labels/a.txt test-1/images/valid/b.jpg test-1/labels/b.txt"],
        ["test-1/train/a.jpg test-1/valid/b.jpg", {"test-1/train/x.json": ["a.jpg"], "test-1/valid/x.json": ["b.jpg"]}],
    ],
)
def test_the_directory_above_all_splits_is_not_a_split(disk, files):
    disk.write_files(files)
    assert get_split_stems(disk) == {"train": "a", "valid": "b"}


def test_every_followed_file_is_a_declaration(disk):
    files = {"data.yaml": "train: 1.txt\nval: 2.txt\nnames: x.names", "x.names": "cat"}
    disk.write_files([FLAT, files := files | {"1.txt": "images/a.jpg", "2.txt": "images/b.jpg"}])
    assert disk.load().declarations == tuple((disk.directory / name).as_posix() for name in files)
