import json

import numpy as np
import pytest

from rpn_cli.data.load import load_labels
from rpn_cli.proposals import CORNER_STEP, NO_PROPOSALS, SCORE_DECIMALS, Proposals


@pytest.fixture
def make_dataset(tmp_path):
    """Images from {id: file name}. The first has one object and one crowd."""

    def create_dataset(names):
        first = {"image_id": next(iter(names)), "category_id": 5}
        content = {
            "info": {},
            "images": [{"id": key, "file_name": name, "width": 4000, "height": 3000} for key, name in names.items()],
            "annotations": [
                {**first, "id": 1, "bbox": [10, 20, 30, 40], "area": 1200, "iscrowd": 0},
                {**first, "id": 2, "bbox": [100, 100, 50, 50], "area": 2500, "iscrowd": 1},
            ],
            "categories": [{"id": 5, "name": "cat"}, {"id": 8, "name": "dog"}],
        }
        (tmp_path / "labels.json").write_text(json.dumps(content))
        return load_labels(tmp_path / "labels.json")

    return create_dataset


@pytest.fixture
def dataset(make_dataset):
    return make_dataset({30: "set/left/a.jpg", 4: "set/right/a.jpg", 17: "b.jpg"})


@pytest.fixture
def proposals():
    """As a model gives them: on the grid, with tied scores and scores one step apart. The second image has none."""
    rng = np.random.default_rng(0)

    def generate_proposals(count):
        scores = 1 - np.sort(rng.integers(0, 20, count)) * 10.0**-SCORE_DECIMALS
        return Proposals(rng.integers(1, 24000, (count, 4)) * CORNER_STEP, scores.round(SCORE_DECIMALS))

    return [generate_proposals(40), NO_PROPOSALS, generate_proposals(3)]
