"""A file in another convention is rejected with the options that read it. A poor model's file is read unchanged."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from rpn_cli.data.load import load_labels
from rpn_cli.errors import RpnError
from rpn_cli.formats.reading import read_proposals
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import Proposals

SIZES = np.array([[640, 480], [500, 333], [427, 640], [1024, 400]])
BOX_FORMATS = {
    "xywh": lambda x, y, w, h: (x, y, w, h),
    "corners": lambda x, y, w, h: (x, y, x + w, y + h),
    "centres": lambda x, y, w, h: (x + w / 2, y + h / 2, w, h),
    "yxyx": lambda x, y, w, h: (y, x, y + h, x + w),
}
SCALES = {
    "pixels": lambda boxes, size: boxes,
    "normalised": lambda boxes, size: boxes / np.tile(size, 2),
    "0.5": lambda boxes, size: boxes / 2,
    "1.7": lambda boxes, size: boxes * 1.7,
    "416x416": lambda boxes, size: boxes * 416 / np.tile(size, 2),
    "shorter=800,longer=1333": lambda boxes, size: boxes * min(800 / min(size), 1333 / max(size)),
    "longer=1280": lambda boxes, size: boxes * 1280 / max(size),
    "letterbox=640": lambda boxes, size: (boxes + np.r_[(max(size) - size) / 2, 0, 0]) * 640 / max(size),
}


def sample_boxes(rng, size, count, size_range=(0.05, 0.5)):
    extents = rng.uniform(*size_range, (count, 2)) * size
    return np.hstack([rng.uniform(0, 1, (count, 2)) * (size - extents), extents])


def jitter_boxes(rng, boxes, amount):
    return np.abs(boxes + rng.normal(0, amount, boxes.shape) * np.tile(boxes[:, 2:], 2))


def simulate_good_model(rng, objects, size):
    """Finds most objects roughly, among many false boxes."""
    return rng.permutation(
        np.vstack([jitter_boxes(rng, objects[rng.random(len(objects)) < 0.7], 0.04), sample_boxes(rng, size, 40)])
    )


class Case:
    """Image i has the id i and the file name i + 1."""

    def __init__(self, directory, images, objects, seed=0, size_range=(0.05, 0.5)):
        self.rng, self.path = np.random.default_rng(seed), directory / "results.json"
        self.sizes = SIZES[np.arange(images) % len(SIZES)]
        self.objects = [sample_boxes(self.rng, size, objects, size_range) for size in self.sizes]
        records = [
            {"id": i, "file_name": f"{i + 1:04}.jpg", "width": w, "height": h}
            for i, (w, h) in enumerate(self.sizes.tolist())
        ]
        labels = [{"image_id": i, "bbox": box} for i, boxes in enumerate(self.objects) for box in boxes.tolist()]
        (directory / "labels.json").write_text(json.dumps({"images": records, "annotations": labels}))
        self.dataset = load_labels(directory / "labels.json")

    def run(self, model):
        return [model(self.rng, objects, size) for objects, size in zip(self.objects, self.sizes)]

    def write(self, proposals, box_format="xywh", scale="pixels", first_id=0):
        stored = [
            np.column_stack(BOX_FORMATS[box_format](*SCALES[scale](*image).T)) for image in zip(proposals, self.sizes)
        ]
        rows = [
            {"image_id": i, "bbox": box, "score": 0.5}
            for i, boxes in enumerate(stored, first_id)
            for box in boxes.tolist()
        ]
        self.path.write_text(json.dumps(rows))

    def read(self, **options):
        return [image.boxes for _, image in read_proposals(self.path, self.dataset, **options)]

    def get_advice(self):
        """The options that the error names: for the detected convention, and for reading the file unchanged."""
        with pytest.raises(RpnError, match="far better") as caught:
            self.read()
        return [dict(re.findall(r'`(\w+)="(.*?)"`', item)) for item in str(caught.value).split(";")]


def simulate_perfect_model(rng, objects, size):
    return objects


OTHER_CONVENTIONS = [
    *(
        (box_format, scale)
        for box_format in ("corners", "centres", "yxyx")
        for scale in ("pixels", "normalised", "416x416")
    ),
    *(("xywh", scale) for scale in list(SCALES)[1:]),
]


@pytest.mark.parametrize(("box_format", "scale"), OTHER_CONVENTIONS)
@pytest.mark.parametrize(("model", "images", "objects"), [(simulate_perfect_model, 4, 1), (simulate_good_model, 30, 4)])
def test_another_convention_is_named(tmp_path, box_format, scale, model, images, objects):
    case = Case(tmp_path, images, objects)
    proposals = case.run(model)
    case.write(proposals, box_format, scale)
    better, unchanged = case.get_advice()
    np.testing.assert_allclose(np.vstack(case.read(**better)), np.vstack(proposals), atol=1e-6)
    if box_format != "yxyx" or scale != "pixels":
        assert case.read(**unchanged)[0].tolist()[0] == json.loads(case.path.read_text())[0]["bbox"]


POOR_MODELS = {
    "random": lambda rng, objects, size: sample_boxes(rng, size, 100),
    "tiny": lambda rng, objects, size: sample_boxes(rng, size / 4, 100),
    "unclipped": lambda rng, objects, size: rng.uniform(0, 1, (100, 4)) * np.tile(size, 2),
    "same everywhere": lambda rng, objects, size: sample_boxes(np.random.default_rng(0), SIZES[0], 100),
    "sloppy": lambda rng, objects, size: jitter_boxes(rng, objects, 0.4),
    "too small": lambda rng, objects, size: objects * (1, 1, 0.6, 0.6),
    "shifted": lambda rng, objects, size: np.add(objects, (12, 12, 0, 0)),
    "placeholder": lambda rng, objects, size: np.array([[0, 0, 1, 1]]),
}


@pytest.mark.parametrize("model", POOR_MODELS)
@pytest.mark.parametrize(("images", "objects"), [(1, 8), (4, 1), (8, 3), (30, 4)])
def test_a_poor_model_is_read_unchanged(tmp_path, model, images, objects):
    case = Case(tmp_path, images, objects, seed=images)
    proposals = case.run(POOR_MODELS[model])
    case.write(proposals)
    np.testing.assert_array_equal(np.vstack(case.read()), np.vstack(proposals))


@pytest.mark.parametrize(
    ("box_format", "scale"), [("corners", "pixels"), ("centres", "pixels"), ("xywh", "normalised")]
)
def test_a_poor_models_boxes_tell_by_their_extent(tmp_path, box_format, scale):
    case = Case(tmp_path, 8, 1)
    proposals = case.run(lambda rng, objects, size: sample_boxes(rng, size, 30, (0.1, 0.7)))
    case.write(proposals, box_format, scale)
    np.testing.assert_allclose(np.vstack(case.read(**case.get_advice()[0])), np.vstack(proposals), atol=1e-6)


def test_boxes_far_outside_their_images_are_rejected(tmp_path):
    case = Case(tmp_path, 8, 1)
    case.write(case.run(lambda rng, objects, size: sample_boxes(rng, 5 * size, 30)))
    with pytest.raises(RpnError, match="outside their images"):
        case.read()
    assert len(case.read(proposal_scale="pixels")) == 8


@pytest.mark.parametrize("seed", range(20))
def test_a_poor_model_on_a_fixed_camera_is_read_unchanged(tmp_path, seed):
    case = Case(tmp_path, 20, 1, seed)
    boxes = sample_boxes(case.rng, SIZES[0], 1, (0.25, 0.6)) + case.rng.integers(0, 3, (20, 4))
    case.dataset = replace(case.dataset, boxes=boxes, sizes=SIZES[[0] * 20])
    case.write([sample_boxes(case.rng, SIZES[0], 100, (0.05, 0.8))] * 20)
    assert len(case.read()) == 20


@pytest.mark.parametrize("name", ["coco", "npz", "detectron2", "coco-dataset"])
def test_a_generated_file_is_never_second_guessed(tmp_path, name):
    case = Case(tmp_path, 30, 4)
    write_proposals(case.path, name, case.dataset, [], [Proposals(boxes / 2, np.ones(4)) for boxes in case.objects])
    np.testing.assert_allclose(np.vstack(case.read()), np.vstack(case.objects) / 2, atol=1e-3)


def test_ids_that_are_file_stems(tmp_path):
    case = Case(tmp_path, 30, 4)
    proposals = case.run(simulate_good_model)
    case.write(proposals, first_id=1)
    assert case.get_advice() == [{"proposal_ids": "stems"}, {"proposal_ids": "ids"}]
    np.testing.assert_array_equal(np.vstack(case.read(proposal_ids="stems")), np.vstack(proposals))
    assert len(case.read(proposal_ids="ids")) == 29


def test_ids_that_only_look_like_stems(tmp_path):
    case = Case(tmp_path, 30, 4)
    case.write(case.run(simulate_good_model)[1:], first_id=1)
    assert len(case.read()) == 29


@pytest.mark.parametrize("option", [{"proposal_format": "centres"}, {"proposal_scale": 2}])
def test_an_option_for_another_file_is_rejected(tmp_path, option):
    case = Case(tmp_path, 30, 4)
    case.write(case.run(simulate_good_model))
    with pytest.raises(RpnError, match="far better"):
        case.read(**option)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "640x", "cxcywh"])
@pytest.mark.parametrize("option", ["proposal_format", "proposal_scale", "proposal_ids"])
def test_a_bad_option_is_named(dataset, tmp_path, option, value):
    with pytest.raises(RpnError, match=f"`{option}` cannot be"):
        read_proposals(tmp_path / "unread", dataset, **{option: value})
