"""Load one rank's shard of each step's batch: uint8 images, and the targets of their sampled anchors.

`GroupedBatchSampler` selects the images of a step, `BatchDataset` decodes and augments them, through `TileCache` if the
recipe has tiles, and `load_batches` runs that in worker processes.
"""

import copy
import gc
import math
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles, UnreadableImage
from rpn_cli.errors import RpnError
from rpn_cli.geometry.anchors import get_anchor_grid
from rpn_cli.geometry.targets import UNUSED, AnchorTargets, ImageTargets, pad_boxes
from rpn_cli.geometry.views import View, compute_max_view_size, compute_padded_size
from rpn_cli.inference.inputs import Size, crop_view
from rpn_cli.methods import get_method
from rpn_cli.methods.base import BatchTargets
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.runtime.launch import get_local_world_size
from rpn_cli.training.signals import STOP_SIGNALS
from rpn_cli.training.transforms import paste_objects, sample_augmentation

_MIN_ROW_LIMIT, _ROW_LIMIT_MEDIAN_FACTOR = 128, 4
SHARED_MEMORY = Path("/dev/shm")
# A forked worker starts at once and shares the dataset's arrays. macOS and Windows cannot fork safely.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PREFETCH_FACTOR = 2
# Bin edges of long side / short side, each just above a common aspect ratio: 1:1, 4:3, 3:2, 16:9.
_ASPECT_LIMITS = np.array([1.02, 1.36, 1.52, 1.8])
_MIN_COMMON_SHAPE_FRACTION = 0.02
# An epoch visits the images in chunks of this many pixels. A loader process caches one chunk, at 4 bytes a pixel.
CHUNK_PIXELS = 100_000_000
_MIN_OVERSAMPLING = 2  # a view is resized from at least this multiple of its size, so its edges stay within 1/4 pixel


class Batch(NamedTuple):
    windows: list[Tensor]  # each [H, W, 3] uint8, before resizing
    sizes: list[Size]
    padded: Size
    targets: BatchTargets
    unreadable: list[str]  # an error message for each image whose slot is masked


class Example(NamedTuple):
    window: Tensor
    image_targets: ImageTargets
    targets: AnchorTargets
    error_message: str = ""


def list_epoch_images(recipe: Recipe, sizes: np.ndarray) -> np.ndarray:
    """The image indices of an epoch. With `recipe.tile`, each repeats ceil(image area / tile area) times."""
    repeats = -(-sizes.prod(axis=1) // recipe.tile**2) if recipe.tile else 1
    return np.repeat(np.arange(len(sizes)), repeats)


class GroupedBatchSampler:
    """Batches images of similar aspect ratio. Each group has one padded shape, so a run has only a few shapes.

    A batch depends only on the seed, the step and the declared image sizes. So the step is the loader's only state,
    and a batch is the same however it is sharded.
    """

    def __init__(self, recipe: Recipe, sizes: np.ndarray) -> None:
        self.recipe, self._images = recipe, list_epoch_images(recipe, sizes)
        self._pixel_counts = sizes.prod(axis=1)
        self.steps_per_epoch = recipe.get_steps_per_epoch(len(self._images))
        unique_sizes, inverse = np.unique(sizes, axis=0, return_inverse=True)
        max_view_sizes = [compute_max_view_size(recipe, tuple(size)) for size in unique_sizes.tolist()]
        views = np.array(max_view_sizes)[inverse]
        padded = np.array([compute_padded_size(recipe, view) for view in max_view_sizes])[inverse]
        aspect_bins = np.searchsorted(_ASPECT_LIMITS, views.max(axis=1) / views.min(axis=1))
        self.groups = len(_ASPECT_LIMITS) + np.sign(views[:, 0] - views[:, 1]) * aspect_bins  # [I], tall to wide
        self.shapes = np.zeros((2 * len(_ASPECT_LIMITS) + 1, 2), np.int64)  # each group's padded width and height
        np.maximum.at(self.shapes, self.groups, padded)
        self._epoch, self._batches = -1, np.zeros(0)

    def get_image_indices(self, step: int) -> np.ndarray:
        """The image indices of the 1-based `step`."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffle_epoch(epoch)
        return self._batches[position]

    def is_rotated(self, step: int) -> bool:
        """Whether the images of `step` are rotated by 90 degrees."""
        return self.recipe.quarter_turns and np.random.default_rng([self.recipe.seed, step, 0, 1]).random() < 0.5

    def get_padded_size(self, step: int) -> tuple[int, int]:
        width, height = self.shapes[self.groups[self.get_image_indices(step)]].max(axis=0).tolist()
        return (height, width) if self.is_rotated(step) else (width, height)

    def get_largest_shape(self) -> tuple[int, int]:
        """The largest padded shape of a single group."""
        width, height = max(self.shapes.tolist(), key=math.prod)
        return width, height

    def get_common_shapes(self) -> list[tuple[int, int]]:
        """The padded shapes of the groups with at least `_MIN_COMMON_SHAPE_FRACTION` of the images."""
        fractions = np.bincount(self.groups[self._images], minlength=len(self.shapes)) / len(self._images)
        shapes = {(width, height) for width, height in self.shapes[fractions >= _MIN_COMMON_SHAPE_FRACTION].tolist()}
        return sorted(shapes | {(height, width) for width, height in shapes if self.recipe.quarter_turns})

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """`[steps, batch_size]` image indices. A few images repeat, to fill the last batch."""
        rng = np.random.default_rng([self.recipe.seed, epoch])
        shape = self.steps_per_epoch, self.recipe.batch_size
        images = np.resize(rng.permutation(self._images), shape[0] * shape[1])
        chunks = self._assign_chunks(epoch)[images]
        order = np.lexsort((self.groups[images], chunks)).reshape(shape)
        order = rng.permutation(order)
        # Sort the batches by chunk. A batch that spans two chunks goes between them.
        return images[order[np.argsort(chunks[order[:, 0]] + chunks[order[:, -1]], kind="stable")]]

    def _assign_chunks(self, epoch: int) -> np.ndarray:
        """Each image's chunk index. The tiles of a chunk are consecutive, so that `TileCache` decodes an image once."""
        chunks = np.zeros_like(self._pixel_counts)
        if self.recipe.tile:
            order = np.random.default_rng([self.recipe.seed, epoch, 0, 2]).permutation(len(chunks))
            chunks[order] = (self._pixel_counts[order].cumsum() - self._pixel_counts[order]) // CHUNK_PIXELS
        return chunks


class TileCache:
    """An LRU cache of decoded images, so that the cost of a tile does not depend on the size of its image.

    Each entry is a pyramid of halved copies, which grows on demand.
    """

    def __init__(self, files: ImageFiles, value_range: tuple[int, int] | None) -> None:
        self.files, self.value_range = files, value_range
        self._pixel_counts = files.sizes.prod(axis=1)
        self._capacity = CHUNK_PIXELS + int(self._pixel_counts.max())  # a chunk ends after the image that fills it
        self._pyramids: dict[int, list[np.ndarray]] = {}  # by image index, least recently used first
        self._cached_pixels = 0
        self._errors: dict[int, str] = {}  # by image index: a truncated image fails only after most of its decoding

    def crop(self, index: int, view: View) -> Tensor:
        """Like `crop_view` on the image at `index`. The result does not depend on what is cached."""
        pyramid = self._get_pyramid(index)
        level = max(0, int(-np.log2(_MIN_OVERSAMPLING * view.scale.max())))
        while len(pyramid) <= level:
            height, width = pyramid[-1].shape[:2]
            pyramid.append(crop_view(pyramid[-1], View((0, 0, width, height), (width // 2, height // 2))).numpy())
        factors = np.divide(pyramid[level].shape[1::-1], pyramid[0].shape[1::-1])
        left, top, right, bottom = np.rint(view.window * np.tile(factors, 2)).astype(int).tolist()
        return crop_view(pyramid[level], View((left, top, right, bottom), view.size)).clone(
            memory_format=torch.contiguous_format  # a view of the cache would put the whole image in shared memory
        )

    def _get_pyramid(self, index: int) -> list[np.ndarray]:
        if index in self._errors:
            raise UnreadableImage(self._errors[index])
        if not (pyramid := self._pyramids.pop(index, None)):
            while self._cached_pixels + self._pixel_counts[index] > self._capacity:
                evicted_index = next(iter(self._pyramids))
                del self._pyramids[evicted_index]
                self._cached_pixels -= self._pixel_counts[evicted_index]
            try:
                pyramid = [self.files.read(index, self.value_range)]
            except UnreadableImage as error:
                self._errors[index] = str(error)
                raise
            self._cached_pixels += self._pixel_counts[index]
        self._pyramids[index] = pyramid
        return pyramid

    def __reduce__(self) -> tuple[type["TileCache"], tuple[object, ...]]:
        """A spawned loader process starts with an empty cache."""
        return TileCache, (self.files, self.value_range)


class BatchDataset(torch.utils.data.Dataset[Batch]):
    """Indexed by step. All ranks have equally many slots; a slot without an image has no targets."""

    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        files: ImageFiles,
        value_range: tuple[int, int] | None,
        distributed: DistributedContext,
    ) -> None:
        self.recipe, self.dataset, self.files, self.value_range = recipe, dataset, files, value_range
        self.sampler = GroupedBatchSampler(recipe, dataset.sizes)
        self._tiles = TileCache(files, value_range) if recipe.tile else None
        added_rows = recipe.pasted_objects + recipe.max_pseudo_labels
        self._object_rows = _compute_row_count(dataset.sum_per_image(~dataset.crowd)) + added_rows
        self._crowd_rows = _compute_row_count(dataset.sum_per_image(dataset.crowd))
        slots_per_rank = -(-recipe.batch_size // distributed.size)
        self.slots = distributed.get_shard(slots_per_rank * distributed.size)

    def __getitem__(self, step: int) -> Batch:
        return self._collate_examples(self.load_examples(step), self.sampler.get_padded_size(step))

    def load_examples(self, step: int) -> list[Example]:
        image_indices, padded = self.sampler.get_image_indices(step), self.sampler.get_padded_size(step)
        return [
            self._load_example(step, slot, padded) if slot < len(image_indices) else self._create_empty_example(padded)
            for slot in self.slots
        ]

    def create_empty_batch(self, padded: Size) -> Batch:
        """A batch of masked slots, for dry runs."""
        return self._collate_examples([self._create_empty_example(padded)] * len(self.slots), padded)

    def with_dataset(self, dataset: Dataset) -> "BatchDataset":
        """A copy with the same padded shapes, for a `dataset` that has the same images and additional boxes."""
        batches = copy.copy(self)
        batches.dataset = dataset
        return batches

    def _load_example(self, step: int, slot: int, padded: Size) -> Example:
        recipe = self.recipe.get_teacher_recipe() if step <= self.recipe.teacher_steps else self.recipe
        index = int(self.sampler.get_image_indices(step)[slot])
        rng = np.random.default_rng([recipe.seed, step, slot + 1])
        rows, (width, height) = self.dataset.get_box_slice(index), self.files.sizes[index].tolist()
        boxes, crowd = self.dataset.boxes[rows], self.dataset.crowd[rows]
        view, orientation, image_targets = sample_augmentation(
            recipe, (width, height), boxes, crowd, self.sampler.is_rotated(step), rng
        )
        try:
            crop = (
                self._tiles.crop(index, view)
                if self._tiles
                else crop_view(self.files.read(index, self.value_range), view)
            )
        except UnreadableImage as error:
            return self._create_empty_example(padded, str(error))
        window = orientation.apply_to_window(crop)
        if recipe.pasted_objects:
            window, image_targets = paste_objects(window, image_targets, recipe.pasted_objects, rng)
        return Example(window, image_targets, _sample_anchor_targets(recipe, image_targets, padded, rng))

    def _create_empty_example(self, padded: Size, error_message: str = "") -> Example:
        image_targets = ImageTargets((1, 1), np.zeros((0, 4)), np.zeros((0, 4)))
        targets = _sample_anchor_targets(
            self.recipe, image_targets._replace(size=padded), padded, np.random.default_rng(0)
        )
        targets["labels"][:] = UNUSED
        return Example(torch.zeros(1, 1, 3, dtype=torch.uint8), image_targets, targets, error_message)

    def _collate_examples(self, examples: list[Example], padded: Size) -> Batch:
        windows, image_targets, targets, error_messages = zip(*examples)
        stacked = stack_targets(list(image_targets), list(targets), self._object_rows, self._crowd_rows)
        return Batch(
            list(windows), [image.size for image in image_targets], padded, stacked, list(filter(None, error_messages))
        )


def _sample_anchor_targets(
    recipe: Recipe, image_targets: ImageTargets, padded: Size, rng: np.random.Generator
) -> AnchorTargets:
    return get_method(recipe).build_targets(recipe, get_anchor_grid(recipe, padded), image_targets, rng)


def stack_targets(
    image_targets: list[ImageTargets], targets: list[AnchorTargets], object_rows: int, crowd_rows: int
) -> BatchTargets:
    """Pad the boxes to `object_rows` and `crowd_rows`, so that shapes recur, or to the batch's maximum if larger."""

    def pad_rows(boxes: list[np.ndarray], rows: int) -> list[np.ndarray]:
        return [pad_boxes(image_boxes, max(rows, *map(len, boxes))) for image_boxes in boxes]

    columns = {key: [image[key] for image in targets] for key in targets[0]}
    columns["objects"] = pad_rows([image.boxes for image in image_targets], object_rows)
    columns["crowds"] = pad_rows([image.crowds for image in image_targets], crowd_rows)
    tensors = {key: torch.from_numpy(np.stack(arrays)) for key, arrays in columns.items()}
    return {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}


def _compute_row_count(boxes_per_image: np.ndarray) -> int:
    """The largest box count of an image, excluding outliers."""
    limit = max(_MIN_ROW_LIMIT, _ROW_LIMIT_MEDIAN_FACTOR * np.median(boxes_per_image))
    return int(boxes_per_image[boxes_per_image <= limit].max(initial=1))


def load_batches(
    batches: BatchDataset, steps: range, workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    """Yield the batches of `steps`. Closing the generator shuts the workers down."""
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        collate_fn=_move_to_shared_memory,
        num_workers=workers,
        prefetch_factor=_PREFETCH_FACTOR if workers else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # otherwise it samples from the global generator
        worker_init_fn=_initialize_worker,
        multiprocessing_context=multiprocessing.get_context(START_METHOD) if workers else None,
    )
    with _protect_worker_startup() if workers else nullcontext():
        iterator: Any = iter(loader)
    try:
        yield from iterator
    finally:
        if workers:  # at interpreter exit they would only be sent SIGTERM, which they ignore
            iterator._shutdown_workers()


def check_shared_memory(batches: BatchDataset, workers: int) -> None:
    """Workers transfer batches through shared memory, and get SIGBUS when it is full."""
    if not workers or not SHARED_MEMORY.is_dir():
        return
    pixels = np.minimum(batches.dataset.sizes.prod(axis=1), batches.sampler.shapes[batches.sampler.groups].prod(axis=1))
    batches_in_flight = (workers * _PREFETCH_FACTOR + 1) * get_local_world_size()
    required_bytes = 3 * int(pixels.max()) * len(batches.slots) * batches_in_flight
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    if required_bytes > free_bytes:
        raise RpnError(
            f"{workers} workers need up to {required_bytes >> 20} MB of shared memory, and {SHARED_MEMORY} has "
            f"{free_bytes >> 20} MB free. Increase it (docker run --shm-size 8g), or use fewer `workers`; "
            "`workers=0` needs none."
        )


def _move_to_shared_memory(batch: Any) -> Any:
    """An allocation failure here propagates to the loop. In the queue's feeder thread, it would drop the batch."""
    if torch.utils.data.get_worker_info():
        for tensor in (*batch.windows, *batch.targets.values()):
            tensor.share_memory_()
    return batch


@contextmanager
def _protect_worker_startup() -> Iterator[None]:
    """Workers started in this context inherit blocked stop signals, and do not run the caller's script again."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        if START_METHOD == "spawn":  # it imports the parent's `__main__`, from which a worker needs nothing
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
        yield


def _initialize_worker(_worker_index: int) -> None:
    gc.freeze()  # collecting the parent's CUDA objects would abort a forked process
    # Terminals and schedulers signal every process of a job, and the loop needs its workers until it has saved.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """torch's own watchdog takes 5 seconds, and misses a parent that was killed while the worker started."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
