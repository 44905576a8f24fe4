"""Holding out contiguous ranges of the sorted file names."""

import numpy as np
import pytest

from rpn_cli.data.holdout import group_roboflow_copies, select_holdout


def encode_paths(names):
    return np.array([f"/data/{name}".encode() for name in names])


@pytest.mark.parametrize("pattern", ["frame_{0}.jpg", "frame_{0:04}_{1}ms.jpg"])
@pytest.mark.parametrize(("total", "count", "range_count"), [(10, 2, 1), (60, 12, 3), (1000, 200, 10)])
def test_the_holdout_is_a_few_evenly_spread_ranges_in_numeric_order(pattern, total, count, range_count):
    frames = np.random.default_rng(0).permutation(total)
    paths = encode_paths(pattern.format(frame, 40 * frame) for frame in frames)
    held_out = np.sort(frames[select_holdout(paths, np.arange(total), count)])
    ranges = np.split(held_out, np.flatnonzero(np.diff(held_out) > 1) + 1)
    assert len(held_out) == count and len(ranges) == range_count
    centres = (np.arange(range_count) + 0.5) * total / range_count
    np.testing.assert_allclose([frame_range.mean() for frame_range in ranges], centres, atol=1)


def test_the_count_is_exact_without_duplicates():
    for total in range(2, 40):
        paths = encode_paths(f"{index}.jpg" for index in range(total))
        for count in range(1, total):
            assert select_holdout(paths, np.arange(total), count).sum() == count


def test_groups_are_not_divided_and_neither_side_is_empty():
    rng = np.random.default_rng(0)
    for _ in range(300):
        total = rng.integers(2, 60)
        groups = np.append([0, 1], rng.integers(0, rng.integers(2, total + 1), total - 2))
        mask = select_holdout(encode_paths(rng.permutation(total)), groups, rng.integers(1, total))
        assert 0 < mask.sum() < total and not set(groups[mask]) & set(groups[~mask])


def test_a_large_group_stays_in_training():
    groups = np.arange(100)
    groups[10:90] = 10
    mask = select_holdout(encode_paths(range(100)), groups, 10)
    assert not mask[10:90].any() and mask.sum() >= 8


def test_roboflow_copies_stay_on_one_side():
    paths = encode_paths(f"p{source}_jpg.rf.{copy:032x}.jpg" for source in range(30) for copy in range(3))
    groups = group_roboflow_copies(paths, np.arange(90))
    selected_copies = select_holdout(paths, groups, 18).reshape(30, 3).sum(axis=1)
    assert set(selected_copies) == {0, 3} and selected_copies.sum() == 18
