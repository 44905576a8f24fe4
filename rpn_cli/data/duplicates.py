"""Recognise images by content: identical files by a digest, and near-duplicates by their boxes and pixels.

Shapes: I images, N boxes, P pairs.
"""

import base64
import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from itertools import batched, chain

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles, UnreadableImage
from rpn_cli.errors import RpnError

_DIGEST_BYTES = 6  # a new image matches one of 118,000 recorded digests with probability 4e-10
_MAX_THREADS, _MAX_CONCURRENT_PIXELS, _ITEMS_PER_TASK = 16, 200_000_000, 32
_SEARCH_WINDOW = 256  # successors in sorted order that each point is compared with
_MEAN_BOX_TOLERANCE = 0.01  # as a fraction of the image size
_BOX_TOLERANCE = 0.99  # in pixels of the smaller image: covers rounding, but not a shift by one pixel
_DESCRIPTOR_SIZE, _DESCRIPTOR_TOLERANCE = (8, 8), 16
# At a quarter of the smaller image's resolution, re-encoding or resizing changes no luma value by more than 40.
_DOWNSCALE, _COMPARISON_SIDES, _PIXEL_TOLERANCE = 4, (8, 384), 40
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def hash_files(paths: np.ndarray) -> np.ndarray:
    """[I] uint64: the truncated SHA-256 of each file's bytes, or 0 for an unreadable file."""

    def hash_file(path: bytes) -> int:
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each of 100,000 files is slow)
                return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:_DIGEST_BYTES])
        except OSError:  # reported when the image is decoded
            return 0

    unique_paths, inverse = np.unique(paths, return_inverse=True)
    return np.array(_map_in_threads(hash_file, unique_paths.tolist()), np.uint64)[inverse]


def encode_digests(digests: np.ndarray) -> str:
    """Encode the set of nonzero `digests` as base64. They are sorted, which discards the order of the file names."""
    rows = np.unique(digests[digests > 0]).astype(">u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(rows[:, -_DIGEST_BYTES:].tobytes()).decode()


def decode_digests(text: str) -> np.ndarray:
    try:
        rows = np.frombuffer(base64.b64decode(text, validate=True), np.uint8).reshape(-1, _DIGEST_BYTES)
    except (ValueError, TypeError) as error:
        raise RpnError(f"The model's record of its training images is corrupt: {error}.") from error
    return np.pad(rows, ((0, 0), (8 - _DIGEST_BYTES, 0))).view(">u8").ravel().astype(np.uint64)


def group_duplicates(subsets: Sequence[tuple[Dataset, ImageFiles]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the digest [I] and the group id [I] of each image of the concatenated `subsets`.

    A group holds identical files and near-duplicates: images with the same boxes and similar pixels.
    """
    files = ImageFiles(*map(np.concatenate, zip(*(astuple(files) for _, files in subsets))))
    digests = hash_files(files.paths)
    identical = get_first_indices(digest or path for digest, path in zip(digests.tolist(), files.paths.tolist()))
    distinct = np.flatnonzero(identical == np.arange(len(files)))
    return digests, merge_groups(identical, _group_near_duplicates([data for data, _ in subsets], files, distinct))


def get_first_indices(keys: Iterable[Hashable]) -> np.ndarray:
    """[I]: for each key, the index of its first occurrence."""
    first_indices: dict[Hashable, int] = {}
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], np.int64)


def merge_groups(*groupings: np.ndarray) -> np.ndarray:
    """[I]: the connected components of `groupings`. A group id is the index of one of the group's members."""
    components = np.arange(len(groupings[0]))
    while any((components != components[groups]).any() for groups in groupings):
        for groups in groupings:
            minima = components.copy()
            np.minimum.at(minima, groups, components)
            components = minima[groups]
    return components


def _group_near_duplicates(datasets: list[Dataset], files: ImageFiles, indices: np.ndarray) -> np.ndarray:
    """[I] group ids. Decodes only those of `indices` that have the same boxes as another."""
    box_counts = np.concatenate([np.diff(dataset.offsets) for dataset in datasets])
    offsets = np.concatenate([[0], np.cumsum(box_counts)])
    boxes = np.concatenate([dataset.boxes for dataset in datasets]) / np.tile(files.sizes, 2).repeat(box_counts, 0)
    box_sums = np.diff(np.pad(boxes.cumsum(0), ((1, 0), (0, 0)))[offsets], axis=0)
    layouts = np.column_stack([10 * box_counts, box_sums / box_counts.clip(1)[:, None] / _MEAN_BOX_TOLERANCE])

    def have_same_boxes(pair: list[int]) -> bool:
        first, second = (np.sort(boxes[offsets[index] : offsets[index + 1]], axis=0) for index in pair)
        return bool((np.abs(first - second) * np.tile(files.sizes[pair].min(axis=0), 2) < _BOX_TOLERANCE).all())

    def find_pairs(candidates: np.ndarray, points: np.ndarray) -> list[list[int]]:
        return list(filter(have_same_boxes, candidates[_find_nearest_successors(points)].tolist()))

    indices = indices[box_counts[indices] > 0]
    indices = np.unique(np.array(find_pairs(indices, layouts[indices]), np.int64))
    groups = np.arange(len(files))
    if not len(indices):
        return groups
    thread_limit = _MAX_CONCURRENT_PIXELS // int(files.sizes[indices].prod(axis=1).max())
    descriptors = _map_in_threads(lambda index: _read_thumbnail(files, index, _DESCRIPTOR_SIZE), indices, thread_limit)
    points = np.reshape(descriptors, (len(indices), -1)) / _DESCRIPTOR_TOLERANCE
    pairs = find_pairs(indices, np.column_stack([layouts[indices].astype(np.float32), points]))
    are_similar = _map_in_threads(lambda pair: _have_similar_pixels(files, pair), pairs, thread_limit)
    for (index, successor), is_similar in zip(reversed(pairs), reversed(are_similar)):
        # Comparing with the group's representative prevents a slowly moving object from chaining a whole video.
        if is_similar and have_same_boxes([index, groups[successor]]):
            groups[index] = groups[successor]
    return groups


def _find_nearest_successors(points: np.ndarray) -> np.ndarray:
    """[P, 2]: in order of their mean coordinate, each point and its nearest successor at a Chebyshev distance < 1."""
    order = np.argsort(points.mean(axis=1), kind="stable")
    points, active = points[order], np.arange(len(points))
    means, best_distances, successors = points.mean(axis=1), np.ones(len(points)), np.zeros_like(active)
    for offset in range(1, _SEARCH_WINDOW + 1):
        active = active[active + offset < len(points)]
        active = active[means[active + offset] - means[active] < best_distances[active]]
        distances = np.abs(points[active + offset] - points[active]).max(axis=1)
        is_nearer = distances < best_distances[active]
        best_distances[active[is_nearer]], successors[active[is_nearer]] = distances[is_nearer], offset
    matched = np.flatnonzero(successors)
    return order[np.column_stack([matched, matched + successors[matched]])]


def _have_similar_pixels(files: ImageFiles, pair: list[int]) -> bool:
    """Chroma differences count half, since encoders subsample chroma."""
    width, height = (files.sizes[pair].min(axis=0) // _DOWNSCALE).clip(*_COMPARISON_SIDES).tolist()
    difference = np.subtract(*(_read_thumbnail(files, index, (width, height)) for index in pair))
    return bool(max(np.abs(difference @ _LUMA).max(), np.abs(difference).max() / 2) <= _PIXEL_TOLERANCE)


def _read_thumbnail(files: ImageFiles, index: int, size: tuple[int, int]) -> np.ndarray:
    """[height, width, 3] float32. An unreadable image gives NaN, which is similar to nothing."""
    try:
        return files.read_thumbnail(index, size, _DOWNSCALE).astype(np.float32)
    except UnreadableImage:
        return np.full((*size[::-1], 3), np.nan, np.float32)


def _map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], thread_limit: int = _MAX_THREADS) -> list[R]:
    with ThreadPoolExecutor(max(1, min(os.cpu_count() or 1, _MAX_THREADS, thread_limit))) as pool:
        return list(chain.from_iterable(pool.map(lambda task: [*map(function, task)], batched(items, _ITEMS_PER_TASK))))
