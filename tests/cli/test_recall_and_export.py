import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

from rpn_cli.formats import FORMATS
from tests.support import get_error_line, run_rpn, split_arguments


def run_eval_recall(*arguments):
    return json.loads(run_rpn("eval-recall", *arguments, "--json").stdout)


@pytest.fixture
def export(shapes, trained, tmp_path):
    def run_export(name, *options, source=shapes):
        run_rpn("export-proposals", source, "--model", trained, *options, "--out", tmp_path / name)
        return tmp_path / name

    return run_export


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name != "yolo"])
def test_an_exported_file_scores_like_its_model(format_name, export, shapes, trained):
    file, options = export("proposals", "--format", format_name), "--top-k 7,100,1000 --by-category --by-shape"
    expected = run_eval_recall(shapes, options, "--model", trained)
    assert run_eval_recall(shapes, options, "--proposals", file) | {"on_training_images": True} == expected


def test_a_yolo_directory_scores_like_its_model(export, shapes, trained):
    actual = run_eval_recall(shapes, "--proposals", export("labels", "--format yolo"))["ar"]["coco"]["100"]["all"]
    assert actual == pytest.approx(run_eval_recall(shapes, "--model", trained)["ar"]["coco"]["100"]["all"], abs=0.01)


def test_an_export_scores_the_same_in_pycocotools(export, shapes):
    file, ground_truth = export("proposals.json"), COCO(shapes)
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(file)), "bbox")
    reference.params.useCats, reference.params.maxDets = 0, [100, 300, 1000]
    reference.evaluate()
    reference.accumulate()
    actual = [bins["all"] for bins in run_eval_recall(shapes, "--proposals", file)["ar"]["coco"].values()]
    np.testing.assert_allclose(actual, reference.eval["recall"][:, 0, 0].mean(axis=0), atol=1e-9)
    assert actual[-1] > 0.1


def test_ground_truth_goes_first_and_is_not_scored(export, shapes):
    file, reference = export("proposals.npz", "--add-ground-truth --top-k 10"), export("plain.npz", "--top-k 10")
    assert np.load(file)["scores"][0] == 2
    assert run_eval_recall(shapes, "--top-k 4 --proposals", file) == run_eval_recall(
        shapes, "--top-k 4 --proposals", reference
    )


def test_min_score_and_nms_filter_the_export(export):
    everything = np.load(export("all.npz", "--limit 1"))
    min_score = float(np.median(everything["scores"]))
    few = np.load(export("few.npz", f"--limit 1 --nms 0.1 --min-score {min_score}"))
    assert 1 < len(few["boxes"]) < len(everything["boxes"]) / 4 and few["scores"].min() >= min_score - 1e-7
    assert box_iou(*[torch.from_numpy(few["boxes"])] * 2).triu(1).max() <= 0.1
    np.testing.assert_array_equal(few["boxes"][0], everything["boxes"][0])


def test_top_k_above_the_proposal_count_gets_a_warning(export, shapes, trained, tmp_path):
    result = run_rpn("eval-recall", shapes, "--proposals", export("few.npz", "--top-k 20"))
    assert "more than 20 proposals" in result.stderr and "n/a" in result.stdout


def test_a_group_scores_like_its_categories_alone(shapes, trained):
    grouped = run_eval_recall(shapes, "--model", trained, "--group pointed=triangle,rectangle")["groups"]["pointed"]
    alone = run_eval_recall(shapes, "--model", trained, "--categories triangle,rectangle")
    assert grouped["objects"] == alone["objects"] and grouped["ar"]["coco"]["100"] == alone["ar"]["coco"]["100"]["all"]


def test_visualizations_stay_in_the_output_directory_for_any_file_name(mutable_shapes, trained, export, tmp_path):
    data = json.loads(mutable_shapes.read_text())
    for image, prefix in zip(data["images"], ["../train/", "..\\..\\", f"{tmp_path}/data/train/"] * 3):
        image["file_name"] = prefix + image["file_name"]
    mutable_shapes.write_text(json.dumps(data))
    before, out = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}, tmp_path / "out" / "deep"
    export("out/deep/boxes.npz", "--preview", out / "preview", source=mutable_shapes)
    run_rpn(
        "eval-recall",
        mutable_shapes,
        "--top-k 1 --model",
        trained,
        "--misses",
        out / "misses",
        "--plot",
        out / "plot.png",
    )
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*") if out not in path.parents} == before
    assert len(list((out / "preview").iterdir())) == 9 and len(list((out / "misses").iterdir())) >= 5
    assert Image.open(out / "plot.png").width > 500


@pytest.mark.parametrize(
    ("options", "named"),
    [("", "--model or --proposals"), ("--model . --top-k 0", "--top-k"), ("--model . --plot a.gif", "a.gif")],
)
def test_a_bad_option_is_named(options, named, shapes):
    assert named in get_error_line("eval-recall", shapes, options)


def test_help_check_and_scoring_a_file_do_not_import_torch(export, shapes):
    calls = [
        ["--help"],
        split_arguments(["check", shapes]),
        split_arguments(["eval-recall", shapes, "--proposals", export("boxes.npz")]),
    ]
    script = f"""
import sys
from rpn_cli.cli.main import main
for call in {calls}:
    try:
        main(call)
    except SystemExit as end:
        assert not end.code
    assert "torch" not in sys.modules and (call != ["--help"] or "numpy" not in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "Recall in %" in result.stdout, result.stderr
