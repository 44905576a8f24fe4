import json
import signal
import time

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from rpn_cli.data.load import load_dataset
from rpn_cli.geometry.boxes import xywh_to_xyxy, xyxy_to_xywh
from rpn_cli.proposals import Proposals
from rpn_cli.recipe import RECIPES
from rpn_cli.training import self_training
from rpn_cli.training.self_training import add_pseudo_labels, filter_unlabelled_proposals, select_top_pseudo_labels
from rpn_cli.training.solver import compute_learning_rate
from rpn_cli.training.transforms import paste_objects
from tests.support import (
    add_step_hook,
    build_batch_targets,
    build_inputs,
    compute_max_weight_difference,
    create_criterion,
    create_image_targets,
    create_random_network,
    create_small_recipe,
    get_error_line,
    read_metrics,
    remove_flags,
    run_rpn,
    sample_boxes,
)


@pytest.fixture(scope="module")
def options(tiny):
    return [*remove_flags(tiny, "--recipe"), "--recipe open-world --categories ellipse --steps 6 --resume"]


@pytest.fixture(scope="module")
def uninterrupted_run(shapes, options, tmp_path_factory):
    run = tmp_path_factory.mktemp("straight")
    run_rpn("train", shapes, *options, "--out", run)
    return run


def test_it_never_reads_a_held_out_box(mutable_shapes, options, uninterrupted_run, tmp_path):
    data, rng = json.loads(mutable_shapes.read_text()), np.random.default_rng(0)
    held_out = [box for box in data["annotations"] if box["category_id"] != 2]
    for box in held_out[1:]:
        box.update(bbox=rng.integers(5, 30, 4).tolist(), iscrowd=int(box is held_out[-1]), area=None)
    data["annotations"].remove(held_out[0])
    mutable_shapes.write_text(json.dumps(data))
    reporting = ["--seen ellipse --val", mutable_shapes]
    run_rpn("train", mutable_shapes, *options, *reporting, "--out", tmp_path / "run")
    assert len(held_out) > 5 and compute_max_weight_difference(tmp_path / "run", uninterrupted_run) == 0
    assert len(np.load(uninterrupted_run / "pseudo-labels.npz")["boxes"]) == 4 * 9
    assert [line["step"] for line in read_metrics(tmp_path / "run") if "validation" in line] == [6]


def test_the_student_learns_from_the_pseudo_labels(shapes, options, uninterrupted_run, tmp_path):
    run_rpn("train", shapes, *options, "--set pseudo_labels=1 --out", tmp_path)
    (_, teacher, student), (_, other_teacher, other_student) = (
        [line["loss_rpn_box_reg"] for line in read_metrics(run)] for run in (uninterrupted_run, tmp_path)
    )
    assert teacher == other_teacher and student != other_student


def add_labelling_hook(monkeypatch, action):
    """Call `action(index)` ahead of choosing each image's boxes."""

    def filter_with_hook(dataset, index, proposals):
        action(index)
        return filter_unlabelled_proposals(dataset, index, proposals)

    monkeypatch.setattr(self_training, "filter_unlabelled_proposals", filter_with_hook)


def test_it_resumes_bit_identically_from_any_phase(shapes, options, uninterrupted_run, tmp_path, monkeypatch):
    arguments, stopped = ["train", shapes, *options, "--out", tmp_path], {"code": 128 + signal.SIGTERM}
    add_step_hook(monkeypatch, lambda _, step: step in (1, 4) and signal.raise_signal(signal.SIGTERM))
    assert "Saved at step 1 " in run_rpn(*arguments, **stopped).stdout
    with monkeypatch.context() as patch:
        add_labelling_hook(patch, lambda index: index == 2 and signal.raise_signal(signal.SIGTERM))
        result = run_rpn(*arguments, **stopped)
    assert "Saved at step 2 " in result.stdout and "labelled 3 of 9 images" in result.stderr
    assert "labelled 4 of 9 images" in run_rpn(*arguments, "--max-time 0.001s").stderr
    assert not (tmp_path / "pseudo-labels.npz").exists()
    assert "Saved at step 4 " in run_rpn(*arguments, **stopped).stdout

    (tmp_path / "pseudo-labels.npz").rename(tmp_path / "away")
    assert "pseudo-labels.npz is missing" in get_error_line(*arguments)
    (tmp_path / "away").rename(tmp_path / "pseudo-labels.npz")
    run_rpn(*arguments)
    assert compute_max_weight_difference(tmp_path, uninterrupted_run) == 0 and not (tmp_path / "labelling.npz").exists()


def test_labelling_is_done_once_and_does_not_count_against_the_speed(shapes, options, tmp_path, monkeypatch):
    def raise_memory_error(_, step):
        if step == 3:
            raise MemoryError

    labelled, clock = [], time.perf_counter
    add_labelling_hook(monkeypatch, labelled.append)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(labelled))
    run_rpn("train", shapes, *options, "--out", tmp_path / "timed")
    assert read_metrics(tmp_path / "timed")[-1]["images_per_second"] > 0.01

    with monkeypatch.context() as patch:
        add_step_hook(patch, raise_memory_error)
        get_error_line("train", shapes, *options, "--out", tmp_path / "failed")
    run_rpn("train", shapes, *options, "--out", tmp_path / "failed")
    assert labelled == 2 * list(range(9))


def test_teacher_steps_are_added_to_the_epochs_and_have_a_separate_schedule():
    recipe = create_small_recipe("open-world", epochs=4, batch_size=4, lr=1.0).resolve_defaults(400)
    assert (recipe.teacher_steps, recipe.steps, RECIPES["refine"][0].resolve_defaults(400).teacher_steps) == (
        200,
        600,
        0,
    )
    rates = [compute_learning_rate(recipe, step) for step in (21, 200, 201, 241, 600)]
    np.testing.assert_allclose(rates, [1, 1 / 180, 0.001, 1, 1 / 360])


def test_pseudo_labels_are_the_top_boxes_that_overlap_no_label(shapes):
    dataset, _ = load_dataset(shapes)
    rng, expected, filtered = np.random.default_rng(0), [], []
    dataset.crowd[::3] = True
    for index in range(len(dataset)):
        xyxy, scores = sample_boxes(rng, 60, (64, 64), smallest=6), np.sort(rng.random(60))[::-1]
        labels, keep = torch.from_numpy(xywh_to_xyxy(dataset.boxes[dataset.get_box_slice(index)])), []
        for box, score in zip(torch.from_numpy(xyxy), scores):
            crowds = labels[dataset.crowd[dataset.get_box_slice(index)]]
            inside = (crowds[:, 2:].minimum(box[2:]) - crowds[:, :2].maximum(box[:2])).clamp(min=0).prod(dim=1)
            is_unlabelled = (box_iou(box[None], labels) <= 0.2).all() and (
                inside <= (box[2:] - box[:2]).prod() / 2
            ).all()
            if is_unlabelled and all(box_iou(box[None], other[None]) <= 0.3 for other in keep):
                keep.append(box)
                expected.append((-score, index, xyxy_to_xywh(box.numpy()).tolist()))
        filtered.append(filter_unlabelled_proposals(dataset, index, Proposals(xyxy_to_xywh(xyxy), scores)))

    extended, best = add_pseudo_labels(dataset, select_top_pseudo_labels(filtered, 30)), sorted(expected)[:30]
    for index in range(len(dataset)):
        rows, added = dataset.get_box_slice(index), [box for _, image, box in best if image == index]
        assert extended.boxes[extended.get_box_slice(index)].tolist() == dataset.boxes[rows].tolist() + added
        assert extended.crowd[extended.get_box_slice(index)].tolist() == dataset.crowd[rows].tolist() + [False] * len(
            added
        )


@pytest.mark.parametrize("size", [(120, 80), (40, 3), (2, 50)])
def test_a_pasted_objects_box_holds_what_changed(size):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        window = torch.from_numpy(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))
        pasted, image_targets = paste_objects(window, create_image_targets((2 * size[0], 2 * size[1])), 1, rng)
        rows, columns = np.nonzero((pasted.int() - window).abs().amax(dim=2).numpy() > 1)
        assert (
            len(image_targets.boxes) == (min(size) >= 3)
            and ((image_targets.boxes >= 0) & (image_targets.boxes <= image_targets.size * 2)).all()
        )
        if len(rows):
            changed = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(image_targets.boxes[0] / 2, changed, atol=3)


def test_the_background_weights_scale_the_loss_of_an_image_without_labels():
    network, images = create_random_network(create_small_recipe("refine", batch_size=1)), torch.randn(1, 3, 64, 64)
    targets = [
        build_batch_targets(
            create_small_recipe("refine", background_weights=weights), (64, 64), [create_image_targets((64, 64))]
        )
        for weights in ((1.0, 1.0), (0.1, 0.5))
    ]
    full, weighted = (create_criterion(network)(build_inputs(network.recipe, images), each) for each in targets)
    torch.testing.assert_close(weighted, full * torch.tensor([0.1, 0, 0.5, 0]))
    assert full[0] > 0 and full[2] > 0
