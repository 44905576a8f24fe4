import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou, nms

import rpn_cli
from rpn_cli.api import images
from tests.support import read_metrics


@pytest.fixture(scope="module")
def model(trained):
    return rpn_cli.load(trained, device=torch.device("cpu"))


@pytest.fixture(scope="module")
def path(shapes):
    return shapes.parent.parent / "train" / "000002.jpg"


def test_arrays_bytes_and_overshooting_floats_give_the_files_proposals(model, path):
    array = np.array(Image.open(path))
    array[:4], array[-4:] = 0, 255
    encoded, opaque = io.BytesIO(), np.dstack([array, np.full(array.shape[:2], 255, np.uint8)])
    Image.fromarray(array).save(encoded, "PNG")
    overshooting = np.select([array == 0, array == 255], [-0.03, 1.04], array / 255)
    from_opencv = np.ascontiguousarray(array[..., ::-1])[..., ::-1]
    expected = model(Image.fromarray(array))
    for image in (
        array,
        opaque,
        torch.tensor(opaque).movedim(2, 0),
        from_opencv,
        encoded.getvalue(),
        overshooting,
        torch.tensor(overshooting).movedim(2, 0),
    ):
        torch.testing.assert_close(tuple(model(image)), tuple(expected), atol=0, rtol=0)
    assert model(array[..., 0]).boxes.equal(model(array[..., :1].repeat(3, axis=2)).boxes)


def test_a_call_can_filter_its_boxes(model, path):
    boxes, scores = model(path)
    floor = (scores[40] + scores[41]).item() / 2
    expected = nms(boxes[:41], -torch.arange(41.0), 0.3)[:3]
    assert model(path, min_score=floor, nms=0.3, top_k=3).boxes.equal(boxes[expected]) and len(expected) == 3
    assert len(model(path).boxes) == len(boxes)


def test_a_call_may_ask_for_more_than_the_model_keeps(trained, path):
    model = rpn_cli.load(trained, top_k=5)
    assert [len(model(path, top_k=count).boxes) for count in (20, None)] == [20, 5]


@pytest.mark.parametrize("option", [{"min_score": float("nan")}, {"min_score": "best"}, {"nms": 2}, {"top_k": 0}])
def test_a_bad_option_of_a_call_is_named(model, path, option):
    with pytest.raises(rpn_cli.RpnError, match=next(iter(option))):
        model.stream([path], **option)


def test_auto_gives_the_f1_of_the_validation_that_chose_the_model(model, trained, shapes):
    [best] = [line for line in read_metrics(trained) if line["step"] == model.model.step and "validation" in line]
    annotations = json.loads(shapes.read_text())["annotations"]
    hits = provided = 0
    for index, (boxes, _) in enumerate(model.stream(shapes.parent.parent / "train", min_score="auto"), 1):
        objects = torch.tensor([box["bbox"] for box in annotations if box["image_id"] == index]).view(-1, 4).float()
        overlaps = box_iou(boxes, torch.cat([objects[:, :2], objects[:, :2] + objects[:, 2:]], dim=1))
        for row in overlaps:
            if len(row) and row.max() >= 0.5:
                overlaps[:, row.argmax()] = 0
                hits += 1
        provided += len(boxes)
    assert (
        2 * hits / (provided + len(annotations)) == pytest.approx(best["validation"]["best_f1"]["f1"], abs=0.01)
        and hits
    )


def test_a_model_that_was_never_validated_says_how_to_get_a_threshold(shapes, backbone_weights, path, tmp_path):
    run = rpn_cli.train(shapes, out=tmp_path, backbone="resnet18", weights=backbone_weights, size=32, steps=1)
    with pytest.raises(rpn_cli.RpnError, match=r"no threshold.*`val`"):
        rpn_cli.load(run)(path, min_score="auto")


def test_a_prediction_is_a_pair_that_draws_and_crops_its_best(model, path):
    array = np.array(Image.open(path))
    for prediction in (model(path), model(array)):
        boxes, scores = best = prediction.top(2)
        assert boxes.equal(prediction[0][:2]) and scores.equal(prediction.scores[:2]) and len(best) == 2
        left, top, right, bottom = *boxes[0, :2].floor().int().tolist(), *boxes[0, 2:].ceil().int().tolist()
        np.testing.assert_array_equal(best.crops()[0], array[top:bottom, left:right])
        changed = (np.array(best.top(1).draw()) != array).any(axis=2)
        assert changed[top : top + 2, left:right].any(axis=0).mean() > 0.9 and not changed[bottom + 2 :].all()
    copy = pickle.loads(pickle.dumps(best))
    assert copy.boxes.equal(boxes) and copy.draw(array) == best.draw()


def test_a_stream_takes_a_directory_and_names_each_file(model, path):
    assert [each.path.name for each in model.stream(str(path.parent))] == [f"{n:06d}.jpg" for n in range(1, 10)]


def test_a_stream_takes_an_array_of_frames_but_not_one_images_rows(model, path):
    array = np.array(Image.open(path))
    assert len(list(model.stream(np.stack([array] * 2)))) == len(list(model.stream(np.stack([array[..., 0]] * 2)))) == 2
    channels_first = array.transpose(2, 0, 1)
    arrays = array, array[..., 0], channels_first, channels_first[:1], torch.from_numpy(channels_first)
    for image in (*arrays, Image.open(path), path.read_bytes()):
        with pytest.raises(rpn_cli.RpnError, match="For one image"):
            model.stream(image)


def test_a_list_of_predictions_does_not_hold_every_frame(model, monkeypatch):
    frame = np.zeros((40, 40, 3), np.uint8)
    monkeypatch.setattr(images, "_CACHE_BYTES", 2 * frame.nbytes)
    first, *_, last = model.stream([frame] * 5, top_k=1)
    assert last.draw() == first.draw(frame)
    with pytest.raises(rpn_cli.RpnError, match="evicted"):
        first.draw()


def test_each_call_reports_saturated_16_bit_images_once(model, tmp_path, caplog):
    model = replace(model, model=replace(model.model, value_range=(400, 900)))
    values = np.random.default_rng(0).integers(400, 900, (40, 40), dtype=np.uint16)
    Image.fromarray(values + 3000).save(tmp_path / "bright.png")
    model(values)
    assert not caplog.messages
    model(tmp_path / "bright.png").draw()
    list(model.stream([values + 3000] * 3))
    assert ["100% of the 16-bit values" in message for message in caplog.messages] == [True, True]
