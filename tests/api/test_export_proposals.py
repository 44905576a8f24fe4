import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import rpn_cli
from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError
from rpn_cli.formats import FORMATS
from rpn_cli.report.visualization import Canvas
from tests.support import get_error_line, run_rpn


@pytest.fixture
def photos(shapes, tmp_path):
    """Two images alone, in a directory `images`."""
    directory = tmp_path / "data" / "images"
    directory.mkdir(parents=True)
    _, files = load_dataset(shapes)
    for index, name in enumerate(["a.jpg", "b.jpg"], start=1):
        shutil.copy(files.get_path(index), directory / name)
    return directory


@pytest.fixture
def export(trained, tmp_path):
    def run_export(data, out="out.npz", model=trained, **options):
        rpn_cli.export_proposals(data, model=model, out=tmp_path / out, **{"top_k": 3} | options)
        return tmp_path / out

    return run_export


def write_labels(photos, names, boxes=()):
    width, height = Image.open(photos / "a.jpg").size
    images = [{"id": index, "file_name": name, "width": width, "height": height} for index, name in enumerate(names)]
    annotations = [{"image_id": 0, "bbox": box, "category_id": category} for category, box in boxes]
    categories = [{"id": 1, "name": "ellipse"}, {"id": 2, "name": "novel"}]
    path = photos.parent / "labels.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_image_files_are_named_in_results(photos, trained, tmp_path):
    run_rpn(
        "export-proposals",
        photos / "b.jpg",
        photos / "a.jpg",
        "--top-k 1 --model",
        trained,
        "--out",
        tmp_path / "o.json",
    )
    assert [row["file_name"] for row in json.loads((tmp_path / "o.json").read_text())] == ["b.jpg", "a.jpg"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_latin_1_name_and_a_second_run(photos, export, name):
    (photos / "a.jpg").rename(photos / "caf\udce9.jpg")
    for _ in range(2):
        assert export(photos, "out", format=name).exists()


def test_added_labels_are_of_the_models_categories(photos, export):
    def export_added_boxes(boxes, **options):
        arrays = np.load(export(write_labels(photos, ["a.jpg"], boxes), add_ground_truth=True, **options))
        return arrays["boxes"][arrays["scores"] == 2].tolist()

    both = [(1, [0, 0, 10, 10]), (2, [0, 0, 20, 20])]
    assert export_added_boxes(both) == [[0, 0, 10, 10]]
    assert export_added_boxes(both, categories="novel") == [[0, 0, 20, 20]]
    with pytest.raises(RpnError, match=r"trained on.*`categories`"):
        export_added_boxes(both[1:])
    with pytest.raises(RpnError, match="has no labels"):
        export(photos, add_ground_truth=True)


def test_labels_need_not_be_usable(photos, export):
    assert len(np.load(export(write_labels(photos, ["a.jpg"], [(1, [0.1, 0.1, 0.5, 0.5])])))["boxes"]) == 3


def test_mmdet_gets_the_directory_as_spelled_and_every_image(photos, export, tmp_path):
    (tmp_path / "val").symlink_to(photos)
    labels, options = write_labels(photos, ["a.jpg", "./b.jpg"]), {"format": "mmdet", "images": tmp_path / "val"}
    assert list(pickle.loads(export(labels, limit=2, **options).read_bytes())) == ["val/a.jpg", "./b.jpg"]
    assert list(pickle.loads(export(tmp_path / "val", format="mmdet").read_bytes())) == ["val/a.jpg", "val/b.jpg"]
    with pytest.raises(RpnError, match=r"exactly one entry.*`limit`"):
        export(labels, limit=1, **options)
    (photos / "b.jpg").unlink()
    with pytest.raises(RpnError, match=r"exactly one entry.*`skip_missing"):
        export(labels, skip_missing=True, **options)


def test_yolo_labels_read_back_upright(photos, export):
    visualization = Image.open(photos / "a.jpg")
    visualization.getexif()[0x0112] = 6
    visualization.copy().save(photos / "a.jpg", exif=visualization.getexif())
    labels = write_labels(photos, ["a.jpg"])
    [[x1, y1, x2, y2]] = np.load(export(labels, top_k=1))["boxes"]
    export(labels, "data/labels", format="yolo", top_k=1)
    dataset, _ = load_dataset(photos.parent / "labels", unlabelled="skip")
    np.testing.assert_allclose(dataset.boxes, [[visualization.height - y2, x1, y2 - y1, x2 - x1]], atol=1e-4)


def test_yolo_preserves_user_labels(photos, export):
    for data in photos, photos.parent:
        corrected = export(data, "data/labels", format="yolo") / "a.txt"
    corrected.write_text("0 0.5 0.5 0.2 0.2\n")
    for data in photos, photos.parent:
        with pytest.raises(RpnError, match="never replaced"):
            export(data, "data/labels", format="yolo", overwrite=True)
    assert corrected.read_text() == "0 0.5 0.5 0.2 0.2\n"


def test_inputs_and_other_files_are_preserved(photos, export, trained, tmp_path):
    model, labels = shutil.copy(rpn_cli.load(trained).path, tmp_path), write_labels(photos, ["a.jpg"])
    for out in model, labels, photos / "a.jpg":
        with pytest.raises(RpnError, match="inputs"):
            export(labels, out, model, format="npz", overwrite=True)
    with pytest.raises(RpnError, match="overwrite"):
        export(labels, photos / "b.jpg", format="npz")
    assert np.load(export(labels, photos / "b.jpg", format="npz", overwrite=True))["boxes"].shape == (3, 4)


def test_previews_replace_only_previews(photos, export, tmp_path):
    directory = tmp_path / "preview"
    export(photos, preview=directory)
    export(photos / "b.jpg", preview=directory)
    assert sorted(path.name for path in directory.iterdir()) == ["0001-a.jpg", "0001-b.jpg", "0002-b.jpg"]
    shutil.copy(photos / "a.jpg", directory / "0001-b.jpg")
    with pytest.raises(RpnError, match="did not write"):
        export(photos / "b.jpg", preview=directory, overwrite=True)


@pytest.mark.parametrize(("min_score", "expected_count"), [(None, 20), (1e-6, 30)])
def test_a_preview_reports_omitted_boxes(photos, export, tmp_path, caplog, monkeypatch, min_score, expected_count):
    counts = []
    monkeypatch.setattr(Canvas, "draw_scored_boxes", lambda _canvas, xyxy, *_: counts.append(len(xyxy)))
    with caplog.at_level("INFO", "rpn_cli"):
        export(photos, top_k=30, min_score=min_score, preview=tmp_path / "preview")
    assert counts == [expected_count] * 2 and "Drew 2 of the 2 images" in caplog.text
    assert ("only the top 20" in caplog.text) == (expected_count == 20)


def test_an_empty_export_names_the_highest_score(photos, export, caplog):
    highest = np.load(export(photos))["scores"].max()
    assert not len(np.load(export(photos, min_score=1))["boxes"])
    assert float(caplog.text.split("highest score was ")[1].rstrip(".\n")) == pytest.approx(highest, abs=1e-4)


def test_a_top_k_past_the_models_is_honoured(photos, export):
    assert len(np.load(export(photos / "a.jpg", top_k=1200, size=256))["boxes"]) == 1200
    with pytest.raises(RpnError, match="asks for more"):
        export(photos, top_k=50, settings={"top_k": 10})


@pytest.mark.parametrize("option", ["--min-score nan", "--min-score 2", "--min-score high", "--nms nan"])
def test_a_bad_threshold_is_named(photos, trained, tmp_path, option):
    assert option.split()[0] in get_error_line(
        "export-proposals", photos, option, "--model", trained, "--out", tmp_path / "o.npz"
    )


def test_an_unreadable_image_fails_the_command(photos, trained, tmp_path):
    (photos / "b.jpg").write_bytes((photos / "b.jpg").read_bytes()[:-200])
    assert "b.jpg" in get_error_line(
        "export-proposals", photos, "--top-k 1 --model", trained, "--out", tmp_path / "o.npz"
    )
    assert np.load(tmp_path / "o.npz")["offsets"].tolist() == [0, 1, 1]


def test_categories_do_not_filter_proposals(shapes, export):
    with pytest.raises(RpnError, match="`categories` has no effect"):
        export(shapes, categories="ellipse")


def test_detectron2_requires_the_original_image_ids(photos, export):
    for split, name in ("train", "a.jpg"), ("val", "b.jpg"):
        write_labels(photos, [name], [(1, [1, 1, 9, 9])]).rename(photos.parent / f"{split}.json")
    with pytest.raises(RpnError, match="each `split`"):
        export(photos.parent, "out.pkl", format="detectron2")
    assert pickle.loads(export(photos.parent, "out.pkl", format="detectron2", split="val").read_bytes())["ids"] == [0]


@pytest.mark.parametrize("name", ["data.yaml", "val.txt", "categories.csv"])
def test_overwrite_never_replaces_a_declaration_or_category_list(photos, export, name):
    root = photos.parent
    (root / "labels").mkdir()
    contents = {"data.yaml": "train: train.txt\nval: val.txt\nnames: [ellipse]\n", "categories.csv": "ellipse\n"}
    contents |= {"train.txt": "./images/a.jpg\n", "val.txt": "./images/b.jpg\n"}
    contents |= {f"labels/{stem}.txt": "0 0.5 0.5 0.4 0.4\n" for stem in "ab"}
    for key, text in contents.items():
        (root / key).write_text(text)
    options = {"categories": str(root / name), "add_ground_truth": True} if name == "categories.csv" else {}
    with pytest.raises(RpnError, match="one of this job's inputs"):
        export(root, root / name, format="coco", overwrite=True, **options)
    if options:
        with pytest.raises(RpnError, match="one of this job's inputs"):
            rpn_cli.evaluate(root, proposals={}, seen=str(root / name), table=root / name, overwrite=True)
    assert (root / name).read_text() == contents[name]


def test_mmdet_rejects_a_split_of_one_annotation_file(photos, export):
    write_labels(photos, ["a.jpg", "b.jpg"], [(1, [1, 1, 20, 20])])
    for split, name in ("train", "a.jpg"), ("val", "b.jpg"):
        (photos.parent / f"{split}.txt").write_text(f"images/{name}\n")
    with pytest.raises(RpnError, match=r"exactly one entry.*`split` selects"):
        export(photos.parent, "out.pkl", format="mmdet", split="train")
