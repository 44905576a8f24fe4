import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rpn_cli
from rpn_cli import RpnError
from rpn_cli.outputs import is_generated_file
from rpn_cli.report.visualization import draw_boxes
from tests.support import get_error_line, run_rpn


def iterate_labelled_boxes(labels):
    """(xyxy boxes, scores) for each image, by its record."""
    data = json.loads(labels.read_text())
    for image in data["images"]:
        boxes = np.array([box["bbox"] for box in data["annotations"] if box["image_id"] == image["id"]]).reshape(-1, 4)
        yield image, (np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), np.linspace(0.9, 0.6, len(boxes)))


def write_results(labels, path, extra=()):
    records = [
        {"image_id": box["image_id"], "bbox": box["bbox"], "score": 0.8, "category_id": 1}
        for box in json.loads(labels.read_text())["annotations"]
    ]
    path.write_text(json.dumps([*records, *extra]))
    return path


@pytest.fixture
def perfect(shapes, tmp_path):
    return write_results(shapes, tmp_path / "perfect.json")


@pytest.fixture(scope="module")
def model(trained):
    return rpn_cli.load(trained, device="cpu")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda images: {image["id"]: pair for image, pair in images},
        lambda images: {torch.tensor(image["id"]): pair for image, pair in images},
        lambda images: {image["file_name"]: pair for image, pair in images},
        lambda images: {Path("/elsewhere", image["file_name"]): pair for image, pair in images},
        lambda images: (pair for _, pair in images),
        lambda images: [(boxes[::-1].tolist(), scores[::-1].tolist()) for _, (boxes, scores) in images],
        lambda images: [[torch.tensor(part * 1.0, requires_grad=True) for part in pair] for _, pair in images],
        lambda images: [{"boxes": boxes, "scores": scores} for _, (boxes, scores) in images],
    ],
)
def test_boxes_in_memory_are_scored(shapes, arrange):
    metrics = rpn_cli.evaluate(shapes, proposals=arrange(iterate_labelled_boxes(shapes)), ap=True)
    assert metrics["ar"]["coco"]["100"]["all"] == metrics["ap"]["all"] == metrics["ap"]["best_f1"]["f1"] == 1


@pytest.mark.parametrize(
    ("proposals", "named"),
    [
        ([(np.zeros((0, 4)), [])] * 2, "has 2 entries, and 9 images"),
        ({1: np.zeros((3, 4))}, "not a pair"),
        ({1: (np.zeros((3, 4)), [1, 2])}, "shapes"),
        ({1: ([[0, 0, 9, np.nan]], [1])}, "not finite"),
        ({"other.jpg": ([[0, 0, 9, 9]], [1])}, "None of"),
        (3, "not a int"),
    ],
)
def test_invalid_boxes_in_memory_are_rejected(shapes, proposals, named):
    with pytest.raises(RpnError, match=named):
        rpn_cli.evaluate(shapes, proposals=proposals)


def test_a_loaded_model_scores_like_its_run_directory_and_its_predictions(shapes, trained, model):
    metrics = rpn_cli.evaluate(shapes, model=model, ap=True)
    assert metrics == rpn_cli.evaluate(shapes, model=trained, device="cpu", ap=True)
    paths = [shapes.parent.parent / "train" / image["file_name"] for image, _ in iterate_labelled_boxes(shapes)]
    assert rpn_cli.evaluate(shapes, proposals=model.stream(paths[::-1]))["ar"] == metrics["ar"]

    best = metrics["ap"]["best_f1"]
    few = list(model.stream(paths, min_score=best["min_score"], nms=best["nms"]))
    match_count = rpn_cli.evaluate(shapes, proposals=few)["recall_at_iou"]["coco"]["1000"]["0.5"] * metrics["objects"]
    assert 2 * match_count / (sum(len(boxes) for boxes, _ in few) + metrics["objects"]) == pytest.approx(best["f1"])


def test_a_capped_top_k_is_reported_with_its_setting(shapes, trained):
    options = "eval-recall", shapes, "--limit 2 --set top_k=20 --top-k 20,30 --model", trained
    result = run_rpn(*options)
    rows = [line for line in result.stdout.splitlines() if line.startswith("top")]
    assert [row.endswith("capped at 20 proposals by top_k") for row in rows] == [False, True] * result.stdout.count(
        " definition"
    ) and rows
    assert "--set top_k=30" in result.stderr and "No image has" not in result.stderr
    assert json.loads(run_rpn(*options, "--json").stdout)["capped"] == {"30": {"proposals": 20, "settings": ["top_k"]}}


def test_seen_runs_the_model_with_enough_proposals_and_trained_categories_say_so(shapes, model):
    few = model.with_settings({"top_k": 3})
    metrics = rpn_cli.evaluate(shapes, model=few, seen="triangle", group={"mine": "triangle"})
    assert metrics["unseen"] == rpn_cli.evaluate(shapes, model=model, seen="triangle")["unseen"]
    assert metrics["unseen"]["ar"]["1500"] > metrics["unseen"]["ar"]["10"] and few.recipe.top_k == 3
    assert metrics["groups"]["mine"]["trained_on"] == ["triangle"] and "rectangle" in metrics["unseen"]["trained_on"]
    limited = rpn_cli.evaluate(shapes, model=model, seen="triangle", limit=3, settings={"top_k": 3})
    assert limited["unseen"]["capped"] == {"proposals": 3, "settings": ["top_k"]}


def test_several_sources_share_a_table_and_a_plot(shapes, perfect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["_first.json", r"$\nosuch$.json"]
    sources = [word for name in names for word in ("--proposals", shutil.copy(perfect, Path(name)))]
    options = "eval-recall", shapes, *sources, "--ap --seen triangle --group g=triangle --table t.md --plot p.svg"
    assert all(name in run_rpn(*options).stdout for name in names)
    metrics = json.loads(run_rpn(*options, "--json").stdout)  # over its own earlier results
    assert [summary.pop("source") for summary in metrics] == names and metrics[0] == metrics[1]
    assert all(f"<!-- {name} -->" in Path("p.svg").read_text() for name in names)
    assert len(Path("t.md").read_text().splitlines()) == 2 + 2 * 2


@pytest.mark.parametrize(("option", "name"), [("--plot", "a.png"), ("--plot", "a.pdf"), ("--table", "a.csv")])
def test_only_an_earlier_result_is_replaced(shapes, perfect, tmp_path, option, name):
    options = "eval-recall", shapes, "--proposals", perfect, option, tmp_path / name
    (tmp_path / name).write_text("mine")
    assert "--overwrite" in get_error_line(*options) and (tmp_path / name).read_text() == "mine"
    run_rpn(*options, "--overwrite")
    run_rpn(*options)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to(perfect)
    assert "inputs" in get_error_line(*options, "--overwrite")


def test_a_plot_replaces_neither_an_image_nor_training_curves(mutable_shapes, perfect, trained, tmp_path):
    options = "eval-recall", mutable_shapes, "--proposals", perfect, "--plot"
    assert "--overwrite" in get_error_line(*options, shutil.copy(trained / "curves.png", tmp_path / "curves.png"))
    (tmp_path / "photo.png").symlink_to(min((mutable_shapes.parent.parent / "train").iterdir()))
    assert "inputs" in get_error_line(*options, tmp_path / "photo.png", "--overwrite")
    shutil.rmtree(mutable_shapes.parent.parent / "train")
    run_rpn(*options, tmp_path / "curves.png", "--overwrite")


def test_misses_show_a_false_positive_and_replace_only_generated_files(shapes, perfect, tmp_path):
    false = {"image_id": 9, "bbox": [10, 10, 30, 30], "score": 0.99, "category_id": 1}
    directory, results = tmp_path / "misses", write_results(shapes, tmp_path / "false.json", [false])
    options = "eval-recall", shapes, "--misses", directory, "--proposals"
    run_rpn(*options, results)
    [visualization] = directory.iterdir()
    red, green, blue = Image.open(visualization).getpixel((105, 250))  # the box's left side, 1000 / 96 times the size
    assert is_generated_file(visualization) and red > 200 and green < 120 and blue > 200

    renamed = shutil.copy(visualization, directory / "kept.jpg")
    run_rpn(*options, perfect)
    assert list(directory.iterdir()) == [renamed]
    visualization.write_text("mine")
    assert "did not write" in get_error_line(*options, results)


def test_unreadable_images_give_metrics_and_an_error_status(mutable_shapes, trained):
    image_path = min((mutable_shapes.parent.parent / "train").iterdir())
    Image.effect_noise(Image.open(image_path).size, 50).save(image_path)
    image_path.write_bytes(image_path.read_bytes()[:-1500])
    result = run_rpn("eval-recall", mutable_shapes, "--limit 2 --json --model", trained, code=1)
    assert json.loads(result.stdout)["unreadable"] == 1 and image_path.name in result.stderr


def test_the_validation_split_is_the_default(tmp_path):
    for split, count in ("train", 2), ("val", 1):
        for kind in "images", "labels":
            (tmp_path / kind / split).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (40, 40)).save(tmp_path / "images" / split / f"{split}{index}.jpg")
            (tmp_path / "labels" / split / f"{split}{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    pair = [[10, 10, 30, 30]], [1]
    metrics = rpn_cli.evaluate(tmp_path, proposals=[pair])
    assert (metrics["split"], metrics["images"], metrics["ar"]["coco"]["100"]["all"]) == ("val", 1, 1)
    assert rpn_cli.evaluate(tmp_path, proposals=[pair, pair], split="train")["images"] == 2


def test_data_without_objects_is_rejected(mutable_shapes, perfect):
    mutable_shapes.write_text(json.dumps(json.loads(mutable_shapes.read_text()) | {"annotations": []}))
    assert mutable_shapes.name in get_error_line("eval-recall", mutable_shapes, "--proposals", perfect)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--size 64", "--size"),
        ("--set nms_iou=0.5", "nms_iou"),
        ("--batch-size 2", "--batch-size"),
        ("--device cuda", "--device"),
        ("--overwrite", "--overwrite"),
        ("--table t.txt", "t.txt"),
        ("--plot a.gif", "a.gif"),
        ("--seen triangle --categories rectangle", "--categories"),
        ("--group a=triangle --group a=rectangle", "--group"),
    ],
)
def test_an_inapplicable_flag_is_rejected(shapes, perfect, options, named):
    assert named in get_error_line("eval-recall", shapes, "--proposals", perfect, options)


def test_invalid_keyword_combinations_are_rejected(shapes, perfect, model, tmp_path):
    for options, named in [
        ({}, "`model` or `proposals`"),
        ({"proposals": [perfect, perfect]}, "twice"),
        ({"proposals": perfect, "model": model, "misses": tmp_path}, "`misses`"),
        ({"proposals": perfect, "top_k": [10, 0]}, "`top_k`"),
        ({"model": model, "proposal_format": "corners"}, "`proposal_format`"),
        ({"model": model, "batch_size": 3}, "`batch_size`"),
    ]:
        with pytest.raises(RpnError, match=named):
            rpn_cli.evaluate(shapes, **options)


@pytest.mark.parametrize("count", [0, 300])
def test_any_number_of_boxes_is_drawn_at_the_image_s_size(count):
    pixels = np.zeros((60, 80, 3), np.uint8)
    visualization = draw_boxes(pixels, np.tile([20.0, 30, 1e12, 50], (count, 1)), np.full(count, 0.5))
    assert (
        visualization.size == (80, 60)
        and not pixels.any()
        and (visualization.getpixel((20, 45)) != (0, 0, 0)) == bool(count)
    )
