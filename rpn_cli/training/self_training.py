"""Self-training: a run's first steps train a teacher, which pseudo-labels unlabelled objects for the later steps."""

import logging
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch

from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write
from rpn_cli.geometry.boxes import compute_area, compute_intersection, compute_iou, xywh_to_xyxy
from rpn_cli.geometry.nms import apply_nms
from rpn_cli.inference.dataset_inference import DatasetInference
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import Proposer
from rpn_cli.outputs import remove_files
from rpn_cli.proposals import Proposals, concatenate_proposals
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import Batch, BatchDataset, load_batches
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.signals import StopRequest
from rpn_cli.weights.model import Model

log = logging.getLogger(__name__)

_TEACHER_TOP_K = 300  # candidate proposals per image
_VERSION = 1
_MAX_LABEL_IOU = 0.2  # a proposal with a higher IoU counts as the labelled object
_NMS_IOU = 0.3
_LABEL_CHUNK_SIZE = 4096


class PseudoLabels(NamedTuple):
    image_indices: np.ndarray  # [N] int: the index of each box's image in the training data
    boxes: np.ndarray  # [N, 4]: x, y, width, height


def filter_unlabelled_proposals(dataset: Dataset, index: int, proposals: Proposals) -> Proposals:
    """Drop the `proposals` that overlap a label or lie in a crowd region of image `index`, then apply NMS."""
    rows, xyxy = dataset.get_box_slice(index), xywh_to_xyxy(proposals.boxes)[:, None]
    is_unlabelled = np.ones(len(xyxy), bool)
    for start in range(rows.start, rows.stop, _LABEL_CHUNK_SIZE):
        chunk = slice(start, min(start + _LABEL_CHUNK_SIZE, rows.stop))
        labels = xywh_to_xyxy(dataset.boxes[chunk])
        in_crowd = dataset.crowd[chunk] & (compute_intersection(xyxy, labels) > compute_area(xyxy) / 2)
        is_unlabelled &= ~(in_crowd | (compute_iou(xyxy, labels) > _MAX_LABEL_IOU)).any(axis=1)
    keep = np.flatnonzero(is_unlabelled)[apply_nms(xyxy[is_unlabelled, 0], _NMS_IOU)]
    return proposals.select(keep)


def select_top_pseudo_labels(proposals: list[Proposals], count: int) -> PseudoLabels:
    """Select the `count` highest scores over all images, so that an image with more objects gets more boxes."""
    images = np.repeat(np.arange(len(proposals)), [len(image.scores) for image in proposals])
    boxes, scores = concatenate_proposals(proposals)
    top_indices = np.sort(np.argsort(-scores, kind="stable")[:count])
    return PseudoLabels(images[top_indices], boxes[top_indices])


def add_pseudo_labels(dataset: Dataset, labels: PseudoLabels) -> Dataset:
    """Append `labels` to each image's boxes, with category 0, since training ignores categories."""
    insert_indices = dataset.offsets[labels.image_indices + 1]
    added_offsets = np.searchsorted(labels.image_indices, np.arange(len(dataset) + 1))
    return replace(
        dataset,
        offsets=dataset.offsets + added_offsets,
        boxes=np.insert(dataset.boxes, insert_indices, labels.boxes, axis=0),
        areas=np.insert(dataset.areas, insert_indices, labels.boxes[:, 2:].prod(axis=1)),
        crowd=np.insert(dataset.crowd, insert_indices, False),
        categories=np.insert(dataset.categories, insert_indices, 0),
    )


def write_pseudo_labels(labels: PseudoLabels, path: Path) -> None:
    _write_arrays(path, images=labels.image_indices, boxes=labels.boxes)


def read_pseudo_labels(path: Path) -> PseudoLabels:
    return PseudoLabels(*_read_arrays(path, "images", "boxes"))


def write_progress(proposals_by_index: dict[int, Proposals], path: Path) -> None:
    """`proposals_by_index` holds the filtered proposals of the images labelled so far."""
    boxes, scores = concatenate_proposals(proposals_by_index.values())
    ends = np.cumsum([len(proposals.scores) for proposals in proposals_by_index.values()])
    _write_arrays(path, images=np.array(list(proposals_by_index)), ends=ends, boxes=boxes, scores=scores)


def read_progress(path: Path) -> dict[int, Proposals]:
    if not path.exists():
        return {}
    images, ends, boxes, scores = _read_arrays(path, "images", "ends", "boxes", "scores")
    return dict(zip(images.tolist(), map(Proposals, np.split(boxes, ends), np.split(scores, ends))))


def _write_arrays(path: Path, **arrays: Any) -> None:
    with atomic_write(path) as file:
        np.savez(file, format_version=_VERSION, **arrays)


def _read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
        raise RpnError(f"Cannot resume without the teacher's pseudo-labels: {path} is missing or corrupt.") from error


@dataclass(frozen=True)
class SelfTrainingLoader:
    """Yields a run's batches, and adds the pseudo-labels after `recipe.teacher_steps` if that is nonzero."""

    batches: BatchDataset
    model: Model
    device: torch.device
    distributed: DistributedContext
    workers: int
    directory: RunDirectory
    stop: StopRequest

    def iterate_batches(self, first_step: int) -> Generator[Batch, None, None]:
        """The teacher is `model` when the first student batch is requested.

        A stop request during labelling ends the iteration.
        """
        recipe, batches, file = self.batches.recipe, self.batches, self.directory.pseudo_labels_file
        if first_step <= recipe.teacher_steps:
            yield from load_batches(batches, range(first_step, recipe.teacher_steps + 1), self.workers, self.device)
        if steps := range(max(first_step, recipe.teacher_steps + 1), recipe.steps + 1):
            if recipe.teacher_steps:
                has_labels = steps.start > recipe.teacher_steps + 1 or file.exists()
                labels = read_pseudo_labels(file) if has_labels else self._generate_pseudo_labels()
                if labels is None:
                    return
                batches = batches.with_dataset(add_pseudo_labels(batches.dataset, labels))
            yield from load_batches(batches, steps, self.workers, self.device)

    def _generate_pseudo_labels(self) -> PseudoLabels | None:
        """On a stop request, save the progress and return None."""
        images, directory = range(len(self.batches.dataset)), self.directory
        proposals_by_index = read_progress(directory.labelling_progress_file)
        proposals_by_index |= self._propose_unlabelled_boxes(
            [index for index in images if index not in proposals_by_index]
        )
        self.distributed.run_on_main_process(directory.verify_lock)
        if len(proposals_by_index) < len(images):
            self.distributed.run_on_main_process(
                lambda: write_progress(proposals_by_index, directory.labelling_progress_file)
            )
            log.info(f"The teacher has labelled {len(proposals_by_index):,} of {len(images):,} images.")
            return None
        count = round(self.batches.recipe.pseudo_labels * len(images))
        labels = select_top_pseudo_labels([proposals_by_index[index] for index in images], count)
        self.distributed.run_on_main_process(lambda: write_pseudo_labels(labels, directory.pseudo_labels_file))
        self.distributed.run_on_main_process(lambda: remove_files([directory.labelling_progress_file]))
        log.info(f"The teacher has added {len(labels.boxes):,} boxes to the labels.")
        return labels

    def _propose_unlabelled_boxes(self, images: list[int]) -> dict[int, Proposals]:
        """Process `images` until a stop request, and at least one, so that every invocation makes progress."""
        recipe, dataset, files = self.batches.recipe, self.batches.dataset, self.batches.files.select_images(images)
        has_started = False

        def filter_proposals(position: int, proposals: Proposals) -> Proposals:
            nonlocal has_started
            has_started = True
            return filter_unlabelled_proposals(dataset, images[position], proposals).top(recipe.max_pseudo_labels)

        labelling_recipe = replace(recipe, soft_nms=False, top_k=_TEACHER_TOP_K, refine_top_k=_TEACHER_TOP_K)
        proposer = Proposer(NetworkEngine(self.model.with_recipe(labelling_recipe).network, self.device), self.workers)
        inference = DatasetInference(
            proposer, files, self.model.value_range, self.distributed, lambda: has_started and self.stop.is_due()
        )
        return {
            images[position]: proposals for position, proposals in inference.map_proposals(filter_proposals).items()
        }
