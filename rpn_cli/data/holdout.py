"""Select validation images as a few contiguous ranges of the sorted file names."""

import math
import re

import numpy as np

from rpn_cli.data.duplicates import get_first_indices, merge_groups

_MAX_RANGES = 10
_NUMBER = re.compile(rb"\d+")
_ROBOFLOW_SOURCE = re.compile(rb"([^/\\]+)\.rf\.\w+[^/\\]*$")  # NAME_jpg.rf.HASH.jpg


def group_roboflow_copies(paths: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Merge the `groups` [I] whose files Roboflow generated from source images of the same name."""
    matches = (b".rf." in path and _ROBOFLOW_SOURCE.search(path) for path in paths.tolist())
    return merge_groups(groups, get_first_indices(match[1] if match else index for index, match in enumerate(matches)))


def select_holdout(paths: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """[I] bool: about `count` of the images, without dividing `groups`. With 2+ groups, neither side is empty."""
    sort_keys = [_NUMBER.sub(lambda number: number[0].zfill(20), path) for path in paths.tolist()]
    order = np.array(sorted(range(len(paths)), key=sort_keys.__getitem__))
    group_ids, sizes = np.array(list(dict.fromkeys(groups[order].tolist()))), np.bincount(groups)
    ends = np.cumsum(sizes[group_ids])
    range_count = min(_MAX_RANGES, math.isqrt(count), max(2, count // 4))

    selected, selected_count, position = [], 0, 0
    for index in range(range_count):
        target_count = count * (index + 1) // range_count
        start = (len(paths) - count) * (2 * index + 1) // (2 * range_count) + selected_count
        position = max(position, int(np.searchsorted(ends, start, side="right")))
        while position < len(group_ids) and selected_count < target_count:
            if selected_count + sizes[group_ids[position]] / 2 <= target_count:
                selected.append(group_ids[position])
                selected_count += sizes[group_ids[position]]
            elif ends[position] >= len(paths) * (index + 1) / range_count:
                break  # the following groups belong to the next range
            position += 1
    return np.isin(groups, selected[: len(group_ids) - 1] or group_ids[sizes[group_ids].argmin()])
