import pickle

import numpy as np
import pytest

from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.proposals import NO_CATEGORY, NO_PROPOSALS, Proposals, concatenate_proposals


@pytest.fixture
def proposals():
    """Row i has the category i and the features (i, -i). Row 1 duplicates row 0."""
    boxes = np.array([[0.0, 0, 10, 10], [1, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10], [60, 0, 10, 10]])
    features = np.outer(range(5), [1, -1]).astype(np.float32)
    return Proposals(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.5]), np.arange(5), features)


@pytest.mark.parametrize(
    ("transform", "expected_rows"),
    [
        (lambda image: image.top(2), [0, 1]),
        (lambda image: image.top(None), [0, 1, 2, 3, 4]),
        (lambda image: image.select(np.array([1, 4])), [1, 4]),
        (lambda image: image.select(image.scores < 0.65), [3, 4]),
        (ProposalFilter(min_score=0.6, nms=0.5), [0, 2, 3]),
        (ProposalFilter(nms=0.5, top_k=2), [0, 2]),
        (ProposalFilter(min_score=1, nms=0.5), []),
        (lambda image: concatenate_proposals([image.top(1), NO_PROPOSALS, image.select(slice(3, 5))]), [0, 3, 4]),
        (lambda image: pickle.loads(pickle.dumps(image)), [0, 1, 2, 3, 4]),
    ],
)
def test_optional_columns_stay_aligned_with_the_boxes(proposals, transform, expected_rows):
    actual = transform(proposals)
    for column in "boxes", "scores", "categories", "features":
        np.testing.assert_array_equal(getattr(actual, column), getattr(proposals, column)[expected_rows], strict=True)
    reference = transform(Proposals(*proposals))
    np.testing.assert_array_equal(reference.boxes, actual.boxes)
    assert reference.categories is None and reference.features is None


def test_concatenation_fills_missing_columns(proposals):
    actual = concatenate_proposals([Proposals(*proposals.top(1)), proposals.top(2)])
    assert actual.categories.tolist() == [NO_CATEGORY, 0, 1]
    np.testing.assert_array_equal(actual.features, np.float32([[np.nan, np.nan], [0, 0], [1, -1]]), strict=True)
    assert concatenate_proposals([]).boxes.shape == (0, 4)


def test_unpacking_yields_only_boxes_and_scores(proposals):
    boxes, scores = (np.concatenate(column) for column in zip(proposals, proposals))
    assert boxes.shape == (10, 4) and scores.shape == (10,)
