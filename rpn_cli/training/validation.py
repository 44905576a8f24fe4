"""Periodic validation during training, and selection of the best model."""

from collections.abc import Callable
from dataclasses import replace
from statistics import mean
from typing import Any

import torch

from rpn_cli.evaluation import unseen
from rpn_cli.evaluation.summary import ScoringConfig
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.inference.dataset_inference import DatasetInference
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import Proposer
from rpn_cli.recipe import DEFAULT_MAX_DETECTIONS, Recipe
from rpn_cli.recipe.overrides import apply_settings
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.job import Job
from rpn_cli.training.metric_logger import MetricLogger
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.splits import Splits, keep_training_categories
from rpn_cli.weights.model import Model, describe_cap
from rpn_cli.weights.model_file import write_model

_DEFAULT_EPOCHS, _MAX_MERGED_EPOCH_STEPS = 12, 100


class Validator:
    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        splits: Splits,
        steps_per_epoch: int,
        directory: RunDirectory,
        device: torch.device,
        distributed: DistributedContext,
    ) -> None:
        assert splits.val
        self.job, self.recipe, self.on_training_images = job, recipe, splits.state.on_training_images
        self.directory, self.device, self.distributed = directory, device, distributed
        dataset, self.files = splits.val
        max_detections = sorted(
            {min(count, *recipe.get_proposal_limits().values()) for count in DEFAULT_MAX_DETECTIONS}
        )
        # Categories excluded from training are only reported. They affect neither the best model nor its threshold.
        self.scorings = [ScoringConfig(keep_training_categories(job, splits.val).dataset, max_detections, f1=True)]
        if job.groups:
            self.scorings.append(ScoringConfig(dataset, max_detections, groups=job.groups))
        self.unseen_scoring = ScoringConfig(dataset, max_detections, seen=job.seen) if job.seen else None
        self.unreadable: set[str] = set()  # an error message for each unreadable image of the last validation
        # Where epochs are very short, validate only every few epochs.
        epochs_per_validation = min(recipe.steps // _DEFAULT_EPOCHS, _MAX_MERGED_EPOCH_STEPS) // steps_per_epoch
        self._interval = steps_per_epoch * max(1, epochs_per_validation)

    def is_due(self, step: int) -> bool:
        """After each epoch and at the end. A teacher is not validated, since it must not become the best model."""
        student_steps = step - self.recipe.teacher_steps
        return student_steps > 0 and (student_steps % self._interval == 0 or step == self.recipe.steps)

    def is_recorded(self, step: int) -> bool:
        return self.distributed.gather(any(line["step"] == step for line in self.directory.read_validations()))[0]

    def run(self, model: Model, metric_logger: MetricLogger, should_stop: Callable[[], bool]) -> bool:
        """Return False if `should_stop` interrupted the validation, which a resumed run then repeats first."""
        # The best model and its threshold come from the recipe that is saved. Only `seen` may need higher limits.
        scorings_by_recipe = {self.recipe: self.scorings.copy()}
        if self.unseen_scoring:
            limits = model.get_raised_limits(unseen.MAX_PROPOSALS, self.job.settings)
            unseen_recipe = apply_settings(self.recipe, limits)
            scorings_by_recipe.setdefault(unseen_recipe, []).append(self.unseen_scoring)
        summary: dict[str, Any] = {}
        for recipe, scorings in scorings_by_recipe.items():
            proposer = Proposer(NetworkEngine(model.with_recipe(recipe).network, self.device), self.job.workers)
            inference = DatasetInference(proposer, self.files, model.value_range, self.distributed, should_stop)
            evaluators = inference.evaluate_recall([scoring.evaluate_proposals for scoring in scorings])
            if any(self.distributed.gather(should_stop())):
                return False
            for scoring, evaluator in zip(scorings, evaluators):
                metrics = scoring.build_summary(evaluator, model.categories)
                summary |= {key: value for key, value in metrics.items() if key not in summary}
        if self.unseen_scoring and (cap := describe_cap(unseen_recipe, unseen.MAX_PROPOSALS)):
            summary["unseen"]["capped"] = cap
        self.unreadable = set(inference.report_unreadable())
        summary["unreadable"] = len(self.unreadable)
        if self.on_training_images:
            summary["on_training_images"] = True
        self.distributed.run_on_main_process(lambda: self._save_results(model, summary, metric_logger))
        return True

    def _save_results(self, model: Model, summary: dict[str, Any], metric_logger: MetricLogger) -> None:
        self.directory.verify_lock()
        if best_f1 := summary["best_f1"]:
            model = replace(model, best_f1=ProposalFilter(best_f1["min_score"], best_f1["nms"]))
        write_model(model, self.directory.last)
        best = find_best_validation(self.directory)
        if not best or compute_mean_ar(summary) >= compute_mean_ar(best["validation"]):
            write_model(model, self.directory.best)
        metric_logger.log_validation(model.step, summary)  # last, since this line marks the validation as done
        metric_logger.draw_curves()


def find_best_validation(directory: RunDirectory) -> dict[str, Any] | None:
    """The line of `metrics.jsonl` with the highest mean AR; the latest of equal ones."""
    return max(
        reversed(directory.read_validations()), key=lambda line: compute_mean_ar(line["validation"]), default=None
    )


def compute_mean_ar(summary: dict[str, Any]) -> float:
    return mean(bins["all"] for bins in summary["ar"]["coco"].values())
