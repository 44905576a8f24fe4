import json
import os
import pickle
import sys
import tracemalloc
import types
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask

from rpn_cli.errors import RpnError
from rpn_cli.formats import FORMATS, coco
from rpn_cli.formats.reading import read_proposals
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import Proposals

XYXY = np.array([[0, 0, 5, 5], [10, 20, 40, 60]], np.float32)
SCORES = np.array([-3, 2], np.float32)
RANKED = [[10, 20, 30, 40], [0, 0, 5, 5]]
RESULT = {"image_id": 30, "category_id": 5, "bbox": [10, 20, 30, 40], "score": 0.5}


@pytest.fixture
def read(tmp_path, dataset):
    """{image index: ranked xywh boxes} from a file's bytes."""

    def read_bytes(data, against=dataset):
        (tmp_path / "file").write_bytes(data)
        return {index: image.boxes.tolist() for index, image in read_proposals(tmp_path / "file", against)}

    return read_bytes


def encode_results(*changes):
    return json.dumps([{**RESULT, **change} for change in changes]).encode()


def encode_detectron2(**changes):
    return pickle.dumps({"ids": [30], "boxes": [XYXY], "objectness_logits": [SCORES], **changes})


def encode_mmdet(*keys):
    return pickle.dumps({key: {"bboxes": np.array([[0, 0, n, n]])} for n, key in enumerate(keys, 1)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_as_people_save_them(read, encoding):
    quoted = {"image_id": "30", "bbox": ["0", "0", "5", "5.0"], "score": "0.1", "note": "é"}
    text = json.dumps([quoted, {**RESULT, "category_id": 999}], indent=2, ensure_ascii=False)
    assert read(text.encode(encoding)) == {0: RANKED}


@pytest.mark.parametrize("length", [7, 20, 50])
@pytest.mark.parametrize("extra", [None, "a},{b", [{"x": 1}, {"y": 2}]])
def test_a_long_list_is_read_in_chunks(read, monkeypatch, extra, length):
    monkeypatch.setattr(coco, "CHUNK_SIZE", length)
    data = encode_results({"bbox": RANKED[1], "score": 0}, {"image_id": 17, "extra": extra}, {"image_id": "30"})
    assert read(data) == {0: RANKED, 2: RANKED[:1]}


@pytest.mark.parametrize("length", [7, 50, 1000])
@pytest.mark.parametrize(
    "order", [("info", "images", "annotations"), ("annotations", "images"), ("images", "annotations")]
)
def test_a_full_file_is_read_in_chunks(read, monkeypatch, order, length):
    monkeypatch.setattr(coco, "CHUNK_SIZE", length)
    chunks = {
        "info": {"annotations": [RESULT, RESULT, RESULT]},
        "images": [{"id": 30}, {"id": 4}, {"id": 17}],
        "annotations": [RESULT | {"bbox": RANKED[1], "score": 0}, RESULT | {"image_id": 17}, RESULT],
    }
    assert read(json.dumps({key: chunks[key] for key in order}).encode()) == {0: RANKED, 1: [], 2: RANKED[:1]}


def test_a_full_file_takes_no_more_memory_than_results(make_dataset, tmp_path):
    dataset, peaks = make_dataset({i: f"{i}.jpg" for i in range(60)}), []
    for name in "coco", "coco-dataset":
        write_proposals(tmp_path / name, name, dataset, [], [Proposals(np.ones((1000, 4)), np.ones(1000))] * 60)
        tracemalloc.start()
        read_proposals(tmp_path / name, dataset)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("bbox", [{}, {"bbox": []}, {"bbox": None}])
@pytest.mark.parametrize("shrunk", [1, 10])
def test_results_with_masks_alone(read, bbox, shrunk):
    size = 3000 // shrunk, 4000 // shrunk
    [rle] = mask.frPyObjects(np.array([RANKED[0]], float) / shrunk, *size)
    masks = [{"size": size, "counts": rle["counts"].decode()}, [[0, 0, 5 / shrunk, 0, 5 / shrunk, 5 / shrunk]]]
    records = [{"image_id": 30, "segmentation": segmentation, "score": 0.5, **bbox} for segmentation in masks]
    np.testing.assert_allclose(read(json.dumps(records).encode())[0], RANKED)


def test_names_take_precedence_over_ids(read, make_dataset):
    dataset = make_dataset({0: "1.jpg", 1: "cafe\u0301.jpg", 2: "x/a.jpg", 3: "y/a.jpg", 4: "z.jpg"})
    named = [(1, "/old/1.jpg"), (1, None), (2, "caf\xe9.jpg"), (3, "a.jpg"), (4, None), (None, "C:\\x\\a.jpg")]
    data = encode_results(
        *({"image_id": i, "file_name": name, "bbox": [0, 0, n, n]} for n, (i, name) in enumerate(named, 1))
    )
    matches = {index: [box[2] for box in boxes] for index, boxes in read(data, dataset).items()}
    assert matches == {0: [1, 2], 1: [3], 2: [6], 3: [4], 4: [5]}


@pytest.mark.parametrize("image_id", ["b", "b.jpg", "val/b.png"])
def test_text_ids_may_be_names(read, image_id):
    assert read(encode_results({"image_id": image_id})) == {2: RANKED[:1]}


@pytest.mark.parametrize("name", ["npz", "coco-dataset"])
def test_declared_names_and_sizes_take_precedence(make_dataset, proposals, tmp_path, name):
    made_for, path = make_dataset({1: "a.jpg", 2: "b.jpg", 3: "c.jpg"}), tmp_path / "out"
    write_proposals(path, name, made_for, [], proposals)
    other = make_dataset({1: "c.jpg", 2: "b.jpg", 3: "a.jpg"})
    np.testing.assert_array_equal(dict(read_proposals(path, other))[2].boxes, proposals[0].boxes)
    halved = dict(read_proposals(path, replace(other, sizes=other.sizes // 2)))
    np.testing.assert_array_equal(halved[2].boxes, proposals[0].boxes / 2)
    with pytest.raises(RpnError, match="4000x3000 there and 3000x4000 here"):
        read_proposals(path, replace(other, sizes=other.sizes[:, ::-1]))
    renamed = make_dataset({1: "x.jpg", 2: "y.jpg", 3: "z.jpg"})
    with pytest.raises(RpnError, match=r'None of the 3 images.*proposal_ids="ids"'):
        read_proposals(path, renamed)
    np.testing.assert_array_equal(dict(read_proposals(path, renamed, proposal_ids="ids"))[0].boxes, proposals[0].boxes)


@pytest.mark.parametrize(
    ("scores", "scored"),
    [([2, 1, 0.5], 2), ([2, 2, 1], 3), ([2, 0.5, -0.1], 3), ([2, 1.5, 0.5], 3), ([3, 2, 0.5], 3), ([2, 1, 0], 3)],
)
def test_a_score_of_2_is_a_label_only_among_probabilities(read, scores, scored):
    assert len(read(encode_results(*({"score": score} for score in scores)))[0]) == scored


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_detectron2_in_every_protocol(read, protocol):
    boxes = [np.asfortranarray(XYXY), XYXY.astype(">f8"), np.zeros((0, 4))]
    content = {"ids": [np.int64(17), "30", 4], "boxes": boxes, "objectness_logits": [SCORES, SCORES, np.zeros(0)]}
    assert read(pickle.dumps(content, protocol)) == {0: RANKED, 1: [], 2: RANKED}


def test_a_pickle_from_numpy_1(read):
    data = pickle.dumps({"indexes": np.array([30]), "boxes": [XYXY], "scores": [SCORES]}, 2)
    assert b"numpy._core" in data
    assert read(data.replace(b"numpy._core", b"numpy.core")) == {0: RANKED}


def test_other_box_layouts(read):
    assert read(encode_detectron2(bbox_mode=1)) == {0: [[10, 20, 40, 60], [0, 0, 5, 5]]}
    assert read(encode_detectron2(cfg="RPN: {}")) == {0: [[10, 20, 31, 41], [0, 0, 6, 6]]}


@pytest.mark.parametrize("tensors", [False, True])
def test_mmdet_3_instance_data(read, monkeypatch, tensors):
    home = "mmengine.structures.instance_data"
    for name in "mmengine", home:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules[home].InstanceData = type("InstanceData", (), {"__module__": home})
    entry = sys.modules[home].InstanceData()
    table = np.vstack([np.zeros(5), np.column_stack([XYXY, SCORES])]).astype(np.float32)
    if tensors:
        table = pytest.importorskip("torch").from_numpy(table)
    vars(entry).update(_data_fields={"bboxes", "scores"}, bboxes=table[1:, :4], scores=table[1:, 4])
    assert read(pickle.dumps({"right/a.jpg": entry}, 2)) == {1: RANKED}


def test_mmdet_2_list(read):
    content = [np.column_stack([XYXY, SCORES]), np.zeros((0, 5)), XYXY[::-1]]
    assert read(pickle.dumps(content)) == {0: RANKED, 1: [], 2: RANKED}


def test_mmdet_keys_find_their_images(read, make_dataset):
    dataset = make_dataset({1: "left/a.jpg", 2: "D:\\old\\B.JPG", 3: "c.jpg", 4: "left/d.jpg"})
    matches = read(encode_mmdet("right/a.jpg", "left/a.jpg", "val/b.jpg", "val/c.jpg", "right/d.jpg"), dataset)
    assert {index: boxes[0][2] for index, boxes in matches.items()} == {0: 2, 1: 3, 2: 4}


@pytest.mark.parametrize("name", FORMATS)
def test_a_subset_is_scored_and_an_unrelated_file_rejected(make_dataset, proposals, tmp_path, caplog, name):
    full = make_dataset({1: "a.jpg", 2: "b.jpg", 3: "c.jpg"})
    path = tmp_path / "out"
    write_proposals(path, name, full, [tmp_path / file for file in full.file_names], [proposals[0]] * 3)
    assert [index for index, _ in read_proposals(path, make_dataset({9: "z.jpg", 3: "c.jpg"}))] == [1]
    assert "Skipped 2 of the 3 images" in caplog.text
    assert "no proposals for 1 of the labelled images" in caplog.text
    with pytest.raises(RpnError, match="None of the 3 images"):
        read_proposals(path, make_dataset({9: "z.jpg"}))


INVALID_FILES = {
    "valid JSON": encode_results({})[:-9],
    "score that is not finite": encode_results({"score": float("nan")}),
    r"\$\[3000\]": encode_results(*[{}] * 3000, {"score": "high"}, *[{}] * 3000),
    "save it as UTF-8": encode_results({"note": "?"}).replace(b"?", b"\xe9"),
    "not finite": encode_results({"bbox": [0, 0, "inf", 1]}),
    "negative width": encode_results({"bbox": [9, 9, -1, 1]}),
    r"`bbox` of four.*\$\[1\]": encode_results({}, {"bbox": [1, 2, 3, 4, 5]}),
    "`score`": b'[{"image_id": 30, "bbox": [1, 2, 3, 4]}]',
    "not an npz, a pickle": b"\xff\xd8\xff\xe0 a JPEG",
    "pickle is corrupt": encode_detectron2()[:-20],
    "corrupt, or not an npz": b"PK\x03\x04 cut off",
    "neither a dict nor a list": pickle.dumps(XYXY),
    "neither Detectron2's": pickle.dumps({"model": {}}),
    "no list of 'ids'": encode_detectron2(ids=None),
    "2 image ids for 1": encode_detectron2(ids=[30, 4]),
    "image 30 more than once": encode_detectron2(ids=[30, "30"], boxes=[XYXY] * 2, scores=[SCORES] * 2),
    "bbox_mode is 4": encode_detectron2(bbox_mode=4),
    "image 30 .* shapes": encode_detectron2(scores=[SCORES[:1]]),
    "not arrays of numbers": encode_detectron2(boxes=[[[1, 2], [3]]]),
    "array of type object": encode_detectron2(boxes=[XYXY.astype(object)]),
    "by position": pickle.dumps([XYXY]),
    "one array per image": pickle.dumps([[XYXY]] * 3),
    "match the image 'b.jpg'": encode_mmdet("x/b.jpg", "y/b.jpg"),
    "valid `segmentation`": encode_results({"bbox": None, "segmentation": {"size": [5, 5], "counts": "?~"}}),
    "matches 2": encode_mmdet("val/a.jpg"),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_a_bad_file_gets_one_clear_line(read, tmp_path, message):
    with pytest.raises(RpnError, match=message) as caught:
        read(INVALID_FILES[message])
    assert str(tmp_path / "file") in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_missing_file(dataset, tmp_path):
    with pytest.raises(RpnError, match=r"Cannot read .*gone\.json"):
        read_proposals(tmp_path / "gone.json", dataset)


def test_a_newer_npz_is_rejected(dataset, tmp_path):
    np.savez(tmp_path / "new.npz", format_version=2)
    with pytest.raises(RpnError, match=r"version 2.*upgrade"):
        read_proposals(tmp_path / "new.npz", dataset)


def test_files_cannot_run_code(dataset, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "file.pkl").write_bytes(encode_detectron2(boxes=[CreatesDirectory()]))
    np.savez(tmp_path / "file.npz", format_version=1, image_ids=np.array([CreatesDirectory()]))
    for name in "file.pkl", "file.npz":
        with pytest.raises(RpnError):
            read_proposals(tmp_path / name, dataset)
    assert not (tmp_path / "ran").exists()


def write_predictions(directory, files, encoding="utf-8"):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode(encoding))
    return directory


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("rows", "expected_order"),
    [
        ("0 .5 .5 .5 .5 0.2\n3 .25 .5 .5 1 0.9\n", [1, 0]),
        ("0\t0,5\t0,5\t0,5\t0,5\t0,2\r\n\r\ncat\t0,25\t0,5\t0,5\t1\t0,9", [1, 0]),
        ("0 .5 .5 .5 .5 0.2 7\n0 .25 .5 .5 1 0.9\n", [1, 0]),
        ("0 .5 .5 .5 .5\n0 .25 .5 .5 1\n", [0, 1]),
        ("0 .5 .5 .5 .5 1\n0 .25 .5 .5 1 2\n", [0, 1]),
    ],
    ids=["confidence", "spreadsheet", "confidence and track id", "no confidence", "track id"],
)
def test_a_directory_of_yolo_predictions(dataset, tmp_path, rows, expected_order, encoding):
    files = {"labels/right/a.txt": rows, "labels/b.txt": "", "classes.txt": "cat", "notes.txt": "not rows"}
    actual = dict(read_proposals(write_predictions(tmp_path / "predict", files, encoding), dataset))
    boxes = np.array([[1000, 750, 2000, 1500], [0, 0, 2000, 3000]])
    assert actual.keys() == {1, 2} and not len(actual[2].boxes)
    np.testing.assert_allclose(actual[1].boxes, boxes[expected_order])


def test_yolo_predictions_stay_in_their_split(make_dataset, tmp_path):
    files = {"train/labels/1.txt": "0 .5 .5 1 1 .9", "val/labels/1.txt": "0 .5 .5 .5 .5 .9"}
    [(_, image)] = read_proposals(write_predictions(tmp_path / "out", files), make_dataset({1: "val/images/1.jpg"}))
    assert image.boxes.tolist() == [[1000, 750, 2000, 1500]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.txt": "0 .5 .5 .5 .5 .9\n0 .1 .1 .5 .1 .3 .4"}, r"line 2 of b\.txt"),
        ({"b.txt": "0 .5 .5 .5 wide"}, r"line 1 of b\.txt"),
        ({"b.txt": "0 .5 .5 .5 .5 .9", "left/a.txt": "0 .5 .5 .5 .5"}, r"left/a\.txt has a row without a confidence"),
        ({"b.txt": "\xe9 .5 .5 .5 .5"}, r"b\.txt.*UTF-8"),
        ({"b.txt": "0 .95 .5 .5 .2 .2\n" * 3}, "second column is the confidence"),
        ({"c.txt": "0 .5 .5 .5 .5"}, "None of the 1 images"),
        ({"b.jpg": ""}, "without YOLO"),
    ],
)
def test_invalid_yolo_predictions_are_named(dataset, tmp_path, files, message):
    with pytest.raises(RpnError, match=message):
        read_proposals(write_predictions(tmp_path / "out", files, "latin-1"), dataset)


def test_a_yolo_export_reads_back(dataset, proposals, tmp_path):
    write_proposals(tmp_path / "out", "yolo", dataset, [tmp_path / name for name in dataset.file_names], proposals)
    actual = dict(read_proposals(tmp_path / "out", dataset))
    for index, expected in enumerate(proposals):
        np.testing.assert_allclose(actual[index].boxes, expected.boxes, atol=1e-4)
