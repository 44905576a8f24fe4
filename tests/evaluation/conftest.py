import pytest

from rpn_cli.evaluation import f1, overlaps


@pytest.fixture(params=["sparse", "dense", "partitioned"])
def overlap_path(request, monkeypatch):
    """Force the code paths for dense and for very large images."""
    if request.param == "dense":
        monkeypatch.setattr(overlaps, "MAX_PAIRS_PER_BOX", 0.5)
        monkeypatch.setattr(overlaps, "MATRIX_CELLS", 60)
    if request.param == "partitioned":
        monkeypatch.setattr(overlaps, "MIN_SPLIT_CELLS", 30)
        monkeypatch.setattr(f1, "MAX_DENSE_NMS_BOXES", 10)
        monkeypatch.setattr(f1, "MAX_NMS_PAIRS_PER_BOX", 12)
