"""Locate the annotations' image files, and compare each header with the declared size."""

import os
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched

import numpy as np

from rpn_cli.data.annotations import Annotations
from rpn_cli.data.cleaning import convert_to_xywh
from rpn_cli.data.findings import Findings
from rpn_cli.data.headers import ImageHeader, UnreadableImage, UnsupportedImage, read_header
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.options import ReadingOptions
from rpn_cli.geometry.boxes import has_same_aspect_ratio

NO_HEADER = ImageHeader(0, 0)
HEADER_THREADS = 4  # for cold disks and network drives
HEADERS_PER_TASK = 256
LATENCY_PROBES = 15
MIN_SLOW_LATENCY = 50e-6  # seconds
OVERRUN_TOLERANCE = 0.02  # of the image's side


def inspect_images(
    annotations: Annotations, options: ReadingOptions, findings: Findings
) -> tuple[Annotations, ImageFiles]:
    """The annotations are returned without skipped images, and with wrong declared sizes corrected.

    An image with a fatal finding keeps its declared size and gets an empty path.
    """
    annotations, paths = _select_paths(annotations, bool(options.get("skip_missing")), findings)
    dataset, rescale_boxes = annotations.dataset, bool(options.get("rescale_boxes"))
    headers = _read_headers(paths, findings)
    stored, orientations = headers[:, :2], headers[:, 2]
    transposed = np.where(orientations[:, None] >= 5, stored[:, ::-1], stored)
    declared, is_open = dataset.sizes.copy(), stored[:, 0] > 0

    def resolve_sizes() -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Sizes in the labels' frame; whether EXIF applies; whether the declared size decided that; the default."""
        as_stored = (np.abs(declared - stored) <= 1).all(axis=1) & (declared != transposed).any(axis=1)
        as_stored |= has_same_aspect_ratio(declared, stored) & ~has_same_aspect_ratio(declared, transposed)
        is_decided = (declared[:, 0] > 0) & (stored != transposed).any(axis=1)
        # For a square or a 180-degree rotation, assume that the labelling tool did as with the other images.
        majority = (is_decided & ~as_stored).sum() >= (is_decided & as_stored).sum()
        default = bool(majority if dataset.usually_upright is None else dataset.usually_upright)
        applies_exif = np.where(is_decided, ~as_stored, default | (orientations == 1))
        return np.where(applies_exif[:, None], transposed, stored), applies_exif, is_decided, default

    sizes, applies_exif, is_decided, applies_exif_by_default = resolve_sizes()
    differs = is_open & (declared[:, 0] > 0) & (sizes != declared).any(axis=1)
    is_rescaled = has_same_aspect_ratio(declared, sizes) & rescale_boxes
    off_by_one = differs & ~is_rescaled & (np.abs(sizes - declared) <= 1).all(axis=1)
    declared[off_by_one] = sizes[off_by_one]
    stale = np.zeros(0, int)
    if dataset.label_format == "voc":  # its users edit images and boxes, and leave <size> unchanged
        stale = _find_stale_sizes(annotations, np.flatnonzero(differs & ~is_rescaled & ~off_by_one), transposed)
        declared[stale] = 0
        sizes, applies_exif, is_decided, applies_exif_by_default = resolve_sizes()
    message = "Used the file's size for {images}: the declared size differs, and the boxes fit the file."
    findings.add("size-stale", message, np.union1d(stale, np.flatnonzero(off_by_one)), dataset.describe_image)
    differs = is_open & (declared[:, 0] > 0) & (sizes != declared).any(axis=1)
    scaled = differs & has_same_aspect_ratio(declared, sizes)

    def compare_sizes(index: int) -> str:
        return "{} is {}x{}, declared as {}x{}".format(dataset.describe_image(index), *sizes[index], *declared[index])

    message = "Found {images} of another shape than declared. Restore the labelled files, or correct the sizes."
    findings.add("image-wrong-size", message, np.flatnonzero(differs & ~scaled), compare_sizes, fatal=True)
    message = "Found {images} at another scale than declared. Pass `rescale_boxes=True` to scale the boxes."
    if rescale_boxes:
        message = "Scaled the boxes of {images} to the files' size."
    findings.add("image-rescaled", message, np.flatnonzero(scaled), compare_sizes, fatal=not rescale_boxes)
    applied, ignored = "Applied the EXIF orientation of {images}", "Ignored the EXIF orientation of {images}"
    for kind, message, mask in (
        ("exif-upright", f"{applied}, as the declared size implies.", applies_exif & is_decided),
        ("exif-as-stored", f"{ignored}, as the declared size implies.", ~applies_exif & is_decided),
        ("exif-assumed-upright", f"{applied}; no declared size confirms it.", ~is_decided & applies_exif_by_default),
        ("exif-assumed-as-stored", f"{ignored}, as the other images' sizes imply.", ~is_decided & ~applies_exif),
    ):
        findings.add(kind, message, np.flatnonzero(mask & (orientations > 1)), dataset.describe_image)

    is_usable = is_open & (~differs | (scaled & rescale_boxes))
    files = ImageFiles(
        np.array([os.fsencode(path) if ok else b"" for path, ok in zip(paths, is_usable)]),
        np.where(is_usable[:, None], sizes, declared),
        applies_exif,
        headers[:, 3].astype(bool) & is_usable,
    )
    return replace(annotations, dataset=replace(dataset, sizes=declared)), files


def _select_paths(annotations: Annotations, skip_missing: bool, findings: Findings) -> tuple[Annotations, list[str]]:
    """Each image's absolute path, or "" and a fatal finding."""
    located, dataset = annotations.locate_images(findings), annotations.dataset
    paths = [files[0] if len(files) == 1 else "" for files in located]
    missing = [index for index, files in enumerate(located) if not files]
    skips = skip_missing and 0 < len(missing) < len(paths)
    alternative = ", or exclude them with `skip_missing=True`" if len(missing) < len(paths) else ""
    message = f"Found no file for {{images}} of {dataset.path}. Pass their directory as `images`{alternative}."
    if skips:
        message = "Excluded {images} whose file is missing."
    findings.add("image-missing", message, missing, dataset.describe_image, fatal=not skips)
    findings.add(
        "image-ambiguous",
        "Cannot tell which file is meant for {images}. Pass their directory as `images`.",
        [index for index, files in enumerate(located) if len(files) > 1],
        lambda index: f"{dataset.describe_image(index)}: {', '.join(located[index][:3])}",
        fatal=True,
    )
    if dataset.labelled:
        repeated = [path for path, count in Counter(paths).items() if path and count > 1]
        findings.add("image-repeated", "Kept {files} listed under more than one image id.", repeated)
    if not skips:
        return annotations, paths
    keep = np.delete(np.arange(len(paths)), missing)
    return annotations.select_images(keep), [paths[index] for index in keep]


def _find_stale_sizes(annotations: Annotations, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Those of `indices` whose boxes fit the files' `sizes`. The others were resized after labelling."""
    if not len(indices):
        return indices
    dataset, image_indices = annotations.dataset, annotations.dataset.get_image_indices()
    boxes = convert_to_xywh(dataset.boxes, annotations.box_format, sizes[image_indices])
    extents = np.zeros((len(dataset), 2))
    np.fmax.at(extents, image_indices, boxes[:, :2] + boxes[:, 2:])
    groups = defaultdict(list)  # images with the same two sizes were processed alike
    for index in indices.tolist():
        groups[tuple(dataset.sizes[index]), tuple(sizes[index])].append(index)
    stale = []
    for (declared, actual), members in groups.items():
        extent = extents[members].max(axis=0) / (1 + OVERRUN_TOLERANCE)
        may_be_enlarged = extent.any() and (extent <= declared).all() and np.less_equal(declared, actual).all()
        if (extent <= actual).all() and not may_be_enlarged:
            stale += members
    return np.array(stale, int)


def _read_headers(paths: list[str], findings: Findings) -> np.ndarray:
    """[I, 4]: the fields of `ImageHeader`."""
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(HEADER_THREADS) as pool:
        # On cached files, threads would only contend for the GIL.
        map_batches = pool.map if len(paths) > HEADERS_PER_TASK and _is_slow_disk(paths) else map
        batches = map_batches(lambda batch: list(map(_try_read_header, batch)), batched(paths, HEADERS_PER_TASK))
        results = [result for batch in batches for result in batch]
    for kind, message, error_type in (
        ("image-unreadable", "Could not open {images}. Replace or remove such files.", UnreadableImage),
        ("image-unsupported", "Found {images} of an unsupported kind or size.", UnsupportedImage),
    ):
        findings.add(kind, message, [result for result in results if type(result) is error_type], fatal=True)
    return np.array([result if isinstance(result, ImageHeader) else NO_HEADER for result in results], np.int64)


def _is_slow_disk(paths: list[str]) -> bool:
    """Whether the median file blocks its thread. A busy processor delays only a few."""

    def measure_latency(path: str) -> float:
        start = time.perf_counter() - time.thread_time()
        _try_read_header(path)
        return time.perf_counter() - time.thread_time() - start

    return bool(np.median(list(map(measure_latency, paths[:: len(paths) // LATENCY_PROBES]))) > MIN_SLOW_LATENCY)


def _try_read_header(path: str) -> ImageHeader | UnreadableImage:
    try:
        return read_header(path) if path else NO_HEADER
    except UnreadableImage as error:
        return type(error)(str(error))  # without the traceback, which would keep the file's buffers alive
