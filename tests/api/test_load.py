import copy
import json
import os
import pickle
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import pil_to_tensor

import rpn_cli
from tests.support import run_rpn


@pytest.fixture(scope="module")
def model(trained):
    return rpn_cli.load(trained, device="cpu")


def test_every_kind_of_image_gives_the_exported_proposals(model, trained, shapes, tmp_path):
    run_rpn("export-proposals", shapes, "--limit 1 --device cpu --model", trained, "--out", tmp_path / "one.npz")
    exported = np.load(tmp_path / "one.npz")
    path = shapes.parent.parent / "train" / exported["file_names"][0]
    pil_image, exif = Image.open(path), Image.Exif()
    exif[274] = 6
    pil_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    images = [
        path,
        str(path),
        pil_image,
        pil_to_tensor(pil_image),
        pil_to_tensor(pil_image) / 255,
        tmp_path / "turned.png",
    ]
    for image, streamed in zip(images, model.stream(images), strict=True):
        boxes, scores = model(image)
        np.testing.assert_array_equal(boxes, exported["boxes"])
        np.testing.assert_array_equal(scores, exported["scores"])
        assert_same_proposals(streamed, (boxes, scores))


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_model_that_has_been_called_can_be_copied_and_pickled(trained, precision):
    model, image = rpn_cli.load(trained, device="cpu", precision=precision), torch.rand(3, 40, 60)
    expected = model(image)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone(image).boxes.equal(expected.boxes)


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu"), float64_by_default])
def test_the_callers_mode_does_not_change_the_proposals(model, trained, mode):
    image = torch.randint(256, (3, 40, 60), dtype=torch.uint8)
    with mode():
        other = rpn_cli.load(trained, device="cpu")
        inside = [model(image), other(image)]
    for actual in (*inside, other(image)):
        torch.testing.assert_close(tuple(actual), tuple(model(image)), atol=0, rtol=0)


def assert_same_proposals(actual, expected):
    """Rounding may swap two boxes whose scores all but tie."""
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-5)
    assert np.abs(np.asarray(actual[0])[:, None] - np.asarray(expected[0])).max(axis=2).min(axis=1).max() <= 1 / 8


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["tensor", "pil"])
def test_a_stream_may_reuse_one_object_for_its_frames(trained, kind, workers):
    model = rpn_cli.load(trained, device="cpu", workers=workers, batch_size=2, top_k=20)
    frames = torch.randint(256, (9, 48, 64, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)

    def iterate_frames():
        buffer, pil_image = torch.empty_like(frames[0]), Image.new("RGB", (64, 48))
        for frame in frames:
            pil_image.frombytes(frame.numpy().tobytes())
            yield pil_image if kind == "pil" else buffer.copy_(frame).permute(2, 0, 1)

    for actual, frame in zip(model.stream(iterate_frames()), frames, strict=True):
        assert_same_proposals(actual, model(frame.permute(2, 0, 1)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", ["absent.jpg", 5])
def test_a_stream_yields_every_image_before_a_bad_one(trained, bad, workers):
    model, good = rpn_cli.load(trained, device="cpu", workers=workers, batch_size=2), torch.rand(3, 40, 40)
    actual = []
    with pytest.raises(rpn_cli.RpnError):
        actual.extend(model.stream([*[good] * 7, bad, good]))
    assert len(actual) == 7


@pytest.mark.parametrize(
    "image",
    [
        torch.rand(8, 8, 3),
        torch.randn(3, 8, 8),
        np.zeros((3, 8, 8)),
        np.full((8, 8, 3), 200.0),
        np.zeros((8, 8), int),
        b"text",
        "absent.jpg",
    ],
)
def test_other_images_are_rejected(model, image):
    with pytest.raises(rpn_cli.RpnError):
        model(image)


def test_inference_settings_can_change_but_anchors_cannot(trained):
    assert len(rpn_cli.load(trained, top_k=3)(torch.rand(3, 50, 50)).boxes) == 3
    with pytest.raises(rpn_cli.RpnError, match="anchor_ratios is fixed by training"):
        rpn_cli.load(trained, anchor_ratios=(1, 2, 3))


def test_foreign_corrupt_and_newer_models_are_rejected(trained, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((trained / "last.safetensors").read_bytes()[:100_000])
    save_file(load_file(trained / "last.safetensors"), tmp_path / "foreign.safetensors")
    save_file({}, tmp_path / "newer.safetensors", {"rpn-model": json.dumps({"version": 99})})
    for name, cause in {
        "cut": "corrupt",
        "foreign": "not a model file",
        "newer": "newer",
        "absent": "no model",
    }.items():
        with pytest.raises(rpn_cli.RpnError, match=cause):
            rpn_cli.load(tmp_path / f"{name}.safetensors")


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": DirectoryCreator()}, tmp_path / "checkpoint.pth")
    with pytest.raises(rpn_cli.RpnError, match="holds no RPN"):
        rpn_cli.load(tmp_path / "checkpoint.pth")
    assert not (tmp_path / "made").exists()
