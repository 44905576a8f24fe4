import json

from tests.support import get_error_line, run_rpn


def test_the_demo_learns(tmp_path):
    output = run_rpn("demo --out", tmp_path).stdout
    assert output.count("Recall in %") == 1 and "--model" in output
    labels = tmp_path / "data" / "annotations" / "instances_val.json"
    metrics = json.loads(
        run_rpn("eval-recall", labels, "--json --top-k 4 --proposals", tmp_path / "proposals.json").stdout
    )
    assert metrics["recall_at_iou"]["coco"]["4"]["0.5"] > 0.7
    assert len(list((tmp_path / "preview").iterdir())) == 40
    assert "not empty" in get_error_line("demo --out", tmp_path)
