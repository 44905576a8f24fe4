import json
import pickle
import pickletools
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rpn_cli.errors import RpnError
from rpn_cli.formats import FORMATS
from rpn_cli.formats.base import FileFormat
from rpn_cli.formats.reading import read_proposals
from rpn_cli.formats.writing import get_format, prepend_ground_truth, select_format, write_proposals
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.outputs import is_generated_file
from rpn_cli.proposals import NO_PROPOSALS, Proposals

FILE_FORMATS = [name for name in FORMATS if isinstance(get_format(name), FileFormat)]


@pytest.fixture
def export(tmp_path):
    def write(name, dataset, proposals, **options):
        paths = [tmp_path / "images" / file_name for file_name in dataset.file_names]
        write_proposals(tmp_path / "out", name, dataset, paths, iter(proposals), **options)
        return tmp_path / "out"

    return write


def fail_if_consumed():
    pytest.fail("the model was run")
    yield


@pytest.mark.parametrize("ids", [(30, 4, 17), ("frame-é", "007", 1), ("caf\udce9", 1, 2)])
@pytest.mark.parametrize("name", FILE_FORMATS)
def test_reading_back_gives_the_same_boxes_and_rank(export, make_dataset, proposals, name, ids):
    dataset = make_dataset(dict(zip(ids, ["left/caf\udce9.jpg", "right\\b.jpg", "写真.jpg"])))
    read = dict(read_proposals(export(name, dataset, proposals), dataset))
    for index, written in enumerate(proposals):
        boxes, scores = read.get(index, NO_PROPOSALS)
        np.testing.assert_array_equal(boxes, written.boxes)
        np.testing.assert_array_equal(scores.round(7), written.scores)


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_no_proposals_at_all(export, dataset, name):
    read = read_proposals(export(name, dataset, [NO_PROPOSALS] * 3), dataset)
    assert sum(len(image.boxes) for _, image in read) == 0


def test_pycocotools_scores_the_results(export, dataset, proposals):
    path = export("coco", dataset, [prepend_ground_truth(dataset, i, image) for i, image in enumerate(proposals)])
    truth = COCO(dataset.path)
    run = COCOeval(truth, truth.loadRes(str(path)), "bbox")
    run.params.useCats = 0
    run.evaluate()
    run.accumulate()
    assert run.eval["recall"][:, 0, 0, 0].mean() == 1


def test_labelled_boxes_outscore_every_proposal(dataset):
    boxes, scores = prepend_ground_truth(dataset, 0, Proposals(np.ones((1, 4)), np.ones(1)))
    assert boxes.tolist() == [[10, 20, 30, 40], [1, 1, 1, 1]]
    assert scores.tolist() == [2, 1]


def test_detectron2_layout(export, dataset, proposals):
    content = pickle.loads(export("detectron2", dataset, proposals).read_bytes())
    assert content.keys() == {"ids", "boxes", "objectness_logits", "bbox_mode"}
    assert (content["ids"], content["bbox_mode"]) == ([30, 4, 17], 0)
    assert [boxes.shape for boxes in content["boxes"]] == [(40, 4), (0, 4), (3, 4)]
    assert [scores.shape for scores in content["objectness_logits"]] == [(40,), (0,), (3,)]
    np.testing.assert_array_equal(content["boxes"][2], xywh_to_xyxy(proposals[2].boxes))
    assert content["boxes"][0].flags.writeable


def test_mmdet_layout(export, dataset, proposals):
    content = pickle.loads(export("mmdet", dataset, proposals).read_bytes())
    assert list(content) == ["left/a.jpg", "right/a.jpg", "images/b.jpg"]
    assert content["right/a.jpg"]["bboxes"].shape == (0, 4)
    np.testing.assert_array_equal(content["images/b.jpg"]["bboxes"], xywh_to_xyxy(proposals[2].boxes))


@pytest.mark.parametrize("name", ["detectron2", "mmdet"])
def test_pickles_name_no_private_numpy_module(export, dataset, proposals, name):
    words = {word for _, word, _ in pickletools.genops(export(name, dataset, proposals).read_bytes())}
    assert {word for word in words if str(word).startswith("numpy")} == {"numpy"}


def test_npz_describes_itself(export, dataset, proposals):
    with np.load(export("npz", dataset, proposals)) as arrays:
        assert arrays["offsets"].tolist() == [0, 40, 40, 43]
        assert arrays["image_ids"].tolist() == ["30", "4", "17"]
        assert str(arrays["box_format"]).startswith("x1, y1, x2, y2")
        np.testing.assert_array_equal(arrays["boxes"][40:], xywh_to_xyxy(proposals[2].boxes))


def test_coco_dataset_is_complete_and_has_integer_ids(export, make_dataset, proposals):
    dataset = make_dataset({"x": "a.jpg", "y": "b.jpg", "z": "c.jpg"})
    content = json.loads(export("coco-dataset", dataset, proposals).read_bytes())
    assert content["images"][2] == {"id": 3, "source_id": "z", "file_name": "c.jpg", "width": 4000, "height": 3000}
    assert [a["id"] for a in content["annotations"]] == list(range(1, 44))
    last, box = content["annotations"][-1], proposals[2].boxes[-1].tolist()
    assert (last["image_id"], last["bbox"], last["area"]) == (3, box, box[2] * box[3])
    assert (last["category_id"], last["iscrowd"], last["segmentation"]) == (content["categories"][0]["id"], 0, [])


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_writing_does_not_gather_the_boxes(export, make_dataset, name):
    images, count = 60 if "coco" in name else 600, 500
    dataset = make_dataset({i: f"{i}.jpg" for i in range(images)})
    tracemalloc.start()
    path = export(name, dataset, (Proposals(np.ones((count, 4)), np.ones(count)) for _ in range(images)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    total_size = images * count * 5 * 8  # bytes of every box and score in float64
    assert peak < min(path.stat().st_size, total_size) / 2


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_a_failed_export_leaves_the_old_file(export, dataset, proposals, name, tmp_path):
    def generate_then_fail():
        yield proposals[0]
        raise RpnError("unreadable image")

    (tmp_path / "out").write_text("old")
    with pytest.raises(RpnError, match="unreadable image"):
        export(name, dataset, generate_then_fail(), overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"labels.json", "out"}
    assert (tmp_path / "out").read_text() == "old"


def test_validation_comes_before_the_model_runs(export, make_dataset, tmp_path):
    dataset = make_dataset({1: "monday/cam/a.jpg", 2: "tuesday/cam/a.jpg"})
    with pytest.raises(RpnError, match=r"monday.*tuesday.*'cam/a.jpg'"):
        export("mmdet", dataset, fail_if_consumed())
    for name in "coco-dataset", "yolo":
        with pytest.raises(RpnError, match=r"suffix.*a\.jpg.*a\.png"):
            export(name, make_dataset({1: "a.jpg", 2: "a.png"}), fail_if_consumed())
    with pytest.raises(RpnError, match="is a directory"):
        write_proposals(tmp_path, "npz", dataset, [], fail_if_consumed())
    with pytest.raises(RpnError, match="job's inputs"):
        write_proposals(dataset.path, "coco", dataset, [], fail_if_consumed())


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_added_labels_are_not_read_as_proposals(export, dataset, proposals, name):
    path = export(name, dataset, [prepend_ground_truth(dataset, i, image) for i, image in enumerate(proposals)])
    np.testing.assert_array_equal(dict(read_proposals(path, dataset))[0].boxes, proposals[0].boxes)


@pytest.mark.parametrize("name", ["coco", "detectron2"])
def test_numbered_images_are_named_too(export, make_dataset, proposals, tmp_path, name):
    directory = replace(make_dataset({1: "a.jpg", 2: "b.jpg", 3: "caf\udce9.jpg"}), path=tmp_path)
    read = dict(read_proposals(export(name, directory, proposals), make_dataset({1: "caf\udce9.jpg"})))
    np.testing.assert_array_equal(read[0].boxes, proposals[2].boxes)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_tools_that_apply_exif_get_upright_boxes(export, dataset, orientation):
    dataset = replace(dataset, sizes=dataset.sizes // 50)
    image = Image.new("L", (80, 60))
    image.paste(255, (5, 10, 25, 22))
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    expected = upright.getbbox()
    proposals, orientations = [Proposals(np.array([[5.0, 10, 20, 12]]), np.ones(1))] * 3, {1: orientation}
    for name, boxes_in in ("detectron2", lambda c: c["boxes"][1]), ("mmdet", lambda c: c["right/a.jpg"]["bboxes"]):
        path = export(name, dataset, proposals, orientations=orientations)
        np.testing.assert_array_equal(boxes_in(pickle.loads(path.read_bytes())), [expected])
        assert [image.boxes.tolist() for _, image in read_proposals(path, dataset)] == [[[5, 10, 20, 12]]] * 3
    path = export("coco-dataset", dataset, proposals, orientations=orientations)
    content = json.loads(path.read_bytes())
    assert (content["images"][1]["width"], content["images"][1]["height"]) == upright.size
    np.testing.assert_array_equal(xywh_to_xyxy(np.array(content["annotations"][1]["bbox"])), expected)
    assert [image.boxes.tolist() for _, image in read_proposals(path, dataset)] == [[[5, 10, 20, 12]]] * 3
    path.unlink()
    row = np.loadtxt(export("yolo", dataset, proposals, orientations=orientations) / "set/right/a.txt")
    x, y, width, height = row[1:] * np.tile(upright.size, 2)
    np.testing.assert_allclose([x - width / 2, y - height / 2, x + width / 2, y + height / 2], expected, atol=1e-5)


@pytest.mark.parametrize("count", [0, 5000])
@pytest.mark.parametrize("name", FILE_FORMATS)
def test_generated_files_are_recognised(export, dataset, name, count):
    assert is_generated_file(export(name, dataset, [Proposals(np.ones((count, 4)), np.ones(count))] * 3))


def test_other_files_are_not_recognised_as_generated(export, dataset, proposals, tmp_path):
    generated = export("coco-dataset", dataset, proposals).read_bytes()
    results = export("coco", dataset, proposals).read_bytes()
    np.savez(tmp_path / "weights.npz", **np.load(export("npz", dataset, proposals)))
    for content in (
        generated.replace(b'"iscrowd":0', b'"iscrowd":1', 1),
        results.replace(b'"image_id":30', b'"image_id":31', 1),
        results.replace(b'"image_id":30', b'"image_id":31', 1).rstrip(),
        dataset.path.read_bytes(),
        (tmp_path / "weights.npz").read_bytes(),
        pickle.dumps({"ids": [1], "model": np.ones(3)}, 4),
        b'[\n{"image_id":1,"bbox":[1,2,3,4],"category_id":1}\n]',
        b"\xff\xd8\xff\xe0 a JPEG",
    ):
        (tmp_path / "out").write_bytes(content)
        with pytest.raises(RpnError, match="overwrite"):
            export("npz", dataset, fail_if_consumed())


def test_yolo_files_have_ultralytics_label_paths(make_dataset, proposals, tmp_path):
    dataset = make_dataset({1: "train/a.jpg", 2: "train/b.c.jpg", 3: "train/deep/a.jpg"})
    paths = [tmp_path / "images" / name for name in dataset.file_names]
    for out in tmp_path / "labels", tmp_path / "labels", tmp_path / "other":
        write_proposals(out, "yolo", dataset, paths, proposals)
    rows = {path.relative_to(tmp_path).as_posix(): path.read_text().count("\n") for path in tmp_path.rglob("*.txt")}
    counts = {"a.txt": 40, "b.c.txt": 0, "deep/a.txt": 3}
    assert rows == {f"{top}/{name}": count for top in ("labels/train", "other") for name, count in counts.items()}
    (tmp_path / "other/b.c.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(RpnError, match=r"b\.c\.txt.*never replaced"):
        write_proposals(tmp_path / "other", "yolo", dataset, paths, fail_if_consumed())


def test_yolo_files_of_a_datasets_other_images_stay(make_dataset, proposals, tmp_path):
    for out, expected in ("labels", {"a.txt", "b.txt"}), ("other", {"a.txt", "b.txt"}):
        for name in "train/a.jpg", "val/b.jpg":
            write_proposals(
                tmp_path / out, "yolo", make_dataset({1: name}), [tmp_path / "images" / name], proposals[:1]
            )
        assert {path.name for path in (tmp_path / out).rglob("*.txt")} == expected


def test_added_labels_alone_are_rejected(export, dataset):
    path = export("coco", dataset, [prepend_ground_truth(dataset, index, NO_PROPOSALS) for index in range(3)])
    with pytest.raises(RpnError, match="every box scores 2"):
        list(read_proposals(path, dataset))


def test_selecting_a_format():
    assert select_format(Path("a.JSON"), None) == "coco"
    assert select_format(Path("a.npz"), None) == "npz"
    assert select_format(Path("a.json"), "coco-dataset") == "coco-dataset"
    with pytest.raises(RpnError, match=r"a\.pkl.*`format`.*detectron2, mmdet"):
        select_format(Path("a.pkl"), None)
