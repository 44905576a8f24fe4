"""The sources of the proposals that `evaluate` scores: a model, a file, or the caller's memory."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.value_range import ValueRange
from rpn_cli.errors import RpnError
from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.evaluator import RecallEvaluator
from rpn_cli.evaluation.summary import ScoringConfig
from rpn_cli.formats.base import ProposalOptions
from rpn_cli.formats.reading import read_in_memory, read_proposals
from rpn_cli.recipe.overrides import apply_settings

if TYPE_CHECKING:
    from rpn_cli.api.predictor import Predictor

log = logging.getLogger(__name__)

# The values of the runtime options that are accepted without a model.
_NO_MODEL_VALUES = {"device": ("auto", "cpu"), "batch_size": (None,), "workers": (None, 0)}


class EvaluationResult(NamedTuple):
    evaluator: RecallEvaluator
    summary: dict[str, Any]
    is_main_process: bool = True  # this process writes the outputs
    value_range: ValueRange | None = None  # that scaled 16-bit images for the model


@dataclass(frozen=True)
class PrecomputedProposals:
    path: Path | None
    in_memory: Any
    proposal_options: ProposalOptions
    needs_images = False
    training_images = ""

    def score_proposals(
        self, scoring: ScoringConfig, _files: ImageFiles | None, dataset: Dataset, mask: np.ndarray
    ) -> EvaluationResult:
        """The proposals refer to `dataset`, of which `scoring` has the images where `mask` is true."""
        if self.path:
            proposals = read_proposals(self.path, dataset, **self.proposal_options)
        else:
            proposals = read_in_memory(self.in_memory, dataset, self.proposal_options)
        scored_indices = (np.cumsum(mask) - 1).tolist()
        evaluator = scoring.evaluate_proposals(
            (scored_indices[index], boxes) for index, boxes in proposals if mask[index]
        )
        _warn_if_few_proposals(
            evaluator,
            max(*scoring.detection_limits, unseen.MAX_PROPOSALS if evaluator.unseen else 0),
            self.path or "memory",
        )
        return EvaluationResult(evaluator, scoring.build_summary(evaluator) | {"unreadable": 0})


@dataclass(frozen=True)
class ModelProposals:
    predictor: "Predictor"
    provided_settings: frozenset[str]  # the caller's keys, which `seen` does not raise
    needs_images = True

    @property
    def path(self) -> Path:
        return self.predictor.path

    @property
    def training_images(self) -> str:
        return self.predictor.model.training_images

    def score_proposals(
        self, scoring: ScoringConfig, files: ImageFiles | None, _dataset: Dataset, _mask: np.ndarray
    ) -> EvaluationResult:
        from rpn_cli.runtime.distributed import init_distributed
        from rpn_cli.weights.model import describe_cap

        assert files
        predictor = self.predictor
        if predictor.model.step and not self.training_images:
            log.info(f"{self.path} has no record of its training images, so none of them can be excluded.")
        if scoring.seen is not None:
            model = predictor.model
            recipe = apply_settings(
                predictor.recipe, model.get_raised_limits(unseen.MAX_PROPOSALS, self.provided_settings)
            )
            predictor = replace(predictor, model=model.with_recipe(recipe))
        with init_distributed(predictor.device) as distributed:
            inference = predictor.create_dataset_inference(files, distributed)
            [evaluator], unreadable = (
                inference.evaluate_recall([scoring.evaluate_proposals]),
                inference.report_unreadable(),
            )
        summary = scoring.build_summary(evaluator, predictor.categories)
        summary["unreadable"] = len(unreadable)
        caps = {
            str(max_detections): describe_cap(predictor.recipe, max_detections)
            for max_detections in scoring.detection_limits
        }
        if capped := {max_detections: cap for max_detections, cap in caps.items() if cap}:
            summary["capped"] = capped
            _warn_capped(predictor, scoring.detection_limits[-1])
        else:
            _warn_if_few_proposals(evaluator, scoring.detection_limits[-1], self.path)
        if evaluator.unseen and (cap := describe_cap(predictor.recipe, unseen.MAX_PROPOSALS)):
            summary["unseen"]["capped"] = cap
        return EvaluationResult(evaluator, summary, distributed.is_main_process, inference.value_range)


ProposalSource = PrecomputedProposals | ModelProposals


def open_sources(
    model: Any,
    proposals: Any,
    proposal_options: ProposalOptions,
    runtime_options: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> dict[str, ProposalSource]:
    """The sources by name, models first. Raises for an option that applies to none of them."""
    models = [] if model is None else list(model) if isinstance(model, list | tuple) else [model]
    proposal_sets = _list_proposal_sets(proposals)
    if not models and not proposal_sets:
        raise RpnError("Give `model` or `proposals`, or several of them.")
    unused_keys = (
        []
        if models
        else [*(key for key, value in runtime_options.items() if value not in _NO_MODEL_VALUES[key]), *settings]
    )
    if unused_keys:
        raise RpnError(f"`{unused_keys[0]}` has no effect on precomputed proposals. It requires `model`.")
    if not proposal_sets and (provided_keys := [key for key, value in proposal_options.items() if value is not None]):
        raise RpnError(f"`{provided_keys[0]}` has no effect on a model. It requires `proposals`.")

    sources: dict[str, ProposalSource] = {}
    for item in models:
        predictor = _load_predictor(item, runtime_options, settings)
        sources[_get_source_name(item, str(predictor.path), sources)] = ModelProposals(predictor, frozenset(settings))
    for item in proposal_sets:
        source = (
            PrecomputedProposals(Path(item), None, proposal_options)
            if _is_path(item)
            else PrecomputedProposals(None, item, proposal_options)
        )
        sources[_get_source_name(item, "in memory", sources)] = source
    return sources


def _list_proposal_sets(proposals: Any) -> list[Any]:
    if proposals is None:
        return []
    if _is_path(proposals) or isinstance(proposals, Mapping):
        return [proposals]
    if not isinstance(proposals, Iterable):
        raise RpnError(f"`proposals` is a file, or boxes and scores for each image, not a {type(proposals).__name__}.")
    items = list(proposals)
    is_per_image = any(isinstance(item, Mapping) and "boxes" in item for item in items)
    is_source_list = not is_per_image and all(_is_path(item) or isinstance(item, Mapping) for item in items)
    return items if is_source_list else [items]


def _load_predictor(model: Any, runtime_options: Mapping[str, Any], settings: Mapping[str, Any]) -> "Predictor":
    from rpn_cli.api.load import load  # imports torch, which scoring a file does not need
    from rpn_cli.api.predictor import Predictor

    if not isinstance(model, Predictor):
        return load(model, **runtime_options, settings=settings)
    for key, value in runtime_options.items():
        if value not in (None, "auto") and str(value) != str(getattr(model, key)):
            raise RpnError(f"`{key}` has no effect on a model that is already loaded. Give it to load().")
    return model.with_settings(settings)


def _get_source_name(value: Any, default: str, existing: Mapping[str, ProposalSource]) -> str:
    if _is_path(value):
        if (name := os.fspath(value)) in existing:
            raise RpnError(f"{name} is given twice.")
        return name
    return f"{default} ({len(existing) + 1})" if default in existing else default


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _warn_capped(predictor: "Predictor", max_detections: int) -> None:
    limit = min(predictor.recipe.get_proposal_limits().values())
    raised_settings = ", ".join(
        f'"{key}": {count}' for key, count in predictor.recipe.get_limits_for(max_detections).items()
    )
    advice = f" For more, give `settings={{{raised_settings}}}`." if raised_settings else ""
    log.warning(f"{predictor.path} keeps at most {limit:,} proposals for an image.{advice}")


def _warn_if_few_proposals(evaluator: RecallEvaluator, max_detections: int, origin: Path | str) -> None:
    if evaluator.max_proposal_count < max_detections:
        log.warning(
            f"No image has more than {evaluator.max_proposal_count:,} proposals from {origin}, "
            f"but up to {max_detections:,} are scored (max detections)."
        )
