"""The metrics of a `RecallEvaluator`, as the dictionary that `eval-recall --json` prints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rpn_cli.data.categories import find_category_indices, get_category_indices
from rpn_cli.data.dataset import Dataset
from rpn_cli.errors import RpnError
from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.evaluator import AREAS, RecallEvaluator, score_proposals
from rpn_cli.proposals import Proposals

REPORTED_IOUS = {"0.5": 0, "0.75": 5}  # indices into IOU_THRESHOLDS
SHAPE_LIMITS = (1 / 4, 1 / 2, 2, 4)  # height / width; a bin includes its lower limit
SHAPES = ("h/w under 1/4", "h/w 1/4 to 1/2", "h/w 1/2 to 2", "h/w 2 to 4", "h/w 4 and over")

Groups = Mapping[str, str | Sequence[str]] | str | Sequence[str]  # by name, or each as "NAME=CATEGORIES"


def resolve_groups(groups: Groups) -> Mapping[str, str | Sequence[str]]:
    if isinstance(groups, Mapping):
        return {str(name): categories for name, categories in groups.items()}
    specs = [groups] if isinstance(groups, str) else groups
    named = {spec.partition("=")[0]: [spec.split("=", 1)[-1]] for spec in specs}
    if len(named) < len(specs):
        raise RpnError("Each `group` needs a unique name.")
    return named


class ScoringConfig:
    """The metrics to compute on a dataset. The constructor validates the category names, so call it before inference.

    `groups` and `seen` name categories. Evaluators of disjoint shards of the images can be added before the summary.
    """

    def __init__(
        self,
        dataset: Dataset,
        detection_limits: Sequence[int],
        *,
        groups: Groups | None = None,
        seen: str | Sequence[str] = (),
        ap: bool = False,
        f1: bool = False,
        by_category: bool = False,
        by_shape: bool = False,
    ) -> None:
        self.dataset, self.detection_limits = dataset, sorted(set(detection_limits))
        self.groups = {
            name: get_category_indices(dataset, names) for name, names in resolve_groups(groups or {}).items()
        }
        self.seen = get_category_indices(dataset, seen) if seen else None
        self.ap, self.f1, self.by_category, self.by_shape = ap, f1, by_category, by_shape
        if self.seen is not None and not unseen.UnseenRecall.from_dataset(dataset, self.seen).object_count:
            raise RpnError(f"Every object in {dataset.path} is of a category in `seen`, so none is left to score.")

    def evaluate_proposals(self, proposals: Iterable[tuple[int, Proposals]]) -> RecallEvaluator:
        return score_proposals(
            self.dataset, proposals, self.detection_limits, ap=self.ap, f1=self.ap or self.f1, seen=self.seen
        )

    def build_summary(self, evaluator: RecallEvaluator, trained_on: Sequence[str] = ()) -> dict[str, Any]:
        """`trained_on` is the names of a model's categories. Groups and `unseen` list those that they include."""
        dataset = self.dataset
        summary = summarise_metrics(
            dataset, evaluator, self.detection_limits, self.groups, self.by_category, self.by_shape
        )
        present = np.unique(dataset.categories[~dataset.crowd])
        subsets = [(summary["groups"][name], np.intersect1d(present, members)) for name, members in self.groups.items()]
        if self.seen is not None:
            subsets.append((summary["unseen"], np.setdiff1d(present, self.seen)))
        trained_indices = find_category_indices(dataset, trained_on)
        for subset, members in subsets:
            if len(trained_members := np.intersect1d(members, trained_indices)):
                subset["trained_on"] = list(dict.fromkeys(dataset.category_names[index] for index in trained_members))
        return summary


def summarise_metrics(
    dataset: Dataset,
    evaluator: RecallEvaluator,
    detection_limits: Sequence[int],
    groups: Mapping[str, np.ndarray] | None = None,
    by_category: bool = False,
    by_shape: bool = False,
) -> dict[str, Any]:
    """Fractions, with None for an empty bin. `groups` maps each name to its category indices."""

    def build_table(compute_cell: Callable[[str, int], Any]) -> dict[str, dict[str, Any]]:
        return {
            name: {str(max_detections): compute_cell(name, max_detections) for max_detections in detection_limits}
            for name in evaluator.definitions
        }

    def compute_ar_by_area(objects: np.ndarray | None) -> dict[str, dict[str, Any]]:
        return build_table(
            lambda name, max_detections: {
                area: evaluator.compute_average_recall(name, max_detections, area, objects) for area in AREAS
            }
        )

    def compute_recall_by_iou(definition: str, max_detections: int) -> dict[str, float | None]:
        recall = evaluator.compute_recall(definition, max_detections)
        return {iou: None if recall is None else float(recall[index]) for iou, index in REPORTED_IOUS.items()}

    def summarise_subset(objects: np.ndarray) -> dict[str, Any]:
        return {
            "objects": int(np.count_nonzero(objects & ~dataset.crowd)),
            "ar": build_table(
                lambda definition, max_detections: evaluator.compute_average_recall(
                    definition, max_detections, objects=objects
                )
            ),
        }

    summary: dict[str, Any] = {
        "images": len(dataset),
        "objects": int(np.count_nonzero(~dataset.crowd)),
        "ar": compute_ar_by_area(None),
        "recall_at_iou": build_table(compute_recall_by_iou),
    }
    if evaluator.ranking:
        ap_by_limit = {
            str(max_detections): _summarise_average_precision(evaluator.compute_precision(dataset, max_detections))
            for max_detections in detection_limits
        }
        summary["ap"] = {
            **ap_by_limit[str(max(detection_limits))],
            "budget": max(detection_limits),
            "by_budget": ap_by_limit,
        }
    if evaluator.top_proposals:
        search = evaluator.search_best_f1(dataset)
        choices = {"best_f1": search.best, "best_f1_without_nms": search.best_without_nms}
        summary.get("ap", summary).update({name: best and best._asdict() for name, best in choices.items()})
    if evaluator.unseen:
        recalls = {
            str(max_detections): evaluator.unseen.compute_average_recall(max_detections)
            for max_detections in unseen.DETECTION_LIMITS
        }
        summary["unseen"] = {
            "objects": evaluator.unseen.object_count,
            "ar": recalls,
            "auc": evaluator.unseen.compute_auc(),
        }
    if groups:
        masks = {name: np.isin(dataset.categories, members) for name, members in groups.items()}
        summary["groups"] = {
            name: summarise_subset(mask) | {"ar_by_size": compute_ar_by_area(mask)} for name, mask in masks.items()
        }
    if by_category:
        names = np.array(dataset.category_names)  # categories that share a name share a row
        summary["categories"] = {
            name: summarise_subset((names == name)[dataset.categories]) for name in dataset.category_names
        }
    if by_shape:
        shapes = np.digitize(dataset.boxes[:, 3] / dataset.boxes[:, 2], SHAPE_LIMITS)
        summary["shapes"] = {name: summarise_subset(shapes == index) for index, name in enumerate(SHAPES)}
    return summary


def _summarise_average_precision(precision: np.ndarray) -> dict[str, float]:
    at_iou = {iou: float(precision[index].mean()) for iou, index in REPORTED_IOUS.items()}
    return {"all": float(precision.mean()), **at_iou}
